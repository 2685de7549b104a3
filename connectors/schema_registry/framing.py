"""What the registry's formats share: their options, and the five bytes that name a message's schema."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

import polars as pl
from pydantic import BeforeValidator, Field

from voltray.connectors.schema_registry.client import Definition, Registry, UnknownSchema
from voltray.core.batch import Batch, Data, Rejection
from voltray.core.context import Context
from voltray.core.errors import ConfigError, VoltrayError, summary
from voltray.core.formats.contract import Decode, Encode, Format
from voltray.core.formats.json import SchemaDecoder
from voltray.core.isolate import each
from voltray.core.security import Auth, OptionalSsl, WebUrl, web_url

HEADER_BYTES = 5
Read = Callable[[bytes], Any]
"""Turns a whole message, header and all, into a record."""
Write = Callable[[Batch], list[bytes]]


def _as_text(definition: Any) -> Any:
    return json.dumps(definition) if isinstance(definition, Mapping) else definition


class RegistryFormat(Format):
    fits_lines = False
    schema_type: ClassVar[str]
    """The registry's name for this kind of schema."""

    url: WebUrl | None = Field(
        default=None, kw_only=False, description="The registry; by default the Kafka connector's schema_registry_url."
    )
    subject: str | None = Field(
        default=None, description='For writing; on Kafka, by default the topic with "-value" or "-key".'
    )
    definition: Annotated[str | Mapping[str, Any], BeforeValidator(_as_text)] | None = Field(
        default=None, description="The schema to register and write. By default, the subject's latest is used."
    )
    auth: Auth | None = Field(default=None, description="Credentials for the registry.")
    ssl: OptionalSsl = Field(default=None, description="TLS settings for the registry.")

    @abstractmethod
    def reader(self, written_with: Definition) -> Read: ...

    @abstractmethod
    def writer(self, definition: Definition, header: bytes) -> Write: ...

    def takes_schema(self) -> bool:
        return True

    def in_topic(self, topic: str | None, part: Literal["key", "value"], registry_url: str | None) -> Format:
        if not (url := self.url or registry_url):
            raise ValueError(f"the format {self.kind()} needs schema_registry_url")
        return self.model_copy(update={"url": web_url(url), "subject": self.subject or (topic and f"{topic}-{part}")})

    def _registry(self) -> Registry:
        if not self.url:
            raise ConfigError(f'the format needs its registry, as in format={{"{self.kind()}": {{"url": ...}}}}')
        return Registry(self.url, self.auth, self.ssl)

    def decoder(self, schema: pl.Schema | None, context: Context) -> Decode:
        readers = _Readers(self, self._registry())
        typed = None if schema is None else SchemaDecoder(schema, readers.read)

        def decode(messages: list[bytes]) -> tuple[Data, list[Rejection]]:
            readers.unknown.clear()  # A schema may have been registered since.
            return typed(messages) if typed else each(readers.read, messages)

        return decode

    def encoder(self, context: Context) -> Encode:
        registry = self._registry()
        if not self.subject:
            raise ConfigError(f'to write, the format needs a subject: format={{"{self.kind()}": {{"subject": ...}}}}')
        try:
            if self.definition:
                definition = Definition(self.schema_type, str(self.definition), {})
                self.writer(definition, b"")  # A registry may store a schema that nobody can use.
                number = registry.register(self.subject, definition)
            else:
                number, definition = registry.latest(self.subject)
            return self.writer(definition, b"\0" + number.to_bytes(HEADER_BYTES - 1))
        except UnknownSchema:
            raise ConfigError(f'the registry has no subject "{self.subject}"; give the format a definition') from None
        except VoltrayError:
            raise
        except Exception as error:
            raise ConfigError(
                f'the schema of "{self.subject}" is not usable as {self.kind()}: {summary(error)}'
            ) from None


class _Readers(dict[bytes, Read]):
    """A reader for each header, made when it is first met. So schemas may change from one message to the next."""

    def __init__(self, format: RegistryFormat, registry: Registry) -> None:
        self.unknown: dict[bytes, str] = {}
        self._format = format
        self._registry = registry

    def read(self, message: bytes) -> Any:
        return self[message[:HEADER_BYTES]](message)

    def __missing__(self, header: bytes) -> Read:
        if len(header) < HEADER_BYTES or header[0]:
            raise ValueError("the message does not begin with a zero byte and the id of its schema")
        number = int.from_bytes(header[1:], signed=True)
        if header not in self.unknown:
            try:
                if number < 0:
                    raise UnknownSchema
                self[header] = self._format.reader(self._registry.by_id(number))
                return self[header]
            except UnknownSchema:
                self.unknown[header] = f"the registry has no schema with the id {number}"
            except VoltrayError:
                raise
            except Exception as error:
                self.unknown[header] = f"schema {number} is not usable as {self._format.kind()}: {summary(error)}"
        raise ValueError(self.unknown[header])
