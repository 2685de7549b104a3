"""A one-node Kafka, and the few client calls that a test or a newcomer needs."""

from __future__ import annotations

import socket
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from voltray.core.errors import VoltrayError
from voltray.core.formats.plain import to_bytes
from voltray.sandbox import downloads
from voltray.sandbox.server import HOST, Server, free_port

_ARTIFACTS = ["org.apache.kafka:kafka_2.13:4.4.0", "org.slf4j:slf4j-simple:1.7.36"]


class KafkaTopics:
    """Makes, fills and reads topics on the broker at `address`."""

    def __init__(self, address: str) -> None:
        self.address = address

    @staticmethod
    def at(port: int) -> KafkaTopics:
        """The sandbox's broker, which must be running."""
        try:
            socket.create_connection((HOST, port)).close()
        except OSError:
            raise VoltrayError(f"nothing listens at {HOST}:{port}; start `voltray sandbox` first") from None
        return KafkaTopics(f"{HOST}:{port}")

    def _settings(self) -> dict[str, Any]:
        return {"bootstrap.servers": self.address, "enable.metrics.push": False, "log_level": 2}

    @cached_property
    def admin(self) -> AdminClient:
        return AdminClient(self._settings())

    def create_topic(self, name: str | None = None, partitions: int = 1, config: Mapping[str, str] = {}) -> str:
        """Make a topic unless it exists, by default with a new name, and return the name."""
        name = name or f"topic-{uuid.uuid4().hex[:8]}"
        try:
            self.admin.create_topics([NewTopic(name, partitions, 1, config=dict(config))], request_timeout=20)[
                name
            ].result()
        except KafkaException as error:
            if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise VoltrayError(f'cannot make topic "{name}" at {self.address}: {error.args[0].str()}') from None
        while self.admin.list_topics(name, timeout=20).topics[name].error:
            time.sleep(0.02)
        return name

    def send(self, topic: str, values: Iterable[Any], **fields: Any) -> None:
        """Write bytes, texts, JSON values or tombstones. `fields` are `key`, `partition`, `headers` or `timestamp`."""
        failures: list[KafkaError] = []
        producer = Producer(
            self._settings()
            | {"enable.idempotence": True, "message.timeout.ms": 30_000, "delivery.report.only.error": True}
            | {"on_delivery": lambda error, message: failures.append(error)}
        )
        for value in values:
            while len(producer) > 2000:
                producer.poll(0.005)
            producer.produce(topic, None if value is None else to_bytes(value), **fields)
        producer.flush()
        if failures:
            raise VoltrayError(f'cannot write to topic "{topic}" at {self.address}: {failures[0].str()}')

    def read(self, topic: str, at_least: int = 0, timeout: float = 60) -> list[Message]:
        """Every committed message of a topic, once there are `at_least` that many."""
        settings = {"group.id": "reader", "enable.auto.commit": False, "enable.partition.eof": True}
        consumer = Consumer(self._settings() | settings | {"fetch.wait.max.ms": 20})
        try:
            unfinished = set(consumer.list_topics(topic, timeout=timeout).topics[topic].partitions)
            if not unfinished:
                raise VoltrayError(f'there is no topic "{topic}" at {self.address}')
            consumer.assign([TopicPartition(topic, partition, -2) for partition in unfinished])
            messages: list[Message] = []
            deadline = time.monotonic() + timeout
            while unfinished or len(messages) < at_least:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{topic} has {len(messages)} messages, not {at_least}")
                for message in consumer.consume(100_000, 0.02):
                    if not (error := message.error()):
                        messages.append(message)
                        unfinished.add(message.partition())
                    elif error.code() == KafkaError._PARTITION_EOF:
                        unfinished.discard(message.partition())
            return messages
        finally:
            consumer.close()

    # A new broker takes a moment to become a group's coordinator.
    @retry(retry=retry_if_exception_type(KafkaException), wait=wait_fixed(0.2), stop=stop_after_delay(30), reraise=True)
    def committed(self, group: str, topic: str) -> dict[int, int]:
        """A group's committed offset for each partition that has one."""
        consumer = Consumer(self._settings() | {"group.id": group, "enable.auto.commit": False})
        try:
            numbers = consumer.list_topics(topic, timeout=30).topics[topic].partitions
            found = consumer.committed([TopicPartition(topic, number) for number in numbers], timeout=30)
            return {each.partition: each.offset for each in found if each.offset >= 0}
        finally:
            consumer.close()


class KafkaServer(Server, KafkaTopics):
    """`properties` override the broker's settings."""

    name = "Kafka"
    ready_line = "Kafka Server started"

    def __init__(self, port: int | None = None, properties: Mapping[str, Any] = {}) -> None:
        Server.__init__(self, port)
        controller = f"{HOST}:{free_port()}"
        self.properties = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{controller}",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{controller}",
            "controller.listener.names": "CONTROLLER",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "log.dirs": self.folder / "data",
            "group.initial.rebalance.delay.ms": 0,
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            **properties,
        }

    def command(self) -> Sequence[str | Path]:
        jars = downloads.jars("kafka", _ARTIFACTS)
        java: list[str | Path] = [downloads.java_home() / "bin" / "java", "-Xmx1g", "-cp", f"{jars}/*"]
        settings = self.folder / "server.properties"
        settings.write_text("".join(f"{name}={value}\n" for name, value in self.properties.items()))
        if not (self.folder / "data").exists():
            downloads.run(*java, "kafka.tools.StorageTool", "format", "-t", "voltray-sandbox-000000", "-c", settings)
        return [*java, "kafka.Kafka", settings]
