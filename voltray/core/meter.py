"""What one actor has counted and is doing. The supervisor collects it with each ping."""

from __future__ import annotations

import uuid
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from voltray.core.tracing import FinishedSpan, Tracer

Key = tuple[str, str]
"""A measure's name, and the stage that it is about."""

SECONDS_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


@dataclass(slots=True)
class Histogram:
    bounds: tuple[float, ...] = SECONDS_BUCKETS
    counts: list[int] = field(default_factory=list)
    """How many values were at most each bound and above the one before; last, how many were above them all."""
    total: float = 0.0

    def __post_init__(self) -> None:
        self.counts = list(self.counts) or [0] * (len(self.bounds) + 1)

    def add(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times

    def copy(self) -> Histogram:
        return Histogram(self.bounds, self.counts, self.total)

    @staticmethod
    def merged(parts: Iterable[Histogram]) -> Histogram:
        parts = list(parts)
        counts = [sum(column) for column in zip(*(part.counts for part in parts), strict=True)]
        return Histogram(parts[0].bounds if parts else SECONDS_BUCKETS, counts, sum(part.total for part in parts))

    def since(self, earlier: Histogram) -> Histogram:
        counts = [max(0, now - then) for now, then in zip(self.counts, earlier.counts, strict=True)]
        return Histogram(self.bounds, counts, self.total - earlier.total)

    def quantile(self, share: float) -> float | None:
        """Interpolated within its bucket, as Prometheus does."""
        rank = share * sum(self.counts)
        for low, high, count in zip((0, *self.bounds), (*self.bounds, self.bounds[-1]), self.counts, strict=True):
            if count and rank <= count:
                return low + (high - low) * rank / count
            rank -= count
        return None


class Instrument(NamedTuple):
    """One of a user's own metrics."""

    kind: Literal["counter", "gauge", "histogram"]
    name: str
    description: str = ""
    unit: str = ""
    buckets: tuple[float, ...] = ()


Series = tuple[Instrument, str, tuple[tuple[str, str], ...]]
"""An instrument, a stage, and the user's labels."""


class Incident(NamedTuple):
    """A bad record, described without its contents."""

    time: float
    stage: str
    place: str
    text: str


@dataclass
class Meter:
    counters: Counter[Key] = field(default_factory=Counter)
    gauges: dict[Key, float] = field(default_factory=dict)
    conditions: dict[Key, str] = field(default_factory=dict)
    """What holds a stage up, in words: its outage, or what its watermark waits for."""
    working: tuple[str, float] | None = None
    """The stage that is running now, and since when by the monotonic clock."""
    stalled: tuple[str, float] | None = None
    """In a snapshot, that stage and for how many seconds it has been running."""
    histograms: dict[Key, Histogram] = field(default_factory=dict)
    custom: dict[Series, float | Histogram] = field(default_factory=dict)
    positions: dict[str, int] = field(default_factory=dict)
    """For each partition: how far a source node has read it, or how far the supervisor has committed it."""
    incidents: tuple[Incident, ...] = ()
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)
    taken_at: float = 0.0
    """In a snapshot, the time by its own actor's monotonic clock, which is what rates must be measured by."""
    spans: list[FinishedSpan] = field(default_factory=list)
    """In a snapshot, those that have finished since the last one."""
    tracer: Tracer | None = None

    def snapshot(self, monotonic: float) -> Meter:
        """A copy that another thread may take."""
        counters = Counter(dict(self.counters))
        working = self.working
        custom = dict(self.custom).items()
        return Meter(
            counters,
            dict(self.gauges),
            dict(self.conditions),
            stalled=working and (working[0], max(0.0, monotonic - working[1])),
            histograms={key: histogram.copy() for key, histogram in dict(self.histograms).items()},
            custom={series: value.copy() if isinstance(value, Histogram) else value for series, value in custom},
            positions=dict(self.positions),
            incidents=self.incidents,
            identity=self.identity,
            taken_at=monotonic,
            spans=self.tracer.take_finished() if self.tracer else [],
        )
