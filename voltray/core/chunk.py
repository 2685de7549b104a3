"""What a source read from one partition in one go."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from voltray.core.records import Headers, Record

T = TypeVar("T")
Indices = NDArray[np.int64]
Rows = Indices | None
"""Row numbers; `None` stands for every row, in order."""


def pick(items: list[T], rows: Rows) -> list[T]:
    return items if rows is None else list(map(items.__getitem__, rows.tolist()))


@dataclass
class Chunk:
    """Consecutive records of one partition. A source with keys, headers, times or sparse positions overrides those.

    The methods are called only when the plan needs their answers.
    """

    partition: str
    values: list[Any] | pl.DataFrame
    """Bytes, if the source has a format; otherwise finished records."""
    end: int
    """The position to go on from once these records are confirmed."""
    identity: str = ""
    """Names the partition in stable ids, where `partition` alone is not unique across runs and sources."""

    def __len__(self) -> int:
        return len(self.values)

    def positions(self, rows: Rows) -> Indices:
        return self.end - len(self) + (np.arange(len(self)) if rows is None else rows)

    def ids(self, rows: Rows) -> list[str]:
        prefix = self.identity or self.partition
        return [f"{prefix}:{position}" for position in self.positions(rows).tolist()]

    def keys(self, rows: Rows) -> list[Any] | None:
        return None

    def headers(self, rows: Rows) -> list[Headers | None] | None:
        return None

    def timestamps(self, rows: Rows) -> Indices | None:
        """Microseconds since 1970."""
        return None

    def original(self, row: int) -> Any:
        return self.values.row(row, named=True) if isinstance(self.values, pl.DataFrame) else self.values[row]

    def envelopes(self, rows: Rows, values: Sequence[Any]) -> list[Record]:
        """`values`, one for each of `rows`, as `Record`s."""
        absent: list[Any] = [None] * len(values)
        times = self.timestamps(rows)
        return list(
            map(
                Record,
                values,
                self.keys(rows) or absent,
                self.headers(rows) or absent,
                absent if times is None else (times // 1000).tolist(),
                *self.topics_and_partitions(rows, len(values)),
                self.positions(rows).tolist(),
                [self.identity or self.partition] * len(values),
            )
        )

    def topics_and_partitions(self, rows: Rows, count: int) -> tuple[list[Any], list[Any]]:
        return [None] * count, [None] * count


@dataclass
class DerivedChunk(Chunk):
    """Records that an emitter or a whole-batch function made, which no single source record stands behind."""

    make_ids: Callable[[], list[str]] | None = None
    times: Indices | None = None
    places: Indices | None = None
    """Each record's position. For a window's result that is the last microsecond of the window."""

    def positions(self, rows: Rows) -> Indices:
        if self.places is None:
            return super().positions(rows)
        return self.places if rows is None else self.places[rows]

    def ids(self, rows: Rows) -> list[str]:
        return pick(self.make_ids(), rows) if self.make_ids else super().ids(rows)

    def timestamps(self, rows: Rows) -> Indices | None:
        return self.times if self.times is None or rows is None else self.times[rows]
