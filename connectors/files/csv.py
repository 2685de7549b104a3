"""The CSV format's options."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Literal

import polars as pl
from pydantic import AliasChoices, Field

from voltray.connectors.files.csv_reading import RowDecoder, read_table
from voltray.connectors.files.csv_writing import RowEncoder
from voltray.connectors.files.dialect import Dialect
from voltray.connectors.files.lines import Block
from voltray.connectors.files.spellings import Column
from voltray.core.context import Context
from voltray.core.errors import ConfigError
from voltray.core.formats.contract import Decode, Encode, Format
from voltray.core.values import Names

_Character = Annotated[str, Field(pattern=r"^[\x01-\x09\x0b\x0c\x0e-\x7f]$")]


class CsvFormat(Format):
    """Rows of cells: a table with a header in a file or on standard input, and one row in a message.

    In a file, the separator, the header's place and the spelling of numbers and dates are found out, and without a
    schema so are the types. Where a file can be read in two ways, it is refused with the option that would settle it.
    """

    extension = ".csv"

    separator: _Character | None = Field(
        default=None,
        validation_alias=AliasChoices("separator", "delimiter"),
        description="Found out when reading a file; otherwise a comma.",
    )
    quote: _Character = Field(default='"', description="Encloses a cell. Inside one, it is doubled.")
    header: bool | None = Field(
        default=None, description="Whether a file has a header. By default it must, and must not look like data."
    )
    columns: Names | None = Field(
        default=None,
        description="When reading, names in the place of the header's. When writing, the fields to write; by default "
        "those of the first record.",
    )
    skip_lines: int | None = Field(default=None, ge=0, description="The lines above the header. By default found out.")
    decimal: Literal[".", ","] | None = Field(default=None, description="The decimal mark. By default found out.")
    day_first: bool | None = Field(default=None, description="Whether 01/02/2024 is in February. By default found out.")
    escape_formulas: bool = Field(
        default=True, description="Write ' before a text that a spreadsheet would run, and take it off when reading."
    )

    def takes_schema(self) -> bool:
        return True

    def blocks(self, lines: Iterator[Block], schema: pl.Schema | None, longest: int) -> Iterator[Block]:
        _require_flat(schema)
        return read_table(self, lines, schema, longest)

    def decoder(self, schema: pl.Schema | None, context: Context) -> Decode:
        _require_flat(schema)
        names = list(self.columns or schema or ())
        if not names or not set(schema or ()) <= set(names):
            raise ConfigError("CSV messages have no header, so give a schema, or columns that name all its fields")
        types = schema or dict.fromkeys(names, pl.String())
        return RowDecoder(
            Dialect(self.separator or ",", self.quote),
            len(names),
            len(names),
            {name: names.index(name) for name in types},
            self.escape_formulas,
            columns=[Column(name, dtype, self.decimal or ".", self.day_first) for name, dtype in types.items()],
        )

    def encoder(self, context: Context) -> Encode:
        return RowEncoder(self).messages


def _require_flat(schema: pl.Schema | None) -> None:
    for name, dtype in (schema or {}).items():
        if dtype.is_nested() or dtype in (pl.Binary, pl.Duration):
            raise ConfigError(f'CSV cannot be read as {dtype}; read "{name}" as text, and convert it in a stage')
