"""Lays out whole batches in VoltDB's wire format, with no Python work for each record."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from voltray.connectors.voltdb.types import INTEGER_BYTES, NULL_COORDINATE, NULL_FLOAT, Slot, VoltType
from voltray.core.chunk import Indices

Segment: TypeAlias = bytes | NDArray[Any] | pa.Array
"""A stretch of every row: the same bytes, a big-endian number for each, or a binary of any length for each."""

_ARRAY = struct.pack("b", -99)
_TABLE = bytes([21])
_NULL_POINT = struct.pack(">dd", NULL_COORDINATE, NULL_COORDINATE)
_NOTHING = pa.scalar(b"", pa.large_binary())


def binaries(offsets: Indices, data: Any) -> pa.Array:
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def contents(array: pa.Array) -> tuple[Indices, memoryview]:
    """Where each item of a binary array begins, with the end of the last; and the bytes that those refer to."""
    _, offsets, data = array.buffers()
    return np.frombuffer(offsets, np.int64, len(array) + 1, array.offset * 8), memoryview(data or b"").cast("B")


def as_binaries(series: pl.Series, null: bytes = b"") -> pa.Array:
    series = series.cast(pl.Binary)
    return (series.fill_null(null) if series.null_count() else series).to_arrow().cast(pa.large_binary())


def _segments(series: pl.Series, kind: VoltType) -> list[Segment]:
    """Of values that `conform` has passed."""
    if kind is VoltType.FLOAT:
        return [series.fill_null(NULL_FLOAT).to_numpy().astype(">f8")]
    if kind is VoltType.DECIMAL:
        numbers = series.to_arrow()
        halves = np.frombuffer(numbers.buffers()[1], "<i8", 2 * len(numbers), 16 * numbers.offset)
        null = series.is_null().to_numpy()
        return [np.where(null, -(2**63), halves[1::2]).astype(">i8"), np.where(null, 0, halves[::2]).astype(">i8")]
    if kind is VoltType.GEOGRAPHY_POINT:
        return [as_binaries(series, _NULL_POINT)]
    if series.dtype == pl.Int64:
        width = INTEGER_BYTES.get(kind, 4 if kind is VoltType.DATE else 8)
        return [series.fill_null(-(2 ** (8 * width - 1))).to_numpy().astype(f">i{width}")]
    data = as_binaries(series)
    lengths = np.diff(contents(data)[0])
    return [
        (np.where(series.is_null().to_numpy(), -1, lengths) if series.null_count() else lengths).astype(">i4"),
        data,
    ]


def _parameter(series: pl.Series, slot: Slot) -> list[Segment]:
    if not slot.array:
        return [bytes([slot.type]), *_segments(series, slot.type)]
    lengths = series.list.len().fill_null(0).to_numpy().astype(np.int64)
    items = series.filter(lengths > 0).explode()
    offsets, data = contents(_joined(_segments(items, slot.type), len(items)))
    count = lengths.astype(">i4" if slot.type is VoltType.TINYINT else ">i2")
    return [_ARRAY + bytes([slot.type]), count, binaries(offsets[np.concatenate([[0], np.cumsum(lengths)])], data)]


def _joined(segments: Sequence[Segment], height: int) -> pa.Array:
    if not height:
        return binaries(np.zeros(1, np.int64), b"")
    arrays: list[pa.Array] = []
    for varying, group in groupby(segments, lambda segment: isinstance(segment, pa.Array)):
        run = list(group)
        arrays += run if varying else [_fixed_width(run, height)]
    return arrays[0] if len(arrays) == 1 else pc.binary_join_element_wise(*arrays, _NOTHING)


def _fixed_width(segments: list[Any], height: int) -> pa.Array:
    template = b"".join(each if isinstance(each, bytes) else bytes(each.itemsize) for each in segments)
    data = bytearray(template) * height
    place = 0
    for segment in segments:
        if not isinstance(segment, bytes):
            np.ndarray(height, segment.dtype, data, place, (len(template),))[:] = segment
        place += len(segment) if isinstance(segment, bytes) else segment.itemsize
    return binaries(np.arange(height + 1) * len(template), data)


def _with_lengths(segments: Sequence[Segment], height: int) -> pa.Array:
    lengths = np.zeros(height, np.int64)
    for segment in segments:
        if isinstance(segment, pa.Array):
            lengths += np.diff(contents(segment)[0])
        else:
            lengths += len(segment) if isinstance(segment, bytes) else segment.itemsize
    return _joined([lengths.astype(">i4"), *segments], height)


def _text(text: str) -> bytes:
    return struct.pack(">i", len(text.encode())) + text.encode()


def _invocations(procedure: str, handles: Indices, count: int, parameters: Sequence[Segment]) -> pa.Array:
    head: list[Segment] = [b"\0" + _text(procedure), handles.astype(">i8"), struct.pack(">h", count)]
    return _with_lengths([*head, *parameters], len(handles))


def calls(procedure: str, slots: Sequence[Slot], columns: Sequence[pl.Series], handles: Indices) -> pa.Array:
    """One message for each row. Its response will carry its handle."""
    parameters = [segment for pair in zip(columns, slots, strict=True) for segment in _parameter(*pair)]
    return _invocations(procedure, handles, len(slots), parameters)


def table_rows(slots: Sequence[Slot], columns: Sequence[pl.Series]) -> pa.Array:
    pairs = zip(columns, slots, strict=True)
    return _with_lengths([part for series, slot in pairs for part in _segments(series, slot.type)], len(columns[0]))


def loads(
    table: str, slots: Sequence[Slot], rows: pa.Array, cuts: Indices, keys: pa.Array | None, upsert: bool
) -> pa.Array:
    """A message for the rows between each two `cuts`, with handles from 0. Its key chooses its partition."""
    offsets, data = contents(rows)
    body = binaries(offsets[cuts], data)
    sizes = np.diff(offsets[cuts])
    header = struct.pack(">bh", 0, len(slots)) + bytes(slot.type for slot in slots)
    header += b"".join(_text(slot.name) for slot in slots)
    parameters: list[Segment] = [
        bytes([VoltType.VARCHAR]) + _text(table) + bytes([VoltType.TINYINT, upsert]) + _TABLE,
        (sizes + len(header) + 8).astype(">i4"),
        struct.pack(">i", len(header)) + header,
        np.diff(cuts).astype(">i4"),
        body,
    ]
    if keys is None:
        return _invocations("@LoadMultipartitionTable", np.arange(len(body)), 3, parameters)
    key: list[Segment] = [bytes([VoltType.VARBINARY]), np.diff(contents(keys)[0]).astype(">i4"), keys]
    return _invocations("@LoadSinglepartitionTable", np.arange(len(body)), 4, [*key, *parameters])
