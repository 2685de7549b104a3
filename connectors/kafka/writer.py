"""Produces encoded messages, with or without transactions."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import repeat
from typing import Any

import msgspec
import polars as pl
from confluent_kafka import KafkaError, KafkaException, Message, Producer

from voltray.connectors.kafka.client import Client
from voltray.connectors.kafka.group import TransactionOffsets, as_offsets
from voltray.core.batch import Batch, Rejection
from voltray.core.context import Context
from voltray.core.destinations import Writer
from voltray.core.errors import Rewind, VoltrayError

_SETTINGS = {
    # Keys then land in the same partitions as with Java's client.
    "partitioner": "murmur2_random",
    "message.timeout.ms": 30_000,
    # Every write ends in a flush, so lingering adds no delay: it only keeps a write from leaving in small requests.
    "linger.ms": 100,
    # This is how soon a connection that has gone silent is replaced.
    "socket.timeout.ms": 10_000,
    # Credit bounds what is queued.
    "queue.buffering.max.messages": 0,
    "queue.buffering.max.kbytes": 2**31 - 1,
}
_BAD_MESSAGE = {
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_MSG,
    KafkaError.INVALID_TIMESTAMP,
}
_SECONDS_BEFORE_COMPLAINT = 3
_TRANSACTION_CALL_SECONDS = 5
_unpack_headers = msgspec.msgpack.Decoder(list[tuple[str, bytes | None]]).decode


class KafkaWriter(Writer):
    def __init__(self, client: Client, topic: str, context: Context, settings: Mapping[str, Any] = {}) -> None:
        self._client = client
        self._topic = topic
        self._context = context
        self._settings = settings
        self._failures: list[tuple[KafkaError, Message]] = []
        self._producer = self._new_producer()

    def _new_producer(self) -> Producer:
        failures = self._failures
        # Without idempotence, the client's own retries would reorder messages.
        fixed = {"enable.idempotence": True, "delivery.report.only.error": True, **self._settings}
        return self._client.make(
            Producer, _SETTINGS, fixed | {"on_delivery": lambda *failure: failures.append(failure)}
        )

    def _produce(self, frame: pl.DataFrame) -> None:
        values, keys = iter(frame["value"].to_list()), iter(frame["key"].to_list())
        if "headers" in frame.columns and len(rows := frame["headers"].is_not_null().arg_true()):
            # Headers need a slower loop, and a traced batch has them on its first rows alone.
            for packed, value, key in zip(frame["headers"][: rows[-1] + 1].to_list(), values, keys, strict=False):
                self._producer.produce(self._topic, value, key, headers=packed and _unpack_headers(packed))  # type: ignore[arg-type]
        deque(map(self._producer.produce, repeat(self._topic), values, keys), maxlen=0)

    def _send(self, frame: pl.DataFrame) -> list[tuple[KafkaError, Message]]:
        """Returns the messages that the broker refused for good.

        Raises:
            Outage: some failed for another reason. None is in flight any more.
        """
        self._failures.clear()
        try:
            self._produce(frame)
            self._flush()
        except KafkaException as failure:
            self._discard()
            self._producer = self._new_producer()
            raise self._client.outage(failure.args[0]) from None
        # An empty queue says only that nothing is pending; failures show in the callbacks alone.
        for error, _ in self._failures:
            if error.code() not in _BAD_MESSAGE:
                raise self._client.outage(error)
        return list(self._failures)

    def _flush(self) -> None:
        complain_at = self._context.clock.monotonic() + _SECONDS_BEFORE_COMPLAINT
        while self._producer.flush(0.25):
            self._context.clock.sleep(0)
            if self._context.clock.monotonic() > complain_at:
                complain_at += _SECONDS_BEFORE_COMPLAINT
                self._context.note_outage(self._client.outage())

    def write(self, batch: Batch) -> Sequence[Rejection]:
        frame = batch.frame()
        suspects = {(message.value(), message.key()) for _, message in self._send(frame)}
        if not suspects:
            return []
        # The broker refuses a whole request for one bad message, so each suspect goes again alone. Whatever follows
        # a resent message under its key goes again too, to stay the last.
        rejections = []
        resent_keys = set()
        for row, (value, key) in enumerate(frame.select("value", "key").iter_rows()):
            if (value, key) in suspects or key in resent_keys:
                if failures := self._send(frame[row : row + 1]):
                    rejections.append(Rejection(row, f"Kafka refused the message: {failures[0][0].str()}"))
                elif key is not None:
                    resent_keys.add(key)
        return rejections

    def _discard(self) -> None:
        self._producer.purge()
        self._producer.poll(0)

    def close(self) -> None:
        self._discard()


class _BoundedCalls:
    """After a connection is cut, the client's transactional calls can ignore their timeout and block for ever."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def make(self, call: Callable[[float], None]) -> None:
        outcome: Future[None] = Future()

        def run() -> None:
            try:
                call(_TRANSACTION_CALL_SECONDS)
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        self._thread = threading.Thread(target=run, name="kafka transaction", daemon=True)
        self._thread.start()
        try:
            outcome.result(2 * _TRANSACTION_CALL_SECONDS)
        except TimeoutError:
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT)) from None

    def wait(self) -> None:
        """A call that never returns keeps its actor from letting go, and so gets the actor replaced."""
        if self._thread:
            self._thread.join()


class TransactionalWriter(KafkaWriter):
    def __init__(self, client: Client, topic: str, context: Context, transactional_id: str) -> None:
        # The broker often asks for a moment while it finishes the last transaction; the default wait is 100 ms.
        super().__init__(client, topic, context, {"transactional.id": transactional_id, "retry.backoff.ms": 10})
        _init_transactions(client, self._producer)
        self._calls = _BoundedCalls()

    def commit(self, batches: Sequence[Batch], bookmarks: TransactionOffsets) -> None:
        producer = self._producer
        try:
            producer.begin_transaction()
            for batch in batches:
                self._produce(batch.frame())
            offsets = as_offsets(bookmarks.bookmarks)
            self._calls.make(partial(producer.send_offsets_to_transaction, offsets, bookmarks.group_metadata))
            self._flush()
            self._calls.make(producer.commit_transaction)
        except KafkaException as failure:
            for error, _ in self._failures:
                if error.code() in _BAD_MESSAGE:
                    raise VoltrayError(
                        f'Kafka refused a message for "{self._topic}": {error.str()}. If the topic has a size limit, '
                        "give it to the sink as the property message.max.bytes, so that larger records are bad records"
                    ) from None
            # The next attempt fences this producer, which settles the transaction, and reads what was committed.
            raise Rewind(f"a transaction of {self._context.stage} failed: {failure.args[0].str()}") from None
        self._context.note_success()

    def close(self) -> None:
        self._calls.wait()
        super().close()


def _init_transactions(client: Client, producer: Producer) -> None:
    try:
        _BoundedCalls().make(producer.init_transactions)
    except KafkaException as failure:
        raise client.outage(failure.args[0]) from None


def fence(client: Client, transactional_ids: Sequence[str]) -> None:
    """End whatever transactions earlier holders of these ids have open, and keep those holders from starting more."""

    def take_over(name: str) -> None:
        _init_transactions(client, client.make(Producer, {}, {"transactional.id": name, "retry.backoff.ms": 10}))

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(take_over, transactional_ids))
