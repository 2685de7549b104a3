"""Rows to columns and back, without loss."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from itertools import accumulate, chain
from operator import itemgetter
from types import NoneType
from typing import Any

import msgspec
import polars as pl

from voltray.core.records import Record

DEEPEST_NESTING = 64
_LARGEST_EXACT_FLOAT = 2**53
_SIMPLE_TYPES: dict[type, Any] = {
    bool: pl.Boolean,
    int: pl.Int64,
    float: pl.Float64,
    str: pl.String,
    bytes: pl.Binary,
    date: pl.Date,
    time: pl.Time,
    timedelta: pl.Duration("us"),
}


def as_mapping(row: Any) -> Mapping[str, Any]:
    """A record's fields by name. A lone value is the field "value"."""
    if isinstance(row, Record):
        row = row.value
    if isinstance(row, Mapping):
        return row
    if isinstance(row, msgspec.Struct):
        return msgspec.structs.asdict(row)
    if dataclasses.is_dataclass(row) and not isinstance(row, type):
        return dataclasses.asdict(row)
    if isinstance(row, tuple) and hasattr(row, "_asdict"):
        return dict(row._asdict())
    return {"value": row}


def to_frame(rows: Sequence[Any], names: Sequence[str] | None = None, depth: int = 0) -> pl.DataFrame:
    """The rows' fields, or those of `names` that some row has, as columns.

    Raises:
        TypeError: the rows cannot share columns without loss. Fewer of them may.
    """
    if set(map(type, rows)) != {dict}:
        rows = list(map(as_mapping, rows))
    if names is None:
        if rows and len(set(map(len, rows))) == 1:
            try:
                return _frame({name: list(map(itemgetter(name), rows)) for name in rows[0]}, len(rows), depth)
            except KeyError:
                pass
        names = list(dict.fromkeys(chain.from_iterable(rows)))
    columns = {name: [row.get(name) for row in rows] for name in names if any(name in row for row in rows)}
    return _frame(columns, len(rows), depth)


def _frame(columns: dict[str, list[Any]], height: int, depth: int) -> pl.DataFrame:
    return pl.DataFrame([to_series(name, values, depth) for name, values in columns.items()] or None, height=height)


def to_series(name: str, values: list[Any], depth: int = 0) -> pl.Series:
    """One column, typed by all its values. Whole numbers join floats only where that is exact."""
    if depth > DEEPEST_NESTING:
        raise TypeError(f'"{name}" is nested more than {DEEPEST_NESTING} deep')
    kinds = set(map(type, values)) - {NoneType}
    if not kinds:
        return pl.Series(name, values, dtype=pl.Null)
    if kinds == {int, float}:
        if any(type(value) is int and abs(value) > _LARGEST_EXACT_FLOAT for value in values):
            raise TypeError(f'"{name}" mixes floats with integers too large for a float')
        return pl.Series(name, [None if value is None else float(value) for value in values], dtype=pl.Float64)
    if len(kinds) > 1:
        raise TypeError(f'"{name}" mixes {" and ".join(sorted(kind.__name__ for kind in kinds))}')
    (kind,) = kinds
    if kind in _SIMPLE_TYPES:
        return pl.Series(name, values, dtype=_SIMPLE_TYPES[kind])
    if issubclass(kind, datetime):
        return _datetimes(name, values)
    if kind is Decimal:
        scale = max(max(0, -value.as_tuple().exponent) for value in values if value is not None)
        return pl.Series(name, values, dtype=pl.Decimal(38, scale))
    if kind is dict:
        fields = to_frame([value or {} for value in values], depth=depth + 1)
        return _with_nulls(fields.to_struct(name), values)
    if kind in (list, tuple):
        return _lists(name, values, depth)
    if hasattr(kind, "tolist"):
        return to_series(name, [None if value is None else value.tolist() for value in values], depth + 1)
    if issubclass(kind, str | int | float):
        return pl.Series(name, values)
    raise TypeError(f'"{name}" holds a {kind.__name__}, which no column can')


def _datetimes(name: str, values: list[Any]) -> pl.Series:
    naive = {value.tzinfo is None for value in values if value is not None}
    if len(naive) > 1:
        raise TypeError(f'"{name}" mixes times with and without a zone')
    if naive == {True}:
        return pl.Series(name, values, dtype=pl.Datetime("us"))
    return pl.Series(name, [value and value.astimezone(UTC) for value in values], dtype=pl.Datetime("us", "UTC"))


def _lists(name: str, values: list[Any], depth: int) -> pl.Series:
    items = to_series(name, list(chain.from_iterable(filter(None, values))), depth + 1)
    # Slicing one imploded list in Polars would multiply decimals by their scale.
    import pyarrow as pa

    offsets = [0, *accumulate(len(value or ()) for value in values)]
    return _with_nulls(pl.Series(name, pa.LargeListArray.from_arrays(offsets, items.to_arrow())), values)


def _with_nulls(series: pl.Series, values: list[Any]) -> pl.Series:
    present = pl.Series([value is not None for value in values])
    return series if present.all() else pl.select(pl.when(present).then(series)).to_series().alias(series.name)


def to_rows(frame: pl.DataFrame) -> list[dict[str, Any]]:
    if not frame.width:
        return [{} for _ in range(frame.height)]
    return _dict_maker(frame.width)(zip(*(column.to_list() for column in frame), strict=True), *frame.columns)


@cache
def _dict_maker(width: int) -> Callable[..., list[dict[str, Any]]]:
    # A dict display is three times as fast as `DataFrame.to_dicts`. Only numbers enter this source text.
    keys = ", ".join(f"k{i}" for i in range(width))
    values = "".join(f"v{i}, " for i in range(width))
    pairs = ", ".join(f"k{i}: v{i}" for i in range(width))
    maker: Callable[..., list[dict[str, Any]]] = eval(f"lambda rows, {keys}: [{{{pairs}}} for {values} in rows]")
    return maker
