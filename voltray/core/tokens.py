"""OAuth 2 access tokens, fetched with client credentials and renewed before they expire."""

from __future__ import annotations

import base64
import http.client
from contextlib import closing, suppress
from urllib.parse import quote_plus, urlencode, urlsplit

import msgspec

from voltray.core.clock import Clock
from voltray.core.errors import AccessRefused, Outage
from voltray.core.security import OAuth, Ssl, basic_authorization, connection_failure, reveal

_REQUEST_SECONDS = 10
_LARGEST_REPLY = 2**20
_RENEW_AT = 0.8
"""The share of a token's life after which it is replaced."""
_UNSTATED_LIFE_SECONDS = 300.0


class _Grant(msgspec.Struct):
    access_token: str = ""
    expires_in: float | None = None
    error: str = ""


class _Claims(msgspec.Struct):
    exp: float


class Tokens:
    def __init__(self, oauth: OAuth, clock: Clock) -> None:
        self._oauth = oauth
        self._clock = clock
        self._url = urlsplit(oauth.token_url)
        self._where = f"the token endpoint {self._url._replace(query='').geturl()}"
        self._tls = (oauth.ssl or Ssl()).client_context() if self._url.scheme == "https" else None
        self._token = ""
        self._renew_at = self._expires_at = float("-inf")

    def current(self) -> str:
        """A live token. While the endpoint fails, the last one serves until it expires.

        Raises:
            AccessRefused: the endpoint refused the client.
            Outage: it cannot be reached.
        """
        if self._clock.monotonic() >= self._renew_at:
            try:
                self._renew()
            except Outage:
                now = self._clock.monotonic()
                if now >= self._expires_at:
                    raise
                self._renew_at = (now + self._expires_at) / 2
        return self._token

    def discard(self) -> None:
        """A server refused the token, so the next call fetches another."""
        self._renew_at = self._expires_at = float("-inf")

    def _renew(self) -> None:
        asked_at = self._clock.monotonic()
        status, body = self._post()
        grant = _Grant()
        with suppress(msgspec.DecodeError):
            grant = msgspec.json.decode(body, type=_Grant, strict=False)
        if status >= 500 or status in (408, 429):
            raise Outage(f"{self._where} is not available: status {status}")
        if status != 200 or not grant.access_token:
            # Only the error's code is quoted: a description may repeat what we sent.
            reason = grant.error if grant.error.isidentifier() else "no access token"
            raise AccessRefused(
                f'{self._where} refused the client "{self._oauth.client_id}": status {status}, {reason}'
            )
        if not (grant.access_token.isascii() and grant.access_token.isprintable()):
            raise AccessRefused(f"{self._where} gave a token that is not one line of ASCII text")
        life = grant.expires_in or self._life_of_jwt(grant.access_token) or _UNSTATED_LIFE_SECONDS
        self._token = grant.access_token
        self._renew_at, self._expires_at = asked_at + _RENEW_AT * life, asked_at + life

    def _life_of_jwt(self, token: str) -> float | None:
        with suppress(IndexError, ValueError, msgspec.DecodeError):
            claims = msgspec.json.decode(base64.urlsafe_b64decode(token.split(".")[1] + "=="), type=_Claims)
            return max(claims.exp - self._clock.now(), 1)
        return None

    def _post(self) -> tuple[int, bytes]:
        """Follows no redirect, which would take the secret to a host that the user did not name."""
        oauth, url = self._oauth, self._url
        form = {"grant_type": "client_credentials"} | ({"scope": " ".join(oauth.scopes)} if oauth.scopes else {})
        credentials = quote_plus(oauth.client_id), quote_plus(reveal(oauth.client_secret) or "")
        headers = {
            "Authorization": basic_authorization(*credentials),
            "Content-Type": "application/x-www-form-urlencoded",
            "Accept": "application/json",
        }
        connection = (
            http.client.HTTPSConnection(url.netloc, timeout=_REQUEST_SECONDS, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(url.netloc, timeout=_REQUEST_SECONDS)
        )
        try:
            with closing(connection):
                connection.request("POST", url._replace(scheme="", netloc="").geturl() or "/", urlencode(form), headers)
                reply = connection.getresponse()
                return reply.status, reply.read(_LARGEST_REPLY)
        except (OSError, http.client.HTTPException) as error:
            raise connection_failure(self._where, error) from None
