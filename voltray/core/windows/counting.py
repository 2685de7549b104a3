"""Count windows. Only the receiving node knows where a key's window ends, so records cross unaggregated."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from voltray.core.batch import Batch, Rejection, Result
from voltray.core.context import Context
from voltray.core.destinations import EmitterTask, Feeder, Output, Part
from voltray.core.expressions import Selection
from voltray.core.isolate import isolate
from voltray.core.values import seconds
from voltray.core.windows.aggregation import END, START, TIME, TypeGuard, stacked
from voltray.core.windows.definition import AT_WINDOW_END, Definition
from voltray.core.windows.feeder import shuffled
from voltray.core.windows.shapes import CountWindow

_COUNT = "<count>"
_NUMBER = "<number>"
SINCE = "<since>"


class CountFeeder(Feeder):
    def __init__(self, definition: Definition, context: Context, targets: int) -> None:
        self._aggregation = definition.aggregation
        self._selection = Selection(self._aggregation.selectors())
        self._context = context
        self._targets = targets

    def feed(self, batch: Batch) -> tuple[list[Part], Result]:
        result = isolate(self._records, batch)
        return [
            Part(records.take(rows), target)
            for records in result.batches
            for target, rows in shuffled(self._aggregation, records.frame(), self._targets)
        ], result

    def _records(self, batch: Batch) -> Batch:
        now = np.full(len(batch), int(self._context.clock.now() * 1e6))
        records = self._aggregation.records(self._selection.frame(batch), now, batch)
        # A record that an aggregate cannot take must fail here, where it can be found.
        self._aggregation.partials(records, [TIME])
        return batch.with_data(records)


class CountTask(EmitterTask):
    def __init__(self, definition: Definition, context: Context) -> None:
        assert isinstance(definition.window, CountWindow)
        self._size = definition.window.size
        self._max_wait = seconds(definition.window.max_wait)
        self._aggregation = definition.aggregation
        self._holding = definition.recovery == "hold"
        self._context = context
        self._types = TypeGuard()
        self.open: pl.DataFrame | None = None
        self._oldest: float | None = None
        self._holds: deque[tuple[float, Callable[[], None]]] = deque()

    def accept(self, batch: Batch, output: Output) -> Sequence[Rejection] | None:
        records = batch.frame()
        if conflict := self._types.conflict(records):
            return [Rejection(row, conflict) for row in range(len(records))]
        now = self._context.clock.monotonic()
        if self._holding:
            self._holds.append((now, output.hold()))
        bounds = [pl.len().cast(pl.Int64).alias(_COUNT), pl.col(TIME).min().alias(START), pl.col(TIME).max().alias(END)]
        numbered = records.with_columns((self._places(records) // self._size).alias(_NUMBER))
        windows = self._aggregation.partials(numbered, [_NUMBER], [*bounds, pl.lit(now, pl.Float64).alias(SINCE)])
        if self.open is not None:
            totals = [pl.col(_COUNT).sum(), pl.col(START).min(), pl.col(END).max(), pl.col(SINCE).min()]
            windows = self._aggregation.merged(stacked([self.open, windows]), [_NUMBER], totals)
        self._emit(windows, pl.col(_COUNT) == self._size, output)
        return None

    def _places(self, records: pl.DataFrame) -> pl.Series:
        """How many records of its key come before each, from the start of the key's open window."""
        keys = self._aggregation.key_columns()
        counts = [records.select(pl.lit(1, pl.Int64).alias(_COUNT), *keys, TIME).drop(TIME)]
        counts = counts if self.open is None else [self.open.select(_COUNT, *keys), *counts]
        so_far = pl.col(_COUNT).cum_sum()
        return stacked(counts).select(so_far.over(keys) if keys else so_far).to_series().tail(len(records)) - 1

    def _emit(self, windows: pl.DataFrame, due: pl.Expr, output: Output) -> None:
        if len(over := windows.filter(due)):
            output.emit(AT_WINDOW_END, self._aggregation.results(over.sort(_NUMBER)))
        self.open = windows.filter(~due).with_columns(pl.col(_NUMBER) * 0)
        self._oldest = self.open.select(pl.col(SINCE).min()).item()
        while self._holds and (self._oldest is None or self._holds[0][0] < self._oldest):
            self._holds.popleft()[1]()
        self._context.gauge("open_windows", len(self.open))

    def deadline(self) -> float | None:
        return None if self._oldest is None else self._oldest + self._max_wait

    def on_timer(self, output: Output) -> None:
        assert self.open is not None
        self._emit(self.open, pl.col(SINCE) + self._max_wait <= self._context.clock.monotonic(), output)

    def finish(self, output: Output, complete: bool) -> None:
        if self.open is not None:
            self._emit(self.open, pl.col(_COUNT) > 0, output)
