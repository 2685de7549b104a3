"""A sink that sends records to a syslog server, as RFC 3164 messages."""

from __future__ import annotations

import re
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from voltray.connectors.network.sockets import LARGEST_DATAGRAM, SocketEnd
from voltray.connectors.network.writers import open_writer
from voltray.core.addresses import Address, AddressRule, address
from voltray.core.batch import Batch
from voltray.core.context import Context
from voltray.core.destinations import Sink, Writer
from voltray.core.errors import suggestion
from voltray.core.expressions import Selector, select_values
from voltray.core.formats.contract import FormatChoice
from voltray.core.formats.plain import as_list, encoder_for
from voltray.core.options import REQUIRED, Options

_FACILITIES = (
    *("kern", "user", "mail", "daemon", "auth", "syslog", "lpr", "news"),
    *("uucp", "cron", "authpriv", "ftp", "ntp", "audit", "alert", "clock"),
    *(f"local{number}" for number in range(8)),
)
_SEVERITIES = ("emergency", "alert", "critical", "error", "warning", "notice", "informational", "debug")
_SPELLINGS = {
    "kernel": "kern",
    "emerg": "emergency",
    "crit": "critical",
    "err": "error",
    "warn": "warning",
    "info": "informational",
}
# `strftime` would follow the locale.
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_CONTROL = re.compile(rb"[\x00-\x1f\x7f]")


def _code(names: Sequence[str], value: Any) -> int:
    name = _SPELLINGS.get(text := str(value).lower(), text)
    if name in names:
        return names.index(name)
    if text.isdecimal() and int(text) < len(names):
        return int(text)
    raise ValueError(f'"{text[:40]}" is no name or number that syslog has here{suggestion(text[:40], names)}')


class SyslogMessage(Options):
    """What stands before the text of each message."""

    facility: Annotated[str | int, BeforeValidator(partial(_code, _FACILITIES))] = Field(
        default="user", description='A name such as "daemon" or "local0", or its number.'
    )
    severity: Annotated[str | int, BeforeValidator(partial(_code, _SEVERITIES))] = Field(
        default="informational", description='A name from "emergency" to "debug", or its number.'
    )
    hostname: str | None = Field(
        default=None, pattern=r"^[A-Za-z0-9_.:-]{1,255}$", description="By default the name of the machine."
    )
    tag: str = Field(default="voltray", pattern=r"^[A-Za-z0-9_./-]{1,32}$", description="The program's name.")


class SyslogSink(SocketEnd, Sink):
    """Send each record to a syslog server as one RFC 3164 event. A record counts as delivered once it is sent.

    Control characters, line breaks among them, are written in octal as rsyslog writes them: `#012`.
    """

    address: Annotated[Address | str, AddressRule(port=514)] = Field(
        default=REQUIRED, kw_only=False, description="The server; the usual port is 514."
    )
    format: FormatChoice | None = Field(default=None, description="By default text and bytes as they are, else JSON.")
    message: Annotated[SyslogMessage | None, BeforeValidator(lambda block: block or {})] = Field(
        default=None, description="The facility, severity, host name and tag."
    )
    severity_from: Selector | None = Field(
        default=None, description="A column, an expression or a function that gives each record's own severity."
    )
    max_message_bytes: int = Field(
        default=8096, gt=0, description="A larger message is a bad record, since servers cut or split it."
    )

    @model_validator(mode="after")
    def _fits_datagram(self) -> Self:
        if self.type == "udp" and self.max_message_bytes > LARGEST_DATAGRAM:
            raise ValueError(f"a datagram holds {LARGEST_DATAGRAM:,} bytes, so max_message_bytes can be no more")
        return self

    def check(self, context: Context) -> None:
        if self.ssl:
            self.ssl.client_context()

    def encoder(self, context: Context) -> Callable[[Batch], Batch]:
        return _Encoder(self, context)

    def open(self, context: Context) -> Writer:
        return open_writer(self, address(self.address), context, b"\n" if self.type == "tcp" else b"")


class _Encoder:
    def __init__(self, sink: SyslogSink, context: Context) -> None:
        assert sink.message
        self._message = sink.message
        self._hostname = sink.message.hostname or socket.gethostname().partition(".")[0]
        self._largest = sink.max_message_bytes
        self._context = context
        self._encode = encoder_for(sink.format, context)
        self._severities = None if sink.severity_from is None else select_values(sink.severity_from)

    def __call__(self, batch: Batch) -> Batch:
        texts = as_list(self._encode(batch.values()))
        joined = b"".join(texts)
        if np.frombuffer(joined, np.uint8).min(initial=255) < ord(" ") or b"\x7f" in joined:
            texts = [_CONTROL.sub(lambda found: b"#%03o" % found[0][0], text.rstrip(b"\r\n")) for text in texts]
        if self._severities:
            severities = self._severities(batch)
            headers = {each: self._header(each) for each in set(severities)}
            messages = [headers[severity] + text for severity, text in zip(severities, texts, strict=True)]
        else:
            messages = list(map(self._header(None).__add__, texts))
        if (largest := max(map(len, messages), default=0)) > self._largest:
            raise ValueError(f"the message has {largest:,} bytes, and max_message_bytes is {self._largest:,}")
        return batch.with_data(messages)

    def _header(self, severity: Any) -> bytes:
        level = _code(_SEVERITIES, self._message.severity if severity is None else severity)
        priority = int(self._message.facility) * len(_SEVERITIES) + level
        now = time.localtime(self._context.clock.now())
        stamp = f"{_MONTHS[now.tm_mon - 1]} {now.tm_mday:2} {time.strftime('%H:%M:%S', now)}"
        return f"<{priority}>{stamp} {self._hostname} {self._message.tag}: ".encode()
