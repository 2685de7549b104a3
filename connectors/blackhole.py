"""A sink that keeps nothing."""

from __future__ import annotations

from collections.abc import Callable

import polars as pl

from voltray.core.batch import Batch
from voltray.core.context import Context
from voltray.core.destinations import Sink, Writer


class BlackholeSink(Sink):
    """Count records and discard them."""

    def actors(self, suggested: int) -> int:
        return 1

    def encoder(self, context: Context) -> Callable[[Batch], Batch]:
        return lambda batch: batch.with_data(pl.DataFrame(height=len(batch)))

    def open(self, context: Context) -> Writer:
        return _Discarder()


class _Discarder(Writer):
    def write(self, batch: Batch) -> None:
        pass
