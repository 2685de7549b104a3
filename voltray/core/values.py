"""Option types that many connectors share."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import timedelta
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainValidator, TypeAdapter, ValidationError, WithJsonSchema

_SECONDS_PER_UNIT = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SHORT_DURATION = re.compile(r"(\d+(?:\.\d+)?)\s*(us|ms|s|m|h|d)", re.IGNORECASE)


def duration(value: object) -> timedelta:
    """Read "10s", "250ms", ISO-8601 or a timedelta. A bare number is refused: its unit would be a guess."""
    text = value.strip() if isinstance(value, str) else ""
    if short := _SHORT_DURATION.fullmatch(text):
        value = timedelta(seconds=float(short[1]) * _SECONDS_PER_UNIT[short[2].lower()])
    elif text.upper().startswith("P"):
        try:
            value = TypeAdapter(timedelta).validate_python(text.upper())
        except ValidationError:
            value = text
    if not isinstance(value, timedelta) or value < timedelta(0):
        raise ValueError(f'{value!r} is not a duration; write it like "250ms", "10s", "5m", "2h", "1d" or "PT10S"')
    return value


def seconds(value: timedelta | str) -> float:
    return duration(value).total_seconds()


def microseconds(value: timedelta | str) -> int:
    return duration(value) // timedelta(microseconds=1)


def _as_list(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Duration = Annotated[timedelta | str, PlainValidator(duration), WithJsonSchema({"type": "string"})]
"""A length of time. Read it with `seconds`."""

Names = Annotated[
    Sequence[str],
    BeforeValidator(_as_list),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}),
]
"""A list of names, which users may also give as one text, with commas."""

AnyCase = BeforeValidator(_lower)
"""Annotates a `Literal` of lower-case words, to accept them in either case."""
