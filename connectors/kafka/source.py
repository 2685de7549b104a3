"""The Kafka source's options."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from datetime import datetime
from typing import Annotated, Literal, Self

from confluent_kafka import Consumer
from pydantic import AliasChoices, Field, model_validator

from voltray.connectors.kafka.client import Client, KafkaConnection
from voltray.connectors.kafka.ends import LogEnds
from voltray.connectors.kafka.group import Backfill, GroupMember, Placement
from voltray.connectors.kafka.reader import KafkaReader
from voltray.core.context import Context
from voltray.core.formats.contract import MessageSource, chosen
from voltray.core.options import REQUIRED
from voltray.core.sources import Assignment, Coordinator, Reader, Traits
from voltray.core.values import AnyCase, Names


class KafkaSource(KafkaConnection, MessageSource):
    """Read Kafka topics. An offset is committed only once every record before it has been delivered."""

    reserved_properties = {  # noqa: RUF012
        "group.id": "use group_id",
        "auto.offset.reset": "use starting_offset and on_missing_offsets",
        "enable.auto.commit": "voltray commits what has been delivered",
        "enable.partition.eof": "voltray needs it to tell an idle partition",
    }

    topic_names: Names = Field(
        default=REQUIRED,
        kw_only=False,
        min_length=1,
        validation_alias=AliasChoices("topicNames", "topicName", "topics", "topic"),
        description="The topics to read.",
    )
    group_id: str | None = Field(default=None, description="The consumer group. Only a bounded source may have none.")
    starting_offset: Annotated[Literal["earliest", "latest", "none"] | datetime, AnyCase] = Field(
        default="earliest", description='Where a group begins that has never read the topic; "none" refuses to.'
    )
    bounded: bool = Field(default=False, description="Stop at the offsets that were the end when the job started.")
    on_missing_offsets: Annotated[Literal["stop", "earliest"], AnyCase] = Field(
        default="stop", description="What to do when the records at the committed offset are gone."
    )
    schema_registry_url: str | None = Field(default=None, repr=False, description="For formats that use a registry.")
    max_poll_records: int | None = Field(default=None, gt=0, description="The most records in one batch.")

    @model_validator(mode="after")
    def _needs_group(self) -> Self:
        if not self.group_id and not self.bounded:
            raise ValueError("give a group_id, under which to commit; or bounded=True, to read once and commit nothing")
        if isinstance(self.starting_offset, datetime) and self.starting_offset.tzinfo is None:
            raise ValueError("a starting_offset that is a time needs a time zone")
        if self.format:
            self.format = chosen(self.format).in_topic(None, "value", self.schema_registry_url)
        if self.key_format:
            self.key_format = chosen(self.key_format).in_topic(None, "key", self.schema_registry_url)
        return self

    def traits(self) -> Traits:
        return Traits(durable=bool(self.group_id), finite=not self.group_id, timestamps=True)

    def _consumer_settings(self) -> dict[str, str | bool]:
        return {"group.id": self.group_id or "voltray-backfill", "enable.auto.commit": False}

    def check(self, context: Context) -> None:
        client = Client(self, context)
        consumer = client.make(Consumer, self._consumer_settings())
        try:
            client.partitions(consumer, self.topic_names)
        finally:
            consumer.close()

    def coordinate(self, context: Context, parallelism: int, exclusive: bool) -> Coordinator:
        placement = Placement(self.topic_names, self.starting_offset, self.bounded, self.on_missing_offsets)
        client = Client(self, context)
        if self.group_id:
            return GroupMember(client, self._consumer_settings(), placement, context, exclusive)
        return Backfill(client, self._consumer_settings(), placement)

    def log_ends(self, context: Context) -> Callable[[Collection[str]], Mapping[str, int]] | None:
        return None if self.bounded else LogEnds(Client(self, context))

    def open(self, assignment: Assignment, context: Context) -> Reader:
        reset = {"auto.offset.reset": "error" if self.on_missing_offsets == "stop" else "earliest"}
        return KafkaReader(
            Client(self, context), self._consumer_settings() | reset, assignment, context, self.max_poll_records
        )
