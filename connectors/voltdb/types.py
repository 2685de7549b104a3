"""VoltDB's types, and how values become them: exactly, or not at all."""

from __future__ import annotations

import reprlib
import struct
from collections.abc import Callable, Sequence
from datetime import datetime
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import voltdbclient
from polars.exceptions import PanicException

from voltray.core.columns import to_series
from voltray.core.isolate import each

Values = pl.Series | list[Any]
"""One value for each record."""


class VoltType(IntEnum):
    """Named as in the catalog, and numbered as on the wire."""

    TINYINT = 3
    SMALLINT = 4
    INTEGER = 5
    BIGINT = 6
    FLOAT = 8
    VARCHAR = 9
    TIMESTAMP = 11
    DATE = 12
    DECIMAL = 22
    VARBINARY = 25
    GEOGRAPHY_POINT = 26
    GEOGRAPHY = 27


INTEGER_BYTES = {VoltType.TINYINT: 1, VoltType.SMALLINT: 2, VoltType.INTEGER: 4, VoltType.BIGINT: 8}
NULL_FLOAT = -1.7e308
NULL_COORDINATE = 360.0
DECIMAL = pl.Decimal(38, 12)
_LONGEST_ARRAY = 2**15 - 1
_FLOAT_NOISE = 1e-14
# As microseconds these lie in the first months of 1970; as seconds or milliseconds, in our own time.
_LIKELY_OTHER_UNIT = 10**8, 10**13


class Slot(NamedTuple):
    """A column of a table, or a parameter of a procedure."""

    name: str
    type: VoltType
    array: bool = False
    default: str | None = None
    """A column's default, as the catalog writes it."""


def conform(values: Values, slot: Slot) -> tuple[pl.Series, dict[int, str]]:
    """The values as the one Polars type that stands for the slot's, and for each that does not fit, the reason."""
    try:
        series = values if isinstance(values, pl.Series) else _column(values, slot)
        conformed = _array(series, slot.type) if slot.array else _scalar(series, slot.type)
    except (Exception, PanicException):
        return _conform_in_parts(values, slot)
    if isinstance(values, list) and conformed.null_count():
        present = np.array([value is not None for value in values])
    elif slot.array or conformed.null_count() > series.null_count():
        present = series.is_not_null().to_numpy()
    else:
        return conformed, {}
    rows = np.flatnonzero(conformed.is_null().to_numpy() & (present | slot.array)).tolist()
    return conformed, {row: _misfit(values, row, slot) for row in rows}


def _column(values: list[Any], slot: Slot) -> pl.Series:
    if slot.type is VoltType.VARBINARY:
        values = [bytes(value) if isinstance(value, bytearray | memoryview) else value for value in values]
    series = to_series("", values)
    if slot.type is VoltType.VARCHAR and series.dtype.is_numeric() and not series.dtype.is_integer():
        # In one column, 7 would read "7.0" beside a float, and a decimal would get its neighbours' places.
        return pl.Series([None if value is None else str(value) for value in values])
    return series


def _conform_in_parts(values: Values, slot: Slot) -> tuple[pl.Series, dict[int, str]]:
    """For values that no one column can hold. Each is judged as if it had come alone."""
    if len(values) == 1:
        dtype = _CONVERSIONS[slot.type][0]
        return pl.Series([None], dtype=pl.List(dtype) if slot.array else dtype), {0: _misfit(values, 0, slot)}
    by_type: dict[type, list[int]] = {}
    for row, value in enumerate(values if isinstance(values, list) else ()):
        by_type.setdefault(type(value), []).append(row)
    middle = len(values) // 2
    groups = list(by_type.values()) if len(by_type) > 1 else [list(range(middle)), list(range(middle, len(values)))]
    parts = []
    reasons: dict[int, str] = {}
    for rows in groups:
        part, misfits = conform([values[row] for row in rows] if isinstance(values, list) else values[rows], slot)
        parts.append(part.alias(""))
        reasons |= {rows[row]: reason for row, reason in misfits.items()}
    return pl.concat(parts).gather(np.argsort(np.concatenate(groups))), reasons


def _misfit(values: Values, row: int, slot: Slot) -> str:
    try:
        shown = reprlib.repr(values[row])
    except (OverflowError, ValueError, PanicException):  # A time that Python cannot hold.
        shown = "the value"
    wanted = _CONVERSIONS[slot.type][2]
    if slot.array:
        wanted = f"a list of up to {_LONGEST_ARRAY:,} items, each {wanted}"
    return f"{shown} does not fit {slot.name} ({slot.type.name}{' array' * slot.array}), which takes {wanted}"


def _scalar(series: pl.Series, kind: VoltType) -> pl.Series:
    """Null in the place of what does not fit."""
    dtype, convert, _ = _CONVERSIONS[kind]
    if isinstance(series.dtype, pl.Categorical | pl.Enum):
        series = series.cast(pl.String)
    converted = convert(series) if series.null_count() < len(series) else None
    return pl.Series(dtype=dtype).clear(len(series)) if converted is None else converted


def _array(series: pl.Series, kind: VoltType) -> pl.Series:
    dtype = pl.List(_CONVERSIONS[kind][0])
    if series.dtype == pl.Binary and kind is VoltType.TINYINT:  # The catalog shows Java's byte[] like this.
        series = pl.Series([None if raw is None else np.frombuffer(raw, "i1").tolist() for raw in series])
    if isinstance(series.dtype, pl.Array):
        series = series.arr.to_list()
    if not isinstance(series.dtype, pl.List):
        return pl.Series(dtype=dtype).clear(len(series))
    lengths = series.list.len().fill_null(0).cast(pl.Int64)
    items = series.filter(lengths > 0).explode()
    conformed = _scalar(items, kind)
    ends = lengths.cum_sum()
    lost = np.concatenate([[0], np.cumsum((conformed.is_null() & items.is_not_null()).to_numpy())])
    whole = pl.Series(lost[ends.to_numpy()] == lost[(ends - lengths).to_numpy()])
    lists = pl.Series(pa.LargeListArray.from_arrays(np.concatenate([[0], ends.to_numpy()]), conformed.to_arrow()))
    return _where(lists, whole & series.is_not_null() & ((lengths <= _LONGEST_ARRAY) | (kind is VoltType.TINYINT)))


def _where(series: pl.Series, fits: pl.Series) -> pl.Series:
    return series if fits.all() else pl.select(pl.when(fits).then(series)).to_series()


def _exactly(series: pl.Series, dtype: Any) -> pl.Series:
    if series.dtype == dtype:
        return series
    cast = series.cast(dtype, strict=False)
    return _where(cast, (cast.cast(series.dtype, strict=False) == series).fill_null(False))


def _one_by_one(series: pl.Series, function: Callable[[Any], Any]) -> list[Any]:
    results, failures = each(function, series.to_list())
    failed, made = {failure.row for failure in failures}, iter(results)
    return [None if row in failed else next(made) for row in range(len(series))]


def _integers(series: pl.Series, width: int = 8) -> pl.Series | None:
    if series.dtype in (pl.String, pl.Boolean):
        series = series.cast(pl.Int64, strict=False)
    if not series.dtype.is_numeric():
        return None
    series = _exactly(series, pl.Int64)
    # The lowest value of each width means NULL.
    most = 2 ** (8 * width - 1) - 1
    lowest, highest = series.min(), series.max()
    if isinstance(lowest, int) and isinstance(highest, int) and (lowest < -most or highest > most):
        return _where(series, (series >= -most) & (series <= most))
    return series


def _floats(series: pl.Series) -> pl.Series | None:
    if series.dtype.is_integer():
        return _exactly(series, pl.Float64)
    if not series.dtype.is_numeric() and series.dtype != pl.String:
        return None
    series = series.cast(pl.Float64, strict=False)
    return _where(series, series > NULL_FLOAT)


def _decimals(series: pl.Series) -> pl.Series | None:
    if series.dtype == pl.String:
        too_fine = series.str.contains(r"\.\d{12}0*[1-9]|[eE]")
        return _where(series.cast(DECIMAL, strict=False), ~too_fine)
    if series.dtype.is_float():
        # A float's shortest text is the number that was meant. What arithmetic left in its last digits may go.
        floats = series.cast(pl.String).cast(pl.Float64)
        decimals = series.cast(pl.String).cast(DECIMAL, strict=False)
        return _where(decimals, (decimals.cast(pl.Float64) - floats).abs() <= floats.abs() * _FLOAT_NOISE)
    return _exactly(series, DECIMAL) if series.dtype.is_numeric() else None


def _texts(series: pl.Series) -> pl.Series | None:
    return series.cast(pl.String) if series.dtype in (pl.String, pl.Binary) or series.dtype.is_numeric() else None


def _timestamps(series: pl.Series) -> pl.Series | None:
    """Microseconds since 1970."""
    if series.dtype == pl.String:
        micros = _one_by_one(series, lambda text: _micros(datetime.fromisoformat(text)))
        return pl.Series(micros, dtype=pl.Int64)
    if series.dtype.is_integer():
        numbers = _integers(series)
        assert numbers is not None
        return _where(numbers, (numbers < _LIKELY_OTHER_UNIT[0]) | (numbers >= _LIKELY_OTHER_UNIT[1]))
    if isinstance(series.dtype, pl.Datetime):
        return _exactly(series, pl.Datetime("us", series.dtype.time_zone)).to_physical()
    return _exactly(series, pl.Datetime("us")).to_physical() if series.dtype == pl.Date else None


def _micros(moment: datetime) -> int:
    since = moment.replace(tzinfo=None) - datetime(1970, 1, 1)
    return (since - (moment.utcoffset() or since * 0)) // since.resolution


def _dates(series: pl.Series) -> pl.Series | None:
    """Year, month and day, packed as on the wire."""
    if series.dtype not in (pl.Date, pl.String):
        return None
    days = series.cast(pl.Date, strict=False)
    year, month, day = (part.cast(pl.Int64) for part in (days.dt.year(), days.dt.month(), days.dt.day()))
    return _where(year * 2**16 + month * 2**8 + day, (year >= 1) & (year <= 9999))


def _point(value: Any) -> bytes:
    longitude, latitude = voltdbclient.Geography.pointFromWKT(value) if isinstance(value, str) else value
    if not (abs(longitude) <= 180 and abs(latitude) <= 90):
        raise ValueError
    return struct.pack(">dd", longitude, latitude)


def _polygon(text: str) -> bytes:
    serializer = voltdbclient.FastSerializer()
    voltdbclient.Geography.geographyFromWKT(text).flatten(serializer)
    return bytes(serializer.getRawBytes())[4:]


def _integer_conversion(width: int) -> tuple[Any, Callable[[pl.Series], pl.Series | None], str]:
    return pl.Int64, lambda series: _integers(series, width), f"a whole number within ±{2 ** (8 * width - 1) - 1:,}"


_CONVERSIONS: dict[VoltType, tuple[Any, Callable[[pl.Series], pl.Series | None], str]] = {
    **{kind: _integer_conversion(width) for kind, width in INTEGER_BYTES.items()},
    VoltType.FLOAT: (pl.Float64, _floats, f"a number above {NULL_FLOAT} that a float holds exactly"),
    VoltType.DECIMAL: (DECIMAL, _decimals, "a number with up to 26 digits before the point and 12 after it"),
    VoltType.VARCHAR: (pl.String, _texts, "text, UTF-8 bytes or a number"),
    VoltType.VARBINARY: (pl.Binary, lambda series: series if series.dtype == pl.Binary else None, "bytes"),
    VoltType.TIMESTAMP: (
        pl.Int64,
        _timestamps,
        "a datetime in whole microseconds, ISO-8601 text, or microseconds since 1970 (not seconds or milliseconds)",
    ),
    VoltType.DATE: (pl.Int64, _dates, "a date"),
    VoltType.GEOGRAPHY_POINT: (
        pl.Binary,
        lambda series: pl.Series(_one_by_one(series, _point), dtype=pl.Binary),
        '(longitude, latitude) or text like "POINT (4.9 52.4)"',
    ),
    VoltType.GEOGRAPHY: (
        pl.Binary,
        lambda series: pl.Series(_one_by_one(series, _polygon), dtype=pl.Binary),
        'text like "POLYGON ((0 0, 1 0, 0 1, 0 0))"',
    ),
}


def inferred_slots(columns: Sequence[Values]) -> tuple[Slot, ...]:
    """Types for the parameters of a system procedure, which the catalog does not list."""
    return tuple(_inferred(f"parameter {number}", values) for number, values in enumerate(columns, start=1))


def _inferred(name: str, values: Values) -> Slot:
    try:
        dtype: Any = (values if isinstance(values, pl.Series) else to_series("", values)).dtype
    except (TypeError, OverflowError):
        return Slot(name, VoltType.VARCHAR)
    array = isinstance(dtype, pl.List)
    dtype = dtype.inner if array else dtype
    tests = {
        VoltType.BIGINT: dtype.is_integer() or dtype == pl.Boolean,
        VoltType.FLOAT: dtype.is_float(),
        VoltType.DECIMAL: dtype.is_decimal(),
        VoltType.TIMESTAMP: dtype.is_temporal(),
        VoltType.VARBINARY: dtype == pl.Binary,
    }
    return Slot(name, next((kind for kind, holds in tests.items() if holds), VoltType.VARCHAR), array)
