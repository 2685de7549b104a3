"""Reads many responses at once: each step moves a cursor in every one of them."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import voltdbclient
from numpy.typing import NDArray

from voltray.connectors.voltdb.encoding import binaries
from voltray.connectors.voltdb.types import INTEGER_BYTES, NULL_COORDINATE, NULL_FLOAT, VoltType
from voltray.core.chunk import Indices

HANDLE_AT, FLAGS_AT, STATUS_AT = 5, 13, 14
"""Places in a response, from the start of its length."""
_HAS_STATUS_TEXT, _HAS_EXCEPTION, _HAS_APP_TEXT = 32, 64, 128
_FEW = 16
_length = struct.Struct(">i").unpack_from

Buffer = bytes | bytearray


def numbers(data: Buffer, places: Indices, dtype: str) -> NDArray[Any]:
    """The number at each place, in the machine's byte order."""
    kind = np.dtype(dtype)
    found = np.ndarray(max(0, len(data) - kind.itemsize + 1), kind, data, 0, (1,))[places]
    return found.astype(kind.newbyteorder("="))


def whole_messages(data: Buffer, start: int, end: int) -> tuple[Indices, int]:
    """Where each complete length-prefixed item between `start` and `end` begins, and where the last one ends."""
    if end - start >= 4 * _FEW:
        size = _length(data, start)[0] + 4
        alike = np.arange(start, end - size + 1, max(size, 4))
        if len(alike) > _FEW and (numbers(data, alike, ">i4") == size - 4).all():
            rest, stop = whole_messages(data, start + len(alike) * size, end)
            return np.concatenate([alike, rest]), stop
    starts = []
    while start + 4 <= end and start + 4 <= (after := start + 4 + _length(data, start)[0]) <= end:
        starts.append(start)
        start = after
    return np.array(starts, np.int64), start


def status_text(data: Buffer, start: int) -> str:
    if not data[start + FLAGS_AT] & _HAS_STATUS_TEXT:
        return ""
    text = start + STATUS_AT + 5
    return data[text : text + _length(data, text - 4)[0]].decode(errors="replace")


class Table(NamedTuple):
    """The tables at one place in many responses, where those have the same columns, end to end."""

    place: int
    frame: pl.DataFrame
    calls: Indices
    """The calls that returned such a table, in order."""
    counts: Indices
    """How many rows each of them did."""


class Results(NamedTuple):
    tables: list[Table]
    """By place."""
    app_statuses: pl.Series
    app_status_strings: pl.Series


def results(data: Buffer, starts: Indices, calls: Indices) -> Results:
    """Decode the responses at `starts`, which answer `calls`."""
    flags = numbers(data, starts + FLAGS_AT, "u1")
    cursor = _past_optional(data, starts + STATUS_AT + 1, flags & _HAS_STATUS_TEXT)
    app_statuses, cursor = _column(data, cursor, VoltType.TINYINT)
    with_text = np.flatnonzero(flags & _HAS_APP_TEXT)
    app_texts = pl.Series(dtype=pl.String).clear(len(starts))
    if len(with_text):
        app_texts = app_texts.scatter(with_text, _column(data, cursor[with_text], VoltType.VARCHAR)[0])
    cursor = _past_optional(data, _past_optional(data, cursor, flags & _HAS_APP_TEXT) + 4, flags & _HAS_EXCEPTION)
    counts = numbers(data, cursor, ">i2")
    cursor = cursor + 2
    tables = []
    for place in range(counts.max(initial=0)):
        more = counts > place
        cursor, counts, calls = cursor[more], counts[more], calls[more]
        headers = _slices(data, cursor + 9, numbers(data, cursor + 4, ">i4") - 1).dictionary_encode()
        for number, header in enumerate(headers.dictionary.to_pylist()):
            alike = headers.indices.to_numpy() == number
            frame, heights = _tables(data, cursor[alike] + 9 + len(header), header)
            tables.append(Table(place, frame, calls[alike], heights))
        cursor = cursor + 4 + numbers(data, cursor, ">i4")
    return Results(tables, app_statuses, app_texts)


def _past_optional(data: Buffer, cursor: Indices, flags: NDArray[Any]) -> Indices:
    present = np.flatnonzero(flags)
    cursor[present] += 4 + np.maximum(numbers(data, cursor[present], ">i4"), 0)
    return cursor


def _tables(data: Buffer, cursor: Indices, header: bytes) -> tuple[pl.DataFrame, Indices]:
    heights = numbers(data, cursor, ">i4").astype(np.int64)
    rows = np.repeat(cursor + 4, heights)
    firsts = np.cumsum(heights) - heights
    for first, height in zip(firsts[heights > 1].tolist(), heights[heights > 1].tolist(), strict=True):
        at = int(rows[first])
        rows[first + 1 : first + height] = [at := at + 4 + _length(data, at)[0] for _ in range(height - 1)]
    (width,) = struct.unpack_from(">h", header)
    name_starts, _ = whole_messages(header, 2 + width, len(header))
    columns: dict[str, pl.Series] = {}
    rows += 4
    for code, at in zip(header[2 : 2 + width], name_starts.tolist(), strict=True):
        name = header[at + 4 : at + 4 + _length(header, at)[0]].decode()
        while name in columns:  # A join may return one name twice.
            name += "_"
        columns[name], rows = _column(data, rows, VoltType(code))
    return pl.DataFrame(columns), heights


def _slices(data: Buffer, starts: Indices, lengths: NDArray[Any], null: NDArray[np.bool_] | None = None) -> pa.Array:
    # Seen as one array, the buffer alternates between what we want and what lies between.
    order = np.argsort(starts, kind="stable")
    bounds = np.zeros(2 * len(starts) + 1, np.int64)
    bounds[1::2], bounds[2::2] = starts[order], (starts + lengths)[order]
    wanted = np.empty(len(starts), np.int64)
    wanted[order] = np.arange(1, len(bounds), 2)
    return binaries(bounds, data).take(pa.array(wanted, mask=null))


def _series(values: NDArray[Any], null: NDArray[np.bool_]) -> pl.Series:
    return pl.Series(pa.array(values, mask=null)) if null.any() else pl.Series(values)


def _column(data: Buffer, cursor: Indices, kind: VoltType) -> tuple[pl.Series, Indices]:
    if kind in INTEGER_BYTES or kind in (VoltType.TIMESTAMP, VoltType.DATE):
        width = INTEGER_BYTES.get(kind, 4 if kind is VoltType.DATE else 8)
        values = numbers(data, cursor, f">i{width}").astype(np.int64)
        series = _series(values, values == -(2 ** (8 * width - 1)))
        if kind is VoltType.DATE:
            packed = pl.lit(series)
            series = pl.select(pl.date(packed // 2**16, packed // 2**8 % 2**8, packed % 2**8)).to_series()
        return series.cast(pl.Datetime("us", "UTC")) if kind is VoltType.TIMESTAMP else series, cursor + width
    if kind is VoltType.FLOAT:
        floats = numbers(data, cursor, ">f8")
        return _series(floats, floats <= NULL_FLOAT), cursor + 8
    if kind is VoltType.DECIMAL:
        high, low = numbers(data, cursor, ">i8"), numbers(data, cursor + 8, ">i8")
        valid, halves = np.packbits(high != -(2**63), bitorder="little"), np.column_stack([low, high])
        decimals = pa.Array.from_buffers(pa.decimal128(38, 12), len(cursor), [*map(pa.py_buffer, (valid, halves))])
        return pl.Series(decimals), cursor + 16
    if kind is VoltType.GEOGRAPHY_POINT:
        pairs = np.column_stack([numbers(data, cursor, ">f8"), numbers(data, cursor + 8, ">f8")])
        null = pa.array(pairs[:, 0] == NULL_COORDINATE)
        return pl.Series(pa.FixedSizeListArray.from_arrays(pa.array(pairs.ravel()), 2, mask=null)), cursor + 16
    lengths = numbers(data, cursor, ">i4")
    sizes = np.maximum(lengths, 0)
    series = pl.Series(_slices(data, cursor + 4, sizes, lengths < 0))
    if kind is VoltType.GEOGRAPHY:
        series = pl.Series([raw and _polygon_text(raw) for raw in series], dtype=pl.String)
    return series.cast(pl.String) if kind is VoltType.VARCHAR else series, cursor + 4 + sizes


def _polygon_text(raw: bytes) -> str:
    serializer = voltdbclient.FastSerializer()
    serializer.read_buffer.set(struct.pack(">i", len(raw)) + raw)
    return str(serializer.readGeography())
