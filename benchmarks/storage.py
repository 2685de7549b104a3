"""Where inputs are put and outputs are found: topics on the one broker, and folders."""

from __future__ import annotations

import gc
import shutil
from collections import deque
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path

import polars as pl
from confluent_kafka import Consumer, Message, Producer, TopicPartition
from confluent_kafka.admin import OffsetSpec
from tenacity import retry, stop_after_delay, wait_fixed

from benchmarks.inputs import Input
from benchmarks.processes import RunFailed
from voltray.sandbox import KafkaServer

_BYTES_PER_SLICE = 20_000_000


def _slices(source: Input, frame: pl.DataFrame) -> Iterator[tuple[int, pl.DataFrame]]:
    rows = max(1, _BYTES_PER_SLICE // message_bytes(source, frame))
    key = pl.col(source.key).cast(pl.String) if source.key else pl.lit(None)
    for part in frame.iter_slices(rows):
        messages = part.select("partition", value=source.text(), key=key)
        for (partition,), own in messages.partition_by("partition", as_dict=True).items():
            yield partition, own


def message_bytes(source: Input, frame: pl.DataFrame) -> int:
    return round(frame.head(500).select(source.text().str.len_bytes().mean()).item())


def store(source: Input, frame: pl.DataFrame, kafka: KafkaServer, folder: Path) -> str:
    """Returns the topic, or the folder with a file for each partition."""
    if source.in_files:
        (folder / source.name).mkdir()
        for (partition,), own in frame.partition_by("partition", as_dict=True, include_key=False).items():
            own.write_ndjson(folder / source.name / f"{partition}.jsonl")
        return str(folder / source.name)
    topic = Topic(kafka, source.name, source.partitions)
    settings = {"linger.ms": 20, "queue.buffering.max.messages": 0, "delivery.report.only.error": True}
    producer = Producer({"bootstrap.servers": kafka.address, "enable.idempotence": True, "log_level": 3, **settings})
    for partition, own in _slices(source, frame):
        values, keys = (own[name].cast(pl.Binary).to_list() for name in ("value", "key"))
        while len(producer) > len(values):
            producer.poll(0.002)
        deque(map(producer.produce, repeat(topic.name), values, keys, repeat(partition)), maxlen=0)
    producer.flush(60)
    if (stored := sum(topic.ends().values())) != len(frame):
        raise RunFailed(f"only {stored} of {len(frame)} records of {source.name} were stored")
    return topic.name


class Topic:
    """Stamped with the broker's time of arrival."""

    def __init__(self, kafka: KafkaServer, name: str, partitions: int = 2) -> None:
        self._kafka, self._partitions = kafka, range(partitions)
        self.name = kafka.create_topic(name, partitions, {"message.timestamp.type": "LogAppendTime"})
        self.ends()

    @retry(stop=stop_after_delay(10), wait=wait_fixed(0.02), reraise=True)  # A new partition has no leader at first.
    def ends(self) -> dict[int, int]:
        asked = {TopicPartition(self.name, number): OffsetSpec.latest() for number in self._partitions}
        answers = self._kafka.admin.list_offsets(asked, request_timeout=20)
        return {each.partition: answer.result().offset for each, answer in answers.items()}

    def records(self) -> int:
        return sum(self.ends().values())

    def _messages(self, partition: int) -> Iterator[list[Message]]:
        # A killed job's last transaction never commits, but its records were counted, and so are checked.
        settings = {"isolation.level": "read_uncommitted", "enable.partition.eof": True, "enable.auto.commit": False}
        settings |= {"group.id": "checker", "fetch.queue.backoff.ms": 2, "fetch.wait.max.ms": 10}
        consumer = Consumer({"bootstrap.servers": self._kafka.address, **settings})
        consumer.assign([TopicPartition(self.name, partition, 0)])
        gc.disable()
        try:
            silences = 0
            while silences < 400:
                messages = consumer.consume(50_000, 0.05)
                silences = 0 if messages else silences + 1
                if any(map(Message.error, messages)):  # The end of the partition.
                    yield [message for message in messages if not message.error()]
                    return
                yield messages
            raise RunFailed(f"{self.name} could not be read")
        finally:
            gc.enable()
            consumer.close()

    def contents(self) -> dict[int, bytes]:
        """Each partition as JSON Lines."""
        return {
            number: b"".join(b"\n".join([*map(Message.value, batch), b""]) for batch in self._messages(number))
            for number in self._partitions
        }

    def positions(self, content: bytes) -> pl.Series | None:
        """Where each line ends, in the unit of `ends`; `None` if that unit is lines."""
        return None

    def with_arrivals(self) -> pl.DataFrame:
        """The records, with the time at which each `arrived`."""
        messages = [each for number in self._partitions for batch in self._messages(number) for each in batch]
        frame = pl.read_ndjson(b"\n".join(map(Message.value, messages)))
        return frame.with_columns(arrived=pl.Series([each.timestamp()[1] for each in messages]))

    def delete(self) -> None:
        self._kafka.admin.delete_topics([self.name])[self.name].result()


class Folder:
    """Has the methods of `Topic`, for the files that an engine writes. A file is known by its inode."""

    def __init__(self, path: Path) -> None:
        path.mkdir()
        self._path, self.name = path, str(path)

    def ends(self) -> dict[int, int]:
        try:
            return {status.st_ino: status.st_size for status in map(Path.stat, self._path.iterdir())}
        except FileNotFoundError:  # One was renamed.
            return self.ends()

    def contents(self) -> dict[int, bytes]:
        files = {path.stat().st_ino: path.read_bytes() for path in self._path.iterdir()}
        return {inode: content[: content.rfind(b"\n") + 1] for inode, content in files.items()}

    def positions(self, content: bytes) -> pl.Series | None:
        return (pl.read_lines(content).to_series().str.len_bytes().cast(pl.Int64) + 1).cum_sum()

    def delete(self) -> None:
        shutil.rmtree(self._path)
