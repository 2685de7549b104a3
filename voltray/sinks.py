"""Where records end. Those of other installed packages appear here too."""

from functools import partial
from typing import TYPE_CHECKING

from voltray.core import registry

if TYPE_CHECKING:
    from voltray.connectors.blackhole import BlackholeSink
    from voltray.connectors.elastic.sink import ElasticSink
    from voltray.connectors.files.sink import FileSink, SingleFileSink
    from voltray.connectors.http.sink import HttpSink
    from voltray.connectors.kafka.sink import KafkaSink
    from voltray.connectors.memory import MemorySink
    from voltray.connectors.mqtt.sink import MqttSink
    from voltray.connectors.network.sink import NetworkSink
    from voltray.connectors.network.syslog import SyslogSink
    from voltray.connectors.stdout import StdoutSink
    from voltray.connectors.voltdb.bulk import VoltdbBulkInsertSink
    from voltray.connectors.voltdb.procedure import VoltdbProcedureSink

    blackhole = BlackholeSink
    elastic = ElasticSink
    file = FileSink
    http = HttpSink
    kafka = KafkaSink
    memory = MemorySink
    mqtt = MqttSink
    network = NetworkSink
    single_file = SingleFileSink
    stdout = StdoutSink
    syslog = SyslogSink
    voltdb_bulk_insert = VoltdbBulkInsertSink
    voltdb_procedure = VoltdbProcedureSink

__getattr__ = partial(registry.attribute, "sink")
