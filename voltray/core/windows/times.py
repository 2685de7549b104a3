"""Reads the times of records."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl

from voltray.core.batch import Rejection
from voltray.core.chunk import Indices

NEVER = -(2**62)
"""A time before every other."""
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECONDS_PER = {"s": 1e6, "ms": 1e3, "us": 1, "ns": 1e-3}
_EARLIEST = -30_610_224_000 * 10**6  # The year 1000.
_SECONDS_OF_OUR_ERA = (10**9, 4 * 10**9)


def as_text(time: int) -> str:
    return "the beginning" if time < _EARLIEST else (_EPOCH + timedelta(microseconds=time)).isoformat()


def read_times(column: pl.Series, unit: str | None, latest: int) -> tuple[Indices, list[Rejection]]:
    """Microseconds since 1970 for each row, and the rows that have no usable time. One without a zone is in UTC."""
    if column.dtype == pl.String:
        exact = _parsed(column)
    elif column.dtype in (pl.Datetime, pl.Date):
        exact = column.dt.epoch("us")
    elif column.dtype.is_numeric() or column.dtype == pl.Null:
        exact = column
    else:
        raise TypeError(f"a time is a datetime, ISO-8601 text or a number, not {column.dtype}")
    # Checked as floats, which cannot overflow; a null becomes NaN.
    factor = _MICROSECONDS_PER[unit or "ms"] if exact is column else 1
    rough = exact.cast(pl.Float64).to_numpy() * factor
    good = (rough >= _EARLIEST) & (rough <= latest)
    if exact is column and unit is None:
        good &= (rough < _SECONDS_OF_OUR_ERA[0] * factor) | (rough > _SECONDS_OF_OUR_ERA[1] * factor)
    rejections = []
    if not good.all():
        rejections = [Rejection(row, _complaint(column[row], unit, latest)) for row in np.flatnonzero(~good).tolist()]
        exact, rough = (
            pl.select(pl.when(pl.Series(good)).then(exact).otherwise(0)).to_series(),
            np.where(good, rough, 0),
        )
    if not exact.dtype.is_integer():
        return np.round(rough).astype(np.int64), rejections
    whole = exact.cast(pl.Int64).to_numpy()
    return (whole // 1000 if factor < 1 else whole * int(factor)), rejections


def _parsed(texts: pl.Series) -> pl.Series:
    times = texts.str.to_datetime("%+", time_unit="us", time_zone="UTC", strict=False).dt.epoch("us")
    others = (times.is_null() & texts.is_not_null()).arg_true()
    return times.scatter(others, pl.Series(map(_from_iso, texts[others]), dtype=pl.Int64)) if len(others) else times


def _from_iso(text: str) -> int | None:
    try:
        time = datetime.fromisoformat(text.strip())
    except ValueError:
        return None
    return (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def _complaint(value: object, unit: str | None, latest: int) -> str:
    if value is None:
        return "the record has no time"
    if isinstance(value, str) and _from_iso(value) is None:
        return f"the time {value[:100]!r} is not ISO-8601, like 2026-01-31T12:00:00Z"
    if isinstance(value, int | float):
        for other, factor in _MICROSECONDS_PER.items():
            if other != (unit or "ms") and _SECONDS_OF_OUR_ERA[0] <= value * factor / 1e6 <= _SECONDS_OF_OUR_ERA[1]:
                return f'the time {value} does not look like {unit or "ms"}; did you mean time_unit="{other}"?'
    return f"the time {value} is not between the year 1000 and {as_text(latest)}, which is max_ahead of the clock"
