"""Line charts of the last few minutes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from xml.etree.ElementTree import Element

from voltray.observability.markup import tag
from voltray.observability.monitor import HISTORY_SECONDS, Point

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 360, 150, 50, 8, 128


def chart(
    title: str, history: Sequence[Point], lines: Mapping[str, str], say: Callable[[float | None], str], empty: str
) -> Element:
    """`lines` gives each line's label, and the field of `Point` that it follows."""
    series = {label: [(point.seconds, getattr(point, name)) for point in history] for label, name in lines.items()}
    values = [value for points in series.values() for _, value in points if value is not None]
    legend = [
        tag(f"span.key line{number}", tag("b", say(points[-1][1] if points else None)), f" {label}")
        for number, (label, points) in enumerate(series.items())
    ]
    head = tag("h2", title), tag("div.legend", *legend)
    if not values:
        return tag("section.card chart", *head, tag("p.empty", empty))
    top, end = _round_up(max(values)), history[-1].seconds
    minutes = min(HISTORY_SECONDS // 60, max(1, math.ceil((end - history[0].seconds) / 60)))

    def at(seconds: float, value: float) -> str:
        x = _WIDTH - 2 - (end - seconds) / (minutes * 60) * (_WIDTH - 2 - _LEFT)
        return f"{x:.1f},{_BOTTOM - value / top * (_BOTTOM - _TOP):.1f}"

    parts = []
    for share in (0, 0.5, 1):
        y = _BOTTOM - share * (_BOTTOM - _TOP)
        parts.append(tag("line.grid", x1=_LEFT, x2=_WIDTH, y1=y, y2=y))
        parts.append(tag("text", say(top * share) if share else "0", x=_LEFT - 8, y=y + 4, text_anchor="end"))
    parts.append(tag("text", f"{minutes} min ago", x=_LEFT, y=_HEIGHT - 4))
    parts.append(tag("text", "now", x=_WIDTH, y=_HEIGHT - 4, text_anchor="end"))
    for number, points in reversed(list(enumerate(series.values()))):
        for known, run in groupby(points, lambda point: point[1] is not None):
            if known:
                parts.append(tag(f"polyline.line{number}", points=" ".join(at(*point) for point in run)))
    picture = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("section.card chart", *head, picture)


def _round_up(value: float) -> float:
    if value <= 0:
        return 10
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 2, 3, 4, 6, 8, 10, 20) if step * unit >= value)
