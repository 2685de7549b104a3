"""Sends bulk requests, and decides what the result of each document means."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode

import msgspec
import numpy as np

from voltray.connectors.elastic.client import Client, Failure
from voltray.core.batch import Batch, Rejection
from voltray.core.context import Context
from voltray.core.destinations import Writer
from voltray.core.errors import AccessRefused, ConfigError, Outage, VoltrayError

if TYPE_CHECKING:
    from voltray.connectors.elastic.sink import ElasticSink

_ABOUT_THE_INDEX = {"cluster_block_exception", "index_closed_exception"}
_ABOUT_THE_SET_UP = ("no write index is defined", "pipeline with id")


class _Item(msgspec.Struct, gc=False):
    status: int
    error: Failure | None = None


class _Results(msgspec.Struct):
    items: list[dict[str, _Item]]


class BulkWriter(Writer):
    def __init__(self, sink: ElasticSink, context: Context) -> None:
        self._client = Client(sink)
        self._context = context
        self._appends = sink.data_stream
        self._one_index = isinstance(sink.index_name, str)
        self._most_bytes = sink.cache_size_bytes
        given = {
            name: str(each).lower() if isinstance(each, bool) else each
            for name, each in sink.request_parameters.items()
        }
        index = f"/{quote(sink.index_name, safe='')}" if isinstance(sink.index_name, str) else ""
        self._path = f"{index}/_bulk?{urlencode(given | {'filter_path': 'items.*.status,items.*.error,error'})}"
        # What is left of a batch is kept over an outage, so that only that is sent again.
        self._batch: Batch | None = None
        self._targets: list[bytes] = []
        self._actions: list[bytes] = []
        self._pending: list[int] = []
        self._rejections: list[Rejection] = []

    def write(self, batch: Batch) -> Sequence[Rejection]:
        if batch is not self._batch:
            self._begin(batch)
        sizes = np.fromiter(map(len, self._actions), np.int64, len(self._actions))
        ends = np.cumsum(sizes[self._pending])
        while self._pending:
            count = max(1, int(np.searchsorted(ends, self._most_bytes, side="right")))
            if self._send(self._pending[:count]):
                ends = ends[count:] - ends[count - 1]
        self._batch, self._targets, self._actions = None, [], []
        return sorted(self._rejections)

    def _begin(self, batch: Batch) -> None:
        frame = batch.frame()
        put = b'{"create":%b}\n%b\n' if self._appends else b'{"index":%b}\n%b\n'
        self._targets = frame["target"].to_list()
        self._actions = [
            b'{"delete":%b}\n' % target if document is None else put % (target, document)
            for target, document in zip(self._targets, frame["document"].to_list(), strict=True)
        ]
        self._batch, self._pending, self._rejections = batch, list(range(len(frame))), []

    def _send(self, rows: list[int]) -> bool:
        """Takes the first rows off the pending ones, or returns false if they are too many for one request."""
        client = self._client
        body = b"".join(map(self._actions.__getitem__, rows))
        reply = client.request("POST", self._path, body)
        if reply.status == 413 and len(rows) > 1:
            self._most_bytes = len(body) // 2
            return False
        if reply.status == 413:
            self._rejections.append(Rejection(rows[0], f"{client.where} takes no document of {len(body):,} bytes"))
            del self._pending[0]
            return True
        try:
            items = msgspec.json.decode(reply.body, type=_Results).items if reply.status == 200 else []
        except msgspec.DecodeError:
            items = []
        if len(items) != len(rows):
            raise VoltrayError(f"{client.where} did not take a bulk request: {client.explain(reply)}")
        self._settle(rows, [item for each in items for item in each.values()])
        return True

    def _settle(self, rows: list[int], items: list[_Item]) -> None:
        outage: Outage | None = None
        again: list[int] = []
        unsettled: set[bytes] = set()
        for row, item in zip(rows, items, strict=True):
            # To delete from an index that does not exist is to have deleted.
            error = None if item.status == 404 and self._actions[row].startswith(b'{"delete"') else item.error
            if error and (trouble := self._trouble(item, error)):
                outage = outage or trouble
                unsettled.add(self._targets[row])
                again.append(row)
            elif error and item.status == 409:
                self._context.count("duplicates")
            elif error:
                self._rejections.append(Rejection(row, f"Elasticsearch refused the document: {error}"))
            elif unsettled and self._targets[row] in unsettled:
                # It follows a write to its id that goes again, so it goes again too, to stay the last.
                again.append(row)
        self._pending[: len(rows)] = again
        if len(again) < len(rows):
            self._context.note_success()
        if outage:
            raise outage

    def _trouble(self, item: _Item, error: Failure) -> Outage | None:
        """The outage that a failure shows, unless it is about the document."""
        where, reason = self._client.where, error.reason or ""
        if reason.startswith("only write ops with an op_type of create"):
            raise ConfigError(f"{self._context.stage} writes to a data stream, so it needs data_stream=True")
        conflict = item.status == 409 and not self._appends
        if item.status >= 500 or item.status in (408, 429) or conflict or error.type in _ABOUT_THE_INDEX:
            return Outage(f"{where} did not take a document: {error}")
        missing = item.status == 404 and self._one_index
        if item.status in (401, 403) or missing or reason.startswith(_ABOUT_THE_SET_UP):
            return AccessRefused(f"{where} refused us: {error}")
        return None

    def close(self) -> None:
        self._client.close()
