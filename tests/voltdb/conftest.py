import socket
import threading
from contextlib import suppress
from uuid import uuid4

import pytest

from voltray import resources
from voltray.connectors.voltdb.client import Client


@pytest.fixture(scope="session")
def database(voltdb):
    return resources.voltdb(voltdb.address)


@pytest.fixture(scope="session")
def client(database):
    with Client(database) as connected:
        yield connected


@pytest.fixture(scope="session")
def create(voltdb):
    """Run DDL in which `{t}` stands for a name that no other test uses, and return that name."""

    def create(ddl):
        name = f"T{uuid4().hex[:8].upper()}"
        voltdb.sql(ddl.replace("{t}", name))
        return name

    return create


@pytest.fixture
def pairs(create):
    """A table of keys and values, partitioned by key."""
    return create("CREATE TABLE {t} (k BIGINT NOT NULL PRIMARY KEY, v VARCHAR(20)); PARTITION TABLE {t} ON COLUMN k;")


class Relay:
    """Stands between a client and the test's server, and can tamper with the calls that hold a marker.

    `rule` is given each call, and may return "swallow", "lose reply", or "refuse" to answer as a paused server does.
    """

    def __init__(self, port):
        self.rule = lambda message: None
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(("127.0.0.1", self._port))
                doomed, lock = set(), threading.Lock()
                for direction in (self._calls, self._replies):
                    threading.Thread(target=direction, args=[near, far, doomed, lock], daemon=True).start()

    @staticmethod
    def _messages(source):
        with suppress(OSError), source.makefile("rb") as stream:
            while length := stream.read(4):
                yield length + stream.read(int.from_bytes(length))

    def _calls(self, near, far, doomed, lock):
        with suppress(OSError), far:
            for message in self._messages(near):
                handle = message[9 + int.from_bytes(message[5:9]) :][:8]
                verdict = self.rule(message)
                if verdict == "refuse":
                    body = b"\0" + handle + bytes([0, 256 - 5, 128]) + bytes(6)
                    with lock:
                        near.sendall(len(body).to_bytes(4) + body)
                    continue
                if verdict == "lose reply":
                    doomed.add(handle)
                if verdict != "swallow":
                    far.sendall(message)
            far.shutdown(socket.SHUT_RDWR)

    def _replies(self, near, far, doomed, lock):
        with suppress(OSError), near:
            for message in self._messages(far):
                if message[5:13] in doomed:
                    break
                with lock:
                    near.sendall(message)
            near.shutdown(socket.SHUT_RDWR)

    def once(self, marker, verdict):
        """Returns a list that holds the marker until a call has met this fate."""
        waiting = [marker]
        self.rule = lambda message: verdict if waiting and marker in message and waiting.pop() else None
        return waiting

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


@pytest.fixture
def relay(voltdb):
    relay = Relay(voltdb.port)
    yield relay
    relay.close()
