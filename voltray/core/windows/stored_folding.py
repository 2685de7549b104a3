"""What the rows of a stored page mean for each kind of window. The in-memory windows do the arithmetic."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import polars as pl

from voltray.core.batch import Batch
from voltray.core.chunk import DerivedChunk
from voltray.core.clock import Clock
from voltray.core.context import Context
from voltray.core.destinations import Output
from voltray.core.values import microseconds
from voltray.core.windows.aggregation import START, TIME, stacked
from voltray.core.windows.counting import SINCE, CountTask
from voltray.core.windows.definition import Definition
from voltray.core.windows.shapes import CountWindow, SessionWindow
from voltray.core.windows.states import LAST, State, new_state
from voltray.core.windows.stored_manifest import Manifest
from voltray.core.windows.stored_members import allowed
from voltray.core.windows.task import result_batch
from voltray.core.windows.times import NEVER

_FOR_EVER = -NEVER


class Closing(NamedTuple):
    results: pl.DataFrame | None
    remainder: pl.DataFrame | None
    closed: int


class Folding(ABC):
    def __init__(self, definition: Definition, context: Context) -> None:
        self._definition = definition
        self._context = context

    @abstractmethod
    def gathered(self, frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
        """What feeders sent, or pages, oldest first, as one page."""

    def compacted(self, frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
        return self.gathered(frames)

    @abstractmethod
    def bounds(self, frame: pl.DataFrame, closed: int) -> tuple[int, int]:
        """A page's `earliest` and `due`."""

    @abstractmethod
    def seal(self, manifest: Manifest) -> None:
        """Move `manifest.sealed` as far as it may go."""

    def frontier(self, manifest: Manifest) -> int:
        return manifest.sealed

    @abstractmethod
    def close(self, frames: Sequence[pl.DataFrame], closed: int, frontier: int) -> Closing:
        """Go some way from `closed` to `frontier`. The frames hold all of their keys' rows from before it."""

    @abstractmethod
    def batch(self, results: pl.DataFrame, end: int, identity: str) -> Batch:
        """Results with their ids. `end` counts them and all earlier ones, by which a later store knows a repeat."""


def _least(frame: pl.DataFrame, column: str) -> Any:
    return frame[column].min() if column in frame.columns else None


class TimeFolding(Folding):
    def _state(self, frames: Sequence[pl.DataFrame]) -> State:
        state = new_state(self._definition)
        state.add(stacked(frames))
        return state

    def gathered(self, frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
        return stacked(self._state(frames).drain())

    def compacted(self, frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
        return new_state(self._definition).compacted(stacked(frames))

    def bounds(self, frame: pl.DataFrame, closed: int) -> tuple[int, int]:
        window, earliest = self._definition.time_window, _least(frame, START)
        if isinstance(window, SessionWindow):
            gap, cap = window.lengths()
            return earliest, min(_least(frame, LAST) + gap, (earliest // cap + 1) * cap)
        return earliest, window.frontier_at(max(earliest, closed)) + window.lengths()[1]

    def seal(self, manifest: Manifest) -> None:
        frontier, reason = allowed(self._definition, manifest)
        manifest.sealed = max(manifest.sealed, frontier)
        self._context.condition("watermark", reason)

    def close(self, frames: Sequence[pl.DataFrame], closed: int, frontier: int) -> Closing:
        state = self._state(frames)
        state.closed = closed
        results = state.close(frontier)
        left = state.drain()
        return Closing(results, stacked(left) if left else None, state.closed)

    def batch(self, results: pl.DataFrame, end: int, identity: str) -> Batch:
        batch = result_batch(self._definition, results)
        return replace(batch, chunk=replace(batch.chunk, end=end, identity=identity))


class _StoppedClock(Clock):
    """Stored times must mean the same in every process, so here even timers go by the date."""

    def __init__(self, now: float) -> None:
        self._now = now

    def monotonic(self) -> float:
        return self._now


class _Collected(list[pl.DataFrame]):
    def emit(self, trigger: str, results: pl.DataFrame) -> None:
        self.append(results)


class CountFolding(Folding):
    """A page has records that wait to be counted, which have a `TIME`, and open windows, which have a `SINCE`.

    Its frontier is the date at which the records were last counted.
    """

    def gathered(self, frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
        return pl.concat(frames, how="diagonal_relaxed")

    def bounds(self, frame: pl.DataFrame, closed: int) -> tuple[int, int]:
        window = self._definition.window
        assert isinstance(window, CountWindow)
        if (arrived := _least(frame, TIME)) is not None:
            return NEVER, arrived
        # The margin covers the rounding of seconds.
        return NEVER, int(_least(frame, SINCE) * 1e6) + microseconds(window.max_wait) + 2

    def seal(self, manifest: Manifest) -> None:
        now = int(self._context.clock.now() * 1e6)
        if any(page.due <= now for page in manifest.pages):
            manifest.sealed = max(manifest.sealed, now)

    def frontier(self, manifest: Manifest) -> int:
        return _FOR_EVER if all(member.ended for member in manifest.members.values()) else manifest.sealed

    def close(self, frames: Sequence[pl.DataFrame], closed: int, frontier: int) -> Closing:
        rows, results = self.gathered(frames), _Collected()
        output = cast(Output, results)
        task = CountTask(self._definition, replace(self._context, clock=_StoppedClock(frontier / 1e6)))
        keys = self._definition.aggregation.key_columns()
        of_records = [name for name in rows.columns if name.startswith(("<input ", TIME, "<order>"))]
        if SINCE in rows.columns:
            task.open = rows.filter(pl.col(SINCE).is_not_null()).drop(of_records)
        if of_records and len(records := rows.select(*keys, *of_records).filter(pl.col(TIME).is_not_null())):
            task.accept(Batch.of(records), output)
        if frontier == _FOR_EVER:
            task.finish(output, complete=True)
        else:
            task.on_timer(output)
        return Closing(stacked(results) if results else None, task.open, NEVER)

    def batch(self, results: pl.DataFrame, end: int, identity: str) -> Batch:
        return Batch(results, DerivedChunk(self._definition.name, results, end, identity))


def new_folding(definition: Definition, context: Context) -> Folding:
    return (CountFolding if isinstance(definition.window, CountWindow) else TimeFolding)(definition, context)
