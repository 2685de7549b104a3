"""How the lines of a CSV file divide into rows and cells, and where its header is."""

from __future__ import annotations

import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from voltray.connectors.files.lines import Block, refused, too_long
from voltray.core.errors import ConfigError

_BAD_QUOTES = "a quoted cell is not closed, or has text after its closing quote"


@dataclass(frozen=True)
class Dialect:
    separator: str = ","
    quote: str = '"'

    @cached_property
    def _parts(self) -> tuple[str, str, str, str]:
        """Patterns, which Python and Polars read alike: separator, quote, a quoted cell's inside, and a cell."""
        gap, quote = (f"\\x{ord(each):02x}" for each in (self.separator, self.quote))
        inside = f"[^{quote}]*(?:{quote}{quote}[^{quote}]*)*"
        return gap, quote, inside, f"(?:{quote}{inside}{quote}|[^{gap}{quote}\\n][^{gap}\\n]*|)"

    @cached_property
    def _cell(self) -> re.Pattern[str]:
        gap, quote, inside, _ = self._parts
        return re.compile(f"(?: *+{quote}({inside}){quote} *+|(?! *+{quote})([^{gap}\\n]*+))({gap}|\\Z)")

    def cells(self, row: str) -> list[str]:
        """Raises `ValueError` if the quotes are wrong."""
        if self.quote not in row and "\n" not in row:
            return row.split(self.separator)
        cells, at = [], 0
        while found := self._cell.match(row, at):
            quoted, bare, more = found.groups()
            cells.append(bare if quoted is None else quoted.replace(self.quote * 2, self.quote))
            if not more:
                return cells
            at = found.end()
        raise ValueError(_BAD_QUOTES if self.quote in row else "there is more than one row")

    def strictly_quoted(self, rows: list[bytes]) -> pl.Series:
        """For each, whether it is one row whose quotes stand where RFC 4180 puts them, or in mid-cell."""
        gap, quote, _, cell = self._parts
        try:
            texts = pl.Series(rows, dtype=pl.Binary).cast(pl.String)
        except pl.exceptions.PolarsError:
            texts = pl.Series([row.decode(errors="replace") for row in rows])
        return texts.str.contains(f"^(?:{cell}{gap})*{cell}$") & ~texts.str.contains(f"(?:^|{gap}) +{quote}")

    def _ends_in_quotes(self, line: bytes, continued: bool) -> bool:
        text, at = self.quote * continued + line.decode("latin-1"), 0
        while (found := self._cell.match(text, at)) and found[3]:
            at = found.end()
        _, quote, inside, _ = self._parts
        return not found and bool(re.fullmatch(f" *{quote}{inside}", text[at:]))

    def rows(self, blocks: Iterable[Block], longest: int) -> Iterator[Block]:
        """Join the lines of each row that has line breaks in its cells. The blocks do not depend on which they are."""
        quote = self.quote.encode()
        held: list[bytes] = []
        start = size = 0

        def given_up(problem: str) -> Iterator[Block]:
            # The lines after a stray quote are most likely rows of their own.
            yield refused(held[0], start, problem)
            yield Block(held[1:], np.arange(start + 1, start + len(held)))
            held.clear()

        for block in blocks:
            if block.problem and held:
                yield from given_up(_BAD_QUOTES)
            if block.problem or not len(block) or (not held and quote not in b"".join(block.values)):
                yield block
                continue
            whole = self.strictly_quoted(block.values)
            if not held and whole.all():
                yield block
                continue
            values: list[bytes] = []
            numbers: list[int] = []
            for line, number, alone in zip(block.values, block.numbers.tolist(), whole.to_list(), strict=True):
                if not held:
                    if alone or not self._ends_in_quotes(line, False):
                        values.append(line)
                        numbers.append(number)
                    else:
                        held.append(line)
                        start, size = number, len(line)
                    continue
                held.append(line)
                size += len(line) + 1
                if size <= longest and (quote not in line or self._ends_in_quotes(line, True)):
                    continue
                with suppress(ValueError):
                    if size <= longest and self.cells((row := b"\n".join(held)).decode("latin-1")):
                        values.append(row)
                        numbers.append(start)
                        held.clear()
                if held:
                    yield Block(values, np.array(numbers, np.int64))
                    values, numbers = [], []
                    yield from given_up(_BAD_QUOTES if size <= longest else too_long(longest))
            yield Block(values, np.array(numbers, np.int64))
        if held:
            yield from given_up(_BAD_QUOTES)

    def table(self, lines: Sequence[bytes]) -> list[tuple[int, list[str]]]:
        """The rows that have something in them, each with the place of its first line in `lines`."""
        found = []
        for block in self.rows([Block(list(lines), np.arange(len(lines)))], sum(map(len, lines)) + len(lines)):
            for row, place in zip(block.values, block.numbers.tolist(), strict=True):
                with suppress(ValueError):
                    cells = [cell.strip() for cell in self.cells(row.decode(errors="replace"))]
                    found += [(place, cells)] if any(cells) else []
        return found


@cache
def _duckdb() -> Any:
    try:
        import duckdb
    except ModuleNotFoundError:
        raise ConfigError('To read CSV, voltray needs duckdb: install voltray with the "csv" extra') from None
    settings = {"threads": 1, "autoinstall_known_extensions": False, "autoload_known_extensions": False}
    return duckdb.connect(config=dict(settings)), duckdb.Error


def sniff(lines: Sequence[bytes], what: str, **options: Any) -> Any:
    """One thing that DuckDB finds out about these lines, or `None` if it can make nothing of them."""
    database, failure = _duckdb()
    arguments = "".join(f", {name} = ?" for name in options)
    with tempfile.NamedTemporaryFile(suffix=".csv") as file, database.cursor() as cursor:
        file.write(b"\n".join(lines).decode(errors="replace").encode() + b"\n")
        file.flush()
        try:
            query = f"SELECT {what} FROM sniff_csv(?, comment = ''{arguments})"
            return cursor.execute(query, [file.name, *options.values()]).fetchone()[0]
        except failure:
            return None


def find_dialect(lines: Sequence[bytes], quote: str) -> Dialect:
    """A title misleads DuckDB in one mode and a bad row in the other, so its answers are compared."""

    def evenness(dialect: Dialect) -> float:
        widths = Counter(len(cells) for _, cells in dialect.table(lines))
        return max((count for width, count in widths.items() if width > 1), default=0) / max(1, widths.total())

    scores: dict[Dialect, float] = {}
    for part, lenient in ((lines, False), (lines, True), (lines[len(lines) // 2 :], True)):
        separator = sniff(part, "Delimiter", quote=quote, ignore_errors=lenient)
        dialect = Dialect(separator or ",", quote)
        scores[dialect] = evenness(dialect)
        if scores[dialect] == 1:
            break
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] else Dialect(",", quote)


def find_header(table: Sequence[tuple[int, list[str]]]) -> int:
    """Which row is the header: the first that spans the table, as a title or a note above it does not."""
    widths = Counter(len(cells) for _, cells in table)
    usual = max(widths, key=lambda width: (widths[width], width))
    extents = [max(n for n, cell in enumerate(cells, 1) if cell) for _, cells in table]
    used = max(extent for extent, (_, cells) in zip(extents, table, strict=True) if len(cells) == usual)
    filled = (sum(map(bool, cells)) for _, cells in table)
    return next(chain((row for row, n in enumerate(filled) if extents[row] >= used or n > max(2, used * 2 / 3)), [0]))
