"""A source that reads the driver's standard input."""

from __future__ import annotations

import io
import select
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Self

from pydantic import model_validator

from voltray.connectors.files.lines import PIECE_BYTES
from voltray.connectors.files.reading import FIRST_LINE, Cursor, LineSource
from voltray.core.chunk import Chunk
from voltray.core.context import Context
from voltray.core.formats.contract import chosen
from voltray.core.sources import Assignment, Coordinator, Reader, Traits

_PARTITION = "stdin"


class StdinSource(LineSource):
    """Read the driver's standard input until it ends. The stages before the first emitter run in the driver too.

    Delivery is at least once while the driver lives. What it had read and not delivered is lost with it.
    """

    @model_validator(mode="after")
    def _needs_lines(self) -> Self:
        if not chosen(self.format).fits_lines:
            raise ValueError("a Parquet file is read from its end, which a pipe does not allow; use the file source")
        return self

    def traits(self) -> Traits:
        return Traits(replayable=False, finite=True, in_driver=True)

    def coordinate(self, context: Context, parallelism: int, exclusive: bool) -> Coordinator:
        return Coordinator([_PARTITION])

    def open(self, assignment: Assignment, context: Context) -> Reader:
        return _StdinReader(self, context)


class _StdinReader(Reader):
    def __init__(self, source: StdinSource, context: Context) -> None:
        self._stream: Any = sys.stdin.buffer if sys.stdin else io.BytesIO()
        self._timeout = 0.0
        self._idle = False
        self._cursor = Cursor(_PARTITION, f"{_PARTITION}@{context.run_id}", source.blocks(self._pieces()), FIRST_LINE)

    def _ready(self, timeout: float) -> bool:
        try:
            return bool(select.select([self._stream], [], [], timeout)[0])
        except io.UnsupportedOperation:  # A stream in memory.
            return True

    def _pieces(self) -> Iterator[bytes]:
        """An empty piece stands for a silence."""
        while True:
            piece = bytearray()
            # A pipe gives 64 KiB at a time, which would make small batches of a large backlog.
            while len(piece) < PIECE_BYTES and self._ready(0 if piece else self._timeout):
                if not (more := self._stream.read1(PIECE_BYTES)):
                    yield bytes(piece)
                    return
                piece += more
            self._idle = not piece
            yield bytes(piece)

    def read(self, limit: int, timeout: float) -> Sequence[Chunk]:
        self._timeout = timeout
        return self._cursor.read(limit)

    def ended(self) -> Collection[str]:
        return [_PARTITION] if self._cursor.ended else []

    def caught_up(self) -> Collection[str]:
        return [_PARTITION] if self._idle else []
