"""Reads MQTT subscriptions, and acknowledges what has been delivered."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import msgspec
from paho.mqtt.client import MQTTMessage
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from voltray.connectors.mqtt.connection import Broker, Connection
from voltray.connectors.network.arrivals import Arrivals, too_large
from voltray.core.chunk import Chunk
from voltray.core.context import Context, log
from voltray.core.errors import Outage, VoltrayError
from voltray.core.records import Headers
from voltray.core.sources import Assignment, Reader
from voltray.core.values import seconds

if TYPE_CHECKING:
    from voltray.connectors.mqtt.source import MqttSource

_BYTES_PER_READ = 4 * 2**20
_MOST_WAITING_BYTES = 32 * 2**20
_OVERHEAD_BYTES = 1024
"""What a waiting message is taken to cost beside its payload."""
_SECONDS_BETWEEN_TRIES = 0.5
_NEVER_EXPIRES = 2**32 - 1


class _Message(msgspec.Struct, gc=False):
    """What we need of paho's message, whose many parts would keep the garbage collector busy while it waits."""

    payload: bytes
    topic: str
    headers: Headers | None
    number: int | None
    """What to acknowledge it by."""


class MqttReader(Reader):
    def __init__(self, source: MqttSource, assignment: Assignment, context: Context) -> None:
        broker = Broker(source)
        self._subscribers = {
            name: _Subscriber(source, broker, Arrivals("mqtt", name, start), context)
            for name, start in assignment.starts.items()
        }
        try:
            for subscriber in self._subscribers.values():
                subscriber.connect()
        except BaseException:
            self.close()
            raise

    def read(self, limit: int, timeout: float) -> Sequence[Chunk]:
        chunks: list[Chunk] = []
        outage = None
        for subscriber in self._subscribers.values():
            try:
                chunks += subscriber.read(limit, 0 if chunks else timeout / len(self._subscribers))
            except Outage as error:
                outage = error
        if outage and not chunks:
            raise outage
        return chunks

    def caught_up(self) -> Collection[str]:
        return [name for name, subscriber in self._subscribers.items() if subscriber.idle]

    def confirm(self, partition: str, position: int) -> None:
        self._subscribers[partition].confirm(position)

    def close(self) -> None:
        for subscriber in self._subscribers.values():
            subscriber.disconnect()


class _Subscriber:
    """One client, which is one partition."""

    def __init__(self, source: MqttSource, broker: Broker, arrivals: Arrivals, context: Context) -> None:
        self.idle = False
        self._source = source
        self._broker = broker
        self._arrivals = arrivals
        self._context = context
        self._client_id = source.session_name(context) + ("" if arrivals.partition == "0" else f"-{arrivals.partition}")
        self._qos = min(int(source.qos), 1)
        self._connection: Connection | None = None
        self._waiting: deque[_Message] = deque()
        self._waiting_bytes = 0
        self._unconfirmed: deque[tuple[int, list[int]]] = deque()
        self._outage = Outage(f"{broker.where} is not available")
        self._next_try = 0.0
        self._had_session = False

    def connect(self) -> Connection:
        session = None
        if self._qos:
            session = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            session.SessionExpiryInterval = min(int(seconds(self._source.session_expiry)), _NEVER_EXPIRES)
            session.ReceiveMaximum = self._source.max_unacknowledged
        connection = Connection(self._broker, self._client_id, session, self._has_room)
        connection.client.on_message = self._on_message
        self._connection = connection
        try:
            with connection.lock:
                connection.open()
                self._subscribe(connection)
        except BaseException:
            self.disconnect()
            raise
        if self._had_session and not connection.resumed:
            log.warning("%s has lost our session, and any messages that waited in it", self._broker.where)
        self._had_session = bool(self._qos)
        self._context.note_success()
        return connection

    def _subscribe(self, connection: Connection) -> None:
        filters = self._source.subscriptions(self._context)
        modern = SubscribeOptions(self._qos, retainHandling=SubscribeOptions.RETAIN_SEND_IF_NEW_SUB)
        options: Any = modern if self._source.version == "5" else self._qos
        verdicts: list[ReasonCode] = []
        connection.client.on_subscribe = lambda _, __, ___, reasons, ____: verdicts.extend(reasons)
        connection.client.subscribe([(each, options) for each in filters])
        connection.wait_for(lambda: verdicts)
        for name, verdict in zip(filters, verdicts, strict=False):
            if verdict.is_failure:
                raise self._broker.failure(f'the subscription to "{name}"', verdict)
            if verdict.value < self._qos:
                raise VoltrayError(f'{self._broker.where} serves "{name}" only at QoS 0, which can lose; set qos=0')

    def _on_message(self, _: Any, __: Any, message: MQTTMessage) -> None:
        headers = getattr(message.properties, "UserProperty", None)
        self._waiting.append(
            _Message(bytes(message.payload), message.topic, headers, message.mid if message.qos else None)
        )
        self._waiting_bytes += len(message.payload) + _OVERHEAD_BYTES

    def _has_room(self) -> bool:
        return self._waiting_bytes < _MOST_WAITING_BYTES

    def read(self, limit: int, timeout: float) -> list[Chunk]:
        self.idle = False
        if self._connection and not self._waiting and self._connection.outdated():
            if self._unconfirmed:
                # A new connection would be sent these again, so they are acknowledged first.
                self._context.clock.sleep(timeout)
                return []
            self.disconnect()
        if self._connection is None and self._waiting:
            return self._take(limit)
        connection = self._connection or self._reconnect()
        try:
            with connection.lock:
                ready = connection.exchange(0 if self._waiting else timeout)
                while ready and len(self._waiting) < limit and self._waiting_bytes < _BYTES_PER_READ:
                    # While each read brings a message, there is no need to ask the socket first.
                    before = len(self._waiting)
                    connection.client.loop_read()
                    ready = len(self._waiting) > before or connection.exchange(0)
                self.idle = not ready and not self._waiting
                return self._take(limit)
        except Outage as outage:
            self._outage = outage
            self.disconnect()
            raise

    def _reconnect(self) -> Connection:
        if time.monotonic() >= self._next_try:
            try:
                return self.connect()
            except Outage as outage:
                self._outage, self._next_try = outage, time.monotonic() + _SECONDS_BETWEEN_TRIES
        raise self._outage.with_traceback(None)

    def _take(self, limit: int) -> list[Chunk]:
        messages: list[_Message] = []
        floor = self._waiting_bytes - _BYTES_PER_READ
        while self._waiting and len(messages) < limit and self._waiting_bytes > floor:
            messages.append(message := self._waiting.popleft())
            self._waiting_bytes -= len(message.payload) + _OVERHEAD_BYTES
        largest = self._source.max_message_bytes
        chunks: list[Chunk] = []
        for fits, run in groupby(messages, lambda message: len(message.payload) <= largest):
            if fits:
                chunks.append(self._chunk(list(run)))
            else:
                chunks += (self._arrivals.refused(f"{too_large(largest)} (on {each.topic})") for each in run)
        if self._connection and (numbers := [message.number for message in messages if message.number]):
            self._unconfirmed.append((self._arrivals.position, numbers))
        return chunks

    def _chunk(self, messages: list[_Message]) -> Chunk:
        headers = [message.headers for message in messages]
        return self._arrivals.chunk(
            [message.payload for message in messages],
            topics=[message.topic for message in messages],
            header_lists=headers if any(headers) else None,
        )

    def confirm(self, position: int) -> None:
        while self._connection and self._unconfirmed and self._unconfirmed[0][0] <= position:
            with self._connection.lock:
                for number in self._unconfirmed.popleft()[1]:
                    self._connection.client.ack(number, 1)

    def disconnect(self) -> None:
        """Message numbers die with their connection. What we have received still goes on, in case the session does."""
        connection, self._connection = self._connection, None
        self._unconfirmed.clear()
        if connection:
            connection.close()
