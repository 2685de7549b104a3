"""Reads a dead-letter topic, and sends its records back to where they came from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition

from voltray.connectors.kafka.client import REQUEST_SECONDS, Client, KafkaConnection
from voltray.connectors.kafka.sink import KafkaSink
from voltray.core.context import Context
from voltray.core.errors import VoltrayError
from voltray.core.records import DeadLetter

_PREFIX = "voltray."
_SECONDS_OF_SILENCE = 30


class LetterTopic:
    """How far a pipeline's letters have been replayed is kept as the offsets of a consumer group."""

    def __init__(self, sink: KafkaSink, pipeline: str) -> None:
        self._topic = sink.topic_name
        self._client = Client(sink, Context(stage="dead letters"))
        fixed = {
            "group.id": f"voltray-replay-{pipeline}",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "auto.offset.reset": "earliest",
        }
        self._consumer = self._client.make(Consumer, {"fetch.wait.max.ms": 50}, fixed)
        self._ends: dict[int, int] = {}

    def read(self, again: bool) -> Iterator[DeadLetter | None]:
        """The letters that are there now: those not yet replayed, or all. `None` is a message that is no letter."""
        try:
            yield from self._read(again)
        except KafkaException as error:
            raise self._client.outage(error.args[0]) from None

    def _read(self, again: bool) -> Iterator[DeadLetter | None]:
        numbers = self._client.partitions(self._consumer, [self._topic])[self._topic]
        unread = []
        for stored in self._consumer.committed(
            [TopicPartition(self._topic, each) for each in numbers], REQUEST_SECONDS
        ):
            low, high = self._consumer.get_watermark_offsets(stored, timeout=REQUEST_SECONDS)
            start = stored.offset if low <= stored.offset <= high and not again else low
            if start < high:
                self._ends[stored.partition] = high
                unread.append(TopicPartition(self._topic, stored.partition, start))
        self._consumer.assign(unread)
        unfinished = set(self._ends)
        while unfinished:
            if (message := self._consumer.poll(_SECONDS_OF_SILENCE)) is None:
                raise self._client.outage()
            number, error = message.partition() or 0, message.error()
            if error and error.code() != KafkaError._PARTITION_EOF:
                raise KafkaException(error)
            # A record that fails again while we replay comes back here, and must wait for the next replay.
            if error or (message.offset() or 0) >= self._ends[number]:
                unfinished.discard(number)
            else:
                yield _letter(message)

    def mark_replayed(self) -> None:
        """Call this once all that `read` gave has been delivered."""
        try:
            if offsets := [TopicPartition(self._topic, *pair) for pair in self._ends.items()]:
                for result in self._consumer.commit(offsets=offsets, asynchronous=False):
                    if result.error:
                        raise KafkaException(result.error)
        except KafkaException as error:
            raise VoltrayError(
                f"the letters were sent, but could not be marked as replayed: {error.args[0].str()}"
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._consumer.close()


def _letter(message: Message) -> DeadLetter | None:
    pairs: list[Any] = list(message.headers() or ())
    ours = {
        name.removeprefix(_PREFIX): value.decode(errors="replace")
        for name, value in pairs
        if name.startswith(_PREFIX) and isinstance(value, bytes)
    }
    own = [pair for pair in pairs if not pair[0].startswith(_PREFIX)]
    try:
        place = ours["partition"], int(ours["position"])
        return DeadLetter(ours["id"], ours["stage"], ours["error"], *place, message.key(), message.value(), own or None)
    except (KeyError, ValueError):
        return None


class Resender:
    def __init__(self, connection: KafkaConnection) -> None:
        self._client = Client(connection, Context(stage="replay"))
        self._failures: list[KafkaError] = []
        self._known: set[str] = set()
        fixed = {
            "enable.idempotence": True,
            "delivery.report.only.error": True,
            "on_delivery": lambda error, message: self._failures.append(error),
        }
        self._producer = self._client.make(
            Producer, {"partitioner": "murmur2_random", "message.timeout.ms": 30_000}, fixed
        )

    def send(self, letter: DeadLetter, topic: str, partition: int = -1) -> None:
        if topic not in self._known:
            self._known.update(self._client.partitions(self._producer, [topic]))
        while True:
            try:
                return self._producer.produce(
                    topic, letter.value, letter.key, partition, headers=list(letter.headers or ())
                )
            except BufferError:
                self._producer.poll(0.1)
            except KafkaException as error:
                raise VoltrayError(f"cannot replay {letter.id}: {error.args[0].str()}") from None

    def finish(self) -> None:
        self._producer.flush()
        if self._failures:
            raise VoltrayError(
                f"{len(self._failures):,} letters could not be sent: {self._failures[0].str()}. "
                "None is marked as replayed"
            )
