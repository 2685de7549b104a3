"""Aggregates, for `aggregate`. Each takes a column's name, a Polars expression or a function of the record.

Nulls are left out, except by `first`, `last`, `collect` and `custom`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from voltray.core.errors import ConfigError
from voltray.core.expressions import Selector
from voltray.core.windows import aggregates
from voltray.core.windows.aggregates import Aggregate

S = TypeVar("S")


def count(of: Selector | None = None) -> Aggregate:
    """How many records there are; or how many have a value for `of`."""
    return aggregates.Count("count", () if of is None else (of,))


def sum(of: Selector) -> Aggregate:
    """Whole numbers are added in 128 bits. The sum of no values is 0."""
    return aggregates.Sum("sum", (of,))


def min(of: Selector) -> Aggregate:
    return aggregates.Extreme("min", (of,))


def max(of: Selector) -> Aggregate:
    return aggregates.Extreme("max", (of,))


def mean(of: Selector) -> Aggregate:
    return aggregates.Mean("mean", (of,))


def std(of: Selector, ddof: int = 1) -> Aggregate:
    """The standard deviation of a sample; or with `ddof=0`, of a population."""
    return aggregates.Deviation("std", (of,), ddof)


def first(of: Selector) -> Aggregate:
    """The value of the record with the earliest time."""
    return aggregates.Outermost("first", (of,))


def last(of: Selector) -> Aggregate:
    """The value of the record with the latest time."""
    return aggregates.Outermost("last", (of,))


def distinct_count(of: Selector) -> Aggregate:
    """Exact, so an open window keeps each distinct value."""
    return aggregates.DistinctCount("distinct_count", (of,))


def collect(of: Selector) -> Aggregate:
    """A list of the values, in the order of their times."""
    return aggregates.Collect("collect", (of,))


def top_k(of: Selector, k: int, by: Selector | None = None) -> Aggregate:
    """A list of the `k` largest values, largest first; or of the values of the records with the largest `by`."""
    if k < 1:
        raise ConfigError(f"top_k needs a k of at least 1, not {k}")
    return aggregates.TopK("top_k", (of, of if by is None else by), k)


def custom(
    of: Selector,
    *,
    create: Callable[[], S],
    add: Callable[[S, Any], S],
    merge: Callable[[S, S], S],
    result: Callable[[S], Any] = lambda state: state,
) -> Aggregate:
    """An aggregate in Python. `add` and `merge` return a state that pickles, and must not depend on order."""
    return aggregates.Custom("custom", (of,), create, add, merge, result)
