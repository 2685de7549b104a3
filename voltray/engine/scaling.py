"""Chooses how many source nodes to run, from the read lag and from how busy the nodes are."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from voltray.core.plan import SOURCE
from voltray.engine.messages import Address
from voltray.engine.status import Status

_BUSY_ENOUGH_TO_GROW = 0.25
"""Busy time leaves out reading and sending, so a node with no time to spare may show well under 1."""
_BUSY_AFTER_SHRINKING = 0.4
_WORTHWHILE_SHRINKING = 0.75
_INTERVALS_TO_CATCH_UP = 6
_CALM_INTERVALS = 6
_MOST_CALM_INTERVALS = 96
_WORTHWHILE_GAIN = 1.1
_INTERVALS_AFTER_NO_GAIN = 30


class Reading(NamedTuple):
    """A running pipeline's totals at one moment."""

    seconds: float
    sources: int
    records: float
    lag: float
    busy: dict[str, float]
    """For each stage, the seconds that its average node has worked."""
    outage: bool = False

    @classmethod
    def of(cls, status: Status, nodes: Collection[Address]) -> Reading | None:
        """`None` until every node has reported."""
        if status.state != "running" or not all(address in status.meters for address in nodes):
            return None
        worked = defaultdict(list)
        for address in nodes:
            meter = status.meters[address]
            finished = sum(value for (name, _), value in meter.counters.items() if name == "busy_seconds")
            worked[address.stage].append(finished + (meter.stalled[1] if meter.stalled else 0))
        return cls(
            status.seconds,
            len(worked[SOURCE]),
            status.total("records_in", SOURCE),
            sum(status.meters[address].gauges.get(("read_lag", SOURCE), 0) for address in nodes),
            {stage: sum(seconds) / len(seconds) for stage, seconds in worked.items()},
            bool(status.conditions("outage")),
        )


class Autoscaler:
    """Doubles under a backlog that is not going away, and shrinks after a long calm.

    It does not flap: the two thresholds lie far apart, shrinking that had to be undone doubles the calm needed next
    time, and growth that gained nothing is not repeated for a while.
    """

    def __init__(self, least: int, most: int, interval: float) -> None:
        self.least = least
        self.most = most
        self.wanted = least
        self._interval = interval
        self._last: Reading | None = None
        self._calm: list[float] = []
        self._calm_needed = _CALM_INTERVALS
        self._shrank_at = self._hold_until = -math.inf
        self._before_growing: tuple[int, float] | None = None

    def restart(self) -> None:
        """The nodes were started again, so earlier readings cannot be compared with later ones."""
        self._last, self._calm = None, []

    def observe(self, now: Reading) -> None:
        """Update `wanted`. Call it as often as convenient."""
        last = self._last
        if last and now.seconds - last.seconds < self._interval and not now.outage:
            return
        self._last = now
        if not last or now.outage or last.sources != now.sources:
            self._calm = []
            return
        elapsed = now.seconds - last.seconds
        rate = (now.records - last.records) / elapsed
        busy = max(seconds - last.busy[stage] for stage, seconds in now.busy.items()) / elapsed
        behind = now.lag > rate * self._interval / 2
        catching_up = (last.lag - now.lag) / elapsed * self._interval * _INTERVALS_TO_CATCH_UP >= now.lag
        if self._before_growing and self._before_growing[0] < now.sources:
            if behind and rate < self._before_growing[1] * _WORTHWHILE_GAIN:
                self._hold_until = now.seconds + self._interval * _INTERVALS_AFTER_NO_GAIN
            self._before_growing = None
        if behind:
            self._calm = []
            if not catching_up and busy >= _BUSY_ENOUGH_TO_GROW and now.seconds >= self._hold_until:
                self._grow(now, rate)
            return
        # Actors that were asked for, and have found no room, are not needed any more.
        self.wanted = max(self.least, min(self.wanted, now.sources))
        self._calm = [*self._calm, busy][-self._calm_needed :]
        if len(self._calm) == self._calm_needed:
            needed = max(self.least, math.ceil(now.sources * max(self._calm) / _BUSY_AFTER_SHRINKING))
            if needed <= now.sources * _WORTHWHILE_SHRINKING:
                self.wanted, self._shrank_at, self._calm = needed, now.seconds, []

    def _grow(self, now: Reading, rate: float) -> None:
        if now.seconds - self._shrank_at < 2 * self._calm_needed * self._interval:
            self._calm_needed = min(2 * self._calm_needed, _MOST_CALM_INTERVALS)
        self._shrank_at = -math.inf
        self._before_growing = now.sources, rate
        self.wanted = max(self.least, min(self.most, 2 * now.sources))
