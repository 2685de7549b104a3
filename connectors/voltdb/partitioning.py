"""Finds the partition of every key of a batch at once, as the server will."""

from __future__ import annotations

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from voltray.connectors.voltdb.decoding import numbers
from voltray.connectors.voltdb.encoding import as_binaries, binaries, contents
from voltray.core.chunk import Indices

Words = NDArray[np.uint64]
_C1, _C2 = np.uint64(0x87C37B91114253D5), np.uint64(0x4CF5AD432745937F)
_LOW_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)


def key_bytes(keys: pl.Series) -> pa.Array:
    """What the server hashes: an integer of any width as eight little-endian bytes, and text as UTF-8."""
    if keys.dtype != pl.Int64:
        return as_binaries(keys)
    return binaries(np.arange(len(keys) + 1) * 8, keys.fill_null(0).to_numpy().astype("<i8"))


class Ring:
    """The consistent-hash ring that `@Statistics TOPO` describes."""

    def __init__(self, configuration: bytes) -> None:
        pairs = np.frombuffer(configuration, ">i4", offset=4).astype(np.int64)
        self._tokens, self._partitions = pairs[::2].copy(), pairs[1::2].copy()

    def partitions(self, keys: pl.Series) -> Indices:
        found = self._partitions[np.searchsorted(self._tokens, _tokens(key_bytes(keys)), "right") - 1]
        return np.where(keys.is_null().to_numpy(), 0, found) if keys.null_count() else found


def _rotated(words: Words, bits: int) -> Words:
    return (words << np.uint64(bits)) | (words >> np.uint64(64 - bits))


def _avalanche(words: Words) -> Words:
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        words = (words ^ (words >> np.uint64(33))) * np.uint64(factor)
    return words ^ (words >> np.uint64(33))


def _tokens(keys: pa.Array) -> Indices:
    """The upper 32 bits, signed, of the first half of MurmurHash3 x64-128 with seed 0."""
    offsets, unpadded = contents(keys)
    data = b"".join([unpadded, bytes(16)])
    lengths = np.diff(offsets)

    def lanes(places: Indices, available: Indices) -> tuple[Words, Words]:
        low = numbers(data, places, "<u8") & _LOW_BYTES[np.minimum(available, 8)]
        high = numbers(data, places + 8, "<u8") & _LOW_BYTES[np.clip(available - 8, 0, 8)]
        return _rotated(low * _C1, 31) * _C2, _rotated(high * _C2, 33) * _C1

    first, second = np.zeros((2, len(lengths)), np.uint64)
    long = np.arange(len(lengths))
    for done in range(0, lengths.max(initial=0) - 15, 16):
        long = long[lengths[long] >= done + 16]
        low, high = lanes(offsets[long] + done, lengths[long] - done)
        first[long] = (_rotated(first[long] ^ low, 27) + second[long]) * np.uint64(5) + np.uint64(0x52DCE729)
        second[long] = (_rotated(second[long] ^ high, 31) + first[long]) * np.uint64(5) + np.uint64(0x38495AB5)
    tails = lengths & 15
    low, high = lanes(offsets[1:] - tails, tails)
    first, second = first ^ low ^ lengths.astype(np.uint64), second ^ high ^ lengths.astype(np.uint64)
    first += second
    return (_avalanche(first) + _avalanche(second + first)).view(np.int64) >> 32
