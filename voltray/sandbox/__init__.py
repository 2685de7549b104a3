"""Real Kafka and VoltDB servers on loopback, with no Docker and no root."""

from voltray.sandbox.kafka import KafkaServer
from voltray.sandbox.voltdb import VoltDBServer

__all__ = ["KafkaServer", "VoltDBServer"]
