"""What the MQTT source and sink share: connection options, and one connection to the broker."""

from __future__ import annotations

import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from pydantic import BeforeValidator, Field, model_validator

from voltray.connectors.network.sockets import CONNECT_SECONDS, connect
from voltray.core.addresses import Address, AddressRule, address
from voltray.core.clock import Clock
from voltray.core.errors import AccessRefused, Outage, Superseded, VoltrayError, summary
from voltray.core.options import REQUIRED, Options
from voltray.core.security import OAuth, OptionalLogin, OptionalSsl, closed_at_once, connection_failure, reveal
from voltray.core.tokens import Tokens
from voltray.core.values import Duration, seconds

_QOS_NAMES = {"at_most_once": 0, "at_least_once": 1, "exactly_once": 2, "0": 0, "1": 1, "2": 2}
_FIRST_FAILURE = 0x80
_SESSION_TAKEN_OVER = 0x8E
_PACKET_TOO_LARGE = 0x95
_PASSING_REASONS = {0x80, 0x83, 0x88, 0x89, 0x8B, 0x97, 0x9F}
"""Unspecified, the broker's own trouble, unavailable, busy, shutting down, over quota and over the connection rate."""
_KEEPER_SECONDS = 0.5
_SECONDS_FOR_FAREWELL = 2


def quality_of_service(value: object) -> int:
    if (level := _QOS_NAMES.get(str(value).lower())) is None:
        raise ValueError('a qos is 0, 1 or 2; or "at_most_once", "at_least_once" or "exactly_once"')
    return level


Qos = Annotated[int | str, BeforeValidator(quality_of_service)]


class Websocket(Options):
    subpath: str = Field(default="/mqtt", description="The path at which the broker serves MQTT.")


class MqttConnection(Options):
    address: Annotated[Address | str, AddressRule(port=1883)] = Field(
        default=REQUIRED, description="The broker; the port is 1883 unless given."
    )
    version: Annotated[Literal["5", "3.1.1"], BeforeValidator(str)] = Field(
        default="5", description="The protocol. In 3.1.1 a broker cannot say that it has refused a message."
    )
    websocket: Websocket | None = Field(default=None, description="Connect through a WebSocket.")
    ssl: OptionalSsl = Field(default=None, description="TLS; with a key store, mutual TLS.")
    auth: OptionalLogin = Field(default=None, description="The user and password.")
    oauth: OAuth | None = Field(
        default=None,
        repr=False,
        description="Log in with an access token as the password, as auth's user or else as the client.",
    )
    keep_alive: Duration = Field(default="30s", description="How long a silence makes each end doubt the other.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.oauth and self.auth and self.auth.password:
            raise ValueError("with oauth the token is the password, so auth may give only the username")
        if not 1 <= seconds(self.keep_alive) < 2**16:
            raise ValueError('keep_alive must be from "1s" to "18h"')
        return self


class Broker:
    """What outlasts a connection: the TLS context and the token."""

    def __init__(self, options: MqttConnection) -> None:
        self.options = options
        self.address = address(options.address)
        self.where = f"the MQTT broker at {self.address}"
        self.tls = options.ssl.client_context() if options.ssl else None
        self.tokens = Tokens(options.oauth, Clock()) if options.oauth else None

    def probe(self) -> None:
        """Does not log in: a broker may tie its permissions to client ids, and ours would evict a running client."""
        self.password()
        connect(self.address, self.tls, self.where).close()

    def username(self) -> str | None:
        auth, oauth = self.options.auth, self.options.oauth
        return auth.username if auth else oauth.client_id if oauth else None

    def password(self) -> str | None:
        if self.tokens:
            return self.tokens.current()
        return reveal(self.options.auth.password) if self.options.auth else None

    def failure(self, what: str, reason: ReasonCode) -> Outage:
        if reason.value in _PASSING_REASONS:
            return Outage(f"{self.where} did not take {what}: {reason}")
        if self.tokens:
            self.tokens.discard()
        return AccessRefused(f"{self.where} refused {what}: {reason}")


class _Client(paho.Client):
    """Reports two refusals that paho loses."""

    def _handle_pubrec(self) -> MQTTErrorCode:
        # At QoS 2 it would go on, and report the message as published.
        return self._refuse() if self._reason() >= _FIRST_FAILURE else super()._handle_pubrec()

    def _handle_pubackcomp(self, cmd: Literal["PUBACK", "PUBCOMP"]) -> MQTTErrorCode:
        # Mosquitto gives this reason where the standard does not, and paho would drop the connection.
        return self._refuse() if self._reason() == _PACKET_TOO_LARGE else super()._handle_pubackcomp(cmd)

    def _reason(self) -> int:
        return int.from_bytes(self._in_packet["packet"][2:3])

    def _refuse(self) -> MQTTErrorCode:
        if (number := int.from_bytes(self._in_packet["packet"][:2])) not in self._out_messages:
            return MQTTErrorCode.MQTT_ERR_SUCCESS
        kind = PacketTypes.DISCONNECT if self._reason() == _PACKET_TOO_LARGE else PacketTypes.PUBREC
        properties = Properties(kind)  # type: ignore[no-untyped-call]
        return self._do_on_publish(number, ReasonCode(kind, identifier=self._reason()), properties)


class Connection:
    """One connection, which is never reopened. Hold `lock` to use it.

    Its owner does the reading and writing, by `exchange`, which spares every message a hop between threads. While the
    owner is busy elsewhere, a thread keeps the connection alive, as long as `has_room` allows it to read.
    """

    def __init__(
        self,
        broker: Broker,
        client_id: str,
        session: Properties | None = None,
        has_room: Callable[[], bool] = lambda: True,
    ) -> None:
        """With the properties of a `session`, the broker keeps it while we are away."""
        self.lock = threading.Lock()
        self.resumed = False
        """The broker still had our session."""
        self.limits: Any = None
        """The broker's CONNACK properties."""
        self._broker = broker
        self._client_id = client_id
        self._has_room = has_room
        self._password = broker.password()
        self._verdict: ReasonCode | None = None
        self._farewell: ReasonCode | None = None
        self._crash: Exception | None = None
        self._closed = threading.Event()
        self._poller = select.poll()
        self._session = session
        self.client = _Client(
            CallbackAPIVersion.VERSION2,
            client_id,
            clean_session=None if broker.options.version == "5" else session is None,
            protocol=paho.MQTTv5 if broker.options.version == "5" else paho.MQTTv311,
            transport="websockets" if broker.options.websocket else "tcp",
            reconnect_on_failure=False,
            manual_ack=True,
        )

    def open(self) -> None:
        broker, options, client = self._broker, self._broker.options, self.client
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
        client.connect_timeout = CONNECT_SECONDS
        client.max_inflight_messages = 0
        client.username_pw_set(broker.username(), self._password)
        if options.websocket:
            client.ws_set_options("/" + options.websocket.subpath.lstrip("/"))
        if broker.tls:
            client.tls_set_context(broker.tls)
        start: dict[str, Any] = {"clean_start": self._session is None, "properties": self._session}
        try:
            client.connect(
                *broker.address, keepalive=int(seconds(options.keep_alive)), **(start if options.version == "5" else {})
            )
        except OSError as error:
            raise connection_failure(broker.where, error) from None
        if isinstance(sock := client.socket(), socket.socket):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._await_verdict()
        threading.Thread(target=self._keep_alive, name="mqtt-keep-alive", daemon=True).start()

    def _await_verdict(self) -> None:
        broker = self._broker
        try:
            self.wait_for(lambda: self._verdict is not None)
        except Outage:
            if self._verdict is None and self.client.socket() is None:
                raise closed_at_once(broker.where, bool(broker.tls)) from None
            if self._verdict is None or not self._verdict.is_failure:
                raise
        if self._verdict is not None and self._verdict.is_failure:
            raise broker.failure("our login", self._verdict)

    def _on_connect(self, _: Any, __: Any, flags: paho.ConnectFlags, reason: ReasonCode, limits: Any) -> None:
        self._verdict, self.resumed, self.limits = reason, flags.session_present, limits

    def _on_disconnect(self, _: Any, __: Any, flags: paho.DisconnectFlags, reason: ReasonCode, ___: Any) -> None:
        self._farewell = reason if flags.is_disconnect_packet_from_server else None

    def exchange(self, timeout: float) -> bool:
        """Write what is waiting, and read some of what comes within `timeout`. Returns whether the socket was ready.

        Raises:
            Outage: the connection is lost.
        """
        client = self.client
        ready = False
        if sock := client.socket():
            buffered = hasattr(sock, "pending") and sock.pending()
            self._poller.register(sock, select.POLLIN | (select.POLLOUT if client.want_write() else 0))
            if ready := bool(buffered or self._poller.poll(timeout * 1000)):
                client.loop_read()
            if client.want_write():
                client.loop_write()
            client.loop_misc()
        if self._crash:
            raise VoltrayError(f"the thread that serves {self._broker.where} has died: {summary(self._crash)}")
        if client.socket() is None:
            if self._farewell is not None and self._farewell.value == _SESSION_TAKEN_OVER:
                raise Superseded(
                    f'another client has connected to {self._broker.where} as "{self._client_id}"; '
                    "copies of a job that run side by side each need their own identifier"
                )
            raise Outage(f"{self._broker.where} is not available: {self._farewell or 'the connection was lost'}")
        return ready

    def wait_for(self, condition: Callable[[], object], timeout: float = CONNECT_SECONDS) -> None:
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline:
                raise Outage(f"{self._broker.where} is not available: no answer")
            self.exchange(0.1)

    def outdated(self) -> bool:
        """Whether the token that we logged in with has been renewed, so that it is time to connect again."""
        return self._broker.password() != self._password

    def _keep_alive(self) -> None:
        while not self._closed.wait(_KEEPER_SECONDS):
            with self.lock:
                try:
                    # The answer to a ping may wait behind messages.
                    while self._has_room() and not self._closed.is_set() and self.exchange(0):
                        pass
                except VoltrayError:
                    return  # The owner's next exchange raises it again.
                except Exception as error:
                    self._crash = error
                    return

    def close(self) -> None:
        """Call it without the lock."""
        self._closed.set()
        with self.lock, suppress(VoltrayError):
            self.client.disconnect()
            self.wait_for(lambda: self.client.socket() is None, _SECONDS_FOR_FAREWELL)
        if sock := self.client.socket():
            sock.close()
