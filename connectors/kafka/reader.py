"""Reads the partitions that the supervisor has assigned. It joins no group, so its death costs no rebalance."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from voltray.connectors.kafka.client import Client, partition_name, topic_and_number
from voltray.core.chunk import Chunk, Indices, Rows, pick
from voltray.core.context import Context
from voltray.core.errors import VoltrayError
from voltray.core.records import Headers
from voltray.core.sources import Assignment, Reader

PREFETCH_BYTES = 8 * 2**20
_SETTINGS = {
    "queued.max.messages.kbytes": PREFETCH_BYTES // 1024,
    "fetch.max.bytes": PREFETCH_BYTES,
    # By default a full queue stops fetching for a whole second.
    "fetch.queue.backoff.ms": 2,
    "fetch.wait.max.ms": 250,
    # This is how soon a connection that has gone silent is replaced.
    "socket.timeout.ms": 10_000,
    "enable.partition.eof": True,
    "enable.auto.offset.store": False,
}
_SECONDS_BETWEEN_LAG_READINGS = 1


@dataclass
class KafkaChunk(Chunk):
    messages: list[Message] = field(default_factory=list)

    def positions(self, rows: Rows) -> Indices:
        if self.messages and self.messages[0].offset() == self.end - len(self):
            return super().positions(rows)
        return np.array(list(map(Message.offset, pick(self.messages, rows))), dtype=np.int64)

    def keys(self, rows: Rows) -> list[Any] | None:
        return list(map(Message.key, pick(self.messages, rows)))

    def headers(self, rows: Rows) -> list[Headers | None] | None:
        headers: list[Any] = list(map(Message.headers, pick(self.messages, rows)))
        return headers if any(headers) else None

    def timestamps(self, rows: Rows) -> Indices:
        return np.array([time for _, time in map(Message.timestamp, pick(self.messages, rows))], dtype=np.int64) * 1000

    def topics_and_partitions(self, rows: Rows, count: int) -> tuple[list[Any], list[Any]]:
        topic, number = topic_and_number(self.partition)
        return [topic] * count, [number] * count


class KafkaReader(Reader):
    def __init__(
        self, client: Client, settings: Mapping[str, Any], assignment: Assignment, context: Context, most: int | None
    ) -> None:
        self._client = client
        self._context = context
        self._most = most
        self._positions = dict(assignment.starts)
        self._ends: dict[str, int] = assignment.detail or {}
        self._size = self._left_to_end()
        self._at_end_of_log: set[str] = set()
        self._paused: set[str] = set()
        self._several_topics = len({topic_and_number(name)[0] for name in self._positions}) > 1
        self._lag_due = 0.0
        self._consumer = client.make(Consumer, _SETTINGS, settings)
        self._consumer.assign(
            [TopicPartition(*topic_and_number(name), start) for name, start in self._positions.items()]
        )

    def read(self, limit: int, timeout: float) -> Sequence[Chunk]:
        limit = min(limit, self._most or limit)
        # With a timeout, `consume` would wait for all `limit` messages.
        messages = self._consumer.consume(limit, 0)
        if not messages and timeout and (first := self._consumer.poll(timeout)) is not None:
            messages = [first, *(self._consumer.consume(limit - 1, 0) if limit > 1 else ())]
        events: list[Message] = []
        if any(map(Message.error, messages)):
            events = [message for message in messages if message.error()]
            messages = [message for message in messages if not message.error()]
        chunks = [chunk for group in self._by_partition(messages) for chunk in self._chunk(group)]
        for event in events:
            chunks += self._on_event(event)
        self._measure_lag()
        if not messages and not events and self._client.is_cut_off():
            # Without a broker, nobody knows whether a partition has more.
            self._at_end_of_log.clear()
            raise self._client.outage()
        if not chunks and len(self._at_end_of_log) == len(self._positions):
            self._context.note_success()
        return chunks

    def _by_partition(self, messages: list[Message]) -> list[list[Message]]:
        if len(self._positions) == 1 or not messages:
            return [messages] if messages else []
        numbers = np.array(list(map(Message.partition, messages)))
        if self._several_topics:
            topics = list(map(Message.topic, messages))
            codes = {topic: code << 32 for code, topic in enumerate(set(topics))}
            numbers += np.array(list(map(codes.__getitem__, topics)))
        starts = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist()]
        groups: dict[int, list[Message]] = {}
        for start, stop in zip(starts, [*starts[1:], len(messages)], strict=True):
            groups.setdefault(int(numbers[start]), []).extend(messages[start:stop])
        return list(groups.values())

    def _chunk(self, messages: list[Message]) -> list[Chunk]:
        name = _partition_of(messages[0])
        self._at_end_of_log.discard(name)
        end = _offset(messages[-1]) + 1
        if end > self._ends.get(name, end):
            end = self._ends[name]
            messages = [message for message in messages if _offset(message) < end]
        return self._advance(name, end, messages)

    def _advance(self, name: str, end: int, messages: list[Message]) -> list[Chunk]:
        if end <= self._positions[name] and not messages:
            return []
        self._positions[name] = end
        if end >= self._ends.get(name, end + 1):
            self._consumer.pause([TopicPartition(*topic_and_number(name))])
        return [KafkaChunk(name, list(map(Message.value, messages)), end, messages=messages)]

    def _on_event(self, event: Message) -> list[Chunk]:
        error = event.error()
        assert error
        if error.code() == KafkaError._PARTITION_EOF:
            name, end = _partition_of(event), _offset(event)
            if end >= self._positions[name]:
                self._at_end_of_log.add(name)
            # Transaction markers take up offsets, so the end can lie beyond the last record.
            return self._advance(name, min(end, self._ends.get(name, end)), [])
        if error.code() == KafkaError._AUTO_OFFSET_RESET:
            name = _partition_of(event)
            raise VoltrayError(
                f"{name} no longer has offset {self._positions[name]}: its records were deleted before they were read. "
                'To go on without them, set on_missing_offsets="earliest"'
            )
        if error.code() in (KafkaError._FATAL, KafkaError._BAD_COMPRESSION, KafkaError._NOT_IMPLEMENTED):
            raise VoltrayError(f"cannot read from {self._client.where}: {error.str()}")
        self._context.note_outage(self._client.outage(error))
        return []

    def _left_to_end(self) -> int:
        return sum(max(0, end - self._positions[name]) for name, end in self._ends.items())

    def _measure_lag(self) -> None:
        if self._ends:
            left = self._left_to_end()
            self._context.progress(self._size - left, self._size)
            self._context.gauge("read_lag", left)
            return
        if (now := self._context.clock.monotonic()) < self._lag_due:
            return
        self._lag_due = now + _SECONDS_BETWEEN_LAG_READINGS
        lag = 0
        for name, position in self._positions.items():
            _, high = self._consumer.get_watermark_offsets(TopicPartition(*topic_and_number(name)), cached=True)
            lag += max(0, high - position)
        self._context.gauge("read_lag", lag)

    def ended(self) -> Collection[str]:
        return [name for name, end in self._ends.items() if self._positions[name] >= end]

    def caught_up(self) -> Collection[str]:
        return self._at_end_of_log - self._paused - set(self._ends)

    def pause(self, partitions: Collection[str]) -> None:
        wanted = set(partitions)
        for change, names in (
            (self._consumer.pause, wanted - self._paused),
            (self._consumer.resume, self._paused - wanted),
        ):
            change([TopicPartition(*topic_and_number(name)) for name in names - set(self.ended())])
        self._paused = wanted

    def close(self) -> None:
        self._consumer.close()


def _partition_of(message: Message) -> str:
    return partition_name(str(message.topic()), message.partition() or 0)


def _offset(message: Message) -> int:
    return message.offset() or 0
