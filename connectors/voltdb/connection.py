"""One logged-in socket, and the exchange of many messages over several of them."""

from __future__ import annotations

import logging
import selectors
import socket
import ssl
import struct
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import voltdbclient
from numpy.typing import NDArray

from voltray.connectors.voltdb.decoding import HANDLE_AT, STATUS_AT, numbers, whole_messages
from voltray.connectors.voltdb.encoding import contents
from voltray.connectors.voltdb.resource import VoltdbResource
from voltray.core.addresses import Address
from voltray.core.chunk import Indices
from voltray.core.context import Context
from voltray.core.errors import AccessRefused, Outage
from voltray.core.security import connection_failure, reveal
from voltray.core.values import seconds

SUCCESS, USER_ABORT, GRACEFUL_FAILURE, UNEXPECTED_FAILURE, UNAVAILABLE, PARTLY_FAILED = 1, -1, -2, -3, -5, -9
UNSENT, LOST = 0, -4
"""Statuses that we give: the call never left, or its connection ended before it was answered."""

NEVER_APPLIED = (UNSENT, UNAVAILABLE, USER_ABORT, GRACEFUL_FAILURE)

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_READ_BYTES = 2**18
_TLS_RECORD_BYTES = 2**14
_SECONDS_BEFORE_COMPLAINT = 5
_BURST_SECONDS = 0.05

# Left alone, the library prints its errors among the records on standard output. They also reach us as exceptions.
_library_log = voltdbclient.logger = logging.getLogger("voltray.voltdb")
_library_log.addFilter(lambda record: _library_log.isEnabledFor(logging.DEBUG))


def is_success(statuses: NDArray[np.int8]) -> NDArray[np.bool_]:
    return np.asarray((statuses == SUCCESS) | (statuses == PARTLY_FAILED))


def is_refusal(statuses: NDArray[np.int8]) -> NDArray[np.bool_]:
    """Where the call itself may be at fault. What is neither this nor a success must be sent again."""
    return np.logical_and(statuses <= USER_ABORT, statuses >= UNEXPECTED_FAILURE)


class Connection:
    """We open the socket, since the library neither limits the wait for it nor checks a certificate's host name."""

    def __init__(self, server: Address, resource: VoltdbResource, tls: ssl.SSLContext | None) -> None:
        self.server = server
        self.where = f"VoltDB at {server}"
        self.failure: Outage | None = None
        try:
            self.socket = socket.create_connection((server.host, server.port), seconds(resource.connect_timeout))
        except OSError as error:
            raise connection_failure(self.where, error) from None
        try:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if tls:
                self.socket = tls.wrap_socket(self.socket, server_hostname=server.host)
            self.host_id = self._log_in(resource)
        except (OSError, RuntimeError, struct.error) as error:
            self.socket.close()
            if isinstance(error, RuntimeError) and ("failed." in str(error) or "TLS" in str(error)):
                raise AccessRefused(f"{self.where} refused us: {error} See auth and ssl.") from None
            failure = connection_failure(self.where, error)
            hint = "" if tls else "; is this its client port, and does it want ssl?"
            raise type(failure)(f"{failure}{hint}") from None
        self.socket.setblocking(False)

    def _log_in(self, resource: VoltdbResource) -> int:
        serializer = voltdbclient.FastSerializer()
        serializer.socket = self.socket
        auth = resource.auth
        serializer.authenticate(auth and auth.username, (auth and reveal(auth.password)) or "")
        return int(serializer.hostId)

    def abort(self, reason: str) -> None:
        """Close, and drop what is unsent, which might otherwise arrive after a newer write."""
        self.failure = self.failure or Outage(f"{self.where} is not available: {reason}")
        with suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()

    def close(self) -> None:
        self.socket.close()


class Pace:
    """Spreads calls evenly at a rate, if there is one."""

    def __init__(self, per_second: float | None) -> None:
        self._rate = per_second
        self._due = 0.0

    def grant(self, wanted: int) -> int:
        if self._rate is None:
            return wanted
        now = time.monotonic()
        self._due = max(self._due, now - _BURST_SECONDS)
        granted = min(wanted, int((now - self._due) * self._rate) + 1) if now >= self._due else 0
        self._due += granted / self._rate
        return granted

    def patience(self) -> float:
        """How long to wait for answers before asking again."""
        return 0.25 if self._rate is None else _BURST_SECONDS / 5


class Answers(NamedTuple):
    """By handle."""

    data: bytearray
    starts: Indices
    """Where each response begins in `data`; -1 if there is none."""
    statuses: NDArray[np.int8]


class _Flow:
    """The messages of one exchange for one connection."""

    def __init__(self, connection: Connection, messages: pa.Array, handles: Indices) -> None:
        self.connection = connection
        self.handles = handles
        self.offsets, self.outgoing = contents(messages if len(handles) == len(messages) else messages.take(handles))
        self.written = int(self.offsets[0])
        self.released = self.answered = self.parsed = 0
        self.incoming = bytearray()
        self.found: list[tuple[Indices, Indices]] = []
        self.heard_at = time.monotonic()

    def write(self) -> bool:
        """Returns whether released bytes are left."""
        limit = int(self.offsets[self.released])
        with suppress(*_WOULD_BLOCK):
            while self.written < limit:
                self.written += self.connection.socket.send(self.outgoing[self.written : self._stop(limit)])
        return self.written < limit

    def _stop(self, limit: int) -> int:
        """Over TLS, only a long message may span records: the server stalls if one ends just after a length."""
        if not isinstance(self.connection.socket, ssl.SSLSocket):
            return limit
        current, beyond = np.searchsorted(self.offsets, [self.written, self.written + _TLS_RECORD_BYTES], "right")
        return min(limit, int(self.offsets[max(current, beyond - 1)]))

    def read(self, statuses: NDArray[np.int8]) -> bool:
        """Returns whether what came allows sending more."""
        try:
            with suppress(*_WOULD_BLOCK):
                while piece := self.connection.socket.recv(_READ_BYTES):
                    self.incoming += piece
                    self.heard_at = time.monotonic()
                raise ConnectionError("it closed the connection")
        finally:
            starts, self.parsed = whole_messages(self.incoming, self.parsed, len(self.incoming))
            handles = numbers(self.incoming, starts + HANDLE_AT, ">i8")
            # The server may send notices of its own, under handles that it reserves.
            ours = (handles >= 0) & (handles < len(statuses))
            starts, handles = starts[ours], handles[ours]
            statuses[handles] = numbers(self.incoming, starts + STATUS_AT, "i1")
            self.found.append((handles, starts))
            self.answered += len(handles)
        return bool((is_success(statuses[handles]) | is_refusal(statuses[handles])).all())


def exchange(
    messages: pa.Array, routes: Mapping[Connection, Indices], resource: VoltdbResource, pace: Pace, context: Context
) -> Answers:
    """Send each connection its messages in order, and wait for the answers. A message's handle is its index.

    Sending stops at the first failure that calls for a retry. On return nothing is in flight, so handles are free.
    """
    statuses = np.full(len(messages), UNSENT, np.int8)
    flows = [_Flow(connection, messages, handles) for connection, handles in routes.items()]
    try:
        _pump(flows, statuses, resource, pace, context)
    except BaseException:
        for flow in flows:
            flow.connection.abort("a batch was interrupted")
        raise
    data, starts = bytearray(), np.full(len(messages), -1)
    for flow in flows:
        for handles, places in flow.found:
            starts[handles] = places + len(data)
        sent = flow.handles[: flow.released]
        statuses[sent[starts[sent] < 0]] = LOST
        data = data + flow.incoming if data else flow.incoming
    return Answers(data, starts, statuses)


def _pump(
    flows: list[_Flow], statuses: NDArray[np.int8], resource: VoltdbResource, pace: Pace, context: Context
) -> None:
    timeout = seconds(resource.request_timeout)
    sending = True
    complained = False
    with selectors.PollSelector() as selector:
        for flow in flows:
            selector.register(flow.connection.socket, selectors.EVENT_READ, flow)
        ready: list[_Flow] = []
        while selector.get_map():
            # Turning the order shares a limited rate among the servers.
            flows = flows[1:] + flows[:1]
            for flow in flows:
                connection = flow.connection
                if connection.failure or connection.socket not in selector.get_map():
                    continue
                try:
                    if flow in ready:
                        sending &= flow.read(statuses)
                    if flow.released == flow.answered:
                        flow.heard_at = time.monotonic()
                    if sending:
                        room = resource.max_outstanding_transactions + flow.answered
                        flow.released += pace.grant(min(room, len(flow.handles)) - flow.released)
                    events = selectors.EVENT_READ | selectors.EVENT_WRITE * flow.write()
                    silence = time.monotonic() - flow.heard_at
                    if silence > timeout:
                        raise TimeoutError(f"no answer for {timeout:g} s")
                except OSError as error:
                    selector.unregister(connection.socket)
                    connection.abort(error.strerror or str(error))
                    sending = False
                    continue
                if silence > _SECONDS_BEFORE_COMPLAINT and not complained:
                    complained = True
                    context.note_outage(Outage(f"{connection.where} is slow to answer"))
                if flow.answered == (len(flow.handles) if sending else flow.released):
                    selector.unregister(connection.socket)
                else:
                    selector.modify(connection.socket, events, flow)
            if selector.get_map():
                context.clock.sleep(0)
                ready = [key.data for key, _ in selector.select(pace.patience())]
