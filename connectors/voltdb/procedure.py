"""A sink that calls a procedure for each record."""

from __future__ import annotations

from collections.abc import Sequence

from voltray.connectors.voltdb.client import Client
from voltray.connectors.voltdb.replays import Duplicates, ReplayFeeder
from voltray.connectors.voltdb.requests import CallsProcedure, Requests, call
from voltray.core.batch import Batch, Rejection
from voltray.core.context import Context
from voltray.core.destinations import Feeder, Sink, Writer


class VoltdbProcedureSink(CallsProcedure, Sink):
    """Call a VoltDB procedure for each record, at least once, keeping the order of calls with one partition key.

    A record is a `ProcedureRequest`, a tuple, or a row of columns in the parameters' order. A retry or a replay repeats
    calls; if that breaks a unique constraint, the record counts as delivered.
    """

    duplicates: Duplicates = "replayed"

    def feeder(self, context: Context, targets: int) -> Feeder:
        return ReplayFeeder(Requests(self.procedure, self.parameters), self.duplicates, context)

    def open(self, context: Context) -> Writer:
        return _Caller(self.client(context))


class _Caller(Writer):
    def __init__(self, client: Client) -> None:
        self._client = client

    def write(self, batch: Batch) -> Sequence[Rejection]:
        return call(self._client, batch, batch.note.own, batch.note.replayed).rejections

    def close(self) -> None:
        self._client.close()
