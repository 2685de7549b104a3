"""How to reach an HTTP server, and the session that does."""

from __future__ import annotations

import errno
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self

import aiohttp
from pydantic import BeforeValidator, Field, model_validator
from yarl import URL

from voltray.connectors.http.headers import FixedHeaders, checked_headers
from voltray.core.addresses import Address, AddressRule
from voltray.core.clock import Clock
from voltray.core.options import Options, Resource
from voltray.core.security import Auth, OAuth, OptionalSsl, closed_at_once, connection_failure, redacted
from voltray.core.tokens import Tokens
from voltray.core.values import Duration, seconds

_LONGEST_REPLY_READ = 64 * 2**10
_LONGEST_QUOTE = 300
_HANG_UPS = (errno.ECONNRESET, errno.EPIPE)


def _size(value: Any) -> Any:
    return value["bytes"] if isinstance(value, Mapping) and value.keys() == {"bytes"} else value


class HttpConnection(Options):
    ssl: OptionalSsl = Field(default=None, description="TLS settings, where the defaults of https will not do.")
    auth: Auth | None = Field(default=None, repr=False, description="A basic login, or a bearer key.")
    oauth: OAuth | None = Field(default=None, repr=False, description="Client credentials, for a bearer token.")
    headers: FixedHeaders = Field(default={}, repr=False, description="Headers of every request.")
    connect_timeout: Duration = Field(default="10s", description="How long connecting may take.")
    request_timeout: Duration = Field(default="30s", description="How long a request may take before it is repeated.")
    max_content_size: Annotated[int, BeforeValidator(_size, json_schema_input_type=int | dict[str, int])] = Field(
        default=16 * 2**20, gt=0, description="The most bytes in a request's body. A larger record is a bad record."
    )

    @model_validator(mode="after")
    def _one_login(self) -> Self:
        if self.auth and self.oauth:
            raise ValueError("give auth or oauth, not both")
        return self


class HttpClientResource(HttpConnection, Resource):
    """An HTTP server that several sinks share. With `ssl` it is reached by https."""

    address: Annotated[Address | str, AddressRule()] | None = Field(
        default=None, kw_only=False, description="The server, as host:port."
    )


class Reply(NamedTuple):
    status: int
    text: str
    """The status and the start of the body, without our secrets."""
    retry_after: str


class Session:
    """Make and use it on one event loop."""

    def __init__(self, connection: HttpConnection, where: str, clock: Clock) -> None:
        self._where = where
        self._answered = False
        self._headers = checked_headers(connection.headers)
        self._secrets = [value for name, value in self._headers.items() if name != "content-type"]
        if auth := connection.auth:
            self._headers["authorization"] = auth.authorization()
            self._secrets += auth.secrets()
        self._tokens = Tokens(connection.oauth, clock) if connection.oauth else None
        tls = connection.ssl.client_context() if connection.ssl else True
        timeout = aiohttp.ClientTimeout(seconds(connection.request_timeout), seconds(connection.connect_timeout))
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls, limit=0), timeout=timeout, cookie_jar=aiohttp.DummyCookieJar()
        )

    async def request(self, method: str, url: URL, headers: Mapping[str, str], body: bytes) -> Reply:
        """Follows no redirect, which could take records and credentials to a host that the user did not name."""
        token = self._tokens.current() if self._tokens else None
        headers = {**headers, **self._headers, **({"authorization": f"Bearer {token}"} if token else {})}
        try:
            async with self._session.request(method, url, headers=headers, data=body, allow_redirects=False) as reply:
                content = b""
                while len(content) < _LONGEST_REPLY_READ and not reply.content.at_eof():
                    content += await reply.content.readany()
        except aiohttp.ClientResponseError:  # Its text holds the whole URL, and the query may hold a key.
            raise connection_failure(self._where, OSError("its reply is not HTTP")) from None
        except (aiohttp.ClientError, OSError) as error:
            hung_up = isinstance(error, aiohttp.ServerDisconnectedError) or getattr(error, "errno", 0) in _HANG_UPS
            if url.scheme == "https" and not self._answered and (hung_up or isinstance(error, ConnectionResetError)):
                raise closed_at_once(self._where, with_tls=True) from None
            failure = connection_failure(self._where, error)
            raise type(failure)(str(failure).replace(str(url), str(url.origin()))) from None
        self._answered = True
        if reply.status < 300:
            return Reply(reply.status, "", "")
        if reply.status == 401 and self._tokens:
            self._tokens.discard()
        quote = redacted(content.decode(errors="replace"), [*self._secrets, token, *url.query.values()])
        text = f"{reply.status} {' '.join(quote.split())[:_LONGEST_QUOTE]}".rstrip()
        return Reply(reply.status, text, reply.headers.get("Retry-After", ""))

    async def close(self) -> None:
        await self._session.close()
