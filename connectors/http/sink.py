"""A sink that sends records as HTTP requests."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Literal, Self
from urllib.parse import quote

from pydantic import AliasChoices, Field, model_validator
from yarl import URL

from voltray.connectors.http.client import HttpClientResource, HttpConnection
from voltray.connectors.http.headers import checked_headers
from voltray.connectors.http.writer import HttpWriter, Message, Target
from voltray.connectors.network.picking import select_texts
from voltray.connectors.network.sockets import connect
from voltray.core.addresses import Address
from voltray.core.batch import Batch
from voltray.core.context import Context
from voltray.core.destinations import Sink, Writer
from voltray.core.expressions import Selector, select_values
from voltray.core.formats.contract import FormatChoice, chosen
from voltray.core.formats.plain import as_list, encoder_for
from voltray.core.security import Ssl, web_url
from voltray.core.tokens import Tokens
from voltray.core.values import AnyCase

if TYPE_CHECKING:
    ClientChoice = HttpClientResource | str
else:
    ClientChoice = HttpClientResource

_JSON = "application/json"
_TEXT = "text/plain; charset=utf-8"
_BYTES = "application/octet-stream"
_TYPES_OF_FORMATS = {"json": _JSON, "text": _TEXT, "csv": "text/csv; charset=utf-8"}
_TYPES_OF_VALUES: dict[type, str] = {str: _TEXT, bytes: _BYTES, bytearray: _BYTES}


class HttpSink(HttpConnection, Sink):
    """Send each record as a request, at least once. Its Idempotency-Key header is the same on a retry or a replay.

    A 2xx answer is a delivery. 400, 409, 413, 422 and other refusals of the content make a bad record. Any other
    answer, or none, is an outage.
    """

    url: str = Field(
        default="/", kw_only=False, repr=False, description="Where to send; with an http_client, a path on its server."
    )
    http_client: ClientChoice | None = Field(
        default=None,
        validation_alias=AliasChoices("httpClient", "resource"),
        description="A resource, or its name, that gives the server and the connection's options.",
    )
    method: Annotated[Literal["post", "put", "patch", "delete"], AnyCase] = Field(
        default="post", description="The requests' method."
    )
    format: FormatChoice | None = Field(default=None, description="By default text and bytes as they are, else JSON.")
    path_from: Selector | None = Field(
        default=None, description="Gives one more segment of the path for each record, such as its id."
    )
    headers_from: Selector | None = Field(default=None, description="Gives each record's own headers, as a mapping.")
    concurrency: int = Field(
        default=1, gt=0, le=1024, description="Requests in flight. Above 1, order is kept only within a path_from."
    )
    batch_size: int = Field(
        default=1, gt=0, description="Above 1, a request holds up to this many records, as application/x-ndjson."
    )

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.http_client and (twice := self.model_fields_set & HttpConnection.model_fields.keys() - {"headers"}):
            raise ValueError(f'with an http_client, "{min(twice)}" belongs in that resource')
        if self.batch_size > 1 and (self.path_from is not None or self.headers_from is not None):
            raise ValueError("records that share a request cannot have a path_from or headers_from")
        if self._connection().ssl and self._url().scheme != "https":
            raise ValueError("ssl needs a url that starts with https")
        self._url()
        return self

    def _connection(self) -> HttpConnection:
        if not isinstance(self.http_client, HttpClientResource):
            return self
        return self.http_client.model_copy(update={"headers": {**self.http_client.headers, **self.headers}})

    def _url(self) -> URL:
        client = self.http_client
        if self.url.startswith("/") and isinstance(client, HttpClientResource) and client.address:
            return URL(f"{'https' if client.ssl else 'http'}://{client.address}{self.url}")
        return URL(web_url(self.url))

    def _where(self) -> str:
        # A webhook's path is often its only secret.
        return f"the HTTP server at {self._url().origin()}"

    def check(self, context: Context) -> None:
        url, connection = self._url(), self._connection()
        tls = (connection.ssl or Ssl()).client_context() if url.scheme == "https" else None
        connect(Address(str(url.raw_host), url.port or 0), tls, self._where()).close()
        if connection.oauth:
            Tokens(connection.oauth, context.clock).current()

    def encoder(self, context: Context) -> Callable[[Batch], Batch]:
        return _Encoder(self, self._connection().max_content_size, context)

    def open(self, context: Context) -> Writer:
        target = Target(self._where(), self._url(), self.method.upper(), self.concurrency, self.batch_size)
        return HttpWriter(self._connection(), target, context)


class _Encoder:
    def __init__(self, sink: HttpSink, largest: int, context: Context) -> None:
        self._largest = largest
        self._as_lines = sink.batch_size > 1
        self._encode = encoder_for(sink.format, context)
        self._type = _TYPES_OF_FORMATS.get(chosen(sink.format).kind(), _BYTES) if sink.format else None
        self._prefix = f"{context.pipeline}:{context.stage}:"
        self._segments = None if sink.path_from is None else select_texts(sink.path_from, "path")
        self._headers = None if sink.headers_from is None else select_values(sink.headers_from)

    def __call__(self, batch: Batch) -> Batch:
        values = batch.values()
        bodies = as_list(self._encode(values))
        if (largest := max(map(len, bodies), default=0) + self._as_lines) > self._largest:
            raise ValueError(f"the body has {largest:,} bytes, and max_content_size is {self._largest:,}")
        if self._as_lines and any(mark in b"".join(bodies) for mark in (b"\n", b"\r")):
            raise ValueError("the record has a line break, so with a batch_size it would arrive as several")
        if self._type or values.columnar:
            types = [self._type or _JSON] * len(batch)
        else:
            types = [_TYPES_OF_VALUES.get(type(value), _JSON) for value in values.rows()]
        absent = [None] * len(batch)
        segments = map(_segment, self._segments(batch)) if self._segments else absent
        headers = map(_own_headers, self._headers(batch)) if self._headers else absent
        keys = [self._prefix + each for each in batch.ids()]
        return batch.with_data(list(map(Message, bodies, types, keys, segments, headers)))


def _segment(text: str) -> str:
    if text in (".", ".."):
        raise ValueError(f'"{text}" cannot be a segment of a path')
    return quote(text, safe="")


def _own_headers(headers: Mapping[str, object] | None) -> dict[str, str]:
    return checked_headers(dict(headers or {}))
