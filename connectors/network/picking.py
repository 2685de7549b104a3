"""Options whose value is fixed, or is picked from each record."""

from __future__ import annotations

from collections.abc import Callable
from datetime import date
from decimal import Decimal
from typing import Any
from uuid import UUID

from voltray.core.batch import Batch
from voltray.core.expressions import Selector, select_values


def as_text(value: Any, what: str) -> str:
    """A name or an id. Raises for what has no single spelling, so that `None` never becomes a name."""
    if isinstance(value, bytes):
        value = value.decode()
    elif isinstance(value, int | UUID | Decimal | date) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, str) or not value:
        found = "empty" if value is None or isinstance(value, str) else f"a {type(value).__name__}"
        raise ValueError(f"the record's {what} is {found}; it must be a text or a whole number")
    return value


def select_texts(selector: Selector, what: str) -> Callable[[Batch], list[str]]:
    """A function that gives one text for each record. It raises if any record is bad."""
    select = select_values(selector)

    def texts(batch: Batch) -> list[str]:
        values = select(batch)
        kinds = set(map(type, values))
        if kinds == {int}:
            return list(map(str, values))
        return values if kinds == {str} and all(values) else [as_text(value, what) for value in values]

    return texts
