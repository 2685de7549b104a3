"""The open windows of one node, as frames of partial aggregates."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import polars as pl

from voltray.core.chunk import Indices
from voltray.core.windows.aggregation import END, START, TIME, Aggregation, stacked
from voltray.core.windows.definition import Definition
from voltray.core.windows.shapes import SessionWindow, SlicedWindow
from voltray.core.windows.times import NEVER

LAST = "<last>"
_SESSION = "<session>"
_ROWS_PER_PAGE = 200_000
_MOST_FRAMES = 64


class _Held(NamedTuple):
    frame: pl.DataFrame
    earliest: int


class State(ABC):
    """In a frame of partials, `START` is no later than the time of any record in the row."""

    def __init__(self, aggregation: Aggregation) -> None:
        self.closed = NEVER
        """The frontier."""
        self._aggregation = aggregation
        self._held: list[_Held] = []
        self._rows_when_compacted = 0

    def __len__(self) -> int:
        return sum(len(held.frame) for held in self._held)

    @abstractmethod
    def cells(self, times: Indices) -> list[pl.Series]:
        """Columns that group a key's records, such that all of a group fall in the same windows."""

    @abstractmethod
    def partials(self, records: pl.DataFrame, times: Indices) -> pl.DataFrame:
        """Pre-aggregate a batch. This runs in the sender, and touches no state."""

    @abstractmethod
    def compacted(self, partials: pl.DataFrame) -> pl.DataFrame:
        """The same state in as few rows as can hold it."""

    @abstractmethod
    def close(self, frontier: int) -> pl.DataFrame | None:
        """Move `closed` towards `frontier`, by a page of results at most, and give those results."""

    def add(self, partials: pl.DataFrame) -> None:
        self._keep(partials)
        if len(self) > max(_ROWS_PER_PAGE, 2 * self._rows_when_compacted):
            self.compact()
        elif len(self._held) > _MOST_FRAMES:
            self._held, small = self._held[:1], self._held[1:]
            self._keep(stacked([held.frame for held in small]).rechunk())

    def compact(self) -> None:
        if self._held:
            self._keep(self.compacted(stacked(self._take(None))))
        self._rows_when_compacted = len(self)

    def earliest(self) -> int:
        """No record before this time feeds an open window."""
        return min((held.earliest for held in self._held), default=-NEVER)

    def drain(self) -> list[pl.DataFrame]:
        """Remove and give all the partials."""
        return self._take(None)

    def _keep(self, frame: pl.DataFrame) -> None:
        if len(frame):
            self._held.append(_Held(frame, int(frame[START].to_numpy().min())))

    def _take(self, before: int | None) -> list[pl.DataFrame]:
        """Remove the frames that have a row starting before a time."""
        taken = [held.frame for held in self._held if before is None or held.earliest < before]
        self._held = [held for held in self._held if before is not None and held.earliest >= before]
        return taken


class Slices(State):
    """Tumbling and sliding windows. A record is aggregated once, into its slice, however many windows share that."""

    def __init__(self, aggregation: Aggregation, window: SlicedWindow) -> None:
        super().__init__(aggregation)
        self._window = window
        self._size, self._slide = window.lengths()
        self._length = window.slice_length()

    def cells(self, times: Indices) -> list[pl.Series]:
        return [pl.Series(START, times // self._length * self._length)]

    def partials(self, records: pl.DataFrame, times: Indices) -> pl.DataFrame:
        return self._aggregation.partials(records.hstack(self.cells(times)), [START])

    def compacted(self, partials: pl.DataFrame) -> pl.DataFrame:
        return self._aggregation.merged(partials, [START])

    def close(self, frontier: int) -> pl.DataFrame | None:
        before, self.closed = self.closed, frontier
        if not (taken := self._take(frontier)):
            return None
        slices = stacked(taken)
        starts = slices[START].to_numpy()
        frontier = self.closed = self._page_end(starts, before, frontier)
        if not (due := starts < frontier).all():
            self._keep(slices.filter(~due))
            slices = slices.filter(due)
        slices = self.compacted(slices)
        if self._size == self._slide:
            windows = slices.with_columns((pl.col(START) + self._size).alias(END))
        else:
            windows = self._overlapping(slices, before, frontier)
            self._keep(slices.filter(pl.col(START) >= self._window.needed_from(frontier)))
        self._rows_when_compacted = min(self._rows_when_compacted, len(self))
        return self._aggregation.results(windows.sort(END))

    def _page_end(self, starts: Indices, before: int, frontier: int) -> int:
        """A frontier that closes at least one window, and not so many that their rows would flood the next node."""
        allowed = max(_ROWS_PER_PAGE, len(starts) // 8) * self._slide // self._size
        if len(starts) <= allowed or self._window.frontier_at(before) + self._slide >= frontier:
            return frontier
        first = self._window.frontier_at(max(before, int(starts.min()))) + self._slide
        return min(frontier, max(first, self._window.frontier_at(int(np.partition(starts, allowed)[allowed]))))

    def _overlapping(self, slices: pl.DataFrame, before: int, frontier: int) -> pl.DataFrame:
        starts = slices[START].to_numpy()
        first = self._window.frontier_at(np.maximum(starts, before)) + self._slide
        counts = np.maximum((np.minimum(starts + self._size, frontier) - first) // self._slide + 1, 0)
        rows = np.repeat(np.arange(len(slices)), counts)
        ends = first[rows] + (np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]) * self._slide
        windows = self._aggregation.merged(slices[rows].with_columns(pl.Series(END, ends)), [END])
        return windows.with_columns((pl.col(END) - self._size).alias(START))


class Sessions(State):
    def __init__(self, aggregation: Aggregation, window: SessionWindow) -> None:
        super().__init__(aggregation)
        self._gap, self._cap = window.lengths()
        self._end = pl.min_horizontal(pl.col(LAST) + self._gap, (pl.col(START) // self._cap + 1) * self._cap)
        self._first_end = -NEVER
        """No open session ends before this."""

    def cells(self, times: Indices) -> list[pl.Series]:
        # Records within one gap-long stretch are less than a gap apart, which saves sorting them.
        return [pl.Series("<stretch>", times // self._gap), pl.Series("<period>", times // self._cap)]

    def partials(self, records: pl.DataFrame, times: Indices) -> pl.DataFrame:
        cells = self.cells(times)
        names = [cell.name for cell in cells]
        bounds = [pl.col(TIME).min().alias(START), pl.col(TIME).max().alias(LAST)]
        return self._aggregation.partials(records.hstack(cells), names, bounds)

    def add(self, partials: pl.DataFrame) -> None:
        if len(partials):
            self._first_end = min(self._first_end, partials.select(self._end.min()).item())
            super().add(partials.drop("<stretch>", "<period>", strict=False))

    def compacted(self, partials: pl.DataFrame) -> pl.DataFrame:
        keys = self._aggregation.key_columns()
        # Each key gets a stretch of the time axis to itself, so that one running maximum serves them all.
        offset = pl.struct(keys).rle_id().cast(pl.Int128) * 2**62 if keys else pl.lit(0)
        reach = (offset + self._end).cum_max().shift()
        session = (offset + pl.col(START) >= reach).fill_null(True).cum_sum().alias(_SESSION)
        numbered = partials.sort(*keys, START).with_columns(session)
        return self._aggregation.merged(numbered, [_SESSION], [pl.col(START).min(), pl.col(LAST).max()]).drop(_SESSION)

    def close(self, frontier: int) -> pl.DataFrame | None:
        self.closed = frontier
        if frontier < self._first_end:
            return None
        sessions = self.compacted(stacked(self._take(None))).with_columns(self._end.alias(END))
        ends = sessions[END].to_numpy()
        self._keep(sessions.filter(ends > frontier).drop(END))
        self._first_end = int(ends[ends > frontier].min(initial=-NEVER))
        self._rows_when_compacted = len(self)
        over = sessions.filter(ends <= frontier).with_columns(truncated=pl.col(END) < pl.col(LAST) + self._gap)
        return self._aggregation.results(over.sort(END), ["truncated"])


def new_state(definition: Definition) -> State:
    if isinstance(definition.window, SessionWindow):
        return Sessions(definition.aggregation, definition.window)
    assert isinstance(definition.window, SlicedWindow)
    return Slices(definition.aggregation, definition.window)
