"""Ready-made stages for process_with. Those of other installed packages appear here too."""

from functools import partial

from voltray.core import registry

__getattr__ = partial(registry.attribute, "processor")
