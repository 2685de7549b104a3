"""What the Kafka source and sink share: connection options, and what the client's errors mean."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from confluent_kafka import KafkaError, KafkaException
from pydantic import Field, field_validator

from voltray.core.context import Context
from voltray.core.errors import AccessRefused, ConfigError, Outage, VoltrayError, suggestion
from voltray.core.options import REQUIRED, Options
from voltray.core.security import WANTS_CERTIFICATE, OptionalLogin, OptionalSsl, reveal
from voltray.core.values import AnyCase, Names

C = TypeVar("C")
REQUEST_SECONDS = 5.0

_REFUSALS = {
    KafkaError._AUTHENTICATION,
    KafkaError._SSL,
    KafkaError.SASL_AUTHENTICATION_FAILED,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
}
_TLS_TROUBLES = {
    "certificate verify failed": "has a certificate that is not trusted, or is for another host name",
    " alert ": f"refused our TLS connection; {WANTS_CERTIFICATE}",
}
# The client's own lines repeat what its errors tell us, many times a second.
_client_log = logging.getLogger("voltray.kafka")
_client_log.addFilter(lambda record: _client_log.isEnabledFor(logging.DEBUG))


class KafkaConnection(Options):
    reserved_properties: ClassVar[Mapping[str, str]] = {}
    """Client settings that the guarantees rest on, each with what to do instead."""

    bootstrap_servers: Names = Field(default=REQUIRED, min_length=1, description="Brokers, each as host:port.")
    ssl: OptionalSsl = Field(default=None, description="TLS; with a key store, mutual TLS.")
    auth: OptionalLogin = Field(default=None, description="The user and password for SASL.")
    sasl_mechanism: Annotated[Literal["plain", "scram-sha-256", "scram-sha-512"], AnyCase] = Field(
        default="plain", description="How auth is sent. Without ssl, plain shows the password to the network."
    )
    properties: Mapping[str, str | int | float | bool] = Field(
        default={}, repr=False, description="Further client settings, by librdkafka's names."
    )

    @field_validator("properties")
    @classmethod
    def _keep_guarantees(cls, properties: Mapping[str, Any]) -> Mapping[str, Any]:
        for name in properties.keys() & cls.reserved_properties.keys():
            raise ValueError(f'"{name}" cannot be set here: {cls.reserved_properties[name]}')
        return properties

    def connection_settings(self) -> dict[str, Any]:
        """These hold secrets in the clear: hand them to the client, and to nothing else."""
        settings: dict[str, Any] = {"bootstrap.servers": ",".join(self.bootstrap_servers)}
        if self.ssl:
            pem = self.ssl.pem()
            stores = {
                "ssl.ca.pem": pem.trusted,
                "ssl.certificate.pem": pem.certificates,
                "ssl.key.pem": reveal(pem.key),
            }
            settings |= {name: text for name, text in stores.items() if text} | {
                "security.protocol": "ssl",
                "enable.ssl.certificate.verification": not self.ssl.insecure,
                "ssl.endpoint.identification.algorithm": "https" if self.ssl.checks_host() else "none",
            }
        if self.auth:
            settings |= {
                "security.protocol": "sasl_ssl" if self.ssl else "sasl_plaintext",
                "sasl.mechanism": self.sasl_mechanism.upper(),
                "sasl.username": self.auth.username,
                "sasl.password": reveal(self.auth.password) or "",
            }
        return settings

    def connection(self) -> dict[str, Any]:
        """The options that say which cluster this is and how to be let in, as far as they were set."""
        shared = KafkaConnection.model_fields.keys() - {"properties"}
        return {name: value for name, value in self.given().items() if name in shared}


class Client:
    """Makes one confluent-kafka client, and turns its errors into ours."""

    def __init__(self, options: KafkaConnection, context: Context) -> None:
        self.where = f"Kafka at {','.join(options.bootstrap_servers)}"
        self._options = options
        self._context = context
        self._trouble: KafkaError | None = None
        self._all_down = False

    def make(
        self, kind: Callable[[dict[str, Any]], C], defaults: Mapping[str, Any], fixed: Mapping[str, Any] = {}
    ) -> C:
        common = {"client.id": "voltray", "enable.metrics.push": False, "reconnect.backoff.max.ms": 1000}
        ours = {"error_cb": self._on_error, "logger": _client_log}
        try:
            return kind(
                {
                    **common,
                    **defaults,
                    **self._options.connection_settings(),
                    **self._options.properties,
                    **fixed,
                    **ours,
                }
            )
        except KafkaException as error:
            raise ConfigError(
                f"{self._context.stage}: Kafka's client refuses its settings: {error.args[0].str()}"
            ) from None

    def _on_error(self, error: KafkaError) -> None:
        if error.code() == KafkaError._ALL_BROKERS_DOWN:
            self._all_down = True
        elif self._trouble is None or self._trouble.code() not in _REFUSALS:
            self._trouble = error

    def outage(self, error: KafkaError | None = None) -> Outage:
        """An outage that gives the connection's last trouble, which says more than a timeout does."""
        vague = error is None or error.code() in (
            KafkaError._TIMED_OUT,
            KafkaError._MSG_TIMED_OUT,
            KafkaError._TRANSPORT,
        )
        cause = (self._trouble if vague else None) or error
        self._trouble, self._all_down = None, False
        for sign, meaning in _TLS_TROUBLES.items():
            if cause and sign in cause.str():
                return AccessRefused(f"{self.where} {meaning}: {cause.str()}")
        if cause and cause.code() in _REFUSALS:
            return AccessRefused(f"{self.where} refused us: {cause.str()}")
        # A broker that hangs up on a client without TLS leaves no trouble to report.
        unexplained = cause is error and error and error.code() == KafkaError._TRANSPORT and not self._options.ssl
        hint = "; if it is running, it may want ssl or auth" if unexplained else ""
        return Outage(f"{self.where} is not available: {cause.str() if cause else 'no answer'}{hint}")

    def is_cut_off(self) -> bool:
        """Whether the client has lost every broker since the last `outage`."""
        return self._all_down

    def partitions(self, client: Any, topics: Sequence[str]) -> dict[str, list[int]]:
        """Each topic's partitions. Raises a `VoltrayError` that names an absent topic or an unreachable broker."""
        found = {}
        try:
            for topic in topics:
                described = client.list_topics(topic, timeout=REQUEST_SECONDS).topics[topic]
                if described.error and described.error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                    others = [name for name in client.list_topics(timeout=REQUEST_SECONDS).topics if name[:2] != "__"]
                    raise NoSuchTopic(
                        f'{self.where} has no topic "{topic}"{suggestion(topic, others) or "; create it"}'
                    )
                if described.error and described.error.code() != KafkaError.LEADER_NOT_AVAILABLE:
                    raise KafkaException(described.error)
                found[topic] = sorted(described.partitions)
        except KafkaException as error:
            client.poll(0)
            raise self.outage(error.args[0]) from None
        return found


class NoSuchTopic(VoltrayError):
    pass


def partition_name(topic: str, number: int) -> str:
    return f"{topic}/{number}"


def topic_and_number(partition: str) -> tuple[str, int]:
    topic, _, number = partition.rpartition("/")
    return topic, int(number)
