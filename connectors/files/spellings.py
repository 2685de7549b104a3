"""Reads the numbers, dates and truth values in CSV cells, as people and spreadsheets spell them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from typing import Any

import polars as pl
import pyarrow as pa

from voltray.connectors.files.lines import Unreadable
from voltray.core.context import log

_NO_VALUE = ["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N"]
_TRUTH = {"true": True, "false": False, "yes": True, "no": False, "y": True, "n": False, "1": True, "0": False}
_GAPS = " '\u00a0\u202f\u2019"
_OTHER_MARK = {".": ",", ",": "."}
_NUMBER = {
    mark: rf"^[+\-\u2212]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}{_GAPS}][0-9]{{3}})+)"
    rf"(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+\-]?[0-9]+)?$|^-?(?i:nan|inf)$"
    for mark, other in _OTHER_MARK.items()
}
_CODE = r"^-?0[0-9]|^\+[0-9 ]{7,}$"
"""Digits that a number would not keep: a postal code, a telephone number."""
_WHOLE = r"^-?(?:0|[1-9][0-9]{0,17})$"
_ACCOUNTANTS_MINUS = r"^\(([0-9.,]+[.,][0-9]+)\)$|^([0-9.,]+[.,][0-9]+)-$"
_SPREADSHEET_ERROR = r"^#(?:DIV/0!|VALUE!|REF!|NUM!|NULL!|NAME\?)$"
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_DATES = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    r"(?P<day>\d\d?)\.?[- /](?P<name>[a-z]{3,9})\.?,?[- /](?P<year>\d{4}|\d\d)",
    r"(?P<name>[a-z]{3,9})\.? (?P<day>\d\d?)(?:st|nd|rd|th)?,? (?P<year>\d{4})",
    r"(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.](?P<year>\d{4})",
    r"(?P<first>\d\d?)/(?P<second>\d\d?)/(?P<year>\d\d)",
    r"(?P<first>\d\d)[-.](?P<second>\d\d)[-.](?P<year>\d\d)",
)
_TIME = r"(?:(?:T|,? +)(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?) ?(?P<half>[ap]m)? ?(?P<zone>Z|UTC|[+-][\d:]{2,5})?)?"  # noqa: E501
_MOMENTS = [re.compile(each + _TIME, re.IGNORECASE | re.ASCII) for each in _DATES]
_CENTURY_TURNS_AT = 69  # As in POSIX.
_DATES_TO_SAMPLE = 2000
_DAY_FIRST_ADVICE = 'say which comes first, as in format={"csv": {"day_first": True}}'


def _moment(text: str, day_first: bool) -> date | None:
    """A date, or a datetime if the text has a time."""
    if not (found := next(filter(None, (pattern.fullmatch(text) for pattern in _MOMENTS)), None)):
        return None
    part: dict[str, Any] = found.groupdict()
    if "first" in part:
        part["day"], part["month"] = (part["first"], part["second"])[:: 1 if day_first else -1]
    elif "name" in part:
        part["month"] = next((n for n, name in enumerate(_MONTHS, 1) if name.startswith(part["name"].lower())), 0)
    year = int(part["year"])
    if len(part["year"]) == 2:
        year += 2000 if year < _CENTURY_TURNS_AT else 1900
    try:
        day = date(year, int(part["month"]), int(part["day"]))
        if not part["hour"]:
            return day
        hour = int(part["hour"])
        if part["half"]:
            hour = hour % 12 + 12 * (part["half"].lower() == "pm")
        zone = (part["zone"] or "").upper().replace("UTC", "Z")
        return datetime.combine(day, time.fromisoformat(f"{hour:02}{part['rest']}{zone}"))
    except ValueError:
        return None


def _plain_numbers(texts: pl.Series, mark: str) -> pl.Series:
    """As a program would write them; null where they are no numbers."""
    plain = texts.str.replace_all(f"[{_OTHER_MARK[mark]}{_GAPS}]", "").str.replace_many([mark, "\u2212"], [".", "-"])
    return pl.select(pl.when(texts.str.contains(_NUMBER[mark])).then(plain)).to_series()


def _filled(texts: pl.Series) -> pl.Series:
    """Trimmed, and null where a cell says that it has no value."""
    texts = texts.str.strip_chars().str.replace(_ACCOUNTANTS_MINUS, "-$1$2")
    return pl.select(pl.when(~texts.is_in(_NO_VALUE)).then(texts)).to_series()


@dataclass(frozen=True)
class Column:
    """How one column's cells become values."""

    name: str
    dtype: Any = pl.String
    mark: str = "."
    """The decimal mark."""
    day_first: bool | None = None

    def read(self, texts: pl.Series) -> tuple[pl.Series, Sequence[int]]:
        """The values, and the rows whose cells do not fit."""
        if self.dtype == pl.String:
            return texts.alias(self.name), ()
        if (values := self._as_programs_write(texts)) is not None and values.null_count() == texts.null_count():
            return values.alias(self.name), ()
        texts = _filled(texts)
        values = self._as_people_write(texts)
        return values.alias(self.name), (values.is_null() & texts.is_not_null()).arg_true().to_list()

    def complaint(self, text: str) -> str:
        if self.dtype.is_temporal() and self.day_first is None and _moment(text, True) and _moment(text, False):
            return f'"{self.name}" is {text!r}, of which either number may be the day; {_DAY_FIRST_ADVICE}'
        return f'"{self.name}" is {text[:80]!r}, which is no {self.dtype}; a schema sets the types of columns'

    def _as_programs_write(self, texts: pl.Series) -> pl.Series | None:
        if self.dtype == pl.Date or isinstance(self.dtype, pl.Datetime):
            with suppress(pa.ArrowInvalid):
                kind = pa.date32() if self.dtype == pl.Date else pa.timestamp("us", self.dtype.time_zone and "UTC")
                return pl.Series(texts.to_arrow().cast(kind)).cast(self.dtype)
            return None
        if self.dtype.is_integer() or (self.dtype.is_float() and self.mark == "."):
            return texts.cast(self.dtype, strict=False)
        return None

    def _as_people_write(self, texts: pl.Series) -> pl.Series:
        if self.dtype == pl.Boolean:
            return texts.str.to_lowercase().replace_strict(_TRUTH, default=None, return_dtype=pl.Boolean)
        if self.dtype.is_temporal():
            distinct = texts.drop_nulls().unique()
            values = pl.Series(list(map(self._time_value, distinct.to_list()))).cast(self.dtype)
            return texts.replace_strict(distinct, values, default=None, return_dtype=self.dtype).cast(self.dtype)
        if self.dtype.is_numeric():
            texts = _plain_numbers(texts, self.mark)
        if self.dtype.is_integer():
            texts = texts.str.replace(r"\.0*$", "")
        elif self.dtype.is_decimal():  # The cast would round.
            texts = texts.set(texts.str.contains(rf"\.[0-9]{{{self.dtype.scale}}}0*[1-9]").fill_null(False), None)
        return texts.cast(self.dtype, strict=False)

    def _time_value(self, text: str) -> date | time | None:
        if self.dtype == pl.Time:
            with suppress(ValueError):
                return time.fromisoformat(text.zfill(len(text) + (text[1:2] == ":")))
            return None
        orders = (True, False) if self.day_first is None else (self.day_first,)
        readings = {_moment(text, order) for order in orders} - {None}
        if len(readings) != 1 or not (value := readings.pop()):
            return None
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
        if self.dtype == pl.Date:
            return moment.date() if moment.time() == time() else None
        instant = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
        return instant if self.dtype.time_zone else instant.replace(tzinfo=None)


class _Evidence:
    """What one column of a file's first rows shows."""

    def __init__(self, texts: pl.Series, numbers: Sequence[int], dtype: Any) -> None:
        self.name = texts.name
        self._cells = texts.alias("")
        self._numbers = numbers
        self._inferred = dtype is None
        self.marks: set[str] = set()
        """The decimal marks under which the most cells are numbers."""
        self.orders: set[bool] = set()
        """The values of `day_first` under which the most cells are dates."""
        self._disputed: str | None = None
        self.dtype = dtype if dtype is not None else pl.String
        if dtype == pl.String:
            return
        if self._cells.null_count() < len(texts) and self._cells.str.contains(_WHOLE).all():
            self.dtype = pl.Int64 if dtype is None else dtype
            return
        self._cells = _filled(self._cells)
        # A failed formula is a bad record, and no reason to take its column for text.
        self._texts = self._cells.filter(~self._cells.str.contains(_SPREADSHEET_ERROR))
        if len(self._texts):
            if dtype is None or dtype.is_numeric():
                self._weigh_numbers(dtype is None)
            if not self.marks and (dtype is None or dtype.is_temporal()):
                self._weigh_dates(dtype is None)
            if dtype is None and self._texts.str.to_lowercase().is_in(["true", "false"]).all():
                self.dtype = pl.Boolean

    def _weigh_numbers(self, infer: bool) -> None:
        fitting = {mark: int(self._texts.str.contains(pattern).sum()) for mark, pattern in _NUMBER.items()}
        most = max(fitting.values())
        if infer and most < len(self._texts):
            if most * 2 > len(self._texts):
                odd = self._texts.filter(~self._texts.str.contains(_NUMBER[max(fitting, key=fitting.__getitem__)]))[0]
                log.warning("%s, so this column of numbers is read as text; a schema sets its type", self._quoting(odd))
            return
        if infer:
            too_long = self._texts.str.contains("^-?[0-9]+$") & self._texts.cast(pl.Int64, strict=False).is_null()
            if too_long.any() or self._texts.str.contains(_CODE).any():
                return
            self.dtype = pl.Float64
        self.marks = {mark for mark, count in fitting.items() if count == most}
        self._disputed = next(iter(self._texts.filter(self._texts.str.contains("[0-9][.,][0-9]"))), None)

    def _weigh_dates(self, infer: bool) -> None:
        if infer and not (_moment(self._texts[0], True) or _moment(self._texts[0], False)):
            return
        distinct = self._texts.unique(maintain_order=True)
        texts = distinct.gather_every(len(distinct) // _DATES_TO_SAMPLE + 1).to_list()
        read = {order: [_moment(text, order) for text in texts] for order in (True, False)}
        failures = {order: values.count(None) for order, values in read.items()}
        fewest = min(failures.values())
        if infer and fewest:
            return
        self.orders = {order for order, count in failures.items() if count == fewest}
        pairs = zip(texts, *read.values(), strict=True)
        self._disputed = next((text for text, one, other in pairs if one != other), None)
        if infer:
            zoned = {bool(each.tzinfo) for each in read[min(self.orders)] if isinstance(each, datetime)}
            if len(zoned) < 2:
                self.dtype = pl.Datetime("us", "UTC" if True in zoned else None) if zoned else pl.Date

    def column(self, mark: str | None, day_first: bool | None, point_is_usual: bool) -> Column:
        """The arguments settle what this column's own cells leave open."""
        dtype = self.dtype
        if len(self.marks) == 1:
            (mark,) = self.marks
        elif self.marks and self._disputed and not mark and not (point_is_usual and "," not in self._disputed):
            advice = 'name the decimal mark, as in format={"csv": {"decimal": ","}}'
            raise self._ambiguous(f"which may be a fraction or thousands; {advice}")
        if len(self.orders) == 1:
            (day_first,) = self.orders
        elif self.orders and self._disputed and day_first is None:
            raise self._ambiguous(f"and no row shows whether the day or the month is first; {_DAY_FIRST_ADVICE}")
        mark = mark or "."
        if self._inferred and self.marks:
            whole = _plain_numbers(self._texts, mark).cast(pl.Int64, strict=False)
            dtype = dtype if whole.has_nulls() else pl.Int64
        return Column(self.name, dtype, mark, day_first)

    def _quoting(self, text: str | None) -> str:
        return f'on line {self._numbers[self._cells.index_of(text) or 0]}, "{self.name}" is {str(text)[:80]!r}'

    def _ambiguous(self, reason: str) -> Unreadable:
        return Unreadable(f"{self._quoting(self._disputed)}, {reason}")


def choose_columns(
    sample: pl.DataFrame,
    numbers: Sequence[int],
    schema: pl.Schema | None,
    mark: str | None,
    day_first: bool | None,
    point_is_usual: bool,
) -> list[Column]:
    """A reading of each column of texts. A column whose cells allow two follows the file's others, or is refused."""
    found = [_Evidence(texts, numbers, schema and schema[texts.name]) for texts in sample]
    for each in found:
        each.marks = {mark} if mark and each.marks else each.marks
        each.orders = {day_first} if day_first is not None and each.orders else each.orders
    marks = {min(each.marks) for each in found if len(each.marks) == 1}
    orders = {min(each.orders) for each in found if len(each.orders) == 1}
    mark = marks.pop() if len(marks) == 1 else mark
    day_first = orders.pop() if len(orders) == 1 else day_first
    return [each.column(mark, day_first, point_is_usual) for each in found]
