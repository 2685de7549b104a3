"""Evaluates Polars expressions so that the result does not depend on where a batch begins or ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import polars as pl
from polars.exceptions import ColumnNotFoundError, PolarsError

from voltray.core.batch import Batch
from voltray.core.columns import to_series
from voltray.core.errors import ConfigError, suggestion

Selector = str | pl.Expr | Callable[[Any], Any]
"""How an option picks a value from each record: a column's name, an expression or a function."""


def as_expression(column: str | pl.Expr) -> pl.Expr:
    return pl.col(column) if isinstance(column, str) else column


def require_row_wise(expression: pl.Expr, schema: pl.Schema | None = None) -> pl.Expr:
    """Some expressions can be judged only with their columns' types, so the `Evaluator` asks again with those."""
    try:
        separable = expression.meta.is_row_separable(
            schema=schema or dict.fromkeys(expression.meta.root_names(), pl.Null)
        )
    except PolarsError:
        return expression
    if not (separable or expression.meta.is_literal(allow_aliasing=True)):
        raise ValueError(
            f"{expression} looks at several records at once, so its result would depend on how they are batched; "
            "use a window's aggregate, or process_batches"
        )
    return expression


class Evaluator:
    """Runs row-wise expressions on one stream. It remembers the columns seen, so that an absent field is null."""

    def __init__(self, expressions: Sequence[pl.Expr]) -> None:
        self._expressions = list(expressions)
        self._needed = list(dict.fromkeys(name for each in expressions for name in each.meta.root_names()))
        self._reads_all = any(each.meta.has_multiple_outputs() for each in expressions)
        self._types: dict[str, pl.DataType] = {}
        self._judged = False

    def select(self, batch: Batch) -> pl.DataFrame:
        """One column for each expression, with a row for each record."""
        frame = self._evaluate(batch, None if self._reads_all else self._needed, pl.DataFrame.select)
        if frame.height == len(batch):
            return frame
        return frame[[0] * len(batch)]  # Only literals were selected.

    def with_columns(self, batch: Batch) -> pl.DataFrame:
        return self._evaluate(batch, None, pl.DataFrame.with_columns)

    def _evaluate(
        self, batch: Batch, names: list[str] | None, method: Callable[[pl.DataFrame, list[pl.Expr]], pl.DataFrame]
    ) -> pl.DataFrame:
        frame = self._completed(batch.frame(names))
        try:
            result = method(frame, self._expressions)
        except ColumnNotFoundError:
            absent = [name for name in self._needed if name not in frame.columns]
            if not absent:
                raise
            known = batch.take([0]).frame().columns
            hint = "" if batch.columnar else " If records may lack it, give the source a schema."
            raise ConfigError(f'no record has had a column "{absent[0]}"{suggestion(absent[0], known)}{hint}') from None
        except PolarsError:
            untyped = [name for name in self._needed if frame.schema.get(name) == pl.Null]
            if not untyped:
                raise
            return method(frame, [_on_nulls(expression, frame, untyped) for expression in self._expressions])
        if not self._judged:
            try:
                for expression in self._expressions:
                    require_row_wise(expression, frame.schema)
            except ValueError as error:
                raise ConfigError(str(error)) from None
            self._judged = True
        return result

    def _completed(self, frame: pl.DataFrame) -> pl.DataFrame:
        schema = frame.schema
        blanks = []
        for name in self._needed:
            found = schema.get(name)
            if found is not None and (found != pl.Null or name not in self._types):
                self._types[name] = found
            elif name in self._types:
                blanks.append(pl.lit(None, dtype=self._types[name]).alias(name))
        return frame.with_columns(blanks) if blanks else frame


def _on_nulls(expression: pl.Expr, frame: pl.DataFrame, untyped: list[str]) -> pl.Expr:
    """An expression's value where columns have only ever been null, so that their type is unknown."""
    if not set(expression.meta.root_names()) & set(untyped):
        return expression
    for guess in (pl.Null, pl.String, pl.Float64, pl.Datetime("us", "UTC"), pl.List(pl.Null)):
        try:
            return pl.lit(frame.cast(dict.fromkeys(untyped, guess)).select(expression).to_series())
        except PolarsError:
            continue
    return pl.lit(None).alias(expression.meta.output_name())


class Selection:
    """Picks named values from each record, by any mix of names, expressions and functions."""

    def __init__(self, selectors: dict[str, Selector]) -> None:
        self._names = list(selectors)
        self._functions = {name: each for name, each in selectors.items() if not isinstance(each, str | pl.Expr)}
        expressions = [
            as_expression(each).alias(name) for name, each in selectors.items() if isinstance(each, str | pl.Expr)
        ]
        self._evaluator = Evaluator(expressions) if expressions else None

    def frame(self, batch: Batch) -> pl.DataFrame:
        """A column for each selector. Raises if any record is bad, so call it under `isolate`."""
        frame = self._evaluator.select(batch) if self._evaluator else pl.DataFrame(height=len(batch))
        if not self._functions:
            return frame
        rows = batch.rows()
        computed = [to_series(name, _call_each(function, rows)) for name, function in self._functions.items()]
        return frame.with_columns(computed).select(self._names)


def _call_each(function: Any, rows: list[Any]) -> list[Any]:
    """A function whose calls are dear, as a script's are, offers `call_each` to take a whole batch."""
    return list(function.call_each(rows) if hasattr(function, "call_each") else map(function, rows))


def select_values(selector: Selector) -> Callable[[Batch], list[Any]]:
    """A function that gives one Python value for each record. It raises if any record is bad."""
    if not isinstance(selector, str | pl.Expr):
        function = selector
        return lambda batch: _call_each(function, batch.rows())
    evaluator = Evaluator([as_expression(selector)])
    return lambda batch: evaluator.select(batch).to_series().to_list()
