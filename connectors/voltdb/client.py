"""A VoltDB client that works on whole batches."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa

from voltray.connectors.voltdb import encoding, shapes
from voltray.connectors.voltdb.catalog import NotInCatalog, Signature
from voltray.connectors.voltdb.cluster import EVERY_PARTITION, Cluster
from voltray.connectors.voltdb.delivery import Delivery, Messages, Replies, SchemaChanged
from voltray.connectors.voltdb.loading import Load
from voltray.connectors.voltdb.resource import VoltdbResource
from voltray.connectors.voltdb.shapes import Records
from voltray.connectors.voltdb.types import inferred_slots
from voltray.core.chunk import Indices
from voltray.core.context import Context
from voltray.core.errors import Outage, VoltrayError
from voltray.core.records import ProcedureRequest
from voltray.core.values import seconds


class CallFailed(VoltrayError):
    """The database refused a single call, and rolled it back."""


class Client:
    """Connects on first use, to the listed servers only. It serves one thread.

    Single calls and questions about the catalog raise `Outage`. The batch methods wait an outage out, since only they
    know what is left to resend; with `wait=False` they raise it too. Parameter types come from the catalog; those of
    system procedures such as `@AdHoc`, from the values.
    """

    def __init__(self, resource: VoltdbResource, context: Context | None = None, expected: Sequence[str] = ()) -> None:
        """A procedure that is `expected`, or has been seen, is waited for while it is missing."""
        self._resource = resource.validated()
        self._context = context or Context(stage="voltdb")
        self._cluster = Cluster(self._resource, self._context)
        self._known = set(expected)

    def connect(self) -> None:
        """Raises an `Outage` that names what cannot be reached."""
        self._cluster.ready()

    def procedure(self, name: str) -> Signature:
        """Raises `NotInCatalog`, with the nearest name."""
        return self._look_up(lambda: self._cluster.catalog.procedure(name))

    def table(self, name: str) -> Signature:
        """Raises `NotInCatalog`, with the nearest name."""
        return self._look_up(lambda: self._cluster.catalog.table(name))

    def _look_up(self, find: Callable[[], Signature]) -> Signature:
        self._cluster.ready()
        try:
            return find()
        except NotInCatalog:
            self._cluster.forget()
            self._cluster.ready()
            return find()

    def partitions(self, keys: pl.Series) -> Indices:
        """The partition of each key, which is an Int64, a text or bytes."""
        self._cluster.ready()
        return self._cluster.ring.partitions(keys)

    def call(self, procedure: str, *parameters: Any) -> list[pl.DataFrame]:
        """One call, and its tables. Raises `CallFailed`, or an `Outage` after which the call may have run."""
        if not procedure.startswith("@"):
            self.procedure(procedure)
        replies = self.call_many(procedure, [parameters], wait=False)
        if replies.refused:
            raise CallFailed(replies.refused[0])
        return [table.frame for table in replies.results().tables]

    def sql(self, statements: str, *parameters: Any) -> pl.DataFrame:
        """Run a query, a write or DDL, with a parameter for each `?`. Returns the first table."""
        tables = self.call("@AdHoc", statements, *parameters)
        if not statements.lstrip().upper().startswith("SELECT"):
            self._cluster.forget()
        return tables[0] if tables else pl.DataFrame()

    def call_many(self, procedure: str, calls: Records, *, replayed: bool = False, wait: bool = True) -> Replies:
        """Call a procedure for each row of a frame, or each sequence of parameters, keeping each partition's order.

        `replayed` says that the calls may have run before, so that a unique violation counts as delivery.
        """
        return self._call([(procedure, calls, np.arange(len(calls)))], len(calls), replayed, wait)

    def call_each(self, requests: Sequence[ProcedureRequest], *, replayed: bool = False, wait: bool = True) -> Replies:
        """Like `call_many`, for calls of several procedures. A request for an unknown one is rejected."""
        rows: dict[tuple[str, int], list[int]] = {}
        for row, request in enumerate(requests):
            rows.setdefault((request.procedure, len(request.parameters)), []).append(row)
        groups = [(name, [requests[row].parameters for row in own], np.array(own)) for (name, _), own in rows.items()]
        return self._call(groups, len(requests), replayed, wait)

    def load(
        self,
        table: str,
        records: Records,
        *,
        upsert: bool = False,
        in_order: bool = False,
        ignore_extra: bool = False,
        batch_size: int = 10_000,
        replayed: bool = False,
        wait: bool = True,
    ) -> Replies:
        """Insert or upsert rows in bulk: a frame or dicts by column name; tuples, or a frame `in_order`, by place."""
        delivery = Delivery(len(records), replayed, self._resource.retry.retries)

        def attempt() -> None:
            signature = self._usable_table(table)
            if in_order:
                values = shapes.by_position(records, signature, "columns")
            else:
                values = shapes.by_name(records, signature, ignore_extra)
            columns = shapes.conformed(values, signature.slots)
            changed = self._change_test(lambda: self._usable_table(table), signature)
            Load(self._cluster, signature, *columns, upsert).attempt(delivery, batch_size, changed)

        return self._persist(attempt, delivery, wait)

    def _usable_table(self, name: str) -> Signature:
        try:
            return self.table(name)
        except NotInCatalog as missing:
            # Nothing is wrong with the records: a migration is under way, or a server came back empty.
            raise Outage(str(missing)) from None

    def _call(self, groups: Sequence[tuple[str, Records, Indices]], size: int, replayed: bool, wait: bool) -> Replies:
        delivery = Delivery(size, replayed, self._resource.retry.retries)

        def signatures() -> list[Signature | str]:
            return [self._signature(name, calls) for name, calls, _ in groups]

        def attempt() -> None:
            self._cluster.ready()
            used = signatures()
            parts = [self._messages(each, calls, rows) for each, (_, calls, rows) in zip(used, groups, strict=True)]
            messages = parts[0]
            if len(parts) > 1:
                order = np.argsort(np.concatenate([rows for _, _, rows in groups]))
                messages = Messages(
                    pa.concat_arrays([part.encoded for part in parts]).take(order),
                    np.concatenate([part.partitions for part in parts])[order],
                    {row: reason for part in parts for row, reason in part.misfits.items()},
                )
            delivery.attempt(self._cluster, messages, self._change_test(signatures, used))

        return self._persist(attempt, delivery, wait)

    def _signature(self, name: str, calls: Records) -> Signature | str:
        """Or why there is none."""
        if name.startswith("@"):
            if isinstance(calls, pl.DataFrame):
                return Signature(name, inferred_slots(calls.get_columns()))
            return Signature(name, inferred_slots(shapes.transposed(calls, min(map(len, calls)))))
        try:
            signature = self._cluster.catalog.procedure(name)
        except NotInCatalog as missing:
            if name in self._known:
                raise Outage(str(missing)) from None
            return str(missing)
        self._known.add(name)
        return signature

    def _messages(self, signature: Signature | str, calls: Records, rows: Indices) -> Messages:
        partitions = np.full(len(rows), EVERY_PARTITION)
        if isinstance(signature, str):
            return Messages(encoding.calls("", [], [], rows), partitions, dict.fromkeys(rows.tolist(), signature))
        columns, misfits = shapes.conformed(shapes.by_position(calls, signature), signature.slots)
        if signature.key is not None:
            partitions = self._cluster.ring.partitions(columns[signature.key])
        encoded = encoding.calls(signature.name, signature.slots, columns, rows)
        return Messages(encoded, partitions, {int(rows[row]): reason for row, reason in misfits.items()})

    def _change_test(self, look_up: Callable[[], Any], used: Any) -> Callable[[], bool]:
        """Before a record is blamed, the catalog is read again, once."""

        @cache
        def changed() -> bool:
            self._cluster.forget()
            self._cluster.ready()
            return bool(look_up() != used)

        return changed

    def _persist(self, attempt: Callable[[], None], delivery: Delivery, wait: bool) -> Replies:
        retry = self._resource.retry
        delay = seconds(retry.backoff_delay)
        while len(delivery.pending):
            try:
                attempt()
            except SchemaChanged:
                continue
            except Outage as outage:
                self._cluster.forget()
                if not wait:
                    raise
                self._context.note_outage(outage)
                self._context.clock.sleep(delay * random.uniform(0.8, 1))
                delay = min(2 * delay or 0.001, seconds(retry.max_backoff_delay))
        self._context.note_success()
        if delivery.replies.duplicates:
            self._context.count("duplicates", len(delivery.replies.duplicates))
        return delivery.replies

    def close(self) -> None:
        self._cluster.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
