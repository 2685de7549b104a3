"""Talks to a schema registry, and tells its outages from its refusals."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import httpx2
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, SchemaRegistryError

from voltray.core.errors import AccessRefused, Outage, VoltrayError
from voltray.core.security import Auth, Ssl, connection_failure, redacted

_REQUEST_SECONDS = 10
# A bare 404 may come from a proxy, or a wrong path. Only these codes are the registry's word that a thing is missing.
_MISSING = (40401, 40402, 40403)
_REFUSED = (400, 409, 422)


class UnknownSchema(Exception):
    """The registry says that it has no such schema."""


class Definition(NamedTuple):
    kind: str
    text: str
    imports: dict[str, str]
    """The schemas that it refers to, by the names that it uses, each after those that it needs itself."""


class Registry:
    def __init__(self, url: str, auth: Auth | None, ssl: Ssl | None) -> None:
        self._where = f"the schema registry at {url}"
        self._secrets = auth.secrets() if auth else []
        self._client = SchemaRegistryClient({"url": url, "max.retries": 0})
        # The client itself takes keys only as files on disk.
        self._client._rest_client.session = httpx2.Client(
            verify=ssl.client_context() if ssl else self._client._rest_client.verify,
            headers={"Authorization": auth.authorization()} if auth else {},
            timeout=_REQUEST_SECONDS,
            trust_env=False,
        )

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except httpx2.HTTPError as error:
            raise connection_failure(self._where, error) from None
        except SchemaRegistryError as error:
            status, said = error.http_status_code, redacted(str(error.error_message), self._secrets)[:500]
            if error.error_code in _MISSING:
                raise UnknownSchema(said) from None
            if status in _REFUSED:
                raise VoltrayError(f"{self._where} refused the schema: {said}") from None
            if status in (401, 403):
                raise AccessRefused(f"{self._where} refused our credentials; see the format's auth") from None
            hint = "; is the URL's path right?" if status == 404 else f": {said}"
            raise Outage(f"{self._where} answered {status}{hint}") from None
        except (ValueError, TypeError, KeyError, AttributeError):
            raise Outage(f"{self._where} did not answer as a schema registry does") from None

    def by_id(self, number: int) -> Definition:
        with self._asking():
            return self._definition(self._client.get_schema(number))

    def latest(self, subject: str) -> tuple[int, Definition]:
        with self._asking():
            found = self._client.get_latest_version(subject)
            assert found.schema_id is not None and found.schema
            return found.schema_id, self._definition(found.schema)

    def register(self, subject: str, definition: Definition) -> int:
        """The id of this schema under the subject, which gets it as a new version if need be."""
        with self._asking():
            return self._client.register_schema(subject, Schema(definition.text, definition.kind))

    def _definition(self, schema: Schema) -> Definition:
        imports: dict[str, str] = {}
        for reference in schema.references or ():
            found = self._client.get_version(str(reference.subject), reference.version or "latest").schema
            assert found
            inner = self._definition(found)
            imports |= inner.imports | {str(reference.name): inner.text}
        return Definition(schema.schema_type or "AVRO", str(schema.schema_str), imports)
