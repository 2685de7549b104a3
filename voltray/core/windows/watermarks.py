"""Decides when windows close: each sender marks how far its partitions have come, and the receiver combines marks."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voltray.core.chunk import Indices
from voltray.core.context import Context
from voltray.core.destinations import InputState
from voltray.core.values import seconds
from voltray.core.windows.definition import Definition
from voltray.core.windows.shapes import TimeWindow
from voltray.core.windows.times import NEVER, as_text

_SECOND = 10**6


class Mark(NamedTuple):
    """Follows a sender's data. It holds frontiers, not watermarks, so that it changes only when it matters."""

    sender: int
    senders: int
    lowest: int | None
    """What the slowest active partition allows; `None` if all are idle or have ended."""
    slowest: str = ""
    highest: int = NEVER
    """With no active partition: the latest time seen."""
    by_clock: int | None = None
    """With no active partition: what the clock allows, for a window that closes by it."""
    exhausted: bool = False
    """Every partition has ended, or has been silent for `close_after_silence`."""


class Watermarks:
    """The sender's side."""

    def __init__(self, definition: Definition, context: Context) -> None:
        self.highest: dict[str, int] = {}
        self._definition = definition
        self._window = definition.time_window
        self._context = context
        self._partitions = context.partitions if definition.reads_source else ("its input",)
        self._fed_at = dict.fromkeys(self._partitions, context.clock.monotonic())

    def partition(self, name: str) -> str:
        return name if self._definition.reads_source else self._partitions[0]

    def observe(self, partition: str, times: Indices) -> NDArray[np.bool_] | None:
        """Take in a batch's times. Gives the records whose own partition had already closed a window of theirs."""
        before = self.highest.get(partition, NEVER)
        self.highest[partition] = max(before, int(times.max()))
        self._fed_at[partition] = self._context.clock.monotonic()
        grace = self._definition.grace
        if grace is None or times.min() >= self._window.frontier_at(self.highest[partition] - grace):
            return None
        so_far = np.maximum(np.maximum.accumulate(times), before)
        return times < self._window.frontier_at(so_far - grace)

    def _frontier(self, partition: str) -> int:
        grace = self._definition.grace
        if grace is None or partition not in self.highest:
            return NEVER
        return self._window.frontier_at(self.highest[partition] - grace)

    def ahead_of(self, frontier: int) -> Collection[str]:
        return [name for name in self._partitions if self._frontier(name) > frontier]

    def mark(self, state: InputState) -> Mark:
        definition, window, context = self._definition, self._window, self._context
        sender = context.instance, context.instances
        running = [name for name in self._partitions if name not in state.ended]
        highest = max(self.highest.values(), default=NEVER)
        if not running or (state.ended and not definition.reads_source):
            return Mark(*sender, None, highest=highest, exhausted=True)
        if definition.clock == "arrival":
            return Mark(*sender, self._by_clock(0), "the clock")
        if definition.clock == "chained":
            return Mark(*sender, self._after_window(state.frontier), "the window before")
        quiet = {
            name: state.read_at - self._fed_at[name]
            for name in running
            if definition.grace is not None and (name in state.caught_up or not definition.reads_source)
        }
        silence = np.inf if window.close_after_silence is None else seconds(window.close_after_silence)
        if active := [name for name in running if quiet.get(name, -1) < min(seconds(window.idle_timeout), silence)]:
            slowest = min(active, key=self._frontier)
            return Mark(*sender, self._frontier(slowest), slowest)
        waited = context.clock.monotonic() - state.read_at
        by_clock = (
            self._by_clock((definition.grace or 0) + int(waited * _SECOND)) if definition.clock == "source" else None
        )
        return Mark(*sender, None, "", highest, by_clock, min(quiet.values()) >= silence)

    def _by_clock(self, delay: int) -> int:
        # Whole tenths of a second keep an idle session window from sending a mark at every look.
        now = int(self._context.clock.now() * 10) * _SECOND // 10
        return self._window.frontier_at(now - delay)

    def _after_window(self, frontier: int | None) -> int:
        earlier = self._definition.earlier
        if frontier is None or not isinstance(earlier, TimeWindow):
            return NEVER
        return self._window.frontier_at(earlier.needed_from(frontier) if self._window.time else frontier)


class Marks:
    """The receiver's side."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._marks: dict[int, Mark] = {}

    def hear(self, mark: Mark) -> None:
        self._marks[mark.sender] = mark

    def frontier(self) -> tuple[int, str]:
        """How far windows may close, and what keeps them from closing further."""
        window, marks = self._definition.time_window, list(self._marks.values())
        if not marks or len(marks) < marks[0].senders:
            return NEVER, "waiting for the sources to start"
        if active := [(mark.lowest, mark.slowest) for mark in marks if mark.lowest is not None]:
            frontier, slowest = min(active)
            return frontier, f"held at {as_text(frontier)} by {slowest}"
        highest = max(mark.highest for mark in marks)
        if all(mark.exhausted for mark in marks):
            frontier = window.last_end(highest)
        else:
            frontier = window.frontier_at(highest - (self._definition.grace or 0))
        by_clock = min((mark.by_clock for mark in marks if mark.by_clock is not None), default=NEVER)
        return max(frontier if highest > NEVER else NEVER, by_clock), "every partition is idle"
