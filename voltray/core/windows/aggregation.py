"""Takes a window's keys and aggregates through their three steps: partial, merge and final."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from voltray.core.batch import Batch
from voltray.core.chunk import Indices
from voltray.core.expressions import Selector
from voltray.core.windows.aggregates import ORDER, Aggregate

TIME = "<time>"
START = "<start>"
END = "<end>"
_UTC = pl.Datetime("us", "UTC")
_POSITION_BITS = 55


@dataclass(frozen=True)
class Aggregation:
    """Frames of records, and of partial aggregates, have columns of our own naming, so that no user's name collides."""

    keys: Mapping[str, Selector]
    aggregates: Mapping[str, Aggregate]

    def key_columns(self) -> list[str]:
        return [f"<key {name}>" for name in self.keys]

    def _input_columns(self, name: str) -> list[str]:
        return [f"<input {place} of {name}>" for place in range(len(self.aggregates[name].inputs))]

    @staticmethod
    def _state_column(name: str, place: int) -> str:
        return f"<state {place} of {name}>"

    def _state_columns(self, name: str, frame: pl.DataFrame) -> list[str]:
        return [column for place in range(3) if (column := self._state_column(name, place)) in frame.columns]

    def selectors(self) -> dict[str, Selector]:
        """What to pick from each record."""
        chosen = dict(zip(self.key_columns(), self.keys.values(), strict=True))
        for name, aggregate in self.aggregates.items():
            chosen |= zip(self._input_columns(name), aggregate.inputs, strict=True)
        return chosen

    def records(self, selected: pl.DataFrame, times: Indices, batch: Batch) -> pl.DataFrame:
        """The selected columns made ready for `partials`, with `TIME`. Raises if any record is bad."""
        columns = [selected[name] for name in self.key_columns()]
        columns = [key.cast(pl.String) if key.dtype in (pl.Categorical, pl.Enum) else key for key in columns]
        for name, aggregate in self.aggregates.items():
            columns += (aggregate.prepare(selected[column]) for column in self._input_columns(name))
        columns.append(pl.Series(TIME, times))
        if any(aggregate.ordered for aggregate in self.aggregates.values()):
            rank = zlib.crc32(batch.chunk.partition.encode()) % 2**8
            place = batch.positions() % 2**_POSITION_BITS + (rank << _POSITION_BITS)
            # The outputs of a flat_map share a position, and keep their own order.
            ordinal = batch.ordinals[0] % 2**8 if batch.ordinals else np.zeros(len(batch), np.int64)
            wide = [pl.lit(pl.Series(each)).cast(pl.Int128) for each in (times, place, ordinal)]
            columns.append(pl.select((wide[0] * 2**63 + wide[1]) * 2**8 + wide[2]).to_series().alias(ORDER))
        return pl.DataFrame(columns)

    def partials(self, records: pl.DataFrame, by: Sequence[str], extras: Sequence[pl.Expr] = ()) -> pl.DataFrame:
        """One row of state for each key and value of `by`."""
        states = {name: each.partial(*map(pl.col, self._input_columns(name))) for name, each in self.aggregates.items()}
        return self._grouped(records, by, extras, states, merging=False)

    def merged(self, partials: pl.DataFrame, by: Sequence[str], extras: Sequence[pl.Expr] = ()) -> pl.DataFrame:
        states = {
            name: aggregate.merge(*map(pl.col, self._state_columns(name, partials)))
            for name, aggregate in self.aggregates.items()
        }
        return self._grouped(partials, by, extras, states, merging=True)

    def _grouped(
        self,
        frame: pl.DataFrame,
        by: Sequence[str],
        extras: Sequence[pl.Expr],
        states: Mapping[str, Sequence[pl.Expr]],
        merging: bool,
    ) -> pl.DataFrame:
        named = [
            each.alias(self._state_column(name, place)) for name in states for place, each in enumerate(states[name])
        ]
        grouped = frame.group_by(*self.key_columns(), *by).agg(*extras, *named)
        for name, aggregate in self.aggregates.items():
            column = grouped[self._state_column(name, 0)]
            if (settled := aggregate.settle(column, merging)) is not column:
                grouped = grouped.with_columns(settled.alias(column.name))
        return grouped

    def results(self, merged: pl.DataFrame, others: Sequence[str] = ()) -> pl.DataFrame:
        """The rows that users see, from merged states with `START` and `END`."""
        return pl.DataFrame(
            [
                *(merged[column].alias(name) for name, column in zip(self.keys, self.key_columns(), strict=True)),
                merged[START].cast(_UTC).alias("window_start"),
                merged[END].cast(_UTC).alias("window_end"),
                *(merged[name] for name in others),
                *(
                    aggregate.final(*(merged[column] for column in self._state_columns(name, merged))).alias(name)
                    for name, aggregate in self.aggregates.items()
                ),
            ]
        )

    def shards(self, frame: pl.DataFrame, count: int) -> Indices:
        """For each row, which of `count` places its key belongs to. Equal numbers agree whatever their types."""
        mixed = np.zeros(len(frame), np.uint64)
        for name in self.key_columns():
            key = frame[name]
            if key.dtype != pl.Null and not key.dtype.is_nested():
                hashes = (key.cast(pl.Float64) if key.dtype.is_numeric() else key).hash(0).to_numpy()
                mixed = mixed * np.uint64(31) + np.where(key.is_null().to_numpy(), np.uint64(0), hashes)
            else:
                mixed *= np.uint64(31)
        return (mixed % np.uint64(count)).astype(np.int64)


def stacked(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Frames that `TypeGuard` has let through, as one."""
    return frames[0] if len(frames) == 1 else pl.concat(frames, how="vertical_relaxed")


class TypeGuard:
    """Without a schema, a field's type can differ between batches. Numbers may mix; 1 and "1" may not."""

    def __init__(self) -> None:
        self._schema: dict[str, Any] = {}

    def conflict(self, frame: pl.DataFrame) -> str | None:
        schema = frame.schema
        for name, found in schema.items():
            if not _compatible(found, held := self._schema.get(name, pl.Null)):
                field = name.strip("<>").rpartition(" of ")[2].removeprefix("key ")
                return f'"{field}" has been of type {held} in this window stage, and here it is {found}'
        self._schema |= {name: dtype for name, dtype in schema.items() if dtype not in (pl.Null, pl.List(pl.Null))}
        return None


def _compatible(first: Any, second: Any) -> bool:
    if isinstance(first, pl.List) and isinstance(second, pl.List):
        return _compatible(first.inner, second.inner)
    if isinstance(first, pl.Struct) and isinstance(second, pl.Struct):
        others = second.to_schema()
        return all(_compatible(dtype, others.get(name, pl.Null)) for name, dtype in first.to_schema().items())
    return bool(first == second or pl.Null in (first, second) or (first.is_numeric() and second.is_numeric()))
