"""Draws the rates in saved runs as SVG: `python -m benchmarks.chart FILE... > chart.svg`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from html import escape

from benchmarks import report
from benchmarks.workloads import WORKLOADS

_COLOURS = {"voltray": "#1565c0", "flink": "#ef8a17", "pathway": "#7d8590", "bytewax": "#a0a8b2", "quix": "#c4cad1"}
_COLUMNS, _PANEL_WIDTH, _BAR_LEFT, _BAR_WIDTH, _LINE, _MARGIN = 3, 290, 62, 165, 18, 16


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


def _panel(title: str, rates: dict[str, float], left: int, top: int) -> Iterator[str]:
    yield _text(left, top, title, 'font-weight="bold"')
    for line, (engine, rate) in enumerate(rates.items(), 1):
        y, width = top + line * _LINE, _BAR_WIDTH * rate / max(rates.values())
        yield _text(left, y, report.NAMES[engine])
        yield f'<rect x="{left + _BAR_LEFT}" y="{y - 11}" width="{width:.1f}" height="13" fill="{_COLOURS[engine]}"/>'
        yield _text(left + _BAR_LEFT + width + 5, y, report.number(rate / 1000))


def svg(results: report.Medians) -> str:
    panels = [
        (workload, rates)
        for workload in WORKLOADS
        for found in [results.get(workload, {})]
        if len(rates := {engine: found[engine]["rate"] for engine in _COLOURS if engine in found}) > 1
    ]
    title = "Thousands of input records a second. Each workload has its own scale."
    shapes, top = [_text(_MARGIN, _MARGIN + 10, title, 'font-size="14"')], _MARGIN + 42
    for first in range(0, len(panels), _COLUMNS):
        row = panels[first : first + _COLUMNS]
        for column, (workload, rates) in enumerate(row):
            shapes += _panel(workload, rates, _MARGIN + column * _PANEL_WIDTH, top)
        top += (max(len(rates) for _, rates in row) + 2) * _LINE
    size = f'width="{_MARGIN + _COLUMNS * _PANEL_WIDTH}" height="{top - _LINE}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#1f2328">'
    return "\n".join([opening, f"<title>{title}</title>", f'<rect {size} fill="#fff"/>', *shapes, "</svg>"])


if __name__ == "__main__":
    print(svg(report.medians(report.load(sys.argv[1:]))))
