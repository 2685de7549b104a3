"""A clock that the test controls."""

from __future__ import annotations

from voltray.core.clock import Clock
from voltray.core.errors import VoltrayError

_START = 1_800_000_000.0


class ManualClock(Clock):
    """Time passes only when something sleeps on it. `now` is the date at first, in seconds since 1970."""

    def __init__(self, now: float = _START) -> None:
        self._elapsed = 0.0
        self._start = now
        self.limit = float("inf")
        """A sleep that ends later than this fails, so that an endless outage does not hang the test."""

    def monotonic(self) -> float:
        return self._elapsed

    def now(self) -> float:
        return self._start + self._elapsed

    def sleep(self, seconds: float) -> None:
        self._elapsed += seconds
        if self._elapsed > self.limit:
            raise VoltrayError("the pipeline has not finished in the simulated time allowed")
