"""Publishes messages in order, with no more in flight than the broker allows."""

from __future__ import annotations

import time
import uuid
from collections.abc import Sequence
from typing import Any

from paho.mqtt.reasoncodes import ReasonCode

from voltray.connectors.mqtt.connection import Broker, Connection
from voltray.core.batch import Batch, Rejection
from voltray.core.context import Context
from voltray.core.destinations import Writer
from voltray.core.errors import Outage, VoltrayError

Message = tuple[str, bytes, int]

_MOST_IN_FLIGHT = 1000
_IN_FLIGHT_BEFORE_MQTT_5 = 20
"""Such a broker does not state its limit, and this is the usual one."""
_LARGEST_PACKET = 2**28 - 1
_HEADER_BYTES = 10
_BAD_MESSAGE = {0x90, 0x95, 0x99}
"""An invalid topic, too large a packet, and an invalid payload."""
_SECONDS_OF_PATIENCE = 30


class MqttWriter(Writer):
    def __init__(self, broker: Broker, identifier: str | None, retain: bool, context: Context) -> None:
        self._broker = broker
        self._retain = retain
        self._context = context
        number = f"-{context.instance}" if context.instance else ""
        self._client_id = identifier + number if identifier else f"voltray{uuid.uuid4().hex[:16]}"
        self._connection: Connection | None = None
        # What is left of a batch is kept over an outage, so that only that is sent again.
        self._batch: Batch | None = None
        self._first_unsure = 0
        self._rejections: dict[int, str] = {}
        self._in_flight: dict[int, int] = {}
        self._refusals: dict[int, ReasonCode] = {}

    def write(self, batch: Batch) -> Sequence[Rejection]:
        if batch is not self._batch:
            self._batch, self._first_unsure, self._rejections = batch, 0, {}
        try:
            connection = self._connected()
            with connection.lock:
                self._publish(connection, batch.rows())
        except BaseException:
            self.close()
            raise
        self._batch = None
        return [Rejection(*each) for each in sorted(self._rejections.items())]

    def _connected(self) -> Connection:
        if self._connection and (self._connection.client.socket() is None or self._connection.outdated()):
            self.close()
        if self._connection is None:
            connection = self._connection = Connection(self._broker, self._client_id)
            connection.client.on_publish = self._on_publish
            with connection.lock:
                connection.open()
        return self._connection

    def _on_publish(self, _: Any, __: Any, number: int, reason: ReasonCode, ___: Any) -> None:
        if (row := self._in_flight.pop(number, None)) is not None and reason.is_failure:
            if reason.value in _BAD_MESSAGE:
                self._rejections[row] = f"{self._broker.where} refused the message: {reason}"
            else:
                self._refusals[row] = reason

    def _publish(self, connection: Connection, messages: list[Message]) -> None:
        client, limits, in_flight = connection.client, connection.limits, self._in_flight
        unstated = _MOST_IN_FLIGHT if self._broker.options.version == "5" else _IN_FLIGHT_BEFORE_MQTT_5
        window = min(getattr(limits, "ReceiveMaximum", unstated), _MOST_IN_FLIGHT)
        self._hold_to_limits(messages, limits)
        in_flight.clear()
        self._refusals.clear()
        row = self._first_unsure
        try:
            while row < len(messages) and not self._refusals:
                if len(in_flight) >= window or client.want_write():
                    self._wait(connection, window - 1)
                    continue
                if row not in self._rejections:
                    topic, payload, qos = messages[row]
                    number = client.publish(topic, payload, qos, self._retain).mid
                    if qos:
                        in_flight[number] = row
                    elif client.socket() is None:
                        connection.exchange(0)
                row += 1
            self._wait(connection, 0)
        finally:
            # Whatever followed the first failure goes again too, to stay the last on its topic.
            self._first_unsure = min([row, *in_flight.values(), *self._refusals])
        if self._refusals:
            first = min(self._refusals)
            raise self._broker.failure(f'a message to "{messages[first][0]}"', self._refusals[first])

    def _hold_to_limits(self, messages: list[Message], limits: Any) -> None:
        """A broker answers a message past its limits by dropping the connection."""
        if self._retain and not getattr(limits, "RetainAvailable", True):
            raise VoltrayError(f"{self._broker.where} does not retain messages")
        if (highest := getattr(limits, "MaximumQoS", 2)) < 2 and any(qos > highest for _, _, qos in messages):
            raise VoltrayError(f"{self._broker.where} takes no qos above {highest}")
        largest = getattr(limits, "MaximumPacketSize", _LARGEST_PACKET)
        for row, (topic, payload, _) in enumerate(messages):
            if (size := len(topic.encode()) + len(payload) + _HEADER_BYTES) > largest:
                self._rejections[row] = f"the message has {size:,} bytes, and {self._broker.where} takes {largest:,}"

    def _wait(self, connection: Connection, most_in_flight: int) -> None:
        heard_at = time.monotonic()
        while len(self._in_flight) > most_in_flight or connection.client.want_write():
            before = len(self._in_flight)
            ready = connection.exchange(0.1)
            if len(self._in_flight) < before or (ready and connection.client.want_write()):
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > _SECONDS_OF_PATIENCE:
                raise Outage(f"{self._broker.where} is not available: it does not acknowledge messages")
            else:
                self._context.clock.sleep(0)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()
