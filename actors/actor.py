"""The actor of a source, emitter or sink: a thin shell round a host. Its methods only enqueue."""

from __future__ import annotations

import ctypes
import gc
import io
import logging
import os
import pickle
import sys
import threading
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

from voltray.actors.link import DriverLink

PING_SECONDS = 2.0


class Settings(NamedTuple):
    """What an actor is made with. Ray keeps these, so they hold no secret."""

    address: tuple[str, int]
    polars_threads: int
    log_levels: dict[str, int]
    import_paths: list[str]
    driver: str | None
    """The driver's host name, where it may have another disk."""
    modules: frozenset[str]
    """The top-level modules that the driver can send."""


class Arrived(NamedTuple):
    """An actor's first word."""

    machine: str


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


def _keep_freed_memory() -> None:
    """glibc would hand each batch's buffers back, and faulting them in again takes a tenth of the time."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for setting, mebibytes in ((trim_threshold, 128), (top_pad, 16), (mmap_threshold, 32)):
            mallopt(setting, mebibytes * 2**20)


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


class _Forwarder(io.TextIOBase, logging.Handler):
    """Takes prints and log lines to the driver's standard error, where they cannot pass for records."""

    def __init__(self, put: Callable[[list[Any]], None]) -> None:
        logging.Handler.__init__(self)
        self._put = put

    def write(self, text: str) -> int:
        self._put([Printed(text)])
        return len(text)

    def emit(self, record: logging.LogRecord) -> None:
        self._put([Logged(record.levelno, self.format(record))])


class Shell:
    """What every actor has: a seat, and a line to the driver."""

    def __init__(self, settings: Settings) -> None:
        # Polars reads this once, when it is imported, which is why this module imports the engine so late.
        os.environ["POLARS_MAX_THREADS"] = str(settings.polars_threads)
        gc.disable()
        _keep_freed_memory()
        import ray

        from voltray.engine.messages import Address
        from voltray.engine.seat import Seat

        self.outbox: SimpleQueue[list[Any]] = SimpleQueue()
        self.outbox.put([Arrived(ray.get_runtime_context().get_node_id())])
        forwarder = _Forwarder(self.outbox.put)
        sys.stdout = sys.stderr = forwarder
        logging.getLogger().addHandler(forwarder)
        for name, level in settings.log_levels.items():
            logging.getLogger(name).setLevel(level)
        self.seat = Seat(Address(*settings.address))
        self.link = DriverLink(self.outbox.put, settings.driver or "", settings.modules)
        if settings.driver:
            self.seat.fetch = self.link.fetch
            sys.meta_path.append(self.link)
        sys.path += [path for path in settings.import_paths if path not in sys.path]

    def settle(self) -> None:
        """Start-up is over. Collection would otherwise take two fifths of the time spent reading."""
        gc.freeze()
        gc.set_threshold(100_000, 20, 20)
        gc.enable()

    def tell_supervisor(self, attempt: int, message: Any) -> None:
        from voltray.engine.messages import SUPERVISOR

        self.outbox.put([Mail(attempt, SUPERVISOR, [message])])

    def collect(self) -> bytes:
        """The supervisor's ping: waits a while for anything that is bound for the driver, and adds our totals."""
        from voltray.core.clock import Clock
        from voltray.engine.host import drain
        from voltray.engine.messages import SUPERVISOR

        items = drain(self.outbox, PING_SECONDS)
        return pickle.dumps([*items, Mail(0, SUPERVISOR, [self.seat.measured(Clock())])], protocol=5)


class NodeActor:
    def __init__(self, settings: Settings) -> None:
        self._shell = Shell(settings)
        from voltray.engine.host import Host

        self._host = Host(self._shell.seat, self._post)
        self._courier = Courier(uuid.uuid4().hex)
        self._peers: dict[Any, Any] = {}
        self._lock = threading.Lock()
        self._early: dict[tuple[str, int], dict[int, bytes]] = defaultdict(dict)
        self._expected: Counter[tuple[str, int]] = Counter()

    def start(
        self,
        address: tuple[str, int],
        attempt: bytes,
        threads: int,
        assignment: bytes,
        peers: dict[tuple[str, int], Any],
        pools: dict[tuple[str, str], list[Any]],
    ) -> None:
        """An actor that was started in reserve learns its address only here."""
        seat = self._shell.seat
        seat.address, seat.threads = type(seat.address)(*address), threads
        self._peers = peers
        if pools:
            from voltray.actors.pools import replicas_of

            replicas_of.update(pools)
        self._host.start(pickle.loads(attempt), pickle.loads(assignment))
        self._shell.settle()

    def halt(self, timeout: float | None, started: None) -> bool:
        """`started` is the result of `start`, which Ray waits for, so that this call cannot overtake that one."""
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

    def answer(self, question: int, answer: Any) -> None:
        self._shell.link.answer(question, answer)

    def collect(self) -> bytes:
        from voltray.core.errors import Rewind
        from voltray.engine.messages import Failed

        own = self._host.seat.address
        for attempt, address in dict.fromkeys(self._courier.lost()):
            self._shell.tell_supervisor(attempt, Failed(own, Rewind(f"{own} has lost touch with {address}")))
        return self._shell.collect()

    def _post(self, attempt: int, address: Any, messages: list[Any]) -> None:
        if address in self._peers:
            self._courier.post(self._peers[address], Mail(attempt, address, messages))
        else:
            self._shell.outbox.put([Mail(attempt, address, messages)])
