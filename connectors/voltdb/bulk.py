"""A sink that loads rows into a table in bulk."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from voltray.connectors.voltdb.client import Client
from voltray.connectors.voltdb.replays import Duplicates, ReplayFeeder
from voltray.connectors.voltdb.requests import columns_of, frame_of
from voltray.connectors.voltdb.resource import UsesVoltdb
from voltray.core.batch import Batch, Rejection
from voltray.core.context import Context
from voltray.core.destinations import Feeder, Sink, Writer
from voltray.core.errors import ConfigError
from voltray.core.options import REQUIRED
from voltray.core.values import AnyCase, Duration

_IN_ORDER = "in order"


class VoltdbBulkInsertSink(UsesVoltdb, Sink):
    """Insert or upsert rows of a VoltDB table or stream in bulk, at least once, keeping each key's last write last.

    Fields match columns by name, in any case; a tuple gives every column in order. A retry or a replay repeats rows; if
    that breaks a unique constraint, the record counts as delivered.
    """

    table: str = Field(
        default=REQUIRED, kw_only=False, validation_alias=AliasChoices("table", "tableName"), description="The table."
    )
    operation: Annotated[Literal["insert", "upsert"], AnyCase] = Field(
        default="insert",
        validation_alias=AliasChoices("operation", "operationType"),
        description="An upsert replaces the whole row that has the same primary key.",
    )
    extra_fields: Annotated[Literal["error", "ignore"], AnyCase] = Field(
        default="error", description="What a field that is no column of the table makes of its record."
    )
    batch_size: int = Field(default=10_000, gt=0, description="The most rows in one transaction.")
    flush_interval: Duration = Field(default="1s", description="Has no effect: rows never wait for a batch to fill.")
    duplicates: Duplicates = "replayed"

    def check(self, context: Context) -> None:
        with Client(self.database(), context) as client:
            table = client.table(self.table)
        if self.operation == "upsert" and not table.primary_key:
            raise ConfigError(f"an upsert needs a primary key, and {table.name} has none")

    def feeder(self, context: Context, targets: int) -> Feeder:
        return ReplayFeeder(_as_columns, self.duplicates, context)

    def open(self, context: Context) -> Writer:
        return _Loader(self, context)


def _as_columns(batch: Batch) -> Batch:
    """A frame, where the records are all alike. An absent field must stay absent, to get its column's default."""
    batch = batch.values()
    if batch.columnar:
        return batch
    rows = batch.rows()
    kinds = set(map(type, rows))
    if kinds <= {tuple, list} and (frame := frame_of(rows)) is not None:
        return batch.with_data(frame, _IN_ORDER)
    if kinds == {dict} and len(set(map(len, rows))) == 1 and set(map(type, rows[0])) == {str}:
        try:
            frame = columns_of({name: list(map(itemgetter(name), rows)) for name in rows[0]})
        except KeyError:
            return batch
        return batch if frame is None else batch.with_data(frame)
    return batch


class _Loader(Writer):
    def __init__(self, sink: VoltdbBulkInsertSink, context: Context) -> None:
        self._sink = sink
        self._client = Client(sink.database(), context)

    def write(self, batch: Batch) -> Sequence[Rejection]:
        sink = self._sink
        return self._client.load(
            sink.table,
            batch.frame() if batch.columnar else batch.rows(),
            upsert=sink.operation == "upsert",
            in_order=batch.note.own == _IN_ORDER,
            ignore_extra=sink.extra_fields == "ignore",
            batch_size=sink.batch_size,
            replayed=batch.note.replayed,
        ).rejections

    def close(self) -> None:
        self._client.close()
