"""Processors that call a user's function for each record."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import chain
from types import NoneType
from typing import Any, Literal

import numpy as np
from pydantic import Field

from voltray.core.batch import Batch, Rejection, Result
from voltray.core.context import Context, log
from voltray.core.errors import VoltrayError
from voltray.core.isolate import each
from voltray.core.records import SendTo
from voltray.core.stages import OTHERWISE, Processor, Stage

_DROPS_BEFORE_WARNING = 1000


def name_of(function: Any) -> str:
    function = function.func if isinstance(function, partial) else function
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


class FunctionProcessor(Processor):
    """Call a function, an `async` function, or an object with `__call__` and perhaps `open` and `close`."""

    function: Callable[[Any], Any] = Field(kw_only=False)
    use: Literal["map", "flat_map", "filter", "split"] = "map"
    concurrency: int = Field(default=64, gt=0, description="Calls of an async function in flight, in each actor.")

    def label(self) -> str:
        return name_of(self.function)

    def open(self, context: Context) -> Stage:
        return _FunctionStage(self, context)


class Caller:
    """Runs a user's callable through its life cycle, awaiting whatever it returns that needs it."""

    def __init__(self, function: Any, context: Context) -> None:
        self._function = function
        self._runner = asyncio.Runner()
        if opener := getattr(function, "open", None):
            self.finish(opener(context) if inspect.signature(opener).parameters else opener())

    def finish(self, result: Any) -> Any:
        return self._runner.run(result) if inspect.iscoroutine(result) else result

    def close(self) -> None:
        with closing(self._runner):
            if closer := getattr(self._function, "close", None):
                self.finish(closer())


class _FunctionStage(Stage):
    def __init__(self, processor: FunctionProcessor, context: Context) -> None:
        function = processor.function
        bodies = (function, type(function).__call__)
        yields = any(inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body) for body in bodies)
        self._is_async = any(inspect.iscoroutinefunction(body) or inspect.isasyncgenfunction(body) for body in bodies)
        self._use = "flat_map" if yields else processor.use
        self._function = function
        self._concurrency = processor.concurrency
        self._context = context
        self._caller = Caller(function, context)
        self._drops_from_the_start: int | None = 0

    def apply(self, batch: Batch) -> Result:
        rows = batch.rows()
        if self._is_async:
            outputs, rejections = self._caller.finish(self._call_concurrently(rows))
        elif self._use == "flat_map":
            outputs, rejections = each(lambda row: _as_records(self._function(row)), rows)
        elif self._use in ("filter", "split"):
            outputs, rejections = each(lambda row: bool(self._function(row)), rows)
        else:
            outputs, rejections = each(self._function, rows)
        result = Result(rejected=[(batch, rejections)])
        batch = batch.without([rejection.row for rejection in rejections])
        if self._use in ("filter", "split"):
            result.add(split(batch, np.fromiter(map(bool, outputs), bool, len(outputs)), self._use == "split"))
        elif self._use == "flat_map":
            result.add(self._sort(batch.expanded(list(chain.from_iterable(outputs)), list(map(len, outputs)))))
        else:
            result.add(self._sort(batch.with_data(outputs)))
        return result

    async def _call_concurrently(self, rows: list[Any]) -> tuple[list[Any], list[Rejection]]:
        outputs: dict[int, Any] = {}
        rejections = []
        pending = iter(enumerate(rows))

        async def work() -> None:
            for number, row in pending:
                try:
                    call = self._function(row)
                    output = [record async for record in call] if inspect.isasyncgen(call) else await call
                    outputs[number] = _as_records(output) if self._use == "flat_map" else output
                except VoltrayError:
                    raise
                except Exception as error:
                    rejections.append(Rejection(number, error))

        workers = [work() for _ in range(min(self._concurrency, len(rows)))]
        for outcome in await asyncio.gather(*workers, return_exceptions=True):
            if outcome is not None:
                raise outcome
        return [outputs[number] for number in sorted(outputs)], sorted(rejections, key=lambda each: each.row)

    def _sort(self, batch: Batch) -> Batch | Result:
        """Take out the records that were dropped or sent to a named sink."""
        outputs = batch.rows()
        kinds = set(map(type, outputs))
        self._watch_drops(kinds, len(outputs))
        if NoneType not in kinds and SendTo not in kinds:
            return batch
        kept = [number for number, output in enumerate(outputs) if output is not None and type(output) is not SendTo]
        result = Result([batch.take(kept)])
        if SendTo in kinds:
            by_sink: dict[str, list[int]] = {}
            for number, output in enumerate(outputs):
                if type(output) is SendTo:
                    by_sink.setdefault(output.sink, []).append(number)
            for sink, numbers in by_sink.items():
                result.diverted.append((sink, batch.take(numbers).with_data([outputs[n].record for n in numbers])))
        return result

    def _watch_drops(self, kinds: set[type], count: int) -> None:
        if self._drops_from_the_start is None:
            return
        self._drops_from_the_start = self._drops_from_the_start + count if kinds <= {NoneType} else None
        if self._drops_from_the_start is not None and self._drops_from_the_start >= _DROPS_BEFORE_WARNING:
            self._drops_from_the_start = None
            log.warning(
                "%s has returned None for each of its first %d records, which drops them; is a return missing?",
                self._context.stage,
                _DROPS_BEFORE_WARNING,
            )

    def close(self) -> None:
        self._caller.close()


def _as_records(output: Any) -> list[Any]:
    if isinstance(output, str | bytes | dict):
        raise TypeError(f"a flat_map function returns or yields records; this one returned a {type(output).__name__}")
    return [] if output is None else list(output)


def split(batch: Batch, keep: np.ndarray[Any, Any], divert_rest: bool) -> Result:
    """The records where `keep` is true, and if asked the others."""
    kept = np.flatnonzero(keep)
    if len(kept) == len(batch):
        return Result([batch])
    rest = [(OTHERWISE, batch.take(np.flatnonzero(~keep)))] if divert_rest else []
    return Result([batch.take(kept)], diverted=rest)
