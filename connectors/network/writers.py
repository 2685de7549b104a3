"""Send finished messages over TCP or UDP."""

from __future__ import annotations

import os
import selectors
import socket
import ssl
from collections import deque
from contextlib import suppress
from typing import cast

from voltray.connectors.network.sockets import SocketEnd, connect, tune
from voltray.core.addresses import Address
from voltray.core.batch import Batch
from voltray.core.context import Context
from voltray.core.destinations import Writer
from voltray.core.errors import Outage
from voltray.core.security import closed_at_once, connection_failure

_WAIT_SECONDS = 0.25
_SECONDS_BEFORE_COMPLAINT = 5
_SECONDS_FOR_VERDICT = 5
_SECONDS_FOR_FAREWELL = 1
_BYTES_PER_SEND = 256 * 2**10


def open_writer(end: SocketEnd, target: Address, context: Context, terminator: bytes = b"") -> Writer:
    """Its batches are lists of bytes, and `terminator` follows each."""
    return _TcpWriter(end, target, context, terminator) if end.type == "tcp" else _UdpWriter(end, target, terminator)


class _TcpWriter(Writer):
    def __init__(self, end: SocketEnd, target: Address, context: Context, terminator: bytes) -> None:
        self._end = end
        self._target = target
        self._context = context
        self._terminator = terminator
        self._where = f"the TCP listener at {target}"
        self._tls = end.ssl.client_context() if end.ssl else None
        self._socket: socket.socket | None = None

    def write(self, batch: Batch) -> None:
        # A write to a connection that the other end has closed succeeds, and goes nowhere.
        with suppress(OSError):
            self._require_listening()
        try:
            sock, messages = self._socket or self._connect(), batch.rows()
            sock.settimeout(_WAIT_SECONDS)
            # Pieces that fit the processor's cache, and let the listener start sooner.
            step = 1 + _BYTES_PER_SEND // (len(messages[0]) + 1) if messages else 1
            for start in range(0, len(messages), step):
                self._send(sock, self._terminator.join([*messages[start : start + step], b""]))
            _raise_pending_error(sock)
        except BaseException as error:
            self._abort()
            if isinstance(error, OSError):
                raise connection_failure(self._where, error) from None
            raise

    def _connect(self) -> socket.socket:
        sock = self._socket = connect(self._target, self._tls, self._where)
        tune(sock, self._end.socket_options)
        if self._tls:
            # In TLS 1.3 the verdict on our certificate comes after the handshake, as an alert or a session ticket.
            with selectors.DefaultSelector() as selector:
                selector.register(sock, selectors.EVENT_READ)
                selector.select(_SECONDS_FOR_VERDICT if cast(ssl.SSLSocket, sock).version() == "TLSv1.3" else 0)
            try:
                self._require_listening()
            except ConnectionError:
                raise closed_at_once(self._where, with_tls=True) from None
        return sock

    def _require_listening(self) -> None:
        """Discards whatever the listener has sent."""
        if not self._socket:
            return
        self._socket.setblocking(False)
        try:
            while self._socket.recv(_BYTES_PER_SEND):
                pass
            raise ConnectionResetError("it closed the connection")
        except (BlockingIOError, ssl.SSLWantReadError):
            return
        except OSError:
            self._abort()
            raise

    def _send(self, sock: socket.socket, data: bytes) -> None:
        clock = self._context.clock
        rest = memoryview(data)
        moved_at = clock.monotonic()
        while rest:
            try:
                rest = rest[sock.send(rest[: 2 * _BYTES_PER_SEND]) :]
                moved_at = clock.monotonic()
            except TimeoutError:
                clock.sleep(0)
                if clock.monotonic() - moved_at > _SECONDS_BEFORE_COMPLAINT:
                    moved_at = clock.monotonic()
                    self._context.note_outage(Outage(f"{self._where} has stopped reading"))

    def _abort(self) -> None:
        """Reset the connection, so that the listener does not take half a message for a whole one."""
        if self._socket:
            with suppress(OSError):
                tune(self._socket, {"SO_LINGER": 0})
            self._socket.close()
            self._socket = None

    def close(self) -> None:
        if self._socket:
            # Closing with a reply still on its way would reset the connection, and drop what the listener has not read.
            with suppress(OSError), self._socket as sock:
                sock.settimeout(_SECONDS_FOR_FAREWELL)
                if isinstance(sock, ssl.SSLSocket):
                    sock.unwrap()
                sock.shutdown(socket.SHUT_WR)
                sock.recv(_BYTES_PER_SEND)


class _UdpWriter(Writer):
    def __init__(self, end: SocketEnd, target: Address, terminator: bytes) -> None:
        self._where = f"the UDP listener at {target}"
        self._terminator = terminator
        try:
            # Where a name has both kinds of address, listeners are far more often on the IPv4 one.
            family, *_, place = min(socket.getaddrinfo(*target, type=socket.SOCK_DGRAM))
            self._socket = socket.socket(family, socket.SOCK_DGRAM)
            tune(self._socket, end.socket_options)
            # Only a connected socket hears that nothing listens.
            self._socket.connect(place)
        except OSError as error:
            raise connection_failure(self._where, error) from None

    def write(self, batch: Batch) -> None:
        messages = [each + self._terminator for each in batch.rows()] if self._terminator else batch.rows()
        try:
            deque(map(self._socket.send, messages), maxlen=0)
            _raise_pending_error(self._socket)
        except OSError as error:
            raise connection_failure(self._where, error) from None

    def close(self) -> None:
        self._socket.close()


def _raise_pending_error(sock: socket.socket) -> None:
    if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(code, os.strerror(code))
