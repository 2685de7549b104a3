"""A live table on a terminal, and log lines anywhere else."""

from __future__ import annotations

import atexit
import logging
import sys
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from voltray.core.context import log
from voltray.core.plan import SOURCE, Plan
from voltray.engine.status import ExecutionReport
from voltray.observability.logs import logs_json
from voltray.observability.monitor import Reading, StageReading
from voltray.observability.words import amount, counted, duration, one_line

_COLOURS = {"neutral": "blue", "good": "green", "warning": "yellow", "bad": "red"}
_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_CHANGES = 3
_BAR_CELLS = 8


def display_for(plan: Plan, url: str | None) -> Display:
    console = Console(stderr=True, highlight=False)
    # A table that redraws itself would wipe out records and typing that share its screen.
    shared = (sys.stdout.isatty() and any(sink.kind() == "stdout" for sink in plan.sinks.values())) or (
        plan.source.kind() == "stdin" and sys.stdin is not None and sys.stdin.isatty()
    )
    if console.is_terminal and not console.is_dumb_terminal and not logs_json() and not shared:
        return LiveTable(console, url)
    return Display(only_trouble=shared and console.is_terminal)


class Display:
    """Logs a line now and then, and when the verdict changes."""

    def __init__(self, only_trouble: bool = False) -> None:
        self._only_trouble = only_trouble
        self._last: tuple[tuple[str, str | None], float] = ("starting", None), 0.0

    def show(self, reading: Reading) -> None:
        verdict, now = reading.verdict, reading.now
        said, said_at = self._last
        wait = _SECONDS_BETWEEN_LINES if said == (verdict.status, verdict.stage) else _SECONDS_BETWEEN_CHANGES
        if now.seconds - said_at < wait or verdict.status in ("finished", "failed"):
            return
        if self._only_trouble and verdict.level in ("good", "neutral"):
            return
        self._last = (verdict.status, verdict.stage), now.seconds
        fields: dict[str, Any] = {
            "pipeline": reading.name,
            "status": verdict.status,
            "stage": verdict.stage,
            "read_per_second": round(now.read, 1),
            "written_per_second": round(now.written, 1),
            "read_lag": now.read_lag,
            "commit_lag": now.commit_lag,
            "progress": reading.progress,
        }
        facts = ", ".join([*_figures(reading), *filter(None, [_how_far(reading)])])
        cause = f". {one_line(verdict.cause)}" if verdict.stage else ""
        level = logging.WARNING if verdict.level == "bad" else logging.INFO
        log.log(level, "%s: %s%s", verdict.status, facts, cause, extra={"fields": fields})

    def finish(self, reading: Reading, report: ExecutionReport) -> None:
        log.info("%s", _summary(report), extra={"fields": {"pipeline": reading.name, **vars(report)}})


class LiveTable(Display):
    def __init__(self, console: Console, url: str | None) -> None:
        self._console = console
        self._url = url
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
        # A second Ctrl-C leaves at once, and would leave the cursor hidden.
        atexit.register(self._live.stop)

    def show(self, reading: Reading) -> None:
        self._live.update(view(reading, self._url))
        self._live.start()
        self._live.refresh()

    def finish(self, reading: Reading, report: ExecutionReport) -> None:
        atexit.unregister(self._live.stop)
        self._live.stop()
        table = _table("stage", "role", "records", "errors")
        for each in reading.stages:
            table.add_row(_text(each.stage.name), _text(_role(each), "dim"), f"{each.records:,.0f}", _errors(each))
        self._console.print(Group("", _heading(reading), table, Text(_summary(report))))


def view(reading: Reading, url: str | None = None) -> RenderableType:
    verdict = reading.verdict
    table = _table("stage", "role", "records/s", "records", "errors", "busy", "blocked", "")
    for each in reading.stages:
        blamed = each.stage.name == verdict.stage
        colour = _COLOURS["bad" if verdict.level == "bad" else "warning"] if blamed else "cyan"
        cells = round(each.busy * _BAR_CELLS)
        table.add_row(
            _text(each.stage.name, f"bold {colour}" if blamed else ""),
            _text(_role(each), "dim"),
            amount(each.rate),
            amount(each.records),
            _errors(each),
            Text.assemble(("━" * cells, colour), ("─" * (_BAR_CELLS - cells), "grey30"), f"{each.busy:5.0%}"),
            "" if each.blocked is None else Text(f"{each.blocked:.0%}", "" if each.blocked >= 0.01 else "dim"),
            Text(f"◀ {verdict.status if verdict.level == 'bad' else 'bottleneck'}" if blamed else "", colour),
        )
    lines: list[RenderableType] = ["", _heading(reading), _text(verdict.cause), table]
    lines.append(Text(" · ".join(_figures(reading))))
    for mark in reading.watermarks:
        held = f"; {mark.held_by}" if mark.held_by else ""
        lines.append(_text(f"{mark.stage}: {counted(mark.open_windows, 'open window')}{held}", "dim"))
    if reading.progress is not None:
        bar = Table.grid(padding=(0, 2))
        bar.add_row(ProgressBar(1, reading.progress, width=40, complete_style="cyan"), _how_far(reading))
        lines.append(bar)
    return Group(*lines, *([Text(f"live view: {url}", "dim")] if url else []))


def _text(text: str, style: str = "") -> Text:
    return Text(one_line(text), style)


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, header_style="dim", border_style="grey30", pad_edge=False, collapse_padding=True)
    for heading in headings:
        left = heading in ("stage", "role", "")
        table.add_column(heading, justify="left" if left else "right", no_wrap=heading not in ("stage", "role"))
    return table


def _heading(reading: Reading) -> Text:
    verdict = reading.verdict
    return Text.assemble(
        (one_line(reading.name), "bold"),
        (f"  ● {verdict.status}  ", f"bold {_COLOURS[verdict.level]}"),
        (duration(reading.now.seconds), "dim"),
    )


def _role(each: StageReading) -> str:
    return f"{each.stage.kind} source" if each.stage.name == SOURCE else each.stage.role


def _errors(each: StageReading) -> Text:
    return Text(f"{each.errors:,.0f}", "red" if each.errors else "dim")


def _figures(reading: Reading) -> Iterator[str]:
    now = reading.now
    yield f"read {amount(now.read)}/s"
    yield f"wrote {amount(now.written)}/s"
    if now.read_lag is not None:
        yield f"lag {amount(now.read_lag)}"
    if now.slowest is not None:
        yield f"latency {duration(now.median)} (p99 {duration(now.slowest)})"
    if reading.restarts:
        yield counted(reading.restarts, "restart")


def _how_far(reading: Reading) -> str:
    if reading.progress is None:
        return ""
    left = f", {duration(max(1, round(reading.seconds_left)))} left" if reading.seconds_left else ""
    return f"{int(reading.progress * 100)}% read{left}"


def _summary(report: ExecutionReport) -> str:
    notable = {
        "dead letter": report.dead_letters,
        "skipped record": report.records_skipped,
        "late record": report.late_records,
        "restart": report.restarts,
    }
    rest = "".join(f"; {counted(number, noun)}" for noun, number in notable.items() if number)
    read = counted(report.records_read, "record")
    return f"read {read} and wrote {report.records_written:,} in {duration(report.seconds)}{rest}"
