"""What one actor has counted and is doing. The supervisor collects it with each ping."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

Key = tuple[str, str]
"""A measure's name, and the stage that it is about."""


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

    def snapshot(self, monotonic: float) -> Meter:
        """A copy that another thread may take."""
        working = self.working
        stalled = working and (working[0], monotonic - working[1])
        return Meter(Counter(dict(self.counters)), dict(self.gauges), dict(self.conditions), None, stalled)
