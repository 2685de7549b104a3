"""A source that takes records by HTTP POST."""

from __future__ import annotations

from typing import Annotated, Self

from pydantic import AliasChoices, Field, model_validator

from voltray.connectors.http.reader import HttpReader
from voltray.connectors.network.arrivals import PushSource
from voltray.core.addresses import LOOPBACK, Address, AddressRule
from voltray.core.context import Context
from voltray.core.formats.contract import FormatChoice
from voltray.core.options import REQUIRED
from voltray.core.security import Auth, OptionalSsl
from voltray.core.sources import Assignment, Reader, Traits
from voltray.core.values import Duration, Names

_CREDENTIAL_HEADERS = {"authorization", "cookie", "proxy-authorization"}


class HttpSource(PushSource):
    """Take each POST request's body as a record, and answer 200 only once it has been delivered.

    So a sender that repeats every request without that answer gets at least once. A body of type application/x-ndjson
    or application/jsonl holds a record on each line. One that cannot be decoded is answered 400 and left unread.
    """

    address: Annotated[Address | str | int, AddressRule(host=LOOPBACK)] = Field(
        default=REQUIRED, kw_only=False, description="Where to listen. A port alone means loopback."
    )
    format: FormatChoice | None = Field(
        default="text", validation_alias=AliasChoices("format", "decoder"), description="How to decode bodies."
    )
    path: str | None = Field(default=None, pattern="^/", description="The one path to serve; by default any.")
    expected_content_types: Names = Field(default=(), description="The media types to take; by default any.")
    headers: Names = Field(default=(), description="The request headers that become the record's headers.")
    ssl: OptionalSsl = Field(default=None, description="TLS; with a trust store, senders must show a certificate.")
    auth: Auth | None = Field(
        default=None, repr=False, description="What senders must give: a basic login, or a bearer key."
    )
    max_request_bytes: int = Field(default=16 * 2**20, gt=0, description="A larger body is answered 413.")
    max_waiting_bytes: int = Field(
        default=64 * 2**20, gt=0, description="While this much waits for an answer, further requests are answered 503."
    )
    read_idle_timeout: Duration = Field(default="30s", description="How long a sender may pause within a body.")

    @model_validator(mode="after")
    def _keeps_secrets(self) -> Self:
        if self.ssl and not self.ssl.key_store_file:
            raise ValueError("to listen with TLS, ssl needs a key_store_file")
        for name in _CREDENTIAL_HEADERS & set(map(str.lower, self.headers)):
            raise ValueError(f'the header "{name}" would carry credentials into sinks and dead letters; use auth')
        return self

    def traits(self) -> Traits:
        return Traits(replayable=False, durable=True)

    def open(self, assignment: Assignment, context: Context) -> Reader:
        return HttpReader(self, assignment, context)
