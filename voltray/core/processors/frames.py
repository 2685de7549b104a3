"""Processors that work on columns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
import polars as pl
from pydantic import AfterValidator, Field

from voltray.core.batch import Batch, Rejection, Result
from voltray.core.columns import as_mapping, to_frame
from voltray.core.context import Context
from voltray.core.errors import ConfigError
from voltray.core.expressions import Evaluator, require_row_wise
from voltray.core.processors.functions import Caller, name_of, split
from voltray.core.stages import Processor, Stage
from voltray.core.values import Names

RowWise = Annotated[pl.Expr, AfterValidator(require_row_wise)]


class Apply(Stage):
    """A stage that is just a function."""

    def __init__(self, apply: Callable[[Batch], Batch | Result], close: Callable[[], None] = lambda: None) -> None:
        self._apply = apply
        self._close = close

    def apply(self, batch: Batch) -> Batch | Result:
        return self._apply(batch)

    def close(self) -> None:
        self._close()


class ExpressionProcessor(Processor):
    """Filter, split, select or add columns with Polars expressions."""

    expressions: list[RowWise] = Field(kw_only=False, min_length=1)
    use: Literal["filter", "split", "select", "with_columns"]

    def label(self) -> str:
        return self.use

    def open(self, context: Context) -> Stage:
        evaluator = Evaluator(self.expressions)
        if self.use == "select":
            return Apply(lambda batch: batch.with_data(evaluator.select(batch)))
        if self.use == "with_columns":
            return Apply(lambda batch: batch.with_data(evaluator.with_columns(batch)))

        def keep_matching(batch: Batch) -> Result:
            verdicts = evaluator.select(batch).to_series()
            if verdicts.dtype not in (pl.Boolean, pl.Null):
                raise TypeError(f"a condition must be true or false, not {verdicts.dtype}")
            if verdicts.has_nulls():
                verdicts = verdicts.cast(pl.Boolean).fill_null(False)
            return split(batch, verdicts.to_numpy(), self.use == "split")

        return Apply(keep_matching)


class BatchesProcessor(Processor):
    """Call a function from frame to frame. A batch that fails is offered again in halves."""

    keeps_records = False

    function: Callable[[pl.DataFrame], Any] = Field(kw_only=False)

    def label(self) -> str:
        return name_of(self.function)

    def open(self, context: Context) -> Stage:
        caller = Caller(self.function, context)

        def apply(batch: Batch) -> Batch | Result:
            frame = caller.finish(self.function(batch.frame()))
            if isinstance(frame, pl.LazyFrame):
                frame = frame.collect()
            if frame is None:
                return Result()
            if not isinstance(frame, pl.DataFrame):
                raise ConfigError(f"{context.stage} must return a Polars frame, not a {type(frame).__name__}")
            return batch.detached(frame)

        return Apply(apply, caller.close)


class IdProcessor(Processor):
    """Add each record's stable id as a field."""

    column: str = Field(default="id", kw_only=False)

    def open(self, context: Context) -> Stage:
        def apply(batch: Batch) -> Batch:
            if batch.columnar:
                return batch.with_data(batch.frame().with_columns(pl.Series(self.column, batch.ids())))
            pairs = zip(batch.rows(), batch.ids(), strict=True)
            return batch.with_data([{**as_mapping(row), self.column: stable_id} for row, stable_id in pairs])

        return Apply(apply)


def as_frame(table: Any) -> pl.DataFrame:
    return to_frame(table) if isinstance(table, list) else pl.DataFrame(table)


class LookupProcessor(Processor):
    """Add the columns of a table that each actor holds in memory. Its keys must be unique."""

    table: Annotated[Any, AfterValidator(as_frame)] = Field(kw_only=False)
    on: Names
    missing: Literal["null", "drop", "error"] = "null"

    def check(self, context: Context) -> None:
        if absent := [name for name in self.on if name not in self.table.columns]:
            raise ConfigError(f'the table of {context.stage} has no column "{absent[0]}"')
        keys = self.table.select(self.on)
        if (repeated := keys.filter(keys.is_duplicated())).height:
            raise ConfigError(f"the table of {context.stage} has several rows for {repeated.row(0, named=True)}")

    def open(self, context: Context) -> Stage:
        keys = self.table.select(self.on).with_row_index("<row>")
        others = self.table.drop(self.on)
        evaluator = Evaluator([pl.col(name) for name in self.on])
        row_of = {key[1:]: key[0] for key in keys.drop_nulls().iter_rows()}

        def find(wanted: pl.DataFrame) -> pl.Series:
            # A join hashes the whole table on each call, which only a batch of some size repays.
            if wanted.schema == keys.select(self.on).schema and wanted.height * 20 > keys.height:
                return wanted.join(keys, on=self.on, how="left", maintain_order="left")["<row>"]
            for name, found in wanted.schema.items():
                held = keys.schema[name]
                if found not in (held, pl.Null) and not (found.is_numeric() and held.is_numeric()):
                    raise TypeError(f'"{name}" is {found} in the record and {held} in the table')
            return pl.Series(list(map(row_of.get, wanted.iter_rows())), dtype=pl.UInt32)

        def apply(batch: Batch) -> Result:
            wanted = evaluator.select(batch)
            rows = find(wanted)
            joined = batch.with_data(batch.frame().with_columns(others.select(pl.all().gather(rows))))
            if self.missing == "null" or not rows.has_nulls():
                return Result([joined])
            absent = np.flatnonzero(rows.is_null().to_numpy()).tolist()
            result = Result([joined.without(absent)])
            if self.missing == "error":
                reasons = [Rejection(row, f"the table has no row for {wanted.row(row, named=True)}") for row in absent]
                result.rejected.append((batch, reasons))
            return result

        return Apply(apply)
