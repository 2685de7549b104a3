"""Turns successive totals into rates over the last few seconds."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from voltray.core.meter import Histogram, Key, Meter
from voltray.engine.messages import SUPERVISOR, Address
from voltray.engine.status import Status

WINDOW_SECONDS = 6


class Rates:
    """Nodes report at their own pace, so each is measured between two of its own reports, by its own clock."""

    def __init__(self) -> None:
        self._reports: dict[Address, deque[Meter]] = {}

    def update(self, status: Status) -> None:
        self._reports = {address: self._reports.get(address, deque()) for address in status.meters}
        for address, meter in status.meters.items():
            reports = self._reports[address]
            if reports and reports[-1].identity != meter.identity:
                reports.clear()
            if not reports or meter.taken_at > reports[-1].taken_at:
                reports.append(meter)
            while len(reports) > 2 and meter.taken_at - reports[1].taken_at >= WINDOW_SECONDS:
                reports.popleft()

    def _spans(self, host: str | None) -> Iterator[tuple[Meter, Meter]]:
        for address, reports in self._reports.items():
            if len(reports) > 1 and address != SUPERVISOR and host in (None, address.stage):
                yield reports[0], reports[-1]

    def known(self) -> bool:
        return any(self._spans(None))

    def by_node(self, measure: str, stage: str | None, host: str | None = None) -> list[float]:
        """Growth per second in each node, or each of `host`'s. With no `stage`, over all that run in it."""
        return [
            max(0, _total(new, measure, stage) - _total(old, measure, stage)) / (new.taken_at - old.taken_at)
            for old, new in self._spans(host)
        ]

    def per_second(self, measure: str, stage: str | None = None) -> float:
        return sum(self.by_node(measure, stage))

    def share(self, measure: str, stage: str | None, host: str | None = None) -> float:
        """For a measure in seconds: the share of its time that the worst node spent so."""
        return min(1.0, max(self.by_node(measure, stage, host), default=0.0))

    def recent(self, key: Key) -> Histogram:
        pairs = [(old.histograms.get(key, Histogram()), new.histograms.get(key)) for old, new in self._spans(None)]
        return Histogram.merged(new.since(old) for old, new in pairs if new)


def _total(meter: Meter, measure: str, stage: str | None) -> float:
    if stage is None:
        total: float = sum(value for key, value in meter.counters.items() if key[0] == measure)
    else:
        total = meter.counters[measure, stage]
    # A batch is counted when it ends, but a slow one must show before that.
    if measure == "busy_seconds" and meter.stalled and stage in (None, meter.stalled[0]):
        total += meter.stalled[1]
    return total
