"""Where records end. Those of other installed packages appear here too."""

from functools import partial
from typing import TYPE_CHECKING

from voltray.core import registry

if TYPE_CHECKING:
    from voltray.connectors.blackhole import BlackholeSink
    from voltray.connectors.files.sink import FileSink, SingleFileSink
    from voltray.connectors.kafka.sink import KafkaSink
    from voltray.connectors.memory import MemorySink
    from voltray.connectors.stdout import StdoutSink

    blackhole = BlackholeSink
    file = FileSink
    single_file = SingleFileSink
    kafka = KafkaSink
    memory = MemorySink
    stdout = StdoutSink

__getattr__ = partial(registry.attribute, "sink")
