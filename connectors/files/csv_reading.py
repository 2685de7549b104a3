"""Turns CSV rows into typed columns."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv

from voltray.connectors.files.csv_writing import ESCAPED_FORMULA
from voltray.connectors.files.dialect import Dialect, find_dialect, find_header, sniff
from voltray.connectors.files.lines import NOT_UTF8, Block, Unreadable
from voltray.connectors.files.spellings import Column, choose_columns
from voltray.core.batch import Data, Rejection
from voltray.core.context import log
from voltray.core.errors import suggestion
from voltray.core.isolate import each

if TYPE_CHECKING:
    from voltray.connectors.files.csv import CsvFormat

SAMPLE_LINES = 20_000
_SAMPLE_BYTES = 3 * 2**20
_SAMPLE_SECONDS = 1.0
_LAYOUT_LINES = 200
_LAYOUT_BYTES = 2**18
_FIGURE = re.compile(r"[+\-(.]?\d")
_EXCEL_HINT = re.compile(rb'"?sep=(.)"?')


@dataclass
class RowDecoder:
    dialect: Dialect
    width: int
    """How many cells a row usually has."""
    named: int
    """How many a row must have. Any further ones must be empty."""
    places: dict[str, int]
    """Which cell each column is."""
    unescape: bool
    padded: bool = False
    """Spaces stand round the separators."""
    columns: list[Column] = field(default_factory=list)

    def __call__(self, rows: list[bytes]) -> tuple[Data, list[Rejection]]:
        texts, rejections = self.texts(rows)
        values = []
        misfits: dict[int, str] = {}
        for column, cells in zip(self.columns, texts, strict=True):
            cells = cells.alias("")  # Polars takes some names for patterns.
            if column.dtype == pl.String and self.unescape and cells.str.starts_with("'").any():
                cells = cells.str.replace(ESCAPED_FORMULA, "$1")
            read, bad = column.read(cells)
            values.append(read)
            misfits = {row: column.complaint(cells[row]) for row in bad} | misfits
        frame = pl.DataFrame(values)
        if misfits:
            origins = np.delete(np.arange(len(rows)), [row for row, _ in rejections]).tolist()
            rejections += [Rejection(origins[row], problem) for row, problem in misfits.items()]
            frame = frame[np.delete(np.arange(len(frame)), list(misfits))]
        return frame, sorted(rejections, key=lambda rejection: rejection.row)

    def texts(self, rows: list[bytes]) -> tuple[pl.DataFrame, list[Rejection]]:
        """The wanted cells, with null for an empty one."""
        rejections: list[Rejection] = []
        if (frame := self._all_at_once(rows)) is None:
            table, rejections = each(self._cells, rows)
            cells = {name: [row[place] or None for row in table] for name, place in self.places.items()}
            frame = pl.DataFrame(cells, dict.fromkeys(cells, pl.String))
        if self.padded:
            frame = frame.select(pl.all().str.strip_chars(" ").replace("", None))
        return frame, rejections

    def _all_at_once(self, rows: list[bytes]) -> pl.DataFrame | None:
        """`None` if any row is out of the ordinary."""
        text = b"\n".join(rows) + b"\n"
        quoted = self.dialect.quote.encode() in text
        if b"\r" in text or (quoted and not self.dialect.strictly_quoted(rows).all()):
            return None
        names = list(map(str, range(self.width)))
        wanted = [*(names[place] for place in self.places.values()), *names[self.named :]]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(text),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1),
                pyarrow.csv.ParseOptions(
                    delimiter=self.dialect.separator, quote_char=self.dialect.quote, newlines_in_values=quoted
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(wanted, pa.string()),
                    include_columns=wanted,
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid:
            return None
        # A blank row, which is skipped, could make up for a message of two.
        if len(table) != len(rows) or not all(rows):
            return None
        if any(extra.null_count < len(rows) for extra in table.columns[len(self.places) :]):
            return None
        return pl.DataFrame([pl.Series(name, table.column(n)) for n, name in enumerate(self.places)])

    def _cells(self, row: bytes) -> list[str]:
        cells = self.dialect.cells(row.decode().rstrip("\r\n"))
        if len(cells) < self.named or any(cell.strip() for cell in cells[self.named :]):
            raise ValueError(f"the row has {len(cells)} cells, and there are {self.named} columns")
        return cells


def read_table(format: CsvFormat, lines: Iterator[Block], schema: pl.Schema | None, longest: int) -> Iterator[Block]:
    """The rows below the header, in blocks that know how to decode them."""
    lines = (block.starting_at((format.skip_lines or 0) + 1) for block in lines)
    first: list[Block] = []
    began = 0.0
    for block in lines:
        if len(block):
            began = began or time.monotonic()
            first.append(block)
            if sum(map(len, first)) >= SAMPLE_LINES or sum(sum(map(len, b.values)) for b in first) > _SAMPLE_BYTES:
                break
        elif sum(map(len, first)) > 1 and time.monotonic() - began > _SAMPLE_SECONDS:
            break  # A live input must not wait for a full sample.
        else:
            yield block
    if not (layout := _find_layout(format, first, schema)):
        yield from (block for block in chain(first, lines) if block.problem)
        return
    decoder, header, start = layout
    filler = f" \t{decoder.dialect.separator}{format.quote}".encode()

    def rows(blocks: Iterator[Block]) -> Iterator[Block]:
        for block in decoder.dialect.rows((part.starting_at(start) for part in blocks), longest):
            # Files that have been joined repeat their header.
            block = block.where([row != header for row in block.values]) if header in block.values else block
            yield replace(block.without_blanks(filler), decode=decoder)

    good = [block for block in rows(iter(first)) if not block.problem]
    sample = list(islice(chain.from_iterable(block.values for block in good), SAMPLE_LINES))
    texts, rejections = decoder.texts(sample)
    numbers = np.concatenate([np.empty(0, np.int64), *(block.numbers for block in good)])
    decoder.columns = choose_columns(
        texts,
        np.delete(numbers, [row for row, _ in rejections]).tolist(),
        schema,
        format.decimal,
        format.day_first,
        point_is_usual=decoder.dialect.separator != ";",
    )
    yield from rows(chain(first, lines))


def _find_layout(
    format: CsvFormat, first: list[Block], schema: pl.Schema | None
) -> tuple[RowDecoder, bytes | None, int] | None:
    """The decoder, the header's line, and the number of the first line of data. `None` for an empty file."""
    lines: list[bytes] = []
    numbers: list[int] = []
    size = 0
    for line, number in chain.from_iterable(zip(b.values, b.numbers, strict=True) for b in first if not b.problem):
        if len(lines) >= _LAYOUT_LINES or (size > _LAYOUT_BYTES and len(lines) > 2):
            break
        if lines or line.strip():
            lines.append(line)
            numbers.append(int(number))
            size += len(line)
    separator = format.separator
    if lines and (hint := _EXCEL_HINT.fullmatch(lines[0])):
        separator = separator or hint[1].decode("latin-1")
        del lines[0], numbers[0]
    if not lines:
        return None
    dialect = Dialect(separator, format.quote) if separator else find_dialect(lines, format.quote)
    if not (table := dialect.table(lines)):
        if any(line.strip(f" \t{dialect.separator}{format.quote}".encode()) for line in lines):
            raise Unreadable(f"the quotes on line {numbers[0]} do not pair up")
        return None
    if format.header is False:
        names = list(format.columns or schema or (f"column_{n + 1}" for n in range(len(table[0][1]))))
        return _decoder(format, dialect, names, [cells for _, cells in table], schema), None, numbers[0]
    row = 0 if format.skip_lines is not None else _header_row(table, schema)
    place, names = table[row]
    names = [re.sub(ESCAPED_FORMULA, r"\1", name) for name in names] if format.escape_formulas else names
    if "\ufffd" in "".join(names):
        raise Unreadable(NOT_UTF8)
    if format.header is None and not schema and any(map(_FIGURE.match, names)) and _is_data(lines[place:], dialect):
        raise Unreadable(
            f'line {numbers[place]} looks like data, not a header; say which it is, as in format={{"csv": '
            '{"header": False, "columns": [...]}} or {"header": True}'
        )
    if row and not schema and _either_may_be_header(table[row - 1 :]):
        raise Unreadable(
            f"line {numbers[place - 1]} has fewer cells than line {numbers[place]}, and either may be the header; say "
            f'how many lines stand above it, as in format={{"csv": {{"skip_lines": {numbers[place - 1] - 1}}}}}'
        )
    if row:
        log.info("taking line %d for the header of a CSV file, and those above it for a title", numbers[place])
    decoder = _decoder(format, dialect, list(format.columns or names), [cells for _, cells in table[row:]], schema)
    gaps = lines[place].split(dialect.separator.encode())[1:]
    decoder.padded = bool(gaps) and all(cell.startswith(b" ") for cell in gaps)
    return decoder, lines[place], numbers[place] + 1 + "".join(names).count("\n")


def _header_row(table: Sequence[tuple[int, list[str]]], schema: pl.Schema | None) -> int:
    wanted = set(map(_loosely, schema or ()))
    naming = (row for row, (_, cells) in enumerate(table) if wanted and wanted <= set(map(_loosely, cells)))
    return next(naming, find_header(table))


def _either_may_be_header(table: Sequence[tuple[int, list[str]]]) -> bool:
    """Of the first two rows. Words above a column of figures show that the second is, and so does a gap before it."""
    (title_place, title), (place, names), *rows = table
    if title_place + 1 < place or sum(map(bool, title)) < max(2, len(names) / 2):
        return False
    for column, name in enumerate(names):
        below = [cells[column] for _, cells in rows if column < len(cells) and cells[column]]
        if below and name and not _FIGURE.match(name) and all(map(_FIGURE.match, below)):
            return False
    return True


def _is_data(lines: Sequence[bytes], dialect: Dialect) -> bool:
    options = {"delim": dialect.separator, "quote": dialect.quote, "skip": 0, "ignore_errors": True}
    return sniff(lines, "HasHeader", **options) is False


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _decoder(
    format: CsvFormat, dialect: Dialect, names: list[str], table: list[list[str]], schema: pl.Schema | None
) -> RowDecoder:
    ((width, _),) = Counter(map(len, table)).most_common(1)

    def unused(place: int) -> bool:
        return not names[place] and not any(cells[place] for cells in table if place < len(cells))

    while unused(len(names) - 1):
        names.pop()
    names = [name or f"column_{place + 1}" for place, name in enumerate(names)]
    places = {}
    for name in schema or names:
        matches = [place for place, other in enumerate(names) if other == name]
        matches = matches or [place for place, other in enumerate(names) if _loosely(other) == _loosely(name)]
        if not matches:
            raise Unreadable(f'its header has no column "{name}"{suggestion(name, names)}')
        if len(matches) > 1:
            raise Unreadable(f'it has two columns "{name}"; rename them with format={{"csv": {{"columns": [...]}}}}')
        places[name] = matches[0]
    return RowDecoder(dialect, max(width, len(names)), len(names), places, format.escape_formulas)
