"""The `ssl`, `auth` and `oauth` blocks, which mean the same in every connector."""

from __future__ import annotations

import base64
import secrets
import ssl
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, SecretStr, model_validator

from voltray.core.errors import AccessRefused, ConfigError, Outage
from voltray.core.options import REQUIRED, Options
from voltray.core.values import AnyCase, Names

if TYPE_CHECKING:
    from voltray.core.keystores import Store

    Secret = SecretStr | str
    File = Path | str
else:
    Secret = SecretStr
    File = Path

WANTS_CERTIFICATE = "it may want a certificate that it trusts, from key_store_file"
_HOST_MISMATCHES = (62, 64)  # OpenSSL's codes for a name and for an IP address.


def reveal(secret: Secret | None) -> str | None:
    return secret.get_secret_value() if isinstance(secret, SecretStr) else secret


def redacted(text: str, known: Iterable[str | None]) -> str:
    """What a server said, without any of our secrets that it repeated."""
    for secret in sorted(filter(None, known), key=len, reverse=True):
        # Anything shorter is no secret, and would riddle the text.
        text = text.replace(secret, "***") if len(secret) > 3 else text
    return text


class Pem(NamedTuple):
    """An `Ssl` block as texts, for a client that does its own TLS. A part that was not given is `None`."""

    trusted: str | None
    certificates: str | None
    key: SecretStr | None


class Ssl(Options):
    """TLS. With no options, the server's certificate must come from an authority that this machine trusts.

    A store is a PEM, PKCS#12 or JKS file, whatever its name, and is read on the machine where the connector runs.
    """

    trust_store_file: File | None = Field(
        default=None, description="The authorities to trust. On a listener, clients must show a certificate of theirs."
    )
    trust_store_password: Secret | None = Field(default=None, repr=False, description="The trust store's password.")
    key_store_file: File | None = Field(default=None, description="Our own certificate, and its private key.")
    key_store_password: Secret | None = Field(default=None, repr=False, description="The key store's password.")
    key_file: File | None = Field(default=None, description="The private key, if it is in a PEM file of its own.")
    key_password: Secret | None = Field(
        default=None, repr=False, description="The private key's password; by default the key store's."
    )
    insecure: bool = Field(default=False, description="Accept any certificate. Whoever is on the path can then listen.")
    hostname_verifier: Annotated[Literal["default", "none"], AnyCase] = Field(
        default="default", description='With "none", a trusted certificate is accepted for any host.'
    )

    @model_validator(mode="after")
    def _key_needs_certificate(self) -> Self:
        if self.key_file and not self.key_store_file:
            raise ValueError("a key_file needs its certificate, as key_store_file")
        return self

    def checks_host(self) -> bool:
        return not self.insecure and self.hostname_verifier == "default"

    def client_context(self) -> ssl.SSLContext:
        """For connecting; give the host as `server_hostname`. Raises a `ConfigError` that names an unreadable store."""
        context = ssl.create_default_context(cadata=self._trusted())
        context.check_hostname = self.checks_host()
        if self.insecure:
            context.verify_mode = ssl.CERT_NONE
        self._load_identity(context)
        return context

    def server_context(self) -> ssl.SSLContext:
        """For listening. With a trust store, every client must show a certificate."""
        if not self.key_store_file:
            raise ConfigError("to listen with TLS, ssl needs a key_store_file")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if trusted := self._trusted():
            context.load_verify_locations(cadata=trusted)
            context.verify_mode = ssl.CERT_REQUIRED
        self._load_identity(context)
        return context

    def pem(self) -> Pem:
        identity = self._identity()
        if identity is None:
            return Pem(self._trusted(), None, None)
        return Pem(self._trusted(), identity.certificates_pem(), SecretStr(identity.key_pem()))

    def _trusted(self) -> str | None:
        if not self.trust_store_file:
            return None
        # Imported here so that actors without TLS do not load a cryptography library.
        from voltray.core.keystores import read_trust

        return read_trust(Path(self.trust_store_file), reveal(self.trust_store_password)).certificates_pem()

    def _identity(self) -> Store | None:
        if not self.key_store_file:
            return None
        from voltray.core.keystores import read_identity

        key_file = Path(self.key_file) if self.key_file else None
        passwords = reveal(self.key_store_password), reveal(self.key_password)
        return read_identity(Path(self.key_store_file), key_file, *passwords)

    def _load_identity(self, context: ssl.SSLContext) -> None:
        if identity := self._identity():
            # Python loads keys only from files. This one is encrypted under a password that is never stored, so even
            # a kill at this moment leaves nothing of use.
            password = secrets.token_hex(32).encode()
            with tempfile.NamedTemporaryFile("w", buffering=1) as file:
                file.write(identity.key_pem(password) + identity.certificates_pem())
                context.load_cert_chain(file.name, password=password)


class Auth(Options):
    """A user name and password, or an API key."""

    username: str | None = Field(default=None, description="The user's name.")
    password: Secret | None = Field(default=None, repr=False, description="The user's password.")
    api_key: Secret | None = Field(default=None, repr=False, description="In place of a user, for servers of HTTP.")

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if bool(self.username) == bool(self.api_key) or (self.password and not self.username):
            raise ValueError("give a username with its password, or an api_key")
        if self.api_key and not (str(reveal(self.api_key)).isascii() and str(reveal(self.api_key)).isprintable()):
            raise ValueError("an api_key is one line of ASCII text")
        return self

    def authorization(self, key_scheme: str = "Bearer") -> str:
        """The value of HTTP's Authorization header."""
        if self.api_key:
            return f"{key_scheme} {reveal(self.api_key)}"
        return basic_authorization(str(self.username), reveal(self.password) or "")

    def secrets(self) -> list[str]:
        """Each form in which a server sees the secret, for `redacted`."""
        return [self.authorization().partition(" ")[2], reveal(self.password) or ""]


def basic_authorization(username: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()


def _switch(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


def _needs_user(auth: Auth | None) -> Auth | None:
    if auth and auth.api_key:
        raise ValueError("this server takes a username and a password, not an api_key")
    return auth


def web_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError('write a URL like "https://example.com/path"')
    if "@" in parts.netloc:
        raise ValueError("a URL shows in messages, so it cannot hold credentials; they have options of their own")
    return url


# Until options are validated a block may be a plain dict, which would print its secrets.
OptionalSsl = Annotated[
    Ssl | None, Field(repr=False), BeforeValidator(_switch, json_schema_input_type=Ssl | bool | None)
]
"""The type of an `ssl` option. `true` stands for a block with no options."""

OptionalLogin = Annotated[Auth | None, Field(repr=False), AfterValidator(_needs_user)]
"""The type of an `auth` option, where the server knows no API keys."""

WebUrl = Annotated[str, AfterValidator(web_url)]


class OAuth(Options):
    """OAuth 2 with client credentials. `voltray.core.tokens.Tokens` fetches and renews the access token."""

    token_url: WebUrl = Field(default=REQUIRED, description="The token endpoint.")
    client_id: str = Field(default=REQUIRED, description="The client's id.")
    client_secret: Secret = Field(default=REQUIRED, repr=False, description="The client's secret.")
    scopes: Names = Field(
        default=(), validation_alias=AliasChoices("scopes", "scope"), description="The scopes to ask for."
    )
    ssl: OptionalSsl = Field(default=None, description="TLS settings for the token endpoint.")


def connection_failure(where: str, error: BaseException) -> Outage:
    """What a failed connection means: `AccessRefused` if TLS failed anywhere in the error's chain, else an outage."""
    chain: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in chain:
        chain.append(cause)
        wrapped = (each for each in cause.args if isinstance(each, BaseException))
        cause = cause.__cause__ or next(wrapped, cause.__context__)
    for cause in reversed(chain):
        if isinstance(cause, ssl.SSLError) and (refusal := _tls_refusal(cause)):
            return AccessRefused(f"{where} {refusal}")
    root = next((each for each in reversed(chain) if isinstance(each, OSError)), error)
    return Outage(f"{where} is not available: {getattr(root, 'strerror', None) or str(root) or 'no answer'}")


def closed_at_once(where: str, with_tls: bool) -> AccessRefused:
    """For a server that hangs up before its first answer, which is how many refuse a certificate, or its lack."""
    return AccessRefused(
        f"{where} closed the connection at once; {WANTS_CERTIFICATE if with_tls else 'it may want ssl'}"
    )


def _tls_refusal(error: ssl.SSLError) -> str | None:
    if isinstance(error, ssl.SSLCertVerificationError) and hasattr(error, "verify_code"):
        if error.verify_code in _HOST_MISMATCHES:
            return f"has a certificate for another host name ({error.verify_message.rstrip('.')})"
        return f"has a certificate that is not trusted ({error.verify_message}); see trust_store_file in ssl"
    reason = (getattr(error, "reason", None) or "").replace("_", " ").lower()
    if "wrong version" in reason or "record layer failure" in reason:
        return "does not speak TLS on this port"
    if "alert" in reason:
        return f"refused our TLS connection ({reason}); {WANTS_CERTIFICATE}"
    return None
