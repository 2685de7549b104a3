"""A sink that keeps records in the driver."""

from __future__ import annotations

from typing import Any

import polars as pl
from pydantic import PrivateAttr

from voltray.core.batch import Batch
from voltray.core.columns import to_frame
from voltray.core.context import Context
from voltray.core.destinations import Sink, Writer


class _Kept(Writer):
    def __init__(self) -> None:
        self.batches: list[Batch] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _Kept, ()  # The records stay in the driver when the plan travels.

    def write(self, batch: Batch) -> None:
        self.batches.append(batch)


class MemorySink(Sink):
    """Keep records in the driver, as `records`. A restart of an actor may repeat some."""

    in_driver = True

    _kept: _Kept = PrivateAttr(default_factory=_Kept)

    @property
    def records(self) -> list[Any]:
        """What has arrived so far. A frame's rows are dicts."""
        return [row for batch in list(self._kept.batches) for row in batch.rows()]

    def frame(self) -> pl.DataFrame:
        """What has arrived so far, as one frame."""
        batches = list(self._kept.batches)
        if batches and all(batch.columnar for batch in batches):
            return pl.concat([batch.frame() for batch in batches], how="diagonal_relaxed")
        return to_frame(self.records)

    def open(self, context: Context) -> Writer:
        return self._kept
