"""The connections to a cluster's servers, with its catalog and the leader of each partition."""

from __future__ import annotations

import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import numpy as np
import polars as pl
import pyarrow as pa

from voltray.connectors.voltdb import decoding, encoding
from voltray.connectors.voltdb.catalog import SELECTORS, Catalog
from voltray.connectors.voltdb.connection import SUCCESS, Answers, Connection, Pace, exchange
from voltray.connectors.voltdb.partitioning import Ring
from voltray.connectors.voltdb.resource import VoltdbResource
from voltray.connectors.voltdb.types import Slot, VoltType
from voltray.core.addresses import Address, address
from voltray.core.chunk import Indices
from voltray.core.context import Context
from voltray.core.errors import AccessRefused, Outage

EVERY_PARTITION = 16383
"""The number under which the server lists the coordinator of multi-partition calls."""
_SECONDS_FRESH = 5
_SECONDS_FOR_SLOWER_SERVERS = 0.5


class Cluster:
    """`catalog` and `ring` exist once `ready` has returned."""

    catalog: Catalog
    ring: Ring

    def __init__(self, resource: VoltdbResource, context: Context) -> None:
        self.where = resource.where()
        self._resource = resource
        self._context = context
        self._tls = resource.ssl.client_context() if resource.ssl else None
        self._servers = list(dict.fromkeys(map(address, resource.servers)))
        self._connections: dict[Address, Connection] = {}
        # Dialling runs aside, so that one silent server holds up no calls to the others.
        self._dialler = ThreadPoolExecutor(len(self._servers), "voltdb-dial")
        self._dialling: dict[Address, Future[Connection]] = {}
        self._leaders: dict[int, int] = {}
        self._fresh_until = 0.0
        rate = resource.max_transactions_per_second
        self._pace = Pace(rate and rate / context.instances)

    def forget(self) -> None:
        """Have the next `ready` read the catalog and the leaders again."""
        self._fresh_until = 0.0

    def ready(self) -> None:
        """Raises an `Outage` if no server answers."""
        if time.monotonic() < self._fresh_until and not any(each.failure for each in self._connections.values()):
            return
        self.forget()
        had_some = any(not each.failure for each in self._connections.values())
        try:
            self._refresh()
        except Outage:
            # A connection that ended while idle says nothing about the server now.
            if not had_some or not any(each.failure for each in self._connections.values()):
                raise
            self._refresh()
        self._fresh_until = time.monotonic() + _SECONDS_FRESH

    def _refresh(self) -> None:
        self._connect()
        text, number = Slot("", VoltType.VARCHAR), Slot("", VoltType.BIGINT)
        last = np.array([len(SELECTORS)])
        questions = [
            encoding.calls("@SystemCatalog", [text], [pl.Series(SELECTORS)], np.arange(len(SELECTORS))),
            encoding.calls("@Statistics", [text, number], [pl.Series(["TOPO"]), pl.Series([0])], last),
        ]
        handles = np.arange(len(SELECTORS) + 1)
        connection = next(iter(self._connections.values()))
        answers = exchange(
            pa.concat_arrays(questions), {connection: handles}, self._resource, Pace(None), self._context
        )
        for handle in np.flatnonzero(answers.statuses != SUCCESS).tolist():
            raise self.outage(answers, handle)
        *described, (leaders, hashing) = (
            [table.frame for table in decoding.results(answers.data, answers.starts[one], one).tables]
            for one in handles[:, None]
        )
        self.catalog = Catalog(self.where, *(tables[0] for tables in described))
        self.ring = Ring(hashing["HASHCONFIG"][0])
        pairs = leaders.select("Partition", "Leader").iter_rows()
        self._leaders = {partition: int(leader.partition(":")[0]) for partition, leader in pairs if leader}
        self._context.gauge("voltdb_connections", len(self._connections))

    def _connect(self) -> None:
        self._connections = {server: each for server, each in self._connections.items() if not each.failure}
        self._collect()
        for server in self._servers:
            if server not in self._connections and server not in self._dialling:
                self._dialling[server] = self._dialler.submit(Connection, server, self._resource, self._tls)
        if self._connections:
            return
        failures: list[Outage] = []
        while self._dialling and not self._connections:
            wait(self._dialling.values(), 0.25, FIRST_COMPLETED)
            self._context.clock.sleep(0)
            failures += self._collect()
        if not self._connections:
            kind = AccessRefused if any(isinstance(each, AccessRefused) for each in failures) else Outage
            raise kind("; ".join(map(str, failures)))
        wait(self._dialling.values(), _SECONDS_FOR_SLOWER_SERVERS)
        self._collect()

    def _collect(self) -> list[Outage]:
        failures = []
        for server in [server for server, future in self._dialling.items() if future.done()]:
            try:
                self._connections[server] = self._dialling.pop(server).result()
            except Outage as failure:
                failures.append(failure)
        return failures

    def exchange(self, messages: pa.Array, handles: Indices, partitions: Indices) -> Answers:
        """Send these messages, each to its partition's leader if we are connected to it.

        One partition's messages always share a connection, which keeps their order.
        """
        if failure := next((each.failure for each in self._connections.values() if each.failure), None):
            raise failure
        connections = list(self._connections.values())
        routes = {connections[0]: handles}
        if len(connections) > 1:
            by_host = {connection.host_id: number for number, connection in enumerate(connections)}
            chosen = np.arange(EVERY_PARTITION + 1) % len(connections)
            for partition, leader in self._leaders.items():
                chosen[partition] = by_host.get(leader, chosen[partition])
            routes = {each: handles[chosen[partitions] == number] for number, each in enumerate(connections)}
        routes = {connection: own for connection, own in routes.items() if len(own)}
        began = time.monotonic()
        answers = exchange(messages, routes, self._resource, self._pace, self._context)
        self._context.observe("voltdb_seconds", time.monotonic() - began, len(handles))
        self._context.count("voltdb_calls", len(handles))
        return answers

    def outage(self, answers: Answers, handle: int) -> Outage:
        """Why a call must be tried again."""
        if answers.starts[handle] < 0:
            failures = (each.failure for each in self._connections.values() if each.failure)
            return next(failures, Outage(f"{self.where} did not answer"))
        text = decoding.status_text(answers.data, int(answers.starts[handle]))
        if "does not have permission" in text:
            return AccessRefused(f"{self.where} refused us: {text}")
        return Outage(f"{self.where} is not available: {text or f'status {answers.statuses[handle]}'}")

    def close(self) -> None:
        for future in self._dialling.values():
            future.add_done_callback(lambda done: None if done.exception() else done.result().close())
        for connection in self._connections.values():
            connection.close()
        self._dialler.shutdown(wait=False)
