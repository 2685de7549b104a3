"""Keeps the values that users marked as secret out of logs, errors and dead letters."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable
from typing import Any

MASK = "***"
_SHORTEST_WITHIN_WORDS = 6


class Secrets:
    """The secrets of this process. Unpickling a copy adds them to those of the process that does it."""

    def __init__(self) -> None:
        self._values: set[str] = set()
        self._pattern: re.Pattern[str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return hide, (sorted(self._values),)

    def add(self, values: Iterable[str]) -> None:
        # A message may show a value escaped, or one item of a list that was given with commas.
        parts = {part.strip() for value in values for part in (value, *re.split(r"[,\n]", value))}
        forms = {form for part in parts for form in (part, repr(part)[1:-1]) if form}
        if forms <= self._values:
            return
        if not self._values:
            _mask_log_records()
        self._values |= forms
        longest_first = sorted(self._values, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(_expression, longest_first)), re.IGNORECASE)

    def masked(self, text: str) -> str:
        return self._pattern.sub(MASK, text) if self._pattern else text


def _expression(value: str) -> str:
    # Masking a short value inside other words, or as the line in "file.yaml:5:", would only give it away.
    short = len(value) < _SHORTEST_WITHIN_WORDS
    return rf"(?<!\w)(?<!ml:){re.escape(value)}(?!\w)" if short else re.escape(value)


def _mask_log_records() -> None:
    make_record = logging.getLogRecordFactory()

    def make_masked_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        try:
            message = record.getMessage()
        except (TypeError, ValueError, KeyError):  # The handler reports a malformed call.
            return record
        if (safe := masked(message)) != message:
            record.msg, record.args = safe, ()
        if record.exc_info:
            record.exc_text = masked(logging.Formatter().formatException(record.exc_info))
        return record

    logging.setLogRecordFactory(make_masked_record)


SECRETS = Secrets()
masked = SECRETS.masked


def hide(values: Iterable[str]) -> Secrets:
    """Mask these values from now on."""
    SECRETS.add(values)
    return SECRETS
