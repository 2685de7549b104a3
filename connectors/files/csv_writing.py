"""Turns records into CSV rows."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from voltray.core.batch import Batch, Rejection
from voltray.core.columns import as_mapping, to_series
from voltray.core.formats.json import encode_json_value, iso_text

if TYPE_CHECKING:
    from voltray.connectors.files.csv import CsvFormat

# Texts that already look escaped get a further mark, so that reading can undo every one.
_FORMULA = r"'*(?:[\t\r]|\s*[=+\-@])"
ESCAPED_FORMULA = f"^'({_FORMULA})"
_HARMLESS = r"^[+\-][0-9]*\.?[0-9]*$"
_SIMPLE = (bool, float, str)


def _as_json(value: Any) -> str | None:
    text = encode_json_value(value).decode()
    return None if text == "null" else text[1:-1] if text.startswith('"') and "\\" not in text else text


class RowEncoder:
    def __init__(self, format: CsvFormat) -> None:
        self._format = format
        self.columns = list(format.columns) if format.columns else None
        """Those of the output. If not given, the first record sets them."""

    def cells(self, batch: Batch) -> Batch:
        """The records as a frame whose values need only be joined, with the first one's fields as its note."""
        batch = batch.values()
        if batch.columnar:
            frame = batch.frame(self._format.columns)
            wanted = self._format.columns or frame.columns
            cells = [self._of_column(column.alias("")).alias(column.name) for column in frame if column.name in wanted]
            return batch.with_data(pl.DataFrame(cells, height=len(batch)), tuple(frame.columns))
        rows = list(map(self._fields, batch.rows()))
        names = self._format.columns or dict.fromkeys(name for row in rows for name in row)
        cells = [self._of_values([row.get(name) for row in rows]).alias(str(name)) for name in names]
        return batch.with_data(pl.DataFrame(cells, height=len(batch)), tuple(map(str, rows[0])))

    def _fields(self, row: Any) -> Any:
        if type(row) is dict:
            return row
        if type(row) in (list, tuple):
            if len(row) != len(self._format.columns or ()):
                raise ValueError(f"a list of {len(row)} values needs as many names, in the CSV format's columns")
            return dict(zip(self._format.columns or (), row, strict=True))
        return as_mapping(row)

    def _of_column(self, column: pl.Series) -> pl.Series:
        """The column has no name here, since Polars takes some names for patterns."""
        dtype = column.dtype
        if dtype.is_integer() or dtype in (pl.Boolean, pl.Date):
            return column
        if dtype.is_float():
            column = column.cast(pl.Float64).cast(pl.String)
            return column.str.replace(".", ",", literal=True) if self._format.decimal == "," else column
        if isinstance(dtype, pl.Datetime) and dtype.time_zone in (None, "UTC"):
            return iso_text(column)
        if dtype not in (pl.String, pl.Categorical, pl.Enum):
            return self._of_values(column.to_list())
        return self._of_texts(column.cast(pl.String))

    def _of_texts(self, texts: pl.Series) -> pl.Series:
        if self._format.escape_formulas and (risky := texts.str.contains(f"^{_FORMULA}")).any():
            escaped = pl.when(risky & ~texts.str.contains(_HARMLESS)).then("'" + texts).otherwise(texts)
            return pl.select(escaped).to_series().alias("")
        return texts

    def _of_values(self, values: list[Any]) -> pl.Series:
        """Each value by its own type, so that its neighbours in a batch cannot change how it is written."""
        kinds = set(map(type, values)) - {type(None)}
        if len(kinds) > 1:
            rows = defaultdict(list)
            for row, value in enumerate(values):
                rows[type(value)].append(row)
            parts = [self._of_values([values[row] for row in each]).cast(pl.String) for each in rows.values()]
            return pl.concat(parts).gather(np.argsort(np.concatenate(list(rows.values()))))
        kind = next(iter(kinds), str)
        if issubclass(kind, _SIMPLE):
            return self._of_column(to_series("", values) if kinds else pl.Series("", values, pl.String))
        if kind is int and (whole := pl.Series("", values, pl.Int64, strict=False)).null_count() == values.count(None):
            return whole
        return self._of_texts(pl.Series("", list(map(_as_json, values)), pl.String))

    def aligned(self, frame: pl.DataFrame, first_fields: Sequence[str]) -> tuple[pl.DataFrame, list[Rejection]]:
        """The rows under the output's columns, less those with a value that has no column."""
        self.columns = columns = self.columns or list(first_fields)
        if frame.columns == columns and columns:
            return frame, []
        strays: dict[int, str] = {}
        for column in frame:
            if column.name not in columns:
                problem = f'the CSV has no column "{column.name}"; list every field in the format\'s columns'
                strays |= dict.fromkeys(column.alias("").is_not_null().arg_true().to_list(), problem)
        if not columns:
            strays = dict.fromkeys(range(len(frame)), "the record has no fields")
        absent = pl.Series(dtype=pl.String).clear(len(frame))
        frame = pl.DataFrame([frame.get_column(name, default=absent).alias(name) for name in columns])
        kept = frame[np.delete(np.arange(len(frame)), list(strays))] if strays and columns else frame
        return kept, [Rejection(*pair) for pair in sorted(strays.items())]

    def text(self, frame: pl.DataFrame) -> bytes:
        output = io.BytesIO()
        separator, quote = self._format.separator or ",", self._format.quote
        frame.write_csv(output, include_header=False, separator=separator, quote_char=quote)
        return output.getvalue()

    def header(self) -> bytes:
        if self._format.header is False or not self.columns:
            return b""
        names = self._of_texts(pl.Series(self.columns)).to_list()
        return self.text(pl.DataFrame([names], orient="row"))

    def messages(self, batch: Batch) -> list[bytes]:
        cells = self.cells(batch)
        frame, rejections = self.aligned(cells.frame(), cells.note)
        if rejections:
            raise ValueError(rejections[0].error)
        lines = self.text(frame).split(b"\n")[:-1]
        if len(lines) == len(frame):
            return lines
        # A line break with an odd number of quotes before it is inside a cell.
        rows, quote, start, quotes = [], self._format.quote.encode(), 0, 0
        for end, line in enumerate(lines, 1):
            quotes += line.count(quote)
            if quotes % 2 == 0:
                rows.append(b"\n".join(lines[start:end]))
                start = end
        return rows
