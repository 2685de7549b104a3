"""What a job has done so far, and what holds it up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from voltray.core.meter import Histogram, Key, Meter
from voltray.core.plan import SOURCE
from voltray.engine.messages import Address

_STALL_SECONDS = 5


@dataclass(frozen=True)
class ExecutionReport:
    """The totals of a run. Records that were replayed after a restart count again."""

    records_read: int
    records_written: int
    """Over all sinks, dead letters included."""
    epochs_committed: int
    """Rounds of commits."""
    dead_letters: int
    records_skipped: int
    """Bad records that the error policy let go, and tombstones that no sink could take."""
    late_records: int
    restarts: int
    seconds: float


@dataclass(frozen=True)
class Status:
    state: str
    """One of starting, running, draining, finished and failed."""
    seconds: float
    counters: Counter[Key]
    """Totals by measure and stage, those of actors that have died included."""
    meters: dict[Address, Meter]
    """The latest from each living node, and from the supervisor."""
    all_meters: Sequence[Meter] = ()
    """Those, and the last from each actor that has died."""

    def total(self, measure: str, stage: str | None = None) -> float:
        return sum(value for key, value in self.counters.items() if key[0] == measure and stage in (None, key[1]))

    def gauges(self, measure: str, stage: str | None = None) -> list[float]:
        """One value from each living node that has this gauge."""
        pairs = (pair for meter in self.meters.values() for pair in meter.gauges.items())
        return [value for key, value in pairs if key[0] == measure and stage in (None, key[1])]

    def histogram(self, measure: str, stage: str) -> Histogram:
        key = measure, stage
        return Histogram.merged(meter.histograms[key] for meter in self.all_meters if key in meter.histograms)

    def running_for(self) -> dict[str, float]:
        """For each stage that is in the middle of a batch, the longest that one has taken so far."""
        return dict(sorted(meter.stalled for meter in self.meters.values() if meter.stalled))

    def conditions(self, name: str) -> dict[str, str]:
        """By stage: its `outage`, its `last_error`, what it is `blocked_by`, or what holds its `watermark`."""
        pairs = (pair for meter in self.meters.values() for pair in meter.conditions.items())
        return {stage: text for (kind, stage), text in pairs if kind == name}

    def problems(self) -> list[str]:
        """Outages and stalls, in words."""
        long = {
            stage: f"one batch has taken {seconds:.0f} s"
            for stage, seconds in self.running_for().items()
            if seconds >= _STALL_SECONDS
        }
        return [f"{stage}: {text}" for stage, text in (long | self.conditions("outage")).items()]

    def report(self) -> ExecutionReport:
        return ExecutionReport(
            records_read=int(self.total("records_in", SOURCE)),
            records_written=int(self.total("records_written")),
            epochs_committed=int(self.total("epochs_committed")),
            dead_letters=int(self.total("dead_letters")),
            records_skipped=int(self.total("skipped") + self.total("tombstones_skipped")),
            late_records=int(self.total("late_records")),
            restarts=int(self.total("restarts")),
            seconds=self.seconds,
        )
