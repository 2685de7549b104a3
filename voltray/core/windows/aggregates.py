"""Aggregates that merge. Each keeps a few columns of partial state, and is three sets of Polars expressions."""

from __future__ import annotations

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar, Literal

import polars as pl

from voltray.core.batch import dumps
from voltray.core.columns import to_series
from voltray.core.expressions import Selector

ORDER = "<order>"
"""A column that sorts records by time, and then by partition and position."""


@dataclass(frozen=True)
class Aggregate(ABC):
    kind: str
    inputs: tuple[Selector, ...]

    ordered: ClassVar[bool] = False
    """`partial` reads `ORDER`."""

    def default_name(self) -> str:
        first = self.inputs[0] if self.inputs else None
        column = first.meta.output_name(raise_if_undetermined=False) if isinstance(first, pl.Expr) else first
        return f"{self.kind}_{column}" if isinstance(column, str) else self.kind

    def prepare(self, values: pl.Series) -> pl.Series:
        """Check and convert an input column."""
        return values

    @abstractmethod
    def partial(self, *values: pl.Expr) -> Sequence[pl.Expr]:
        """The state's columns, from a group of records."""

    @abstractmethod
    def merge(self, *states: pl.Expr) -> Sequence[pl.Expr]:
        """The state's columns, from a group of states."""

    def settle(self, first_column: pl.Series, merging: bool) -> pl.Series:
        """A step in Python after `partial` or `merge`."""
        return first_column

    def final(self, *states: pl.Series) -> pl.Series:
        return states[0]


class Count(Aggregate):
    def partial(self, *values: pl.Expr) -> Sequence[pl.Expr]:
        return [(values[0].count() if values else pl.len()).cast(pl.Int64)]

    def merge(self, *states: pl.Expr) -> Sequence[pl.Expr]:
        return [state.sum() for state in states]


class Sum(Count):
    def prepare(self, values: pl.Series) -> pl.Series:
        if values.dtype.is_integer() or values.dtype in (pl.Boolean, pl.Null):
            return values.cast(pl.Int128)
        if values.dtype.is_float():
            return values.cast(pl.Float64)
        if values.dtype.is_decimal() or (self.kind == "sum" and values.dtype == pl.Duration):
            return values
        raise TypeError(f"{self.kind} needs numbers, not {values.dtype}")

    def partial(self, *values: pl.Expr) -> Sequence[pl.Expr]:
        return [values[0].sum()]

    def final(self, *states: pl.Series) -> pl.Series:
        (total,) = states
        narrow = total.cast(pl.Int64, strict=False) if total.dtype == pl.Int128 else total
        return total if narrow.has_nulls() else narrow


class Mean(Sum):
    def partial(self, *values: pl.Expr) -> Sequence[pl.Expr]:
        return [values[0].sum(), values[0].count().cast(pl.Int64)]

    def final(self, *states: pl.Series) -> pl.Series:
        total, count = states
        return total.cast(pl.Float64) / count.replace(0, None)


@dataclass(frozen=True)
class Deviation(Sum):
    """Keeps a count, a mean and squared distances from it, which stays accurate where sums of squares do not."""

    ddof: int

    def prepare(self, values: pl.Series) -> pl.Series:
        return super().prepare(values).cast(pl.Float64)

    def partial(self, *values: pl.Expr) -> Sequence[pl.Expr]:
        (value,) = values
        return [value.count().cast(pl.Int64), value.mean(), value.var(ddof=0) * value.count()]

    def merge(self, *states: pl.Expr) -> Sequence[pl.Expr]:
        count, mean, squares = states
        overall = pl.when(count.sum() > 0).then((count * mean).sum() / count.sum())
        return [count.sum(), overall, (squares + count * (mean - overall) ** 2).sum()]

    def final(self, *states: pl.Series) -> pl.Series:
        count, _, squares = states
        return (squares / (count - self.ddof).clip(0).replace(0, None)).sqrt()


@dataclass(frozen=True)
class Extreme(Aggregate):
    kind: Literal["min", "max"]

    def partial(self, *values: pl.Expr) -> Sequence[pl.Expr]:
        return [values[0].min() if self.kind == "min" else values[0].max()]

    def merge(self, *states: pl.Expr) -> Sequence[pl.Expr]:
        return self.partial(*states)


@dataclass(frozen=True)
class Outermost(Aggregate):
    kind: Literal["first", "last"]
    ordered = True

    def partial(self, *values: pl.Expr) -> Sequence[pl.Expr]:
        return self.merge(values[0], pl.col(ORDER))

    def merge(self, *states: pl.Expr) -> Sequence[pl.Expr]:
        value, order = states
        place = order.arg_min() if self.kind == "first" else order.arg_max()
        return [value.get(place), order.get(place)]


def _flat(lists: pl.Expr) -> pl.Expr:
    return lists.explode(empty_as_null=False, keep_nulls=False)


class DistinctCount(Aggregate):
    def partial(self, *values: pl.Expr) -> Sequence[pl.Expr]:
        return [values[0].drop_nulls().unique()]

    def merge(self, *states: pl.Expr) -> Sequence[pl.Expr]:
        return [_flat(states[0]).unique()]

    def final(self, *states: pl.Series) -> pl.Series:
        return states[0].list.len().cast(pl.Int64)


class Collect(Aggregate):
    ordered = True

    def partial(self, *values: pl.Expr) -> Sequence[pl.Expr]:
        return [values[0].sort_by(ORDER), pl.col(ORDER).sort()]

    def merge(self, *states: pl.Expr) -> Sequence[pl.Expr]:
        values, order = map(_flat, states)
        return [values.sort_by(order), order.sort()]


@dataclass(frozen=True)
class TopK(Aggregate):
    """The inputs are the value and its rank. Of equal ranks, the earlier record wins."""

    k: int
    ordered = True

    def partial(self, *values: pl.Expr) -> Sequence[pl.Expr]:
        ranked = values[1].is_not_null()
        return self._best(*(column.filter(ranked) for column in (*values, pl.col(ORDER))))

    def merge(self, *states: pl.Expr) -> Sequence[pl.Expr]:
        return self._best(*map(_flat, states))

    def _best(self, value: pl.Expr, rank: pl.Expr, order: pl.Expr) -> Sequence[pl.Expr]:
        return [each.sort_by(rank, order, descending=[True, False]).head(self.k) for each in (value, rank, order)]


@dataclass(frozen=True)
class Custom(Aggregate):
    """The state is any Python object, kept pickled."""

    create: Callable[[], Any]
    add: Callable[[Any, Any], Any]
    combine: Callable[[Any, Any], Any]
    result: Callable[[Any], Any]

    def partial(self, *values: pl.Expr) -> Sequence[pl.Expr]:
        return [values[0]]

    def merge(self, *states: pl.Expr) -> Sequence[pl.Expr]:
        return [states[0]]

    def settle(self, first_column: pl.Series, merging: bool) -> pl.Series:
        def state(group: list[Any]) -> Any:
            return reduce(self.combine, map(pickle.loads, group)) if merging else reduce(self.add, group, self.create())

        return pl.Series([dumps(state(group)) for group in first_column.to_list()], dtype=pl.Binary)

    def final(self, *states: pl.Series) -> pl.Series:
        return to_series(self.kind, [self.result(pickle.loads(state)) for state in states[0]])
