"""Records in bulk, each of which knows the source record it came from."""

from __future__ import annotations

import io
import marshal
import pickle
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import polars as pl

from voltray.core.chunk import Chunk, DerivedChunk, Indices, Rows, pick
from voltray.core.columns import to_frame, to_rows
from voltray.core.records import Headers, Record


class Decoded(ABC):
    """Typed records that a format has checked, but not yet laid out as rows or columns."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Indices) -> Decoded: ...

    @abstractmethod
    def to_rows(self) -> list[Any]: ...

    @abstractmethod
    def to_frame(self, names: Sequence[str] | None) -> pl.DataFrame:
        """All columns, or those of `names` that exist."""


Data = list[Any] | pl.DataFrame | Decoded


@dataclass(slots=True)
class Batch:
    """Python records or a Polars frame; it converts only where a stage asks for the other. Treat it as immutable."""

    data: Data
    chunk: Chunk
    index: Rows = None
    """For each record, its row in `chunk`."""
    ordinals: tuple[Indices, ...] = ()
    """For each `flat_map` passed, each record's place among the outputs of its input."""
    envelopes: list[Any] | None = None
    """For each record, the last `Record` that stood for it, or `None`."""
    note: Any = None
    """Crosses to the next actor with the data, for a destination's own use."""

    @classmethod
    def of(cls, data: list[Any] | pl.DataFrame, note: Any = None) -> Batch:
        """A batch that stands alone, with no source behind it."""
        return cls(data, DerivedChunk("", data, len(data)), note=note)

    def __len__(self) -> int:
        return len(self.data)

    @property
    def columnar(self) -> bool:
        """Whether the records have typed columns, so that `frame` is cheap and cannot fail."""
        return not isinstance(self.data, list)

    def rows(self) -> list[Any]:
        """The records as Python objects. A frame's rows are dicts."""
        if isinstance(self.data, list):
            return self.data
        return to_rows(self.data) if isinstance(self.data, pl.DataFrame) else self.data.to_rows()

    def frame(self, names: Sequence[str] | None = None) -> pl.DataFrame:
        """The records as columns; given `names`, other columns may be left out.

        Raises:
            TypeError: Python records cannot share columns without loss. `isolate` then splits the batch.
        """
        if isinstance(self.data, pl.DataFrame):
            return self.data
        return to_frame(self.data, names) if isinstance(self.data, list) else self.data.to_frame(names)

    def with_data(self, data: Data, note: Any = None) -> Batch:
        """New values for the same records, one for one."""
        envelopes = self.envelopes
        if isinstance(self.data, list) and Record in set(map(type, self.data)):
            earlier = envelopes or [None] * len(self)
            envelopes = [row if type(row) is Record else old for row, old in zip(self.data, earlier, strict=True)]
        return Batch(data, self.chunk, self.index, self.ordinals, envelopes, note)

    def take(self, rows: Indices | Sequence[int]) -> Batch:
        rows = np.asarray(rows, dtype=np.int64)
        data: Data
        if isinstance(self.data, list):
            data = pick(self.data, rows)
        else:
            data = self.data[rows] if isinstance(self.data, pl.DataFrame) else self.data.take(rows)
        return Batch(
            data,
            self.chunk,
            rows if self.index is None else self.index[rows],
            tuple(ordinals[rows] for ordinals in self.ordinals),
            self.envelopes and pick(self.envelopes, rows),
            self.note,
        )

    def without(self, rows: Sequence[int]) -> Batch:
        return self.take(np.delete(np.arange(len(self)), rows)) if len(rows) else self

    def expanded(self, data: Data, counts: Sequence[int]) -> Batch:
        """`counts[i]` records of `data` in the place of record `i`."""
        parents = np.repeat(np.arange(len(self)), counts)
        ordinals = np.arange(len(parents)) - (np.cumsum(counts, dtype=np.int64) - counts)[parents]
        spread = self.with_data([None] * len(self)).take(parents)
        return replace(spread, data=data, ordinals=(*spread.ordinals, ordinals))

    def detached(self, data: list[Any] | pl.DataFrame) -> Batch:
        """Records made from this whole batch, none of which can be traced to one of its records."""
        bounds = self.take([0, len(self) - 1])
        first, last = bounds.ids()
        return Batch(
            data,
            DerivedChunk(
                self.chunk.partition,
                data,
                self.chunk.end,
                make_ids=lambda: [f"{first}..{last.rpartition(':')[2]}#{row}" for row in range(len(data))],
                places=np.full(len(data), bounds.positions()[1]),
            ),
        )

    def private_copy(self) -> Batch:
        """The same records, safe from a function on another branch that changes them in place."""
        if isinstance(self.data, pl.DataFrame):
            return self
        return replace(self, data=pickle.loads(dumps(self.data)) if isinstance(self.data, list) else self.frame())

    def chunk_rows(self) -> Indices:
        return np.arange(len(self)) if self.index is None else self.index

    def ids(self) -> list[str]:
        """Each record's stable id: the same on every replay, given deterministic stages."""
        ids = self.chunk.ids(self.index)
        for ordinals in self.ordinals:
            ids = [f"{parent}#{ordinal}" for parent, ordinal in zip(ids, ordinals.tolist(), strict=True)]
        return ids

    def positions(self) -> Indices:
        return self.chunk.positions(self.index)

    def timestamps(self) -> Indices | None:
        """The source's own time for each record, in microseconds, if it has one."""
        return self.chunk.timestamps(self.index)

    def values(self) -> Batch:
        """The records with each `Record` replaced by its value. `keys` and `headers` then give the rest of it."""
        if isinstance(self.data, list) and Record in set(map(type, self.data)):
            return self.with_data([row.value if type(row) is Record else row for row in self.data])
        return self

    def keys(self) -> list[Any] | None:
        return self._travelling("key", self.chunk.keys(self.index))

    def headers(self) -> list[Headers | None] | None:
        return self._travelling("headers", self.chunk.headers(self.index))

    def _travelling(self, part: str, from_source: list[Any] | None) -> list[Any] | None:
        if self.envelopes is None:
            return from_source
        pairs = zip(self.envelopes, from_source or [None] * len(self), strict=True)
        return [original if envelope is None else getattr(envelope, part) for envelope, original in pairs]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # A frame's own pickling waits for Polars' threads while it holds the GIL, which one of them may need.
        if type(value) is pl.DataFrame and value.width:
            if pl.Object in value.dtypes:
                raise TypeError("a column of Python objects cannot be pickled")
            return _read_frame, (value.write_ipc_stream(None, compat_level=pl.CompatLevel.newest()).getvalue(),)
        if type(value) is CodeType:  # cloudpickle would drop the file's name, which users need in tracebacks.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _read_frame(stream: bytes) -> pl.DataFrame:
    return pl.read_ipc_stream(stream)


def dumps(value: Any) -> bytes:
    """Pickle by value, since records may be of classes that the user's script defines."""
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=5).dump(value)
    return buffer.getvalue()


def joinable(first: Batch, second: Batch) -> bool:
    """Whether `join_data` can put these two together without changing either."""
    if isinstance(first.data, pl.DataFrame) and isinstance(second.data, pl.DataFrame):
        return first.note == second.note and first.data.schema == second.data.schema
    return first.note == second.note and isinstance(first.data, list) and isinstance(second.data, list)


def join_data(batches: Sequence[Batch]) -> list[Any] | pl.DataFrame:
    if batches[0].columnar:
        return pl.concat([batch.frame() for batch in batches])
    return list(chain.from_iterable(batch.rows() for batch in batches))


def join(batches: Sequence[Batch]) -> Batch:
    """Put together `joinable` pieces of one chunk."""
    if len(batches) == 1:
        return batches[0]
    envelopes = None
    if any(batch.envelopes for batch in batches):
        envelopes = list(chain.from_iterable(batch.envelopes or [None] * len(batch) for batch in batches))
    return Batch(
        join_data(batches),
        batches[0].chunk,
        np.concatenate([batch.chunk_rows() for batch in batches]),
        tuple(np.concatenate(level) for level in zip(*(batch.ordinals for batch in batches), strict=True)),
        envelopes,
        batches[0].note,
    )


class Rejection(NamedTuple):
    """Record `row` of a batch is bad, for good."""

    row: int
    error: BaseException | str


@dataclass(slots=True)
class Result:
    """All that a stage made of a batch."""

    batches: list[Batch] = field(default_factory=list)
    rejected: list[tuple[Batch, Sequence[Rejection]]] = field(default_factory=list)
    diverted: list[tuple[str, Batch]] = field(default_factory=list)
    """Records for a named sink, or for a stage's other output."""

    def add(self, other: Batch | Result) -> None:
        if isinstance(other, Batch):
            other = Result([other])
        self.batches += filter(len, other.batches)
        self.rejected += (pair for pair in other.rejected if pair[1])
        self.diverted += (pair for pair in other.diverted if len(pair[1]))
