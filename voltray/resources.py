"""Connection settings that connectors share. Those of other installed packages appear here too."""

from functools import partial

from voltray.core import registry

__getattr__ = partial(registry.attribute, "resource")
