"""The MQTT sink's options, and how records become messages."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import Field, field_validator

from voltray.connectors.mqtt.connection import Broker, MqttConnection, Qos, quality_of_service
from voltray.connectors.mqtt.writer import MqttWriter
from voltray.connectors.network.picking import as_text, select_texts
from voltray.core.batch import Batch
from voltray.core.context import Context
from voltray.core.destinations import Sink, Writer
from voltray.core.expressions import Selector
from voltray.core.formats.contract import FormatChoice
from voltray.core.formats.plain import as_list, encoder_for

_LONGEST_TOPIC = 65_535
_MOST_LEVELS = 200
# Brokers drop the connection on any of these, so one such record would stop the stream for good.
_NOT_IN_TOPICS = re.compile(
    "[+#\\x00-\\x1f\\x7f-\\x9f\\ud800-\\udfff\\ufdd0-\\ufdef"
    + "".join(chr(plane << 16 | code) for plane in range(17) for code in (0xFFFE, 0xFFFF))
    + "]"
)


def _checked_topic(topic: str) -> str:
    if not topic or topic.startswith("$") or _NOT_IN_TOPICS.search(topic):
        raise ValueError(f"{topic[:80]!r} is no topic: one cannot start with $, or hold +, # or a control character")
    if len(topic.encode()) > _LONGEST_TOPIC or topic.count("/") >= _MOST_LEVELS:
        raise ValueError(f"a topic has at most {_LONGEST_TOPIC:,} bytes and {_MOST_LEVELS} levels")
    return topic


class MqttSink(MqttConnection, Sink):
    """Publish to an MQTT broker, at least once: a record is delivered when the broker has acknowledged it.

    At QoS 0 there is no acknowledgement. QoS 2 spares no duplicates that a lost connection or a replay makes.
    """

    topic: Selector | None = Field(
        default=None,
        kw_only=False,
        description="The topic; or an expression or a function that gives each record's. "
        'Without it, each record is a mapping of "topic", "payload" and perhaps "qos".',
    )
    format: FormatChoice | None = Field(default=None, description="By default text and bytes as they are, else JSON.")
    qos: Qos = Field(default="at_least_once", description="The quality of service: 0, 1 or 2, or its name.")
    retain: bool = Field(default=False, description="The broker keeps each topic's last message for new subscribers.")
    identifier: str | None = Field(
        default=None, description="The client id, with a number added for each further actor; by default a random one."
    )

    @field_validator("topic")
    @classmethod
    def _valid_topic(cls, topic: Selector | None) -> Selector | None:
        return _checked_topic(topic) if isinstance(topic, str) else topic

    def check(self, context: Context) -> None:
        Broker(self).probe()

    def encoder(self, context: Context) -> Callable[[Batch], Batch]:
        return _Encoder(self, context)

    def open(self, context: Context) -> Writer:
        return MqttWriter(Broker(self), self.identifier, self.retain, context)


class _Encoder:
    """Makes a tuple of topic, payload and QoS for each record."""

    def __init__(self, sink: MqttSink, context: Context) -> None:
        self._topic = sink.topic
        self._topics = None if sink.topic is None or isinstance(sink.topic, str) else select_texts(sink.topic, "topic")
        self._qos = int(sink.qos)
        self._encode = encoder_for(sink.format, context)

    def __call__(self, batch: Batch) -> Batch:
        values = batch.values()
        levels = [self._qos] * len(batch)
        if self._topics:
            topics = self._topics(batch)
        elif isinstance(self._topic, str):
            topics = [self._topic] * len(batch)
        else:
            messages = list(map(_require_message, values.rows()))
            topics = [as_text(message["topic"], "topic") for message in messages]
            levels = [self._qos if each.get("qos") is None else quality_of_service(each["qos"]) for each in messages]
            values = Batch.of([message["payload"] for message in messages])
        for topic in set(topics):
            _checked_topic(topic)
        return batch.with_data(list(zip(topics, as_list(self._encode(values)), levels, strict=True)))


def _require_message(record: Any) -> Mapping[str, Any]:
    if not isinstance(record, Mapping) or not {"topic", "payload"} <= record.keys():
        raise ValueError('the sink has no topic, so a record must be a mapping with "topic" and "payload"')
    return record
