"""The contract of a format, and the options through which connectors use one."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import polars as pl
from pydantic import Field, PlainValidator, ValidationInfo, WithJsonSchema, model_validator

from voltray.core import registry
from voltray.core.batch import Batch, Data, Rejection, Result
from voltray.core.chunk import Chunk
from voltray.core.context import Context
from voltray.core.errors import ConfigError
from voltray.core.formats.schema import Schema
from voltray.core.options import Options
from voltray.core.sources import TOMBSTONES, Decoder, Source

Decode = Callable[[list[bytes]], tuple[Data, list[Rejection]]]
"""Gives the records of the good messages, in order, and a rejection for each of the others."""
Encode = Callable[[Batch], list[bytes] | pl.Series]
"""Gives one message for each record, as bytes or a binary column. Raises if any record is bad."""


class Format(Options):
    role = "format"

    fits_lines: ClassVar[bool] = True
    """False if a line break cannot mark the end of its messages, because they may hold any bytes."""
    extension: ClassVar[str] = ".txt"
    """How the name of a file in this format ends."""

    def in_topic(self, topic: str | None, part: Literal["key", "value"], registry_url: str | None) -> Format:
        """This format, with defaults from the Kafka connector that uses it. `topic` is `None` on a source."""
        return self

    def takes_schema(self) -> bool:
        return False

    @abstractmethod
    def decoder(self, schema: pl.Schema | None, context: Context) -> Decode: ...

    @abstractmethod
    def encoder(self, context: Context) -> Encode: ...


def _to_format(value: Any, info: ValidationInfo) -> Format:
    if isinstance(value, Format):
        return value.validated(context=info.context)
    if isinstance(value, str):
        value = {value: {}}
    if not isinstance(value, Mapping) or len(value) != 1:
        raise ValueError("a format is a name, or a mapping from one name to its options")
    ((name, settings),) = value.items()
    try:
        chosen: Format = registry.load("format", name.lower()).model_validate(settings or {}, context=info.context)
    except ConfigError as error:
        raise ValueError(str(error)) from None
    return chosen


FormatChoice = Annotated[Format | str, PlainValidator(_to_format), WithJsonSchema({"type": ["string", "object"]})]
"""A format or its name. Read it with `chosen`."""


def chosen(choice: Format | str) -> Format:
    assert isinstance(choice, Format), "options are validated before they are used"
    return choice


class MessageSource(Source):
    """A source whose chunks hold bytes, with `None` for a tombstone."""

    format: FormatChoice | None = Field(
        default=None, description="How to decode values. Without it, bytes in a Record."
    )
    schema: Schema | None = Field(default=None, description="The fields and their types.")  # type: ignore[assignment]
    envelope: bool = Field(default=False, description="Give stages a Record even though there is a format.")
    key_format: FormatChoice | None = Field(default=None, description="How to decode the keys of Records.")

    @model_validator(mode="after")
    def _schema_needs_format(self) -> MessageSource:
        if self.schema is not None and not (self.format and chosen(self.format).takes_schema()):
            raise ValueError('a schema needs a format with fields, such as format="json"')
        return self

    def decoder(self, context: Context) -> Decoder:
        return _MessageDecoder(self, context)


class _MessageDecoder(Decoder):
    def __init__(self, source: MessageSource, context: Context) -> None:
        self._decode = chosen(source.format).decoder(source.schema, context) if source.format else None
        self._decode_keys = chosen(source.key_format).decoder(None, context) if source.key_format else None
        self._envelope = source.envelope or source.format is None

    def decode(self, chunk: Chunk) -> Result:
        batch = Batch(chunk.values, chunk)
        result = Result()
        if self._envelope:
            batch = Batch(chunk.envelopes(None, batch.rows()), chunk)
            for part, decode in (("value", self._decode), ("key", self._decode_keys)):
                if decode:
                    batch = _decode_in_place(batch, part, decode, result)
            result.add(batch)
            return result
        assert self._decode
        messages = batch.rows()
        if not all(messages) and (tombstones := [row for row, value in enumerate(messages) if value is None]):
            rows = np.array(tombstones)
            result.diverted.append((TOMBSTONES, Batch(chunk.envelopes(rows, [None] * len(rows)), chunk, rows)))
            batch = batch.without(tombstones)
        result.add(decoded(batch, self._decode))
        return result


def decoded(batch: Batch, decode: Decode) -> Result:
    """The records of a batch of messages, each of which still knows its place in the chunk."""
    result = Result()
    if len(batch):
        data, rejections = decode(batch.rows())
        index = batch.without([rejection.row for rejection in rejections]).index
        result.add(Result([Batch(data, batch.chunk, index)], [(batch, rejections)]))
    return result


def _decode_in_place(batch: Batch, part: str, decode: Decode, result: Result) -> Batch:
    records = batch.rows()
    present = [row for row, record in enumerate(records) if getattr(record, part) is not None]
    data, rejections = decode([getattr(records[row], part) for row in present])
    rejections = [Rejection(present[row], error) for row, error in rejections]
    bad = {rejection.row for rejection in rejections}
    for row, value in zip((row for row in present if row not in bad), Batch(data, batch.chunk).rows(), strict=True):
        if value is None and part == "value":
            rejections.append(Rejection(row, "the value is null, which in a Record would pass for a tombstone"))
        setattr(records[row], part, value)
    rejections.sort(key=lambda rejection: rejection.row)
    result.add(Result(rejected=[(batch, rejections)]))
    return batch.without([rejection.row for rejection in rejections])
