"""The Kafka sink's options, and how records become messages."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import msgspec
import numpy as np
import polars as pl
from confluent_kafka import KafkaException, Producer
from pydantic import AliasChoices, Field, model_validator

from voltray.connectors.kafka.client import REQUEST_SECONDS, Client, KafkaConnection
from voltray.connectors.kafka.source import KafkaSource
from voltray.connectors.kafka.writer import KafkaWriter, TransactionalWriter, fence
from voltray.core.batch import Batch
from voltray.core.context import Context
from voltray.core.destinations import Sink, Writer
from voltray.core.errors import ConfigError
from voltray.core.expressions import Selection, Selector, select_values
from voltray.core.formats.contract import FormatChoice, chosen
from voltray.core.formats.plain import as_list, encoder_for, to_bytes
from voltray.core.options import REQUIRED, Options
from voltray.core.records import DeadLetter, Record
from voltray.core.sources import Source

_DEFAULT_MESSAGE_BYTES = 1_000_000
_FRAMING_BYTES = 100


class KafkaSink(KafkaConnection, Sink):
    """Write to a Kafka topic, at least once; or with `exactly_once`, in one transaction with the source's offsets.

    A source record's key and headers go with it unless replaced. The timestamp is the time of writing.
    """

    reserved_properties = {"transactional.id": "use exactly_once and transactional_id"}  # noqa: RUF012

    topic_name: str = Field(
        default=REQUIRED, kw_only=False, validation_alias=AliasChoices("topicName", "topic"), description="The topic."
    )
    format: FormatChoice | None = Field(default=None, description="By default text and bytes as they are, else JSON.")
    key: Selector | None = Field(
        default=None,
        validation_alias=AliasChoices("key", "keyExtractor"),
        description="A column, an expression or a function that gives the key.",
    )
    value: Selector | None = Field(
        default=None,
        validation_alias=AliasChoices("value", "valueExtractor"),
        description="Gives the value; by default the whole record.",
    )
    key_format: FormatChoice | None = Field(
        default=None, description="By default text and bytes as they are, else JSON."
    )
    headers: Selector | None = Field(
        default=None,
        validation_alias=AliasChoices("headers", "headerExtractor"),
        description="Gives the headers, as a mapping or as pairs.",
    )
    exactly_once: bool = Field(default=False, description="Commit output and the source's offsets together.")
    transactional_id: str | None = Field(
        default=None, description="The prefix of transactional ids; by default the group."
    )
    schema_registry_url: str | None = Field(
        default=None, repr=False, description="For formats that use a registry; by default the source's."
    )

    @model_validator(mode="after")
    def _formats_know_topic(self) -> Self:
        if self.format:
            self.format = chosen(self.format).in_topic(self.topic_name, "value", self.schema_registry_url)
        if self.key_format:
            self.key_format = chosen(self.key_format).in_topic(self.topic_name, "key", self.schema_registry_url)
        return self

    @classmethod
    def fallback_settings(cls, source: Options, own: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(source, KafkaSource):
            return {}
        # Credentials go only where the servers do.
        borrowed = {} if "bootstrap_servers" in own else source.connection()
        borrowed["schema_registry_url"] = source.given().get("schema_registry_url")
        return borrowed | {"transactional_id": source.given().get("group_id")}

    def deletes(self) -> bool:
        return True

    def transactional(self) -> bool:
        return self.exactly_once

    def refuses_source(self, source: Source) -> str | None:
        if not isinstance(source, KafkaSource) or not source.group_id:
            return "exactly_once needs a Kafka source with a group_id, whose offsets join the transaction"
        return None

    def fence(self, source: Source, partitions: Sequence[str], context: Context) -> None:
        assert isinstance(source, KafkaSource)
        if self._cluster(self, context) != self._cluster(source, context):
            raise ConfigError("exactly_once needs the source and the sink on one Kafka cluster")
        fence(Client(self, context), [self._transactional_id(name) for name in partitions])

    @staticmethod
    def _cluster(connection: KafkaConnection, context: Context) -> str:
        client = Client(connection, context)
        try:
            return str(client.make(Producer, {}).list_topics(timeout=REQUEST_SECONDS).cluster_id)
        except KafkaException as error:
            raise client.outage(error.args[0]) from None

    def _transactional_id(self, partition: str) -> str:
        return f"{self.transactional_id}-{partition}"

    def check(self, context: Context) -> None:
        client = Client(self, context)
        client.partitions(client.make(Producer, {}), [self.topic_name])

    def encoder(self, context: Context) -> Callable[[Batch], Batch]:
        return _Encoder(self, context)

    def open(self, context: Context) -> Writer:
        client = Client(self, context)
        if self.exactly_once:
            return TransactionalWriter(
                client, self.topic_name, context, self._transactional_id(min(context.partitions))
            )
        return KafkaWriter(client, self.topic_name, context)


class _Encoder:
    """Makes a frame of binary columns: value and key, and packed headers if any record has some."""

    def __init__(self, sink: KafkaSink, context: Context) -> None:
        self._context = context
        self._encode = encoder_for(sink.format, context)
        self._encode_keys = encoder_for(sink.key_format, context)
        self._keys_have_format = sink.key_format is not None
        self._key = None if sink.key is None else Selection({"key": sink.key})
        self._value = None if sink.value is None else select_values(sink.value)
        self._headers = None if sink.headers is None else select_values(sink.headers)
        self._most_bytes = int(sink.properties.get("message.max.bytes", _DEFAULT_MESSAGE_BYTES))

    def __call__(self, batch: Batch) -> Batch:
        kinds = set() if batch.columnar else set(map(type, batch.rows()))
        if kinds == {DeadLetter}:
            frame = _dead_letters(batch.rows())
        elif Record in kinds and any(dead := [type(row) is Record and row.value is None for row in batch.rows()]):
            frame = self._with_tombstones(batch, np.array(dead))
        else:
            frame = self._messages(batch)
        if frame.estimated_size() + _FRAMING_BYTES > self._most_bytes:
            largest = sum(column.bin.size().fill_null(0).to_numpy() for column in frame).max()  # type: ignore[union-attr]
            if largest + _FRAMING_BYTES > self._most_bytes:
                raise ValueError(f"the message has {largest:,} bytes, and message.max.bytes is {self._most_bytes:,}")
        return batch.with_data(frame)

    def _messages(self, batch: Batch) -> pl.DataFrame:
        values = (batch.with_data(self._value(batch)) if self._value else batch).values()
        if values.columnar and self._key:
            values = batch = values.with_data(values.frame())
        keys = self._chosen_keys(self._key.frame(batch).to_series()) if self._key else self._keys(values.keys())
        headers = self._headers(batch) if self._headers else values.headers()
        traced = self._context.tracer.stamped(self._context.stage, headers, len(batch))
        return _frame(len(batch), self._encode(values), keys, traced)

    def _with_tombstones(self, batch: Batch, dead: np.ndarray[Any, Any]) -> pl.DataFrame:
        graves, living = np.flatnonzero(dead), np.flatnonzero(~dead)
        tombstones = batch.take(graves).values()
        frames = [_frame(len(graves), None, self._keys(tombstones.keys()), tombstones.headers())]
        frames += [self._messages(batch.take(living))] if len(living) else []
        return pl.concat(frames, how="diagonal")[np.argsort(np.concatenate([graves, living]))]

    def _chosen_keys(self, keys: pl.Series) -> pl.Series | list[Any] | None:
        if not self._keys_have_format and (keys.dtype.is_integer() or keys.dtype in (pl.String, pl.Binary)):
            return keys if keys.dtype == pl.Binary else keys.cast(pl.String).cast(pl.Binary)
        return self._keys(keys.to_list(), raw=False)

    def _keys(self, keys: list[Any] | None, raw: bool = True) -> list[Any] | None:
        """Keys that travel from the source as bytes are already encoded."""
        if keys is None or (raw and set(map(type, keys)) <= {bytes, type(None)}):
            return keys
        encoded = iter(as_list(self._encode_keys(Batch.of([key for key in keys if key is not None]))))
        return [None if key is None else next(encoded) for key in keys]


def _frame(height: int, values: Any, keys: Any, headers: Sequence[Any] | None) -> pl.DataFrame:
    columns = {"value": values, "key": keys}
    if headers and any(headers):
        columns["headers"] = [_packed(each) if each else None for each in headers]
    absent = pl.Series(dtype=pl.Binary).clear(height)
    return pl.DataFrame(
        [pl.Series(name, absent if each is None else each, dtype=pl.Binary) for name, each in columns.items()]
    )


def _packed(headers: Mapping[str, Any] | Sequence[tuple[str, Any]]) -> bytes:
    pairs = headers.items() if isinstance(headers, Mapping) else headers
    return msgspec.msgpack.encode([(str(name), _optional_bytes(value)) for name, value in pairs])


def _optional_bytes(value: Any) -> bytes | None:
    return None if value is None else to_bytes(value)


def _dead_letters(letters: list[DeadLetter]) -> pl.DataFrame:
    """The original key and value, so that the topic can be replayed; the rest goes in headers."""

    def headers(letter: DeadLetter) -> list[tuple[str, Any]]:
        own = [(name, value) for name, value in letter.headers or () if not name.startswith("voltray.")]
        return own + [
            (f"voltray.{name}", getattr(letter, name)) for name in ("id", "stage", "error", "partition", "position")
        ]

    values, keys = ([_optional_bytes(getattr(letter, part)) for letter in letters] for part in ("value", "key"))
    return _frame(len(letters), values, keys, list(map(headers, letters)))
