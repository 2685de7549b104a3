"""An emitter that calls a procedure for each record, and starts a phase with the responses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import polars as pl
from pydantic import Field

from voltray.connectors.voltdb.delivery import Replies
from voltray.connectors.voltdb.replays import Duplicates, ReplayFeeder
from voltray.connectors.voltdb.requests import CallsProcedure, Requests, call
from voltray.core.batch import Batch, Rejection, Result
from voltray.core.columns import to_frame, to_rows
from voltray.core.context import Context
from voltray.core.destinations import Emitter, EmitterTask, Feeder, Output
from voltray.core.errors import ConfigError
from voltray.core.isolate import isolate
from voltray.core.records import ProcedureRequest

_TRIGGER = "on_each_response"


class Response(msgspec.Struct):
    """What a procedure returned for one record."""

    record: Any
    tables: list[list[dict[str, Any]]]
    """Each is a list of rows, by column name."""
    app_status: int | None = None
    app_status_string: str | None = None
    duplicate: bool = False
    """The call had been made before and now broke a unique constraint, so there are no tables."""

    def frame(self, table: int = 0) -> pl.DataFrame:
        return to_frame(self.tables[table])


class VoltdbProcedureEmitter(CallsProcedure, Emitter):
    """Call a VoltDB procedure for each record, many at a time, and emit the responses in order: `on_each_response`.

    The source is committed only once what became of a response has been delivered, so a replay repeats calls.
    """

    triggers = (_TRIGGER,)
    needs_ids = True
    repeatable = False

    rows_of: int | None = Field(
        default=None,
        ge=0,
        description="Emit the rows of this table (0 is the first) as columns beside the record's, not a Response.",
    )
    duplicates: Duplicates = "replayed"

    def feeder(self, context: Context, targets: int) -> Feeder:
        return ReplayFeeder(None, self.duplicates, context)

    def open(self, context: Context) -> EmitterTask:
        return _Caller(self, context)


class _Caller(EmitterTask):
    def __init__(self, options: VoltdbProcedureEmitter, context: Context) -> None:
        self._client = options.client(context)
        self._requests = Requests(options.procedure, options.parameters)
        self._rows_of = options.rows_of

    def accept(self, batch: Batch, output: Output) -> Sequence[Rejection]:
        prepared = isolate(self._prepare, Batch(batch.data, batch.chunk))
        for calls in prepared.batches:
            replies = call(self._client, calls, calls.note, batch.note.replayed)
            prepared.rejected.append((calls, replies.rejections))
            records = batch if calls.index is None else batch.take(calls.index)
            output.emit(
                _TRIGGER, _responses(records, replies) if self._rows_of is None else self._rows(records, replies)
            )
        rejections = []
        for piece, own in prepared.rejected:
            rows = piece.chunk_rows()
            rejections += [Rejection(int(rows[row]), error) for row, error in own]
        return rejections

    def _prepare(self, batch: Batch) -> Batch | Result:
        if self._rows_of is not None:
            _fields(batch)  # A record that cannot become columns is rejected before its call is made.
        return self._requests(batch)

    def _rows(self, records: Batch, replies: Replies) -> Batch:
        assert self._rows_of is not None
        table, calls = replies.table(self._rows_of)
        if not table.width and (replies.starts >= 0).any():
            raise ConfigError(f"rows_of is {self._rows_of}, but the procedure returns no such table; 0 is the first")
        counts = np.bincount(calls, minlength=len(records))
        if (fields := _fields(records)) is not None:
            table = (fields if (counts == 1).all() else fields[calls]).with_columns(table)
        return records.expanded(table, counts)  # type: ignore[arg-type]

    def close(self) -> None:
        self._client.close()


def _fields(batch: Batch) -> pl.DataFrame | None:
    """The records' named fields. Bare parameters have none."""
    if not batch.columnar and set(map(type, batch.rows())) & {tuple, list, ProcedureRequest}:
        return None
    return batch.frame()


def _responses(records: Batch, replies: Replies) -> Batch:
    results = replies.results()
    tables: list[list[list[dict[str, Any]]]] = [[] for _ in range(len(records))]
    for table in results.tables:
        rows, ends = to_rows(table.frame), np.cumsum(table.counts)
        for number, start, end in zip(table.calls.tolist(), (ends - table.counts).tolist(), ends.tolist(), strict=True):
            tables[number].append(rows[start:end])
    statuses, texts = results.app_statuses, results.app_status_strings
    if len(statuses) < len(records):
        answered = np.flatnonzero(replies.starts >= 0)
        statuses, texts = (each.clear(len(records)).scatter(answered, each) for each in (statuses, texts))
    responses = list(map(Response, records.rows(), tables, statuses.to_list(), texts.to_list()))
    for row in replies.duplicates:
        responses[row].duplicate = True
    return records.with_data(responses).without(list(replies.refused))
