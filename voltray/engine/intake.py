"""Measures what a source node reads, and decides which of it is traced."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import polars as pl

from voltray.core.chunk import Chunk
from voltray.core.context import Context
from voltray.core.tracing import FinishedSpan, Link, Sampling, new_link, sampled_parent

_MOST_VALUES_MEASURED = 64
_MOST_HEADERS_READ = 100
_CONTINUED_TRACES_PER_SECOND = 20


class Intake:
    def __init__(self, context: Context, starts: Mapping[str, int]) -> None:
        self._context = context
        self._random = random.Random()
        self._trace_due = self._allowance_at = context.clock.monotonic()
        self._allowance = float(_CONTINUED_TRACES_PER_SECOND)
        self._starts = starts
        # Empty until the first read, which tells the health check that every stage here has opened.
        context.meter.positions = {}

    def begin(self, chunks: Sequence[Chunk]) -> Callable[[], None]:
        """Call this before the chunks are processed, and what it returns once all that came of them is confirmed."""
        context = self._context
        context.meter.positions = context.meter.positions or dict(self._starts)
        for chunk in chunks:
            context.meter.positions[chunk.partition] = chunk.end
            if size := _size(chunk):
                context.count("bytes_in", size)
        records, now = sum(map(len, chunks)), context.clock.monotonic()
        roots: list[tuple[Link, int | None]] = []
        if sampling := context.tracer.sampling:
            roots = list(self._roots(sampling, chunks, now)) if records else []
            context.tracer.follow(link for link, _ in roots)
        return partial(self._confirmed, records, now, roots)

    def _roots(self, sampling: Sampling, chunks: Sequence[Chunk], now: float) -> Iterator[tuple[Link, int | None]]:
        """The first span of each trace that these chunks belong to, with its parent."""
        if sampling.follows_parents:
            earned = (now - self._allowance_at) * _CONTINUED_TRACES_PER_SECOND
            self._allowance, self._allowance_at = min(self._allowance + earned, _CONTINUED_TRACES_PER_SECOND), now
            parents: dict[int, int] = {}
            for chunk in chunks if self._allowance >= 1 else ():
                headers = chunk.headers(np.arange(min(len(chunk), _MOST_HEADERS_READ)))
                parents.update(filter(None, map(sampled_parent, headers or ())))
            for trace, span in list(parents.items())[: int(self._allowance)]:
                self._allowance -= 1
                yield new_link(trace), span
        if now >= self._trace_due if sampling.ratio is None else self._random.random() < sampling.ratio:
            self._trace_due = now + self._context.instances
            yield new_link(), None

    def _confirmed(self, records: int, read_at: float, roots: list[tuple[Link, int | None]]) -> None:
        context = self._context
        seconds = context.clock.monotonic() - read_at
        context.observe("end_to_end_seconds", seconds, records)
        for link, parent in roots:
            now = context.clock.now()
            rest = context.stage, "deliver", context.instance, now - seconds, now, records
            context.tracer.finished.append(FinishedSpan(link.trace, link.span, parent, *rest))


def _size(chunk: Chunk) -> int:
    """Of a large chunk, an estimate: measuring every value would slow a fast pipeline by several per cent."""
    if isinstance(chunk.values, pl.DataFrame):
        return int(chunk.values.estimated_size())
    sample = chunk.values[:: len(chunk) // _MOST_VALUES_MEASURED + 1]
    measured = sum(len(value) for value in sample if type(value) in (bytes, str))
    return measured and measured * len(chunk) // len(sample)
