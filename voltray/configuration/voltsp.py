"""What VoltSP's files say that our options do not: each is translated, stated to have no effect, or refused."""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from voltray.core.addresses import address
from voltray.core.context import Context
from voltray.core.errors import suggestion
from voltray.core.formats.contract import Decode, Encode, Format
from voltray.core.isolate import each
from voltray.core.options import Options


class NoEffect(NamedTuple):
    reason: str


class Refused(NamedTuple):
    advice: str


Translation = Callable[[Any, Collection[str]], dict[str, Any]] | NoEffect | Refused
"""Gives our settings for VoltSP's value, knowing which others are set. If the first is set already, none apply."""

READ_BY_APPLICATIONS = {("sink", "voltdb")}
"""Sections that look like a connector's, and that VoltSP's samples read in their own code."""

IDLE_PROPERTIES = {"voltsp.commit.async.timeout.ms": "a commit is retried until it succeeds; see --stop-timeout"}

KINDS = {
    ("sink", "singlefile"): "single-file",
    ("sink", "elasticsearch"): "elastic",
    ("emitter", "voltdb-bulk-procedure"): "voltdb-procedure",
    ("emitter", "voltdb-bulk"): "voltdb-procedure",
}

_MISSING_KINDS = {
    "source": ("appendable", "beats", "pulsar", "s3", "s3-sqs-event-listener", "voltdb-source"),
    "processor": ("onnx-genai", "parquet-encoder"),
    "sink": ("iceberg-table", "pulsar", "s3"),
    "resource": ("mlflow-model", "s3-client"),
}


def our_kind(role: str, kind: str) -> str:
    return KINDS.get((role, kind), kind)


def is_missing(role: str, kind: str) -> bool:
    """Whether VoltSP has such a connector. One that is installed comes first."""
    return kind in _MISSING_KINDS.get(role, ())


class NumberFormat(Format):
    """One big-endian number in each message, as Kafka's Java serializers write it."""

    layout: str

    def decoder(self, schema: pl.Schema | None, context: Context) -> Decode:
        unpack = struct.Struct(self.layout).unpack
        return lambda messages: each(lambda message: unpack(message)[0], messages)

    def encoder(self, context: Context) -> Encode:
        pack = struct.Struct(self.layout).pack
        return lambda batch: [pack(*row.values()) if type(row) is dict else pack(row) for row in batch.rows()]


_LAYOUTS = {"Short": ">h", "Integer": ">i", "Long": ">q", "Float": ">f", "Double": ">d", "Boolean": "?"}
_FORMATS: dict[str, Any] = {
    **dict.fromkeys(["String", "UUID"], "text"),
    **dict.fromkeys(["ByteArray", "ByteBuffer", "Bytes"], "bytes"),
    **dict.fromkeys(["Json", "KafkaJson"], "json"),
    "KafkaAvro": "avro",
    "KafkaProtobuf": "protobuf",
    "KafkaJsonSchema": "json_schema",
}


def _serializer(option: str, suffix: str, also: Mapping[str, Any], java_class: Any, _: object) -> dict[str, Any]:
    simple_name = str(java_class).rpartition(".")[2]
    name = simple_name.removesuffix(suffix)
    if name not in _LAYOUTS and name not in _FORMATS:
        known = suggestion(simple_name, [each + suffix for each in (*_FORMATS, *_LAYOUTS)])
        raise ValueError(f'voltray does not run Java classes, and knows no format for this one; give a "format"{known}')
    return {option: NumberFormat(layout=_LAYOUTS[name]) if name in _LAYOUTS else _FORMATS[name], **also}


def _url_of(server: Any, others: Collection[str]) -> dict[str, Any]:
    secure = "ssl" in others
    return {"url": f"{'https' if secure else 'http'}://{address(server, 443 if secure else 80)}/"}


_NO_JAVA_HANDLER = Refused(
    'voltray does not run Java classes; give the pipeline "onError", with a deadLetter or handler'
)
_WAITS = NoEffect("an outage is waited out, with backoff, however long it lasts")
_MQTT: dict[str, Translation] = {
    "connect": NoEffect("use keepAlive and, on a source, sessionExpiry"),
    "reconnect": _WAITS,
}
_HTTP: dict[str, Translation] = {
    "minimalProtocol": NoEffect("requests use HTTP/1.1"),
    "shutdownGracePeriod": NoEffect("a stop waits for requests in flight, up to --stop-timeout"),
    "socketOptions": NoEffect("the HTTP client sets up its own sockets"),
}
_TRANSLATIONS: dict[tuple[str, str], dict[str, Translation]] = {
    ("source", "kafka"): {
        "keyDeserializer": partial(_serializer, "key_format", "Deserializer", {}),
        # VoltSP's stages get the whole record, and ask it for its value.
        "valueDeserializer": partial(_serializer, "format", "Deserializer", {"envelope": True}),
        "pollTimeout": NoEffect("records are passed on as soon as they arrive"),
        "maxCommitTimeout": NoEffect("a commit is retried until it succeeds"),
        "maxCommitRetries": NoEffect("a commit is retried until it succeeds"),
    },
    ("sink", "kafka"): {
        "keySerializer": partial(_serializer, "key_format", "Serializer", {}),
        "valueSerializer": partial(_serializer, "format", "Serializer", {}),
    },
    ("source", "mqtt"): _MQTT,
    ("sink", "mqtt"): _MQTT | {"retry": _WAITS},
    ("sink", "elastic"): {"retry": _WAITS},
    ("sink", "file"): {"encoder": Refused('make the function the last processor, or give a "format"')},
    ("sink", "http"): _HTTP | {"address": _url_of, "retryConfiguration": _WAITS},
    ("resource", "http_client"): _HTTP,
}


def translations(model: type[Options]) -> dict[str, Translation]:
    """VoltSP's options for a connector, less those that its model takes itself."""
    known = dict(_TRANSLATIONS.get((model.role, model.kind()), {}))
    if model.role in ("source", "processor", "emitter", "sink"):
        known["exceptionHandler"] = _NO_JAVA_HANDLER
    return {key: how for key, how in known.items() if not model.by_field_name({key: 0}).keys() & model.model_fields}
