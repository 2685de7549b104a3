"""JSON Schema through a schema registry."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import jsonschema_rs

from voltray.connectors.schema_registry.client import Definition
from voltray.connectors.schema_registry.framing import HEADER_BYTES, Read, RegistryFormat, Write
from voltray.core.batch import Batch
from voltray.core.formats.json import decode_json_value, encode_json
from voltray.core.formats.plain import as_list

_BASE = "json-schema:///"
"""What the validator puts before a relative reference."""


class JsonSchemaFormat(RegistryFormat):
    """JSON messages, each checked against the schema that it names. One that does not fit is a bad record.

    A `$ref` is resolved only through the schema's references in the registry, and never fetched.
    """

    schema_type = "JSON"

    def reader(self, written_with: Definition) -> Read:
        check = _checker(written_with)
        return lambda message: check(message[HEADER_BYTES:])

    def writer(self, definition: Definition, header: bytes) -> Write:
        check = _checker(definition)

        def write(batch: Batch) -> list[bytes]:
            texts = as_list(encode_json(batch))
            for text in texts:
                check(text)
            return [header + text for text in texts]

        return write


def _checker(definition: Definition) -> Callable[[bytes], Any]:
    def referred_to(address: str) -> Any:
        for name, text in definition.imports.items():
            if address == name or address.endswith("/" + name.removeprefix("./")):
                return json.loads(text)
        raise ValueError(f"{address.removeprefix(_BASE)} is not among the schema's references")

    validator = jsonschema_rs.validator_for(json.loads(definition.text), retriever=referred_to)

    def check(text: bytes) -> Any:
        value = decode_json_value(text)
        if not validator.is_valid(value):
            error = next(validator.iter_errors(value))
            raise ValueError(f"{'.'.join(map(str, error.instance_path)) or 'the record'}: {error.message[:300]}")
        return value

    return check
