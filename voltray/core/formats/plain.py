"""Bytes and text, and the encoding that a sink uses when it is given no format."""

from __future__ import annotations

from typing import Any

import polars as pl

from voltray.core.batch import Batch
from voltray.core.context import Context
from voltray.core.formats.contract import Decode, Encode, Format, chosen
from voltray.core.formats.json import encode_json, encode_json_value
from voltray.core.isolate import each


class BytesFormat(Format):
    """Messages as they are."""

    def decoder(self, schema: pl.Schema | None, context: Context) -> Decode:
        return lambda messages: (messages, [])

    def encoder(self, context: Context) -> Encode:
        return _encode_plain


class TextFormat(Format):
    """Messages as UTF-8 text."""

    def decoder(self, schema: pl.Schema | None, context: Context) -> Decode:
        return lambda messages: each(bytes.decode, messages)

    def encoder(self, context: Context) -> Encode:
        return _encode_plain


def _encode_plain(batch: Batch) -> list[bytes] | pl.Series:
    if batch.columnar:
        frame = batch.frame()
        if frame.width != 1 or frame.dtypes[0] not in (pl.String, pl.Binary) or frame.to_series().has_nulls():
            raise TypeError('this format needs one text or binary column, with no nulls; for more, use format="json"')
        return frame.to_series().cast(pl.Binary)
    if odd := set(map(type, batch.rows())) - {str, bytes, bytearray}:
        raise TypeError(f'this format needs text or bytes, not {odd.pop().__name__}; for others, use format="json"')
    return _encode_naturally(batch)


def to_bytes(value: Any) -> bytes:
    """Bytes as they are, text as UTF-8, and anything else as JSON."""
    if isinstance(value, str):
        return value.encode()
    return bytes(value) if isinstance(value, bytes | bytearray) else encode_json_value(value)


def _encode_naturally(batch: Batch) -> list[bytes] | pl.Series:
    if batch.columnar:
        return encode_json(batch)
    rows = batch.rows()
    kinds = set(map(type, rows))
    if kinds == {bytes}:
        return rows
    return list(map(str.encode if kinds == {str} else encode_json_value if kinds == {dict} else to_bytes, rows))


def encoder_for(choice: Format | str | None, context: Context) -> Encode:
    """The encoder of a sink's `format` option. With none, each record is encoded by `to_bytes`."""
    return _encode_naturally if choice is None else chosen(choice).encoder(context)


def as_list(messages: list[bytes] | pl.Series) -> list[bytes]:
    return messages if isinstance(messages, list) else messages.to_list()
