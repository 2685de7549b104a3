"""A source that makes records with a function."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from pydantic import Field

from voltray.core.batch import Batch, Result
from voltray.core.chunk import Chunk
from voltray.core.context import Context
from voltray.core.options import REQUIRED
from voltray.core.processors.functions import FunctionProcessor
from voltray.core.sources import Assignment, Decoder, Reader, Source, Traits

_LONGEST_CATCH_UP_SECONDS = 1


class GenerateSource(Source):
    """Call a function with 0, 1, 2 and so on. After an actor's restart, unconfirmed numbers come again."""

    generator: Callable[..., Any] = Field(
        default=REQUIRED,
        kw_only=False,
        description="Makes a record from a counter, or from nothing. None is no record.",
    )
    tps: float | None = Field(default=None, gt=0, description="Calls a second; by default as many as can be taken.")
    max_event_count: int | None = Field(default=None, ge=0, description="End after this many calls.")
    events_per_batch: int | None = Field(default=None, gt=0, description="The most calls for one batch.")

    def traits(self) -> Traits:
        return Traits(finite=self.max_event_count is not None)

    def open(self, assignment: Assignment, context: Context) -> Reader:
        return _Counter(self, assignment, context)

    def decoder(self, context: Context) -> Decoder:
        return _Caller(self.generator, context)


class _Counter(Reader):
    def __init__(self, source: GenerateSource, assignment: Assignment, context: Context) -> None:
        ((self._partition, self._next),) = assignment.starts.items()
        self._source = source
        self._context = context
        self._end = math.inf if source.max_event_count is None else source.max_event_count
        self._due_at = context.clock.monotonic()
        self._waiting = False

    def read(self, limit: int, timeout: float) -> Sequence[Chunk]:
        count = int(min(limit, self._source.events_per_batch or limit, self._end - self._next))
        if tps := self._source.tps:
            clock = self._context.clock
            clock.sleep(min(timeout, max(0, self._due_at - clock.monotonic())))
            now = clock.monotonic()
            self._due_at = max(self._due_at, now - _LONGEST_CATCH_UP_SECONDS)
            count = min(count, max(0, math.floor((now - self._due_at) * tps + 1e-9) + 1))
            self._due_at += count / tps
            self._waiting = self._due_at > now
        self._next += count
        if self._end < math.inf:
            self._context.progress(self._next, self._end)
        numbers = list(range(self._next - count, self._next))
        return [Chunk(self._partition, numbers, self._next, self._context.run_id)] if count else []

    def ended(self) -> Collection[str]:
        return [self._partition] if self._next >= self._end else []

    def caught_up(self) -> Collection[str]:
        return [self._partition] if self._waiting else []


class _Caller(Decoder):
    def __init__(self, generator: Callable[..., Any], context: Context) -> None:
        function = generator if _takes_argument(generator) else lambda _: generator()
        self._stage = FunctionProcessor(function).validated().open(context)

    def decode(self, chunk: Chunk) -> Result:
        result = Result()
        result.add(self._stage.apply(Batch(chunk.values, chunk)))
        return result


def _takes_argument(function: Callable[..., Any]) -> bool:
    try:
        return bool(inspect.signature(function).parameters)
    except ValueError:  # Some built-ins, such as `str`, have no signature.
        return True
