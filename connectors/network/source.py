"""A source that listens on a TCP or UDP port."""

from __future__ import annotations

import selectors
import socket
import ssl
from collections.abc import Collection, Sequence
from typing import Annotated, Self

from pydantic import AliasChoices, Field, model_validator

from voltray.connectors.network.arrivals import Arrivals, PushSource, too_large
from voltray.connectors.network.framing import SPLITTERS, Frames, Splitter
from voltray.connectors.network.sockets import Framing, SocketEnd, framing_for, listen
from voltray.core.addresses import LOOPBACK, Address, AddressRule, address
from voltray.core.chunk import Chunk
from voltray.core.context import Context, log
from voltray.core.formats.contract import FormatChoice, chosen
from voltray.core.formats.plain import TextFormat
from voltray.core.options import REQUIRED
from voltray.core.sources import Assignment, Reader, Traits

_BYTES_PER_READ = 2**20
# No less than a TLS record, so that none is left half read where the selector cannot see it.
_BYTES_PER_RECEIVE = 120 * 2**10
_CUT_SHORT = "the connection ended in the middle of a message"


class NetworkSource(SocketEnd, PushSource):
    """Listen for messages over TCP or UDP. Senders get no acknowledgement, so what is in transit at a stop is lost.

    TCP senders wait while the pipeline is busy. UDP datagrams that overflow the socket's buffer are dropped.
    """

    address: Annotated[Address | str | int, AddressRule(host=LOOPBACK)] = Field(
        default=REQUIRED, kw_only=False, description="Where to listen. A port alone means loopback."
    )
    format: FormatChoice | None = Field(default="text", description="How to decode messages.")
    framing: Framing | None = Field(
        default=None,
        validation_alias=AliasChoices("framing", "decoder"),
        description='What ends a message. By default "lines" for TCP, and for UDP "none": a datagram is one message.',
    )
    max_message_bytes: int = Field(default=16 * 2**20, gt=0, description="A larger message is a bad record.")
    max_connections: int = Field(default=512, gt=0, description="Further TCP senders wait until one has left.")

    @model_validator(mode="after")
    def _fits_transport(self) -> Self:
        if framing_for(self.type, self.framing, self.format) == "none" and self.type == "tcp":
            raise ValueError('TCP does not keep messages apart, so framing must be "lines" or "length_prefix"')
        if self.ssl and not self.ssl.key_store_file:
            raise ValueError("to listen with TLS, ssl needs a key_store_file")
        return self

    def traits(self) -> Traits:
        return Traits(replayable=False)

    def open(self, assignment: Assignment, context: Context) -> Reader:
        return (_TcpReader if self.type == "tcp" else _UdpReader)(self, assignment, context)


class _SocketReader(Reader):
    """Reads only when asked, so that nothing received waits outside the pipeline."""

    def __init__(self, source: NetworkSource, assignment: Assignment, context: Context) -> None:
        ((partition, position),) = assignment.starts.items()
        self._source = source
        self._context = context
        self._arrivals = Arrivals(source.type, partition, position)
        self._framing = framing_for(source.type, source.framing, source.format)
        has_fields = source.format is not None and chosen(source.format).takes_schema()
        self._skips_blanks = has_fields and self._framing == "lines"
        self._tls = source.ssl.server_context() if source.ssl else None
        self._socket = listen(address(source.address), source.type, source.socket_options, context)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._chunks: list[Chunk] = []
        self._messages: list[bytes] = []
        self._idle = False

    def _splitter(self) -> Splitter:
        return SPLITTERS[self._framing](self._source.max_message_bytes)

    def _add(self, frames: Frames) -> None:
        for run in frames:
            if run is None:
                self._refuse(too_large(self._source.max_message_bytes))
            else:
                self._messages += filter(None, run) if self._skips_blanks else run

    def _finish(self, splitter: Splitter, orderly: bool) -> None:
        self._add(splitter.finish() if orderly else [])
        if splitter.held():
            self._refuse(_CUT_SHORT)

    def _refuse(self, reason: str) -> None:
        self._end_chunk()
        self._chunks.append(self._arrivals.refused(reason))

    def _end_chunk(self) -> None:
        if self._messages:
            self._chunks.append(self._arrivals.chunk(self._messages))
            self._messages = []

    def _taken(self) -> list[Chunk]:
        self._end_chunk()
        chunks, self._chunks = self._chunks, []
        return chunks

    def caught_up(self) -> Collection[str]:
        return [self._arrivals.partition] if self._idle else []

    def close(self) -> None:
        self._selector.close()
        self._socket.close()


class _UdpReader(_SocketReader):
    def read(self, limit: int, timeout: float) -> Sequence[Chunk]:
        datagrams: list[bytes] = []
        size = 0
        self._selector.select(timeout)
        self._idle = False
        try:
            while len(datagrams) < limit and size < _BYTES_PER_READ:
                datagrams.append(datagram := self._socket.recv(_BYTES_PER_RECEIVE))
                size += len(datagram)
        except BlockingIOError:
            self._idle = True
        if self._framing == "none":
            self._add_whole(datagrams)
        else:
            for datagram in datagrams:
                self._add((splitter := self._splitter()).feed(datagram))
                self._finish(splitter, orderly=True)
        return self._taken()

    def _add_whole(self, datagrams: list[bytes]) -> None:
        if isinstance(self._source.format, TextFormat):
            datagrams = [each[:-1].removesuffix(b"\r") if each.endswith(b"\n") else each for each in datagrams]
        largest = self._source.max_message_bytes
        if max(map(len, datagrams), default=0) <= largest:
            self._add([datagrams])
        else:
            self._add([[each] if len(each) <= largest else None for each in datagrams])


class _TcpReader(_SocketReader):
    def __init__(self, source: NetworkSource, assignment: Assignment, context: Context) -> None:
        super().__init__(source, assignment, context)
        self._senders: dict[socket.socket, Splitter] = {}
        self._warned = False

    def read(self, limit: int, timeout: float) -> Sequence[Chunk]:
        size = 0
        # Each round serves every sender once, so that a fast one cannot starve the others.
        while len(self._messages) < limit and size < _BYTES_PER_READ and (ready := self._selector.select(timeout)):
            timeout = 0
            for key, _ in ready:
                size += self._receive(key.data) if key.data else self._accept()
        self._idle = not size
        return self._taken()

    def _accept(self) -> int:
        try:
            sender, _ = self._socket.accept()
            sender.setblocking(False)
            if self._tls:
                sender = self._tls.wrap_socket(sender, server_side=True, do_handshake_on_connect=False)
        except OSError as error:
            self._note_refusal(error)
            return _BYTES_PER_READ
        self._senders[sender] = self._splitter()
        self._selector.register(sender, selectors.EVENT_READ, sender)
        if len(self._senders) == self._source.max_connections:
            self._selector.unregister(self._socket)
        return 0

    def _receive(self, sender: socket.socket) -> int:
        try:
            data = sender.recv(_BYTES_PER_RECEIVE)
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return 0
        except OSError as error:
            if isinstance(error, ssl.SSLError):
                self._note_refusal(error)
            self._drop(sender, orderly=False)
            return 0
        if data:
            self._add(self._senders[sender].feed(data))
        else:
            self._drop(sender, orderly=True)
        return len(data)

    def _note_refusal(self, error: OSError) -> None:
        self._context.count("connections_refused")
        if not self._warned:
            self._warned = True
            log.warning("%s: a sender could not connect: %s; further ones are counted", self._context.stage, error)

    def _drop(self, sender: socket.socket, orderly: bool) -> None:
        if len(self._senders) == self._source.max_connections:
            self._selector.register(self._socket, selectors.EVENT_READ)
        self._selector.unregister(sender)
        sender.close()
        self._finish(self._senders.pop(sender), orderly)

    def close(self) -> None:
        for sender in self._senders:
            sender.close()
        super().close()
