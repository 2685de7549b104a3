"""How to reach Elasticsearch. This uses the official client's transport, which alone speaks to both 7 and 8."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import elastic_transport
import msgspec
from pydantic import AliasChoices, Field

from voltray.connectors.http.headers import FixedHeaders, checked_headers
from voltray.core.addresses import Address, AddressRule, address
from voltray.core.errors import AccessRefused, Outage
from voltray.core.options import Options
from voltray.core.security import Auth, OptionalSsl, closed_at_once, connection_failure, redacted
from voltray.core.values import Duration, seconds

_LONGEST_QUOTE = 500


class ElasticConnection(Options):
    address: Annotated[Sequence[Address | str] | Address, AddressRule(port=9200, many=True)] = Field(
        default="localhost:9200",
        validation_alias=AliasChoices("address", "addresses"),
        description="One node or several, each as host:port.",
    )
    ssl: OptionalSsl = Field(default=None, description="TLS; with a key store, mutual TLS.")
    auth: Auth | None = Field(
        default=None, repr=False, description="A user and password, or an API key in its encoded form."
    )
    request_headers: FixedHeaders = Field(default={}, repr=False, description="Headers of every request.")
    request_timeout: Duration = Field(default="90s", description="How long a request may take before it is repeated.")


class _Node(elastic_transport.Urllib3HttpNode):
    def __init__(self, config: elastic_transport.NodeConfig) -> None:
        super().__init__(config)
        if context := config.ssl_context:
            # The transport would add the public authorities to our trust store, and overrule our checks.
            pool: Any = self.pool
            pool.ca_certs, pool.cert_reqs = None, context.verify_mode
            pool.assert_hostname = None if context.check_hostname else False


class Reply(NamedTuple):
    status: int
    body: bytes


class Failure(msgspec.Struct):
    type: str = ""
    reason: str | None = None
    caused_by: Failure | None = None

    def __str__(self) -> str:
        return f"{self.type}: {self.reason}" + (f" ({self.caused_by.reason})" if self.caused_by else "")


class _Failed(msgspec.Struct):
    error: Failure


class Client:
    def __init__(self, options: ElasticConnection) -> None:
        addresses = [address(each) for each in options.address]
        self.where = f"Elasticsearch at {','.join(map(str, addresses))}"
        self._with_tls = options.ssl is not None
        headers = checked_headers(options.request_headers)
        self._secrets = list(headers.values())
        if options.auth:
            headers["authorization"] = options.auth.authorization("ApiKey")
            self._secrets += options.auth.secrets()
        settings: dict[str, Any] = {"headers": headers, "request_timeout": seconds(options.request_timeout)}
        settings |= {"ssl_context": options.ssl.client_context()} if options.ssl else {}
        scheme = "https" if options.ssl else "http"
        self._nodes = [_Node(elastic_transport.NodeConfig(scheme, *each, **settings)) for each in addresses]

    def request(self, method: str, target: str, lines: bytes | None = None) -> Reply:
        """Ask the nodes in turn, until one answers.

        Raises:
            Outage: none does, or the answer is that the cluster is unwell, or that we are not let in.
        """
        headers = elastic_transport.HttpHeaders({"content-type": "application/x-ndjson"} if lines else {})
        for _ in self._nodes:
            self._nodes.append(node := self._nodes.pop(0))
            try:
                meta, body = node.perform_request(method, target, lines, headers)
                break
            except elastic_transport.TransportError as error:
                failure = self._unreachable(error.errors[0] if error.errors else error, probing=lines is None)
        else:
            raise failure
        reply = Reply(meta.status, body)
        if reply.status == 401 or (reply.status == 403 and lines):
            raise AccessRefused(f"{self.where} refused us: {self.explain(reply)}")
        if reply.status >= 500 or reply.status in (408, 429):
            raise Outage(f"{self.where} is not available: {self.explain(reply)}")
        return reply

    def _unreachable(self, error: Exception, probing: bool) -> Outage:
        if probing and any(isinstance(cause, ConnectionResetError | BrokenPipeError) for cause in error.args):
            return closed_at_once(self.where, self._with_tls)
        return connection_failure(self.where, error)

    def explain(self, reply: Reply) -> str:
        try:
            text = str(msgspec.json.decode(reply.body, type=_Failed).error)
        except msgspec.DecodeError:
            text = " ".join(reply.body.decode(errors="replace").split())
        return f"{reply.status} {redacted(text, self._secrets)[:_LONGEST_QUOTE]}".rstrip()

    def close(self) -> None:
        for node in self._nodes:
            node.close()
