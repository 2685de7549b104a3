"""What the file and standard-input sources share: their options, chunks and decoder."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import Field, model_validator

from voltray.connectors.files.csv import CsvFormat
from voltray.connectors.files.lines import NOT_UTF8, Block, Unreadable, as_utf8, split_lines
from voltray.connectors.files.parquet import MAGIC, ParquetFormat
from voltray.connectors.files.values import Size
from voltray.core.batch import Batch, Rejection, Result
from voltray.core.chunk import Chunk, Indices, Rows
from voltray.core.context import Context
from voltray.core.errors import VoltrayError
from voltray.core.formats.contract import FormatChoice, chosen, decoded
from voltray.core.formats.json import JsonFormat
from voltray.core.formats.plain import BytesFormat, TextFormat
from voltray.core.formats.schema import Schema
from voltray.core.sources import Decoder, Source

FIRST_LINE = 1


class LineSource(Source):
    format: FormatChoice = Field(default="lines", description='"lines", "json" (a value on each line), "csv"...')
    schema: Schema | None = Field(default=None, description="The fields and their types.")  # type: ignore[assignment]
    encoding: str | None = Field(
        default=None, description='Such as "cp1252". UTF-8, UTF-16 and UTF-32 need not be named.'
    )
    max_line_size: Size = Field(default="16MiB", description="A longer line, or CSV row, is a bad record.")

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        format = chosen(self.format)
        if self.schema is not None and not format.takes_schema():
            raise ValueError('a schema needs a format with fields, such as format="json" or format="csv"')
        if not format.fits_lines and not isinstance(format, ParquetFormat):
            raise ValueError(f"the format {format.kind()} is for messages, and cannot be read from lines")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f'there is no encoding "{self.encoding}"') from None
        return self

    def blocks(self, pieces: Iterable[bytes]) -> Iterator[Block]:
        """The records in a stream of bytes. Raises `Unreadable`."""
        format, longest = chosen(self.format), int(self.max_line_size)
        if not isinstance(format, BytesFormat):
            pieces = as_utf8(pieces, self.encoding)
        blocks = split_lines(pieces, longest)
        if isinstance(format, BytesFormat):
            return blocks
        blocks = _not_another_kind(blocks, json=isinstance(format, JsonFormat))
        if isinstance(format, CsvFormat):
            return format.blocks(blocks, self.schema, longest)
        return blocks if isinstance(format, TextFormat) else map(Block.without_blanks, blocks)

    def decoder(self, context: Context) -> Decoder:
        return _BlockDecoder(self, context)


def _not_another_kind(blocks: Iterator[Block], json: bool) -> Iterator[Block]:
    """One message for a file of the wrong kind serves better than a bad record for each of its lines."""
    for block in blocks:
        if len(block):
            first = block.values[0]
            if first.startswith(MAGIC + b"\x15"):
                raise Unreadable('it is a Parquet file: give format="parquet"')
            if first.startswith(b"PK\x03\x04"):
                raise Unreadable("it is a workbook or a ZIP archive: save it as CSV, or unpack it")
            if json and first.strip() in (b"[", b"{", b"[{"):
                raise Unreadable("it is one JSON document, and this format needs a value on each line (JSON Lines)")
        yield block
        if len(block):
            break
    yield from blocks


@dataclass
class BlockChunk(Chunk):
    block: Block = field(default_factory=Block)

    def positions(self, rows: Rows) -> Indices:
        return self.block.numbers if rows is None else self.block.numbers[rows]

    def original(self, row: int) -> Any:
        """Text where it is text, so that a dead letter in JSON can be read."""
        value = super().original(row)
        try:
            return value.decode() if isinstance(value, bytes) else value
        except UnicodeDecodeError:
            return value


class Cursor:
    """Hands out one input's blocks in chunks of the sizes asked for."""

    def __init__(self, name: str, identity: str, blocks: Iterator[Block], start: int) -> None:
        self.ended = False
        self._name = name
        self._identity = identity
        self._blocks = blocks
        self.position = start
        self._rest = Block()

    def read(self, limit: int) -> list[Chunk]:
        """At most one block, which bounds the bytes. Nothing while skipping, so that a stop request is heard."""
        if not len(self._rest):
            try:
                block = next(self._blocks, None)
            except Unreadable as error:
                raise VoltrayError(f"cannot read {self._name}: {error}") from None
            self.ended = block is None
            self._rest = (block or Block()).starting_at(self.position)
            if not len(self._rest):
                return []
        # Cutting off a small remainder would cost a round of its own.
        size = len(self._rest) if len(self._rest) <= limit * 3 // 2 else limit
        block, self._rest = (self._rest, Block()) if size == len(self._rest) else (self._rest[:size], self._rest[size:])
        self.position = int(block.numbers[-1]) + 1
        return [BlockChunk(self._name, block.values, self.position, self._identity, block)]


class _BlockDecoder(Decoder):
    def __init__(self, source: LineSource, context: Context) -> None:
        format = chosen(source.format)
        self._decode = None if isinstance(format, CsvFormat | ParquetFormat) else format.decoder(source.schema, context)

    def decode(self, chunk: Chunk) -> Result:
        assert isinstance(chunk, BlockChunk)
        batch, block = Batch(chunk.values, chunk), chunk.block
        if block.problem:
            return Result(rejected=[(batch, [Rejection(row, block.problem) for row in range(len(block))])])
        if not (decode := block.decode or self._decode):
            return Result([batch])
        result = decoded(batch, decode)
        result.rejected = [(bad, list(map(_with_advice, rejections))) for bad, rejections in result.rejected]
        return result


def _with_advice(rejection: Rejection) -> Rejection:
    return rejection._replace(error=NOT_UTF8) if isinstance(rejection.error, UnicodeDecodeError) else rejection
