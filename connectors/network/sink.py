"""A sink that sends to a TCP or UDP port."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, model_validator

from voltray.connectors.network.framing import LONG_LINE, PREFIX_BYTES
from voltray.connectors.network.sockets import LARGEST_DATAGRAM, Framing, SocketEnd, framing_for
from voltray.connectors.network.writers import open_writer
from voltray.core.addresses import Address, AddressRule, address
from voltray.core.batch import Batch
from voltray.core.context import Context
from voltray.core.destinations import Sink, Writer
from voltray.core.formats.contract import FormatChoice
from voltray.core.formats.plain import as_list, encoder_for
from voltray.core.options import REQUIRED


class NetworkSink(SocketEnd, Sink):
    """Send each record over TCP or UDP. Neither has acknowledgements, so a record counts as delivered once it is sent.

    After a failure the whole batch is sent again. What a listener had not yet read when it died is lost.
    """

    address: Annotated[Address | str, AddressRule()] = Field(
        default=REQUIRED, kw_only=False, description="The listener, as host:port."
    )
    format: FormatChoice | None = Field(default=None, description="By default text and bytes as they are, else JSON.")
    framing: Framing | None = Field(
        default=None,
        description='What ends a message. By default "lines" for TCP, and for UDP "none": a datagram is one message.',
    )

    @model_validator(mode="after")
    def _fits_format(self) -> Self:
        self._framing()
        return self

    def _framing(self) -> str:
        return framing_for(self.type, self.framing, self.format)

    def _terminator(self) -> bytes:
        return b"\n" if self._framing() == "lines" else b""

    def check(self, context: Context) -> None:
        # A trial connection would use up a listener that takes only one.
        if self.ssl:
            self.ssl.client_context()

    def actors(self, suggested: int) -> int:
        return 1

    def encoder(self, context: Context) -> Callable[[Batch], Batch]:
        encode = encoder_for(self.format, context)
        frame = {"lines": _as_lines, "length_prefix": _with_lengths}.get(self._framing())
        room = LARGEST_DATAGRAM - len(self._terminator()) if self.type == "udp" else None

        def messages(batch: Batch) -> Batch:
            encoded = as_list(encode(batch.values()))
            encoded = frame(encoded) if frame else encoded
            if room and (largest := max(map(len, encoded), default=0)) > room:
                raise ValueError(f"the message has {largest:,} bytes, and a datagram holds {room:,}")
            # `with_data` would look through the records again, for keys and headers that no socket needs.
            return replace(batch, data=encoded)

        return messages

    def open(self, context: Context) -> Writer:
        return open_writer(self, address(self.address), context, self._terminator())


def _as_lines(messages: list[bytes]) -> list[bytes]:
    if _has_line_break(messages):
        messages = [message.removesuffix(b"\n") for message in messages]
        if _has_line_break(messages):
            raise ValueError('the message has several lines, and would arrive as several; see the option "framing"')
    return messages


def _has_line_break(messages: list[bytes]) -> bool:
    # Short messages are searched quickest as one text, and long ones where they lie.
    if messages and len(messages[0]) < LONG_LINE:
        return b"\n" in b"".join(messages)
    return any(ord("\n") in message for message in messages)


def _with_lengths(messages: list[bytes]) -> list[bytes]:
    return [len(message).to_bytes(PREFIX_BYTES) + message for message in messages]
