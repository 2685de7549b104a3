"""The supervisor's side of the Kafka source: group membership, starting offsets and commits."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient

from voltray.connectors.kafka.client import REQUEST_SECONDS, Client, partition_name, topic_and_number
from voltray.core.context import Context, log
from voltray.core.errors import Outage, Superseded, VoltrayError
from voltray.core.sources import Bookmark, Coordinator

T = TypeVar("T")
_SESSION_SECONDS = 10
_SECONDS_BETWEEN_POLLS = 0.25
_SECONDS_TO_DRAIN = 20
_SECONDS_WITH_SOME_PARTITIONS = 30
_GROUP_SETTINGS = {
    "group.protocol": "classic",
    "partition.assignment.strategy": "cooperative-sticky",
    "session.timeout.ms": _SESSION_SECONDS * 1000,
    "heartbeat.interval.ms": 1000,
    # We poll on a thread of our own. This also bounds the wait for a lost reply to a request to join.
    "max.poll.interval.ms": (_SECONDS_TO_DRAIN + _SESSION_SECONDS) * 1000,
    "socket.timeout.ms": _SESSION_SECONDS * 1000,
    # This is how soon an added partition is found.
    "topic.metadata.refresh.interval.ms": 5000,
}


@dataclass(frozen=True)
class Placement:
    """Where reading begins and ends."""

    topics: Sequence[str]
    starting_offset: str | datetime
    bounded: bool
    on_missing_offsets: str


class TransactionOffsets(NamedTuple):
    """What a transactional sink commits with its output."""

    bookmarks: Mapping[str, Bookmark]
    group_metadata: bytes


def as_offsets(bookmarks: Mapping[str, Bookmark]) -> list[TopicPartition]:
    return [TopicPartition(*topic_and_number(name), *bookmark) for name, bookmark in bookmarks.items()]


class Backfill(Coordinator):
    """Reads every partition once, and commits nothing."""

    def __init__(self, client: Client, settings: Mapping[str, Any], placement: Placement) -> None:
        self._client = client
        self._placement = placement
        self._new_consumer = partial(client.make, Consumer, {}, settings)
        self._consumer = self._new_consumer()
        self._ends = {name: self._range(name)[1] for name in self._all_partitions()} if placement.bounded else {}
        super().__init__(list(self._ends))

    def _all_partitions(self) -> list[str]:
        return self._ask(lambda: self._partitions_known_to(self._consumer))

    def _partitions_known_to(self, consumer: Consumer) -> list[str]:
        topics = self._client.partitions(consumer, self._placement.topics)
        return [partition_name(topic, number) for topic, numbers in topics.items() for number in numbers]

    def _ask(self, request: Callable[[], T]) -> T:
        try:
            return request()
        except (KafkaException, Outage) as error:
            self._consumer.poll(0)
            outage = error if isinstance(error, Outage) else self._client.outage(error.args[0])
            # The client would go on asking through a connection that has gone silent.
            self._consumer.close()
            self._consumer = self._new_consumer()
            raise outage from None

    def _checked(self, request: Callable[[], list[TopicPartition]]) -> list[TopicPartition]:
        results = self._ask(request)
        for result in results:
            if result.error:
                raise self._client.outage(result.error)
        return results

    def _range(self, name: str) -> tuple[int, int]:
        partition = TopicPartition(*topic_and_number(name))
        return self._ask(lambda: self._consumer.get_watermark_offsets(partition, timeout=REQUEST_SECONDS))

    def _start(self, name: str, rule: str | datetime) -> Bookmark:
        if rule == "none":
            raise VoltrayError(f'the group has no offset for {name}, and starting_offset is "none"')
        low, high = self._range(name)
        if isinstance(rule, datetime):
            wanted = [TopicPartition(*topic_and_number(name), int(rule.timestamp() * 1000))]
            (found,) = self._checked(lambda: self._consumer.offsets_for_times(wanted, timeout=REQUEST_SECONDS))
            return Bookmark(found.offset if found.offset >= 0 else high)
        return Bookmark(low if rule == "earliest" else high)

    def load(self, partitions: Sequence[str]) -> Mapping[str, Bookmark]:
        return {name: self._start(name, self._placement.starting_offset) for name in partitions}

    def for_reader(self, partitions: Sequence[str]) -> Any:
        return {name: self._ends.get(name, 0) for name in partitions} if self._placement.bounded else None

    def close(self) -> None:
        self._consumer.close()


class GroupMember(Backfill):
    """Holds the group's membership on a thread of its own, with every partition paused, and commits for the readers."""

    def __init__(
        self, client: Client, settings: Mapping[str, Any], placement: Placement, context: Context, exclusive: bool
    ) -> None:
        self._group = settings["group.id"]
        super().__init__(client, settings, placement)
        if placement.bounded:
            _wait_for_empty_group(client, self._group)
        elif exclusive:
            # A second member with this id displaces the first, so one copy always has every partition.
            settings = {**settings, "group.instance.id": f"voltray-{self._group}"}
        # A consumer admits one thread at a time, so this one is apart from the one that answers questions.
        self._new_member = partial(client.make, Consumer, _GROUP_SETTINGS, settings)
        self._commits: SimpleQueue[tuple[list[TopicPartition], Future[list[TopicPartition]]]] = SimpleQueue()
        self._group_metadata = b""
        self._context = context
        self._exclusive = exclusive
        self._owned: set[str] = set()
        self._to_read: list[str] | None = None
        self._incomplete_since: float | None = None
        self._error: VoltrayError | None = None
        self._settled = threading.Event()
        self._closing = threading.Event()
        self._join()
        self._thread = threading.Thread(target=self._stay_member, name="kafka group", daemon=True)
        self._thread.start()

    def _join(self) -> None:
        self._member = self._new_member()
        self._member.subscribe(list(self._placement.topics), self._on_assign, self._on_revoke, self._on_lost)

    def _on_fenced(self) -> None:
        """A broker that has restarted can take a dead predecessor for the member. Only a living one displaces us."""
        self._owned, self._to_read = set(), None
        while not self._closing.is_set():
            try:
                _wait_for_empty_group(self._client, self._group)
            except Outage:
                continue
            except VoltrayError:
                self._error = Superseded(f'a newer copy of this job has taken over the group "{self._group}"')
            else:
                self._member.close()
                self._join()
            return

    def _stay_member(self) -> None:
        while not self._closing.is_set() and not self._error:
            try:
                self._serve_commit()
                event = self._member.poll(0)
                self._group_metadata = self._member.consumer_group_metadata()
                if event is not None and (error := event.error()):
                    raise KafkaException(error)
                if self._exclusive and self._owned and self._to_read is None:
                    self._offer()
            except KafkaException as failure:
                self._on_failure(failure.args[0])
        self._member.close()

    def _serve_commit(self) -> None:
        with suppress(Empty):
            offsets, answer = self._commits.get(timeout=_SECONDS_BETWEEN_POLLS)
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(self._member.commit(offsets=offsets, asynchronous=False))
                except KafkaException as error:
                    answer.set_exception(error)

    def _commit(self, bookmarks: Mapping[str, Bookmark]) -> None:
        answer: Future[list[TopicPartition]] = Future()
        self._commits.put((as_offsets(bookmarks), answer))
        try:
            self._checked(lambda: answer.result(REQUEST_SECONDS))
        except TimeoutError:
            answer.cancel()
            raise self._client.outage() from None

    def _on_failure(self, error: KafkaError) -> None:
        fatal = error.code() in (KafkaError._FATAL, KafkaError.INCONSISTENT_GROUP_PROTOCOL)
        if error.code() == KafkaError.FENCED_INSTANCE_ID or (fatal and "fenced" in error.str()):
            self._on_fenced()
        elif fatal:
            self._error = VoltrayError(f'cannot be a member of the group "{self._group}": {error.str()}')
        else:
            try:
                self._context.note_outage(self._client.outage(error))
            except Outage as refusal:
                self._error = refusal

    def _on_assign(self, consumer: Consumer, added: list[TopicPartition]) -> None:
        consumer.incremental_assign(added)
        consumer.pause(added)
        self._owned |= _names(added)
        self._group_metadata = consumer.consumer_group_metadata()
        self._context.note_success()
        self._ownership_changed()

    def _on_revoke(self, consumer: Consumer, removed: list[TopicPartition]) -> None:
        if self._owned and not self._closing.is_set():
            # What the pipeline commits now, the next owner need not read again.
            self._settled.clear()
            self._to_read = None
            deadline = time.monotonic() + _SECONDS_TO_DRAIN
            while not self._settled.is_set() and time.monotonic() < deadline:
                self._serve_commit()
        self._on_lost(consumer, removed)

    def _on_lost(self, consumer: Consumer, removed: list[TopicPartition]) -> None:
        self._owned -= _names(removed)
        self._ownership_changed()

    def _ownership_changed(self) -> None:
        self._incomplete_since = None
        # A request for metadata from inside a callback makes the client abort, so `_offer` waits for the poll to end.
        self._to_read = None if self._exclusive else sorted(self._owned, key=topic_and_number)

    def _offer(self) -> None:
        """Let a job that needs every partition read, once we own them all."""
        now = time.monotonic()
        try:
            lacking = set(self._partitions_known_to(self._member)) - self._owned
        except VoltrayError:
            self._incomplete_since = None  # Not knowing is no sign of another consumer.
            return
        if not lacking:
            self._to_read = sorted(self._owned, key=topic_and_number)
        self._incomplete_since = (self._incomplete_since or now) if lacking else None
        if now - (self._incomplete_since or now) > _SECONDS_WITH_SOME_PARTITIONS:
            self._error = VoltrayError(
                f'another consumer shares the group "{self._group}", but a job with windows or exactly-once '
                "needs every partition. Stop the other, or give this job its own group_id"
            )

    def partitions(self) -> Sequence[str] | None:
        if self._error:
            raise self._error
        return self._to_read

    def settled(self) -> None:
        self._settled.set()

    def load(self, partitions: Sequence[str]) -> Mapping[str, Bookmark]:
        everything = [TopicPartition(*topic_and_number(name)) for name in {*self._all_partitions(), *partitions}]
        committed = self._checked(lambda: self._consumer.committed(everything, timeout=REQUEST_SECONDS))
        stored = {
            name: Bookmark(each.offset, each.metadata or "")
            for each in committed
            if each.offset >= 0
            for name in _names([each])
        }
        # A topic's first reader fixes the start of all its partitions. One without an offset is then a new one.
        known_topics = {each.topic for each in committed if each.offset >= 0}
        starts = {
            name: self._start(
                name, "earliest" if topic_and_number(name)[0] in known_topics else self._placement.starting_offset
            )
            for name in _names(committed) - stored.keys()
        }
        if starts:
            self._commit(starts)
        return {name: starts.get(name) or self._still_there(name, stored[name]) for name in partitions}

    def _still_there(self, name: str, bookmark: Bookmark) -> Bookmark:
        low, high = self._range(name)
        if low <= bookmark.position <= high:
            return bookmark
        if bookmark.position < low:
            problem = f"offsets {bookmark.position} to {low - 1} of {name} were deleted before they were read"
        else:
            problem = f"{name} ends at offset {high}, so offsets {high} to {bookmark.position - 1} are gone"
        if self._placement.on_missing_offsets == "stop":
            raise VoltrayError(f'{problem}\nTo go on from offset {low}, set on_missing_offsets="earliest".')
        log.warning("%s; going on from offset %d", problem, low)
        return Bookmark(low)

    def commit(self, bookmarks: Mapping[str, Bookmark]) -> None:
        if owned := {name: bookmark for name, bookmark in bookmarks.items() if name in self._owned}:
            self._commit(owned)

    def for_transaction(self, bookmarks: Mapping[str, Bookmark]) -> TransactionOffsets:
        return TransactionOffsets(bookmarks, self._group_metadata)

    def close(self) -> None:
        self._closing.set()
        self._settled.set()
        self._thread.join(REQUEST_SECONDS)
        super().close()


def _names(partitions: Sequence[TopicPartition]) -> set[str]:
    return {partition_name(each.topic, each.partition) for each in partitions}


def _wait_for_empty_group(client: Client, group: str) -> None:
    """A dead member leaves when its session ends; one that stays longer is alive."""
    admin = client.make(AdminClient, {})
    deadline = time.monotonic() + _SESSION_SECONDS * 1.5
    while True:
        try:
            if not admin.describe_consumer_groups([group], request_timeout=REQUEST_SECONDS)[group].result().members:
                return
            trouble = VoltrayError(
                f'another job is reading as the group "{group}", and a bounded run does not displace it'
            )
        except KafkaException as error:
            if error.args[0].code() == KafkaError.GROUP_ID_NOT_FOUND:
                return
            trouble = client.outage(error.args[0])  # A new cluster has no group coordinator at first.
        if time.monotonic() > deadline:
            raise trouble
        time.sleep(0.25)
