"""Avro through a schema registry."""

from __future__ import annotations

import json
from collections.abc import Iterator
from io import BytesIO
from typing import Any

import fastavro
import fastavro._read_py
from fastavro.validation import validate_many

from voltray.connectors.schema_registry.client import Definition
from voltray.connectors.schema_registry.framing import HEADER_BYTES, Read, RegistryFormat, Write
from voltray.core.batch import Batch
from voltray.core.columns import DEEPEST_NESTING, as_mapping
from voltray.core.formats.json import is_shallow


class AvroFormat(RegistryFormat):
    """Avro messages, each read with the schema that it was written with. A record is a dict.

    On a source, `definition` is the reader's schema, to which every version is resolved by Avro's rules. On a sink, a
    record that does not fit the schema, or has a field that it lacks, is a bad record.
    """

    schema_type = "AVRO"

    def reader(self, written_with: Definition) -> Read:
        schema = _parsed(written_with)
        wanted = _parsed(Definition(self.schema_type, str(self.definition), {})) if self.definition else None
        # The compiled reader has no guard against deep recursion, and would crash the actor.
        recursive = _is_recursive(schema)
        read_one = fastavro._read_py.schemaless_reader if recursive else fastavro.schemaless_reader

        def read(message: bytes) -> Any:
            stream = BytesIO(message)
            stream.seek(HEADER_BYTES)
            record = read_one(stream, schema, wanted)
            if stream.read(1):
                raise ValueError("the message goes on after its record")
            if recursive and not is_shallow([record]):
                raise ValueError(f"the record is nested more than {DEEPEST_NESTING} deep")
            return record

        return read

    def writer(self, definition: Definition, header: bytes) -> Write:
        schema = _parsed(definition)
        has_fields = isinstance(schema, dict) and schema["type"] == "record"

        def write_one(record: Any) -> bytes:
            stream = BytesIO()
            stream.write(header)
            fastavro.schemaless_writer(stream, schema, record, strict_allow_default=True)
            return stream.getvalue()

        def write(batch: Batch) -> list[bytes]:
            records = batch.rows()
            if has_fields and set(map(type, records)) != {dict}:
                records = list(map(as_mapping, records))
            # The writer alone would take "no" for true, and any integer for a 32-bit one.
            validate_many(records, schema)
            return list(map(write_one, records))

        return write


def _parsed(definition: Definition) -> Any:
    named: dict[str, Any] = {}
    for text in definition.imports.values():
        fastavro.parse_schema(json.loads(text), named)
    return fastavro.parse_schema(json.loads(definition.text), named)


def _names_in(schema: Any) -> Iterator[str]:
    if isinstance(schema, str):
        yield schema
    elif isinstance(schema, list):
        for each in schema:
            yield from _names_in(each)
    elif isinstance(schema, dict):
        yield from _names_in([schema.get(part) for part in ("type", "fields", "items", "values")])


def _is_recursive(schema: Any) -> bool:
    """A cycle always has a type that holds, in its own text, a use of its name."""
    holders = schema if isinstance(schema, list) else [schema]
    named = (each.get("__named_schemas", {}) for each in holders if isinstance(each, dict))
    return any(name in _names_in(inner) for types in named for name, inner in types.items())
