"""The one actor class: a thin shell round a host. Its methods only enqueue."""

from __future__ import annotations

import gc
import io
import logging
import os
import pickle
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

PING_SECONDS = 2.0


class Mail(NamedTuple):
    """Messages for the supervisor, or for a node in the driver."""

    attempt: int
    address: Any
    messages: list[Any]


class Logged(NamedTuple):
    level: int
    text: str


class Printed(NamedTuple):
    text: str


class Courier:
    """Posts to actors. Calls into an actor with several threads may overtake each other, so they are numbered."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._sent: Counter[tuple[int, Any]] = Counter()
        self._calls: list[tuple[int, Any, Any]] = []

    def post(self, actor: Any, mail: Mail) -> None:
        with self._lock:
            number = self._sent[mail.attempt, mail.address]
            self._sent[mail.attempt, mail.address] += 1
            call = actor.receive.remote(self._name, mail.attempt, number, pickle.dumps(mail.messages, protocol=5))
            self._calls.append((mail.attempt, mail.address, call))

    def lost(self) -> list[tuple[int, Any]]:
        """The attempt and address of each call that has failed. It may have been lost, and those after it wait."""
        import ray

        with self._lock:
            calls, self._calls = self._calls, []
        ready = set(ray.wait([call for _, _, call in calls], num_returns=len(calls), timeout=0)[0]) if calls else set()
        with self._lock:
            self._calls += (each for each in calls if each[2] not in ready)
        try:
            ray.get(list(ready))
        except ray.exceptions.RayError:
            return [(attempt, address) for attempt, address, call in calls if call in ready and _failed(call)]
        return []


def _failed(call: Any) -> bool:
    import ray

    try:
        ray.get(call)
    except ray.exceptions.RayError:
        return True
    return False


class _Forwarder(io.TextIOBase, logging.Handler):  # type: ignore[misc]
    """Takes prints and log lines to the driver's standard error, where they cannot pass for records."""

    def __init__(self, put: Callable[[list[Any]], None]) -> None:
        logging.Handler.__init__(self)
        self._put = put

    def write(self, text: str) -> int:
        self._put([Printed(text)])
        return len(text)

    def emit(self, record: logging.LogRecord) -> None:
        self._put([Logged(record.levelno, self.format(record))])


class NodeActor:
    def __init__(self, stage: str, instance: int, threads: int, log_level: int, import_paths: list[str]) -> None:
        # Polars reads this once, when it is imported, which is why this module imports the engine so late.
        os.environ["POLARS_MAX_THREADS"] = str(threads)
        gc.disable()
        from voltray.engine.host import Host
        from voltray.engine.messages import Address
        from voltray.engine.seat import Seat

        sys.path += [path for path in import_paths if path not in sys.path]
        self._outbox: SimpleQueue[list[Any]] = SimpleQueue()
        forwarder = _Forwarder(self._outbox.put)
        sys.stdout = sys.stderr = forwarder
        logging.getLogger().addHandler(forwarder)
        logging.getLogger("voltray").setLevel(log_level)
        self._host = Host(Seat(Address(stage, instance), threads), self._post)
        self._courier = Courier(f"{stage}[{instance}]")
        self._peers: dict[Any, Any] = {}
        self._lock = threading.Lock()
        self._early: dict[tuple[str, int], dict[int, bytes]] = defaultdict(dict)
        self._expected: Counter[tuple[str, int]] = Counter()

    def start(self, attempt: bytes, assignment: bytes, peers: dict[tuple[str, int], Any]) -> None:
        self._peers = peers
        self._host.start(pickle.loads(attempt), pickle.loads(assignment))
        # Collection would otherwise take two fifths of the time spent reading.
        gc.freeze()
        gc.set_threshold(100_000, 20, 20)
        gc.enable()

    def halt(self, timeout: float | None) -> bool:
        return self._host.halt(timeout)

    def close(self) -> None:
        self._host.seat.close_kept_reader()

    def receive(self, sender: str, attempt: int, number: int, messages: bytes) -> None:
        with self._lock:
            early = self._early[sender, attempt]
            early[number] = messages
            while (due := early.pop(self._expected[sender, attempt], None)) is not None:
                self._expected[sender, attempt] += 1
                self._host.receive(attempt, pickle.loads(due))

    def collect(self) -> bytes:
        """The supervisor's ping: waits a while for anything that is bound for the driver, and adds our totals."""
        from voltray.core.clock import Clock
        from voltray.core.errors import Rewind
        from voltray.engine.host import drain
        from voltray.engine.messages import SUPERVISOR, Failed

        items = drain(self._outbox, PING_SECONDS)
        own = self._host.seat.address
        for attempt, address in dict.fromkeys(self._courier.lost()):
            items.append(Mail(attempt, SUPERVISOR, [Failed(own, Rewind(f"{own} has lost touch with {address}"))]))
        return pickle.dumps([*items, Mail(0, SUPERVISOR, [self._host.seat.measured(Clock())])], protocol=5)

    def _post(self, attempt: int, address: Any, messages: list[Any]) -> None:
        if address in self._peers:
            self._courier.post(self._peers[address], Mail(attempt, address, messages))
        else:
            self._outbox.put([Mail(attempt, address, messages)])
