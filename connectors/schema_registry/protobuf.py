"""Protobuf through a schema registry."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC
from functools import cache, lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import Message
from pydantic import Field

from voltray.connectors.schema_registry.client import Definition
from voltray.connectors.schema_registry.framing import HEADER_BYTES, Read, RegistryFormat, Write
from voltray.core.batch import Batch
from voltray.core.columns import as_mapping
from voltray.core.errors import suggestion

_MAIN_FILE = "voltray-schema.proto"
_FIRST_MESSAGE = b"\0"
Convert = Callable[[Any], Any]


class ProtobufFormat(RegistryFormat):
    """Protobuf messages, each read with the schema that it was written with. No generated class is needed.

    A record is a dict. An enum is its name, a `Timestamp` a datetime, and an unset field that can be unset is null. A
    sink also takes generated messages.
    """

    schema_type = "PROTOBUF"

    message: str | None = Field(default=None, description="The message type to write; by default the schema's first.")

    def reader(self, written_with: Definition) -> Read:
        by_path = {path: _parser(kind) for path, kind in _message_types(written_with)}
        first = by_path[_FIRST_MESSAGE]
        by_path[_encoded([0])] = first
        longest = max(map(len, by_path))

        def read(message: bytes) -> Any:
            if message[HEADER_BYTES : HEADER_BYTES + 1] == _FIRST_MESSAGE:
                return first(message[HEADER_BYTES + 1 :])
            for end in range(HEADER_BYTES + 2, HEADER_BYTES + longest + 1):
                if parse := by_path.get(message[HEADER_BYTES:end]):
                    return parse(message[end:])
            raise ValueError("the message names a type that its schema does not have")

        return read

    def writer(self, definition: Definition, header: bytes) -> Write:
        types = dict(_message_types(definition))
        named = (path for path, kind in types.items() if self.message in (None, kind.name, kind.full_name))
        if (path := next(named, None)) is None:
            hint = suggestion(str(self.message), (kind.name for kind in types.values()))
            raise ValueError(f'it has no message "{self.message}"{hint}')
        name, make, start = types[path].full_name, message_factory.GetMessageClass(types[path]), header + path

        def as_message(record: Any) -> Message:
            if not isinstance(record, Message):
                return make(**as_mapping(record))
            if record.DESCRIPTOR.full_name != name:
                raise TypeError(f"the record is a {record.DESCRIPTOR.full_name}, not a {name}")
            return record

        def write(batch: Batch) -> list[bytes]:
            return [
                start + (make(**row) if type(row) is dict else as_message(row)).SerializeToString()
                for row in batch.rows()
            ]

        return write


@lru_cache(maxsize=64)
def _compiled(text: str, imports: tuple[tuple[str, str], ...]) -> Any:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        for file, content in (*imports, (_MAIN_FILE, text)):
            if not (path := (folder / file).resolve()).is_relative_to(folder):
                raise ValueError(f'it imports "{file}", which is not a relative name')
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content, encoding="utf-8")
        # -P keeps a file of the schema's from being imported as a module.
        command = [
            sys.executable,
            "-P",
            "-m",
            "grpc_tools.protoc",
            "-I.",
            "--include_imports",
            "-o.compiled",
            _MAIN_FILE,
        ]
        if (result := subprocess.run(command, cwd=folder, capture_output=True, text=True)).returncode:
            raise ValueError(result.stderr.strip().replace(_MAIN_FILE, "line")[-500:])
        files = descriptor_pb2.FileDescriptorSet.FromString((folder / ".compiled").read_bytes())
    pool = descriptor_pool.DescriptorPool()
    for each in files.file:
        pool.Add(each)
    return pool.FindFileByName(_MAIN_FILE)


def _encoded(path: list[int]) -> bytes:
    """A message type's place in its file: how deep it is, then its number at each depth, as zigzag varints."""
    encoded = bytearray()
    for number in (len(path), *path):
        number *= 2
        while number > 127:
            encoded.append(number & 127 | 128)
            number >>= 7
        encoded.append(number)
    return bytes(encoded)


def _message_types(definition: Definition) -> Iterator[tuple[bytes, Any]]:
    def walk(types: Any, above: list[int]) -> Iterator[tuple[bytes, Any]]:
        # The entries of maps are types too, but are not written in the schema, and are not counted.
        for number, kind in enumerate(each for each in types if not each.GetOptions().map_entry):
            yield _FIRST_MESSAGE if not above and not number else _encoded([*above, number]), kind
            yield from walk(kind.nested_types, [*above, number])

    return walk(_compiled(definition.text, tuple(definition.imports.items())).message_types_by_name.values(), [])


def _parser(kind: Any) -> Read:
    parse, convert = message_factory.GetMessageClass(kind).FromString, _message_converter(kind)
    return lambda data: convert(parse(data))


@cache
def _message_converter(kind: Any) -> Convert:
    if kind.full_name == "google.protobuf.Timestamp":
        return lambda message: message.ToDatetime(UTC)
    getters = {field.name: _getter(field) for field in kind.fields}.items()
    return lambda message: {name: get(message) for name, get in getters}


def _value_converter(field: Any) -> Convert | None:
    if kind := field.message_type:
        return lambda value: _message_converter(kind)(value)  # Looked up late, since a type may hold itself.
    if field.enum_type:
        names = {value.number: value.name for value in reversed(field.enum_type.values)}
        return lambda number: names.get(number) or str(number)
    return None


def _getter(field: Any) -> Convert:
    name, get = field.name, attrgetter(field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        of_entry = _value_converter(field.message_type.fields_by_name["value"]) or (lambda value: value)
        return lambda message: {key: of_entry(value) for key, value in get(message).items()}
    convert = _value_converter(field)
    if field.is_repeated:
        return lambda message: list(map(convert, get(message)) if convert else get(message))
    read: Convert = (lambda message: convert(get(message))) if convert else get
    return (lambda message: read(message) if message.HasField(name) else None) if field.has_presence else read
