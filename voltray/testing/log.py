"""A source that behaves like a Kafka topic with a consumer group, in memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import cycle, islice
from typing import Any

from pydantic import Field, PrivateAttr

from voltray.core.chunk import Chunk
from voltray.core.context import Context
from voltray.core.sources import Assignment, Bookmark, Coordinator, Reader, Source, Traits


class LogSource(Source):
    """Partitions that a test appends to while a `Simulation` runs. Commits last from one simulation to the next."""

    partitions: int = Field(default=1, gt=0, kw_only=False)
    batch_size: int | None = Field(default=None, gt=0, description="The most records in one read.")

    _records: dict[str, list[Any]] = PrivateAttr(default_factory=lambda: defaultdict(list))
    _bookmarks: dict[str, Bookmark] = PrivateAttr(default_factory=dict)

    def append(self, records: Iterable[Any], partition: int = 0) -> None:
        self._records[str(partition)] += records

    @property
    def bookmarks(self) -> dict[str, Bookmark]:
        """What has been committed, by partition: "0", "1" and so on."""
        return self._bookmarks

    def traits(self) -> Traits:
        return Traits(durable=True)

    def coordinate(self, context: Context, parallelism: int, exclusive: bool) -> Coordinator:
        return _Group([str(number) for number in range(self.partitions)], self._bookmarks)

    def open(self, assignment: Assignment, context: Context) -> Reader:
        return _LogReader(self._records, dict(assignment.starts), self.batch_size)


class _Group(Coordinator):
    def __init__(self, partitions: Sequence[str], bookmarks: dict[str, Bookmark]) -> None:
        super().__init__(partitions)
        self._bookmarks = bookmarks

    def load(self, partitions: Sequence[str]) -> Mapping[str, Bookmark]:
        return {name: self._bookmarks.get(name, Bookmark()) for name in partitions}

    def commit(self, bookmarks: Mapping[str, Bookmark]) -> None:
        self._bookmarks |= bookmarks

    def for_transaction(self, bookmarks: Mapping[str, Bookmark]) -> Any:
        return bookmarks


class _LogReader(Reader):
    def __init__(self, records: dict[str, list[Any]], positions: dict[str, int], batch_size: int | None) -> None:
        self._records = records
        self._positions = positions
        self._batch_size = batch_size
        self._turns = cycle(positions)
        self._paused: Collection[str] = ()

    def read(self, limit: int, timeout: float) -> Sequence[Chunk]:
        for name in islice(self._turns, len(self._positions)):
            start = self._positions[name]
            values = self._records[name][start : start + min(limit, self._batch_size or limit)]
            if values and name not in self._paused:
                self._positions[name] += len(values)
                return [Chunk(name, values, self._positions[name])]
        return []

    def caught_up(self) -> Collection[str]:
        return [name for name, position in self._positions.items() if position == len(self._records[name])]

    def pause(self, partitions: Collection[str]) -> None:
        self._paused = partitions
