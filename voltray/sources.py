"""Where records come from. Those of other installed packages appear here too."""

from functools import partial
from typing import TYPE_CHECKING

from voltray.core import registry

if TYPE_CHECKING:
    from voltray.connectors.collection import CollectionSource
    from voltray.connectors.files.source import FileSource
    from voltray.connectors.generate import GenerateSource
    from voltray.connectors.http.source import HttpSource
    from voltray.connectors.kafka.source import KafkaSource
    from voltray.connectors.mqtt.source import MqttSource
    from voltray.connectors.network.source import NetworkSource
    from voltray.connectors.stdin import StdinSource

    collection = CollectionSource
    file = FileSource
    generate = GenerateSource
    http = HttpSource
    kafka = KafkaSource
    mqtt = MqttSource
    network = NetworkSource
    stdin = StdinSource

__getattr__ = partial(registry.attribute, "source")
