"""A source of records that the program already has."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from queue import Empty, Queue
from typing import Annotated, Any

import polars as pl
from pydantic import AfterValidator, Field

from voltray.core.chunk import Chunk
from voltray.core.context import Context
from voltray.core.options import REQUIRED
from voltray.core.sources import Assignment, Coordinator, Reader, Source, Traits

_READ_AHEAD = 20_000
_END = object()


def _as_elements(elements: Any) -> Any:
    if isinstance(elements, pl.DataFrame | Iterator | range):
        return elements
    if hasattr(elements, "__arrow_c_stream__"):
        return pl.DataFrame(elements)
    if isinstance(elements, str | bytes | Mapping) or not isinstance(elements, Iterable):
        raise ValueError(f"give a list, another iterable, or a Polars or Arrow table, not a {type(elements).__name__}")
    return list(elements) if isinstance(elements, Collection) else iter(elements)


class CollectionSource(Source):
    """Read a list, any other iterable, or a Polars or Arrow table, once.

    An iterator is read in the driver, where the stages before the first emitter then run too.
    """

    elements: Annotated[Any, AfterValidator(_as_elements)] = Field(
        default=REQUIRED, kw_only=False, description="The records."
    )

    def __getstate__(self) -> dict[Any, Any]:
        # The plan goes to every actor; the elements go only to their reader.
        state = super().__getstate__()
        return state | {"__dict__": {"elements": iter(()) if isinstance(self.elements, Iterator) else []}}

    def traits(self) -> Traits:
        lazy = isinstance(self.elements, Iterator)
        return Traits(replayable=not lazy, finite=True, arrival_time=lazy, in_driver=lazy)

    def coordinate(self, context: Context, parallelism: int, exclusive: bool) -> Coordinator:
        return _Handing(self.elements)

    def open(self, assignment: Assignment, context: Context) -> Reader:
        return (_IteratorReader if isinstance(self.elements, Iterator) else _SequenceReader)(assignment, context)


class _Handing(Coordinator):
    def __init__(self, elements: Any) -> None:
        super().__init__()
        self._elements = elements

    def for_reader(self, partitions: Sequence[str]) -> Any:
        return self._elements


class _SequenceReader(Reader):
    def __init__(self, assignment: Assignment, context: Context) -> None:
        ((self._partition, self._next),) = assignment.starts.items()
        self._elements = assignment.detail
        self._identity = context.run_id
        self._context = context

    def _chunk(self, values: Any) -> Sequence[Chunk]:
        self._next += len(values)
        return [Chunk(self._partition, values, self._next, self._identity)] if len(values) else []

    def read(self, limit: int, timeout: float) -> Sequence[Chunk]:
        values = self._elements[self._next : self._next + limit]
        self._context.progress(self._next + len(values), len(self._elements))
        return self._chunk(list(values) if isinstance(values, range) else values)

    def ended(self) -> Collection[str]:
        return [self._partition] if self._next >= len(self._elements) else []


class _IteratorReader(_SequenceReader):
    """An iterator may block between records, so a thread pulls from it."""

    def __init__(self, assignment: Assignment, context: Context) -> None:
        super().__init__(assignment, context)
        self._pulled: Queue[Any] = Queue(_READ_AHEAD)
        self._ended = False
        self._closed = False
        self._error: Exception | None = None
        threading.Thread(target=self._pull, name="iterator", daemon=True).start()

    def _pull(self) -> None:
        try:
            for element in self._elements:
                self._pulled.put(element)
                if self._closed:
                    break
        except Exception as error:
            self._error = error
        self._pulled.put(_END)

    def read(self, limit: int, timeout: float) -> Sequence[Chunk]:
        values: list[Any] = []
        try:
            while len(values) < limit and not self._ended:
                value = self._pulled.get(timeout=0 if values else max(timeout, 0.01))
                self._ended = value is _END
                values += [] if self._ended else [value]
        except Empty:
            pass
        if self._ended and self._error and not values:
            raise self._error
        return self._chunk(values)

    def ended(self) -> Collection[str]:
        return [self._partition] if self._ended and not self._error else []

    def caught_up(self) -> Collection[str]:
        return [self._partition] if self._pulled.empty() else []

    def close(self) -> None:
        self._closed = True
