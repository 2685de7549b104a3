"""A window stage as it works at its place in a plan."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from voltray.core.windows.aggregation import Aggregation
from voltray.core.windows.shapes import TimeWindow, Window

AT_WINDOW_END = "at_window_end"


@dataclass(frozen=True)
class Definition:
    name: str
    window: Window
    aggregation: Aggregation
    clock: Literal["event", "source", "arrival", "chained"]
    """Where times come from: the `time` option, the source's timestamps, our clock, or the window before."""
    recovery: Literal["replay", "hold", "store", "none"]
    """What saves an open window from a crash. With "hold", input is acknowledged once its windows are delivered."""
    grace: int | None
    """In microseconds. With `None`, windows stay open until the input ends."""
    reads_source: bool
    """No emitter stands before it, so its input has the source's partitions."""
    earlier: Window | None = None
    """For a chained window, the one before."""

    @property
    def time_window(self) -> TimeWindow:
        assert isinstance(self.window, TimeWindow)
        return self.window
