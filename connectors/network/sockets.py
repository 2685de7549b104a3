"""Opening sockets, and the options of both ends of one."""

from __future__ import annotations

import socket
import ssl
import struct
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from voltray.core.addresses import Address
from voltray.core.context import Context
from voltray.core.errors import Outage, VoltrayError, suggestion
from voltray.core.formats.contract import Format, chosen
from voltray.core.options import Options
from voltray.core.security import OptionalSsl, connection_failure
from voltray.core.values import AnyCase

CONNECT_SECONDS = 10.0
LARGEST_DATAGRAM = 65_507

_BACKLOG = "SO_BACKLOG"
_SOCKET_OPTIONS = {
    "SO_SNDBUF": (socket.SOL_SOCKET, socket.SO_SNDBUF),
    "SO_RCVBUF": (socket.SOL_SOCKET, socket.SO_RCVBUF),
    "SO_KEEPALIVE": (socket.SOL_SOCKET, socket.SO_KEEPALIVE),
    "SO_LINGER": (socket.SOL_SOCKET, socket.SO_LINGER),
    "TCP_NODELAY": (socket.IPPROTO_TCP, socket.TCP_NODELAY),
}
_TCP_DEFAULTS = {"SO_KEEPALIVE": 1, "TCP_NODELAY": 1}
# Datagrams that find the buffer full are dropped. The system may grant less than this.
_UDP_DEFAULTS = {"SO_RCVBUF": 16 * 2**20}


def _known_options(options: Any) -> Any:
    if not isinstance(options, Mapping):
        return options
    known = [*_SOCKET_OPTIONS, _BACKLOG, "SO_TIMEOUT"]
    named = {str(name).upper(): {"true": 1, "false": 0}.get(str(each).lower(), each) for name, each in options.items()}
    for name in named.keys() - known:
        raise ValueError(f'there is no socket option "{name}"{suggestion(name, known)}')
    return named


Transport = Annotated[Literal["tcp", "udp"], AnyCase]
Framing = Annotated[Literal["lines", "length_prefix", "none"], AnyCase]
SocketOptions = Annotated[Mapping[str, Annotated[int, Field(ge=0, lt=2**31)]], BeforeValidator(_known_options)]


class SocketEnd(Options):
    type: Transport = Field(default="tcp", description="The protocol.")
    ssl: OptionalSsl = Field(default=None, description="TLS, over TCP.")
    socket_options: SocketOptions = Field(
        default={},
        description="SO_SNDBUF, SO_RCVBUF, SO_KEEPALIVE, SO_LINGER, SO_BACKLOG or TCP_NODELAY. SO_TIMEOUT has no "
        "effect, since no read blocks.",
    )

    @model_validator(mode="after")
    def _tls_needs_tcp(self) -> Self:
        if self.ssl and self.type == "udp":
            raise ValueError('ssl needs type="tcp"')
        return self


def framing_for(transport: str, framing: str | None, choice: Format | str | None) -> str:
    framing = framing or ("lines" if transport == "tcp" else "none")
    if framing == "lines" and choice is not None and not chosen(choice).fits_lines:
        raise ValueError(f'a message of {chosen(choice).kind()} may hold a line break, so set framing="length_prefix"')
    return framing


def tune(sock: socket.socket, options: Mapping[str, int]) -> None:
    stream = sock.type == socket.SOCK_STREAM
    for name, value in {**(_TCP_DEFAULTS if stream else _UDP_DEFAULTS), **options}.items():
        if name in _SOCKET_OPTIONS and (stream or name != "TCP_NODELAY"):
            sock.setsockopt(*_SOCKET_OPTIONS[name], struct.pack("ii", 1, value) if name == "SO_LINGER" else value)


def connect(target: Address, tls: ssl.SSLContext | None, where: str) -> socket.socket:
    """A TCP connection. Raises an `Outage` that says what failed."""
    try:
        sock = socket.create_connection(target, CONNECT_SECONDS)
        return tls.wrap_socket(sock, server_hostname=target.host) if tls else sock
    except OSError as error:
        raise connection_failure(where, error) from None


def listen(place: Address, transport: str, options: Mapping[str, int], context: Context) -> socket.socket:
    """A bound socket that does not block."""
    kind = socket.SOCK_STREAM if transport == "tcp" else socket.SOCK_DGRAM
    sock = socket.socket(socket.AF_INET6 if ":" in place.host else socket.AF_INET, kind)
    try:
        tune(sock, options)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, transport == "tcp")
        sock.bind(place)
        if transport == "tcp":
            sock.listen(options.get(_BACKLOG, socket.SOMAXCONN))
    except OSError as error:
        sock.close()
        # After a restart, the actor that is being replaced may still hold the port.
        failure = Outage if context.attempt > 1 else VoltrayError
        raise failure(f"cannot listen on {place}: {error.strerror}") from None
    sock.setblocking(False)
    return sock
