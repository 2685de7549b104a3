"""Asks the brokers where partitions end."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from confluent_kafka import IsolationLevel, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]

from voltray.connectors.kafka.client import REQUEST_SECONDS, Client, partition_name, topic_and_number


class LogEnds:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._admin = client.make(AdminClient, {})

    def __call__(self, partitions: Collection[str]) -> Mapping[str, int]:
        """Records of transactions that are still open cannot be read yet, and do not count."""
        latest = OffsetSpec.latest()  # type: ignore[no-untyped-call]
        wanted = {TopicPartition(*topic_and_number(name)): latest for name in partitions}
        try:
            answers = self._admin.list_offsets(
                wanted, isolation_level=IsolationLevel.READ_COMMITTED, request_timeout=REQUEST_SECONDS
            )
            return {
                partition_name(each.topic, each.partition): answer.result().offset for each, answer in answers.items()
            }
        except KafkaException as error:
            raise self._client.outage(error.args[0]) from None
        finally:
            self._admin.poll(0)
