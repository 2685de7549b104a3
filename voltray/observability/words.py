"""Numbers as people read them."""

from __future__ import annotations

import re
from datetime import UTC, datetime

UNKNOWN = "\N{EN DASH}"
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]+")


def amount(value: float | None) -> str:
    """Three figures at most: 0.4, 950, 12.3k, 4.56M."""
    if value is None:
        return UNKNOWN
    if abs(value) < 10:
        return f"{round(value, 1):g}"
    for suffix in ("", "k", "M", "G"):
        if abs(value) < 999.5:
            return f"{value:.3g}{suffix}" if suffix else f"{value:.0f}"
        value /= 1000
    return f"{value:,.0f}T"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < 0.9995:
        return f"{amount(seconds * 1000)} ms"
    if seconds < 59.5:
        return f"{amount(seconds)} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days} d {hours} h" if days else f"{hours} h {minutes} min" if hours else f"{minutes} min {rest} s"


def is_date(seconds: float) -> bool:
    """A watermark is none before the first record, or after the last."""
    return abs(seconds) < 5e10


def date(seconds: float | None) -> str:
    if seconds is None or not is_date(seconds):
        return UNKNOWN
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def one_line(text: str) -> str:
    """Text from outside, with nothing in it that a terminal would obey or that cannot be encoded."""
    return _CONTROLS.sub(" ", text)
