"""Loads rows into a table, many to a message."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from voltray.connectors.voltdb import encoding
from voltray.connectors.voltdb.catalog import Signature
from voltray.connectors.voltdb.cluster import EVERY_PARTITION, Cluster
from voltray.connectors.voltdb.connection import NEVER_APPLIED, UNSENT, is_refusal, is_success
from voltray.connectors.voltdb.delivery import Delivery, Messages
from voltray.connectors.voltdb.partitioning import key_bytes
from voltray.core.chunk import Indices

_MESSAGE_BYTES = 2**20


class Load:
    """One partition has one message in flight, so that a message that must be repeated has overtaken none."""

    def __init__(
        self, cluster: Cluster, table: Signature, columns: list[pl.Series], misfits: dict[int, str], upsert: bool
    ) -> None:
        self._cluster = cluster
        self._table = table
        self._upsert = upsert
        self._misfits = misfits
        self._rows = encoding.table_rows(table.slots, columns)
        self._keys = None
        self._partitions = np.full(len(self._rows), EVERY_PARTITION)
        if table.key is not None:
            keys = columns[table.key]
            self._keys, self._partitions = key_bytes(keys), cluster.ring.partitions(keys)
            null = f"{table.name} is partitioned on {table.slots[table.key].name}, which cannot be null"
            self._misfits = dict.fromkeys(keys.is_null().arg_true(), null) | misfits

    def attempt(self, delivery: Delivery, batch_size: int, changed: Callable[[], bool]) -> None:
        """Send what is pending. Raises an `Outage` if some still is."""
        sizes = np.diff(encoding.contents(self._rows)[0])
        delivery.set_aside(self._misfits, sizes, changed)
        waiting = delivery.pending[np.argsort(self._partitions[delivery.pending].astype(np.int16), kind="stable")]
        queues = np.split(waiting, np.flatnonzero(np.diff(self._partitions[waiting])) + 1)
        done = np.ones(len(sizes), bool)
        done[waiting] = False
        try:
            while queues := [queue for queue in queues if len(queue)]:
                counts = [
                    np.searchsorted(np.cumsum(sizes[queue[:batch_size]]), _MESSAGE_BYTES) or 1 for queue in queues
                ]
                heads = [queue[:count] for queue, count in zip(queues, counts, strict=True)]
                queues = [queue[count:] for queue, count in zip(queues, counts, strict=True)]
                self._send(heads, delivery, done, changed)
        finally:
            delivery.pending = np.flatnonzero(~done)

    def _send(
        self, heads: list[Indices], delivery: Delivery, done: NDArray[np.bool_], changed: Callable[[], bool]
    ) -> None:
        rows = np.concatenate(heads)
        cuts = np.cumsum([0, *map(len, heads)])
        keys = None if self._keys is None else self._keys.take(rows[cuts[:-1]])
        messages = encoding.loads(self._table.name, self._table.slots, self._rows.take(rows), cuts, keys, self._upsert)
        answers = self._cluster.exchange(messages, np.arange(len(heads)), self._partitions[rows[cuts[:-1]]])
        statuses = np.repeat(answers.statuses, np.diff(cuts))
        done[rows[is_success(statuses)]] = True
        refused = is_refusal(statuses)
        delivery.may_have_run[rows] |= ~np.isin(statuses, NEVER_APPLIED) & ~refused
        unsettled = ~is_success(answers.statuses) & ~is_refusal(answers.statuses)
        if unsettled.any():
            raise self._cluster.outage(answers, int(np.argmax(unsettled & (answers.statuses != UNSENT))))
        if refused.any():
            # One bad row rolls its whole message back, so each of those rows goes again alone.
            suspects = delivery.pending = np.sort(rows[refused])
            try:
                delivery.attempt(self._cluster, self._alone, changed)
            finally:
                done[np.setdiff1d(suspects, delivery.pending)] = True

    @cached_property
    def _alone(self) -> Messages:
        cuts = np.arange(len(self._rows) + 1)
        encoded = encoding.loads(self._table.name, self._table.slots, self._rows, cuts, self._keys, self._upsert)
        return Messages(encoded, self._partitions, {})
