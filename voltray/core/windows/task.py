"""The part of a time window that runs in its own node: merge, close and emit."""

from __future__ import annotations

import heapq
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

import numpy as np
import polars as pl

from voltray.core.batch import Batch, Rejection
from voltray.core.chunk import DerivedChunk
from voltray.core.context import Context
from voltray.core.destinations import EmitterTask, Output
from voltray.core.formats.json import encode_json_value
from voltray.core.windows.aggregation import START, TypeGuard
from voltray.core.windows.definition import AT_WINDOW_END, Definition
from voltray.core.windows.feeder import LATE, Crowding
from voltray.core.windows.states import LAST, new_state
from voltray.core.windows.times import NEVER
from voltray.core.windows.watermarks import Mark, Marks

CROWDED_ROWS = 500_000
_ROWS_PER_BATCH = 20_000
_REST_PER_SECOND_OF_CLOSING = 2
_REST_PER_SECOND_OF_COUNTING = 100


def result_batch(definition: Definition, results: pl.DataFrame, stable: bool = True) -> Batch:
    """Results with their ids and positions. Ids that are not `stable` also differ between runs and attempts."""
    ends = results["window_end"].dt.epoch("us").to_numpy()
    ids = partial(
        _ids, definition.name if stable else f"{definition.name}/{uuid.uuid4().hex[:12]}", definition, results
    )
    return Batch(
        results, DerivedChunk(definition.name, results, int(ends[-1]), make_ids=ids, times=ends - 1, places=ends - 1)
    )


def _ids(prefix: str, definition: Definition, results: pl.DataFrame) -> list[str]:
    rows = results.select(*definition.aggregation.keys, pl.col("window_start", "window_end").dt.epoch("us")).iter_rows()
    return [f"{prefix}:{encode_json_value(key).decode()}:{start}-{end}" for *key, start, end in rows]


class WindowTask(EmitterTask):
    def __init__(self, definition: Definition, context: Context) -> None:
        self._definition = definition
        self._context = context
        self._state = new_state(definition)
        self._marks = Marks(definition)
        self._types = TypeGuard()
        self._emitted_before = context.resume.get(definition.name, NEVER)
        self._allowed = NEVER
        self._latest = NEVER
        self._paging = False
        self._rested_at = self._count_due = 0.0
        self._holds: list[tuple[int, int, Callable[[], None]]] = []
        self._numbers = count()

    def accept(self, batch: Batch, output: Output) -> Sequence[Rejection] | None:
        if isinstance(batch.note, Mark):
            self._marks.hear(batch.note)
            self._allowed, reason = self._marks.frontier()
            self._context.condition("watermark", reason)
            return None
        partials = batch.frame()
        if conflict := self._types.conflict(partials):
            return [Rejection(row, conflict) for row in range(len(partials))]
        late = partials[START].to_numpy() < self._state.closed
        if late.any():
            partials = partials.filter(~late)
        if len(partials):
            self._state.add(partials)
            latest = int(partials[LAST if LAST in partials.columns else START].to_numpy().max())
            self._latest = max(self._latest, latest)
            if self._definition.recovery == "hold":
                heapq.heappush(self._holds, (latest, next(self._numbers), output.hold()))
            self._count_open()
        return [Rejection(row, LATE) for row in np.flatnonzero(late).tolist()]

    def deadline(self) -> float | None:
        return self._rested_at if self._allowed > self._state.closed else None

    def behind(self) -> bool:
        return self._paging

    def on_timer(self, output: Output) -> None:
        began = self._context.clock.monotonic()
        results = self._state.close(self._allowed)
        self._paging = self._state.closed < self._allowed
        # A close can cost as much as all that is open, so a large state is closed less often, not more slowly.
        now = self._context.clock.monotonic()
        self._rested_at = began if self._paging else now + _REST_PER_SECOND_OF_CLOSING * (now - began)
        if results is not None:
            results = results.filter(results["window_end"].dt.epoch("us") > self._emitted_before)
            for page in results.iter_slices(_ROWS_PER_BATCH):
                output.emit(AT_WINDOW_END, result_batch(self._definition, page, self._definition.recovery == "replay"))
        if self._holds:
            still_open = self._state.earliest()
            while self._holds and self._holds[0][0] < still_open:
                heapq.heappop(self._holds)[2]()
        self._context.gauge("watermark", self._state.closed / 1e6)
        self._count_open()

    def _count_open(self) -> None:
        """One for each key and slice, or session. That takes a merge, so it is done seldom."""
        if (began := self._context.clock.monotonic()) >= self._count_due:
            self._state.compact()
            self._context.gauge("open_windows", len(self._state))
            self._count_due = began + max(1, (self._context.clock.monotonic() - began) * _REST_PER_SECOND_OF_COUNTING)

    def finish(self, output: Output, complete: bool) -> None:
        if self._definition.recovery != "replay" and self._latest > NEVER:
            self._allowed = max(self._allowed, self._definition.time_window.last_end(self._latest))
        while self._allowed > self._state.closed:
            self.on_timer(output)

    def frontier(self) -> int | None:
        return self._state.closed if self._state.closed > NEVER else None

    def feedback(self) -> Crowding:
        return Crowding(self._allowed if len(self._state) > CROWDED_ROWS else None)
