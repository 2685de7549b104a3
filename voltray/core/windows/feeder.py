"""The part of a window stage that runs in its senders: times, lateness, pre-aggregation and the shuffle."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from voltray.core.batch import Batch, Rejection, Result
from voltray.core.chunk import Indices
from voltray.core.context import Context
from voltray.core.destinations import Feeder, InputState, Part
from voltray.core.errors import LateRecord
from voltray.core.expressions import Selection
from voltray.core.isolate import isolate
from voltray.core.values import microseconds
from voltray.core.windows.aggregation import TIME, Aggregation
from voltray.core.windows.definition import Definition
from voltray.core.windows.states import new_state
from voltray.core.windows.times import NEVER, as_text, read_times
from voltray.core.windows.watermarks import Mark, Watermarks

LATE = "late"
"""How the receiving node words its refusal of a partial aggregate whose window has closed."""


class Crowding(NamedTuple):
    """Feedback: a node holds so many open windows that partitions past this frontier should wait; or it does not."""

    frontier: int | None


def shuffled(aggregation: Aggregation, frame: pl.DataFrame, targets: int) -> Iterator[tuple[int, Indices]]:
    """The rows for each receiving node."""
    shards = aggregation.shards(frame, targets)
    for target in np.unique(shards).tolist():
        yield target, np.flatnonzero(shards == target)


class WindowFeeder(Feeder):
    def __init__(self, definition: Definition, context: Context, targets: int) -> None:
        self._definition = definition
        self._window = definition.time_window
        self._aggregation = definition.aggregation
        self._context = context
        self._targets = targets
        time = {} if self._window.time is None else {TIME: self._window.time}
        self._selection = Selection(self._aggregation.selectors() | time)
        self._state = new_state(definition)
        self._watermarks = Watermarks(definition, context)
        self._delivered = context.delivered.get(definition.name, NEVER)
        self._mark: Mark | None = None
        self._crowding: dict[int, Crowding] = {}

    def feed(self, batch: Batch) -> tuple[list[Part], Result]:
        return self._feed(batch, replaying=False)

    def replay(self, batch: Batch) -> tuple[list[Part], Result]:
        return self._feed(batch, replaying=True)

    def _feed(self, batch: Batch, replaying: bool) -> tuple[list[Part], Result]:
        parts: list[Part] = []
        return parts, isolate(partial(self._aggregate, parts, replaying), batch)

    def _aggregate(self, parts: list[Part], replaying: bool, batch: Batch) -> Result:
        """Everything that can raise comes before the watermark moves, so that a bad record never moves it."""
        selected = self._selection.frame(batch)
        times, rejections = self._times(batch, selected)
        result = Result(rejected=[(batch, rejections)])
        if rejections:
            good = np.delete(np.arange(len(batch)), [rejection.row for rejection in rejections])
            batch, selected, times = batch.take(good), selected[good], times[good]
            if not len(good):
                return result
        records = self._aggregation.records(selected, times, batch)
        partials = self._state.partials(records, times)
        late = self._watermarks.observe(self._watermarks.partition(batch.chunk.partition), times)
        if not replaying and times.min() < self._delivered:
            late = (times < self._delivered) | (False if late is None else late)
        if late is not None and late.any():
            if not replaying:
                result.add(self._late(batch.take(np.flatnonzero(late)), times[late]))
            timely = np.flatnonzero(~late)
            batch, records, times = batch.take(timely), records[timely], times[timely]
            partials = self._state.partials(records, times)
        if self._targets == 1:
            pieces = [(0, partials)] if len(partials) else []
        else:
            pieces = [(target, partials[rows]) for target, rows in shuffled(self._aggregation, partials, self._targets)]
        for target, piece in pieces:
            parts.append(Part(Batch.of(piece), target, partial(self._refused, batch, records, piece)))
        return result

    def _times(self, batch: Batch, selected: pl.DataFrame) -> tuple[Indices, list[Rejection]]:
        now = int(self._context.clock.now() * 1e6)
        if self._definition.clock == "arrival":
            return np.full(len(batch), now), []
        if self._definition.clock == "chained":
            return (selected[TIME].dt.epoch("us").to_numpy() if self._window.time else batch.positions()), []
        latest = now + microseconds(self._window.max_ahead)
        if self._window.time is not None:
            return read_times(selected[TIME], self._window.time_unit, latest)
        stamps = pl.Series(batch.timestamps(), dtype=pl.Int64)
        # Kafka says -1 for a message without a timestamp.
        return read_times(stamps.set(stamps < 0, None), "us", latest)

    def _late(self, batch: Batch, times: Indices) -> Result:
        self._context.count("late_records", len(batch))
        policy = self._window.late
        if policy is None:
            errors = (LateRecord(f"a window for {as_text(time)} had already closed") for time in times.tolist())
            return Result(rejected=[(batch, list(map(Rejection, range(len(batch)), errors)))])
        return Result(diverted=[] if policy == "drop" else [(str(policy), batch)])

    def _refused(
        self, batch: Batch, records: pl.DataFrame, sent: pl.DataFrame, refusals: Sequence[Rejection]
    ) -> Result:
        """Finds the records behind partial aggregates, all of which were refused for one reason."""
        times = records[TIME].to_numpy()
        groups = records.select(self._aggregation.key_columns()).hstack(self._state.cells(times))
        refused = sent[[refusal.row for refusal in refusals]].select(groups.columns)
        matching = groups.with_row_index("<row>").join(refused, on=groups.columns, how="semi", nulls_equal=True)
        rows = np.sort(matching["<row>"].to_numpy()).astype(np.int64)
        if refusals[0].error == LATE:
            return self._late(batch.take(rows), times[rows])
        return Result(rejected=[(batch, [Rejection(row, refusals[0].error) for row in rows.tolist()])])

    def advance(self, state: InputState) -> list[Part]:
        mark = self._watermarks.mark(state)
        if mark == self._mark:
            return []
        self._mark = mark
        return [Part(Batch.of([], note=mark), target) for target in range(self._targets)]

    def hear(self, target: int, feedback: Any) -> None:
        self._crowding[target] = feedback

    def too_far_ahead(self) -> Collection[str] | None:
        frontiers = [crowding.frontier for crowding in self._crowding.values() if crowding.frontier is not None]
        return self._watermarks.ahead_of(max(frontiers)) if frontiers and self._definition.reads_source else None

    def highest_times(self) -> dict[str, int]:
        return self._watermarks.highest
