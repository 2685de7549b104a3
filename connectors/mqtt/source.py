"""The MQTT source's options."""

from __future__ import annotations

import hashlib
import re
from typing import Self

from pydantic import AliasChoices, Field, model_validator

from voltray.connectors.mqtt.connection import Broker, MqttConnection, Qos
from voltray.connectors.mqtt.reader import MqttReader
from voltray.connectors.network.arrivals import PushSource
from voltray.core.context import Context
from voltray.core.options import REQUIRED
from voltray.core.sources import Assignment, Coordinator, Reader, Traits
from voltray.core.values import Duration, Names

_LEVEL = r"(?:[^/+#\x00-\x1f]*|\+)"
_FILTER = re.compile(rf"(?:{_LEVEL}/)*(?:{_LEVEL}|#)")


class MqttSource(MqttConnection, PushSource):
    """Subscribe to MQTT topics. A message is acknowledged only once it has been delivered: at least once.

    That holds for messages published at QoS 1 or 2, and as far as the broker keeps our session and its queue.
    """

    topic_filter: Names = Field(
        default=REQUIRED,
        kw_only=False,
        min_length=1,
        validation_alias=AliasChoices("topicFilter", "topics", "topic"),
        description="The topics to read, which may have the wildcards + and #.",
    )
    group_name: str | None = Field(
        default=None, pattern=r"^[^/+#]+$", description="Share the messages with the other subscribers of this group."
    )
    qos: Qos = Field(
        default="at_least_once",
        description="2 is read as 1, because at 2 the client takes a message off the broker before it is delivered.",
    )
    identifier: str | None = Field(
        default=None, description="The client id, which names the session; by default from the pipeline and the topics."
    )
    clients: int = Field(
        default=1,
        gt=0,
        description="How many clients share the messages, in no order. Each has a session: drain before lowering it.",
    )
    session_expiry: Duration = Field(default="7d", description="How long the broker keeps messages while we are away.")
    max_unacknowledged: int = Field(
        default=10_000, gt=0, lt=2**16, description="How many messages an MQTT 5 broker may send ahead to each client."
    )
    max_message_bytes: int = Field(default=16 * 2**20, gt=0, description="A larger message is a bad record.")

    @model_validator(mode="after")
    def _valid_filters(self) -> Self:
        for each in self.topic_filter:
            if not each or not _FILTER.fullmatch(each):
                raise ValueError(f'"{each}" is no topic filter: + stands for one whole level, and # for all the rest')
            if each.startswith("$share/") and (self.group_name or self.clients > 1):
                raise ValueError("give the group as group_name, and the filter without $share")
        return self

    def traits(self) -> Traits:
        return Traits(replayable=False, durable=self.qos != 0)

    def session_name(self, context: Context) -> str:
        """The same at every start. Other topics make another session, since a session keeps its subscriptions."""
        digest = hashlib.sha256(repr((context.pipeline, self.group_name, sorted(self.topic_filter))).encode())
        return self.identifier or f"voltray{digest.hexdigest()[:12]}"

    def subscriptions(self, context: Context) -> list[str]:
        group = self.group_name or (re.sub("[/+#]", "_", self.session_name(context)) if self.clients > 1 else None)
        return [f"$share/{group}/{each}" if group else each for each in self.topic_filter]

    def check(self, context: Context) -> None:
        Broker(self).probe()

    def coordinate(self, context: Context, parallelism: int, exclusive: bool) -> Coordinator:
        # Not one for each unit of parallelism: after scaling down, messages would wait in sessions that nobody reads.
        return Coordinator([str(number) for number in range(self.clients)])

    def open(self, assignment: Assignment, context: Context) -> Reader:
        return MqttReader(self, assignment, context)
