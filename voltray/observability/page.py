"""The live view. The browser fetches it anew every second."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from xml.etree.ElementTree import Element

from voltray.observability.charts import chart
from voltray.observability.graph import draw
from voltray.observability.markup import as_html, tag
from voltray.observability.monitor import Reading
from voltray.observability.stages import Stage
from voltray.observability.words import UNKNOWN, amount, counted, date, duration


def render(stages: Mapping[str, Stage], reading: Reading) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", content="width=device-width, initial-scale=1"),
        tag("title", f"{reading.name}: {reading.verdict.status}"),
        tag("link", rel="icon", href="data:,"),
        tag("link", rel="stylesheet", href="page.css"),
        tag("script", src="page.js", defer=""),
    )
    head[1].set("name", "viewport")
    gone = tag("p", "The pipeline no longer answers. This is how it last looked.", id="gone", hidden="", role="alert")
    history = reading.history
    charts = [
        chart("Records a second", history, {"read": "read", "written": "written"}, amount, "Nothing yet."),
        chart(
            "Lag, in records",
            history,
            {"to read": "read_lag", "to commit": "commit_lag"},
            amount,
            "The source reports none.",
        ),
        chart(
            "End-to-end latency", history, {"median": "median", "p99": "slowest"}, duration, "Nothing delivered yet."
        ),
    ]
    main = tag(
        "main",
        _header(reading),
        _verdict(reading),
        tag("section.card scroll", draw(stages, reading)),
        tag("div.charts", *charts),
        _stages(reading),
        _watermarks(reading),
        _errors(reading),
    )
    return "<!doctype html>" + as_html(tag("html", head, tag("body", gone, main), lang="en"))


def _header(reading: Reading) -> Element:
    facts = f"up {duration(reading.now.seconds)} · {counted(reading.restarts, 'restart')}"
    links = [tag("a", name, href=name) for name in ("metrics", "healthz", "readyz")]
    return tag(
        "header", tag("span.brand", "voltray"), tag("h1", reading.name), tag("span.faint", facts), tag("nav", *links)
    )


def _verdict(reading: Reading) -> Element:
    verdict, bar = reading.verdict, None
    if reading.progress is not None:
        left = f", {duration(max(1, round(reading.seconds_left)))} left" if reading.seconds_left else ""
        meter = tag("progress", max=1000, value=int(reading.progress * 1000))
        bar = tag("div.progress", meter, f"{int(reading.progress * 100)}% read{left}")
    status = tag("strong", verdict.status.capitalize())
    return tag(f"section.verdict {verdict.level}", status, tag("span.cause", verdict.cause), bar)


def _table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Element:
    """A heading that starts with # is that of a column of numbers."""
    styles = [".number" if heading.startswith("#") else "" for heading in headings]

    def row(cell: str, texts: Iterable[str]) -> Element:
        return tag("tr", *(tag(cell + style, text) for style, text in zip(styles, texts, strict=True)))

    table = tag("table", row("th", (heading.lstrip("#") for heading in headings)), *(row("td", each) for each in rows))
    return tag("section.card scroll", tag("h2", title), table, id=title.split()[-1].lower())


def _stages(reading: Reading) -> Element:
    headings = ["Stage", "Role", "#Actors", "#Records/s", "#Records", "#Errors", "#Dead letters", "#Busy", "#Blocked"]
    rows = (
        [
            each.stage.name,
            each.stage.role,
            str(each.actors),
            amount(each.rate),
            *(f"{number:,.0f}" for number in (each.records, each.errors, each.dead_letters)),
            f"{each.busy:.0%}",
            UNKNOWN if each.blocked is None else f"{each.blocked:.0%}",
        ]
        for each in reading.stages
    )
    return _table("Stages", headings, rows)


def _watermarks(reading: Reading) -> Element | None:
    rows = [
        [
            mark.stage,
            date(mark.time),
            mark.held_by or UNKNOWN,
            f"{mark.open_windows:,.0f}",
            f"{mark.late_records:,.0f}",
        ]
        for mark in reading.watermarks
    ]
    headings = ["Stage", "Watermark", "What holds it", "#Open windows", "#Late records"]
    return _table("Watermarks", headings, rows) if rows else None


def _errors(reading: Reading) -> Element:
    if not reading.incidents:
        return tag(
            "section.card", tag("h2", "Recent errors"), tag("p.faint", "No record has been refused."), id="errors"
        )
    rows = (
        [f"{duration(max(1, round(reading.date - each.time)))} ago", each.stage, each.place, each.text]
        for each in reading.incidents
    )
    return _table("Recent errors", ["When", "Stage", "Position", "Error"], rows)
