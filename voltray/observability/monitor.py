"""Looks at a job about once a second, and keeps what the page, the terminal and the health checks show."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from voltray.core.meter import Incident
from voltray.core.plan import SOURCE, Plan
from voltray.core.secrets import masked
from voltray.engine.messages import SUPERVISOR
from voltray.engine.status import Status
from voltray.observability.diagnosis import STARTING, Backlog, Doctor, Verdict
from voltray.observability.rates import Rates
from voltray.observability.stages import Stage, stages_of

HISTORY_SECONDS = 300
_TREND_SECONDS = 15
_MOST_INCIDENTS = 8


class StageReading(NamedTuple):
    stage: Stage
    actors: int
    records: float
    rate: float
    busy: float
    blocked: float | None
    """Only for a stage that sends to other actors."""
    errors: float
    dead_letters: float
    backpressure: dict[str, float]
    """For each stage that feeds it, the share of time that that one waits for it."""


class Point(NamedTuple):
    seconds: float
    read: float = 0
    written: float = 0
    read_lag: float | None = None
    commit_lag: float | None = None
    median: float | None = None
    slowest: float | None = None
    """The 99th percentile of end-to-end latency."""


class Watermark(NamedTuple):
    stage: str
    time: float | None
    open_windows: float
    late_records: float
    held_by: str | None


@dataclass(frozen=True)
class Reading:
    name: str
    verdict: Verdict = STARTING
    now: Point = field(default_factory=lambda: Point(0))
    history: list[Point] = field(default_factory=list)
    stages: list[StageReading] = field(default_factory=list)
    watermarks: list[Watermark] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    restarts: float = 0
    progress: float | None = None
    """The share of a bounded input that has been read."""
    seconds_left: float | None = None
    date: float = field(default_factory=time.time)


class Monitor:
    """One thread calls `update`. Any may use `reading`, which is replaced whole."""

    def __init__(self, plan: Plan, stall_timeout: float = 30) -> None:
        self.plan = plan
        self.stages = stages_of(plan)
        self.reading = Reading(plan.name)
        self.ends: Mapping[str, int] = {}
        """Where the source's partitions end, if the source can be asked."""
        self._rates = Rates()
        self._doctor = Doctor(plan, self.stages, stall_timeout)
        self._history: deque[Point] = deque()
        self._progress: deque[tuple[float, float]] = deque(maxlen=_TREND_SECONDS * 2)

    def lags(self, status: Status) -> tuple[float | None, float | None]:
        """How many records are yet to be read, and how many to be committed."""
        sources = [meter for address, meter in status.meters.items() if address.stage == SOURCE]
        committed = status.meters[SUPERVISOR].positions
        read = committed | {name: position for meter in sources for name, position in meter.positions.items()}
        ends = self.ends
        if read and ends.keys() >= read.keys():
            lag: float = sum(max(0, ends[name] - position) for name, position in read.items())
        elif reported := status.gauges("read_lag", SOURCE):
            lag = sum(reported)
        else:
            return None, None
        uncommitted = sum(max(0, read[name] - position) for name, position in committed.items())
        return lag, lag + uncommitted if self.plan.source.traits().durable else None

    def update(self, status: Status) -> Reading:
        rates = self._rates
        rates.update(status)
        latency = rates.recent(("end_to_end_seconds", SOURCE))
        now = Point(
            status.seconds,
            rates.per_second("records_in", SOURCE),
            rates.per_second("records_written"),
            *self.lags(status),
            latency.quantile(0.5),
            latency.quantile(0.99),
        )
        if rates.known():
            self._history.append(now)
        while self._history and self._history[0].seconds < now.seconds - HISTORY_SECONDS:
            self._history.popleft()
        progress, seconds_left = self._how_far(status)
        ends = progress is not None or self.plan.source.traits().finite
        incidents = [each._replace(place=masked(each.place)) for meter in status.all_meters for each in meter.incidents]
        self.reading = Reading(
            self.plan.name,
            self._doctor.examine(status, rates, Backlog(now.read_lag, self._lag_growth(now), ends)),
            now,
            list(self._history),
            [self._stage(status, stage) for stage in self.stages.values()],
            self._watermarks(status),
            sorted(incidents, reverse=True)[:_MOST_INCIDENTS],
            status.total("restarts"),
            progress,
            seconds_left,
        )
        return self.reading

    def _lag_growth(self, now: Point) -> float:
        recent = (point for point in self._history if 0 < now.seconds - point.seconds <= _TREND_SECONDS)
        for point in recent:
            if point.read_lag is not None and now.read_lag is not None:
                return (now.read_lag - point.read_lag) / (now.seconds - point.seconds)
        return 0.0

    def _how_far(self, status: Status) -> tuple[float | None, float | None]:
        if not (size := sum(status.gauges("input_size", SOURCE))):
            return None, None
        share = min(1.0, sum(status.gauges("input_done", SOURCE)) / size)
        if self._progress and share < self._progress[-1][1]:
            self._progress.clear()
        self._progress.append((status.seconds, share))
        then, earlier = self._progress[0]
        return share, (1 - share) * (status.seconds - then) / (share - earlier) if share > earlier else None

    def _stage(self, status: Status, stage: Stage) -> StageReading:
        name, rates = stage.name, self._rates
        return StageReading(
            stage,
            sum(address.stage == stage.host for address in status.meters),
            status.total(stage.intake, name),
            rates.per_second(stage.intake, name),
            rates.share("busy_seconds", name),
            rates.share("blocked_seconds", name) if name in self.plan.phases else None,
            status.total("errors", name),
            status.total("dead_letters", name),
            {each: rates.share("backpressure_seconds", name, self.stages[each].host) for each in stage.before},
        )

    def _watermarks(self, status: Status) -> list[Watermark]:
        holders = status.conditions("watermark")
        return [
            Watermark(
                name,
                min(status.gauges("watermark", name), default=None),
                sum(status.gauges("open_windows", name)),
                status.total("late_records", name),
                masked(holders.get(name, "")) or None,
            )
            for name in self.plan.emitters
            if name in holders or status.gauges("watermark", name) or status.gauges("open_windows", name)
        ]
