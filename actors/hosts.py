"""Places nodes in Ray actors, or in the driver where they need it, and watches the actors."""

from __future__ import annotations

import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayError

from voltray.actors.actor import PING_SECONDS, Courier, Logged, Mail, NodeActor, Printed
from voltray.actors.shipping import pack
from voltray.core.clock import Clock
from voltray.core.context import log
from voltray.core.errors import Rewind, VoltrayError
from voltray.core.plan import SOURCE
from voltray.core.sources import Assignment
from voltray.engine.attempt import Attempt
from voltray.engine.host import Host
from voltray.engine.messages import SUPERVISOR, Address, Failed, Message
from voltray.engine.seat import Seat

_CPU_SHARE = 0.01
_SECONDS_TO_HALT = 1.5
_RemoteNode = ray.remote(max_concurrency=4, max_restarts=0, max_task_retries=0, enable_task_events=False)(NodeActor)


class RayHosts:
    def __init__(self, to_supervisor: Callable[[int, list[Message]], None], actor_timeout: float) -> None:
        self.actors: dict[Address, Any] = {}
        self._in_driver: dict[Address, Host] = {}
        self._to_supervisor = to_supervisor
        self._actor_timeout = actor_timeout
        self._courier = Courier("driver")
        self._attempt: Attempt | None = None
        self._lock = threading.RLock()
        self._closed = threading.Event()
        threading.Thread(target=self._watch_driver, name="watch driver", daemon=True).start()

    def cpus(self) -> int:
        return max(1, int(ray.cluster_resources().get("CPU", 1)))  # type: ignore[no-untyped-call]

    def launch(self, attempt: Attempt, assignments: Sequence[Assignment]) -> None:
        packed = pack(attempt)
        addresses = attempt.addresses()
        assigned = dict(zip(attempt.addresses(SOURCE), assignments, strict=True))
        with self._lock:
            self._attempt = attempt
            for address in self.actors.keys() - addresses:
                self._discard(address, self.actors[address])
            for address in addresses:
                if attempt.in_driver(address):
                    self._in_driver.setdefault(address, Host(Seat(address), self._post))
                elif address not in self.actors:
                    self._spawn(address)
            peers = {tuple(address): actor for address, actor in self.actors.items()}
            for address, actor in self.actors.items():
                call = actor.start.remote(packed, pack(assigned.get(address)), peers)
                threading.Thread(target=self._await_start, args=(attempt.number, address, call), daemon=True).start()
        for address, host in self._in_driver.items():
            host.start(attempt, assigned.get(address))

    def _spawn(self, address: Address) -> None:
        options = _RemoteNode.options(num_cpus=_CPU_SHARE, scheduling_strategy="SPREAD")
        actor = self.actors[address] = options.remote(*address, 1, log.getEffectiveLevel(), sys.path)
        threading.Thread(target=self._watch, args=(address, actor), name=f"watch {address}", daemon=True).start()

    def _await_start(self, attempt: int, address: Address, call: Any) -> None:
        try:
            ray.get(call)
        except RayActorError:
            return  # Its watcher reports that.
        except RayError as error:
            reason = VoltrayError(f"{address} could not load the pipeline: {getattr(error, 'cause', error)!r}")
            self._to_supervisor(attempt, [Failed(address, reason)])

    def _watch(self, address: Address, actor: Any) -> None:
        timeout = None  # Placing and starting an actor can take any time.
        try:
            while True:
                for item in pickle.loads(ray.get(actor.collect.remote(), timeout=timeout)):
                    if isinstance(item, Printed):
                        sys.stderr.write(item.text)
                    elif isinstance(item, Logged):
                        log.log(item.level, "%s", item.text)
                    else:
                        self._post(*item)
                timeout = PING_SECONDS + self._actor_timeout
        except GetTimeoutError:
            reason = f"has not answered for {self._actor_timeout:g} s"
        except RayError as error:
            log.debug("%s: %s", address, error)
            reason = "ran out of memory" if isinstance(error, ray.exceptions.OutOfMemoryError) else "has died"
        with self._lock:
            if self._discard(address, actor) and self._attempt:
                self._to_supervisor(self._attempt.number, [Failed(address, Rewind(f"the actor {address} {reason}"))])

    def _watch_driver(self) -> None:
        while not self._closed.wait(PING_SECONDS):
            self._report_driver()
            for attempt, address in dict.fromkeys(self._courier.lost()):
                self._to_supervisor(attempt, [Failed(address, Rewind(f"the driver has lost touch with {address}"))])

    def _report_driver(self) -> None:
        self._to_supervisor(0, [host.seat.measured(Clock()) for host in list(self._in_driver.values())])

    def _discard(self, address: Address, actor: Any) -> bool:
        with self._lock:
            if self.actors.get(address) is not actor:
                return False
            del self.actors[address]
        ray.kill(actor)
        return True

    def _post(self, attempt: int, address: Address, messages: list[Message]) -> None:
        if address == SUPERVISOR:
            self._to_supervisor(attempt, messages)
        elif address in self._in_driver:
            self._in_driver[address].receive(attempt, messages)
        else:
            with self._lock:
                actor = self.actors.get(address)
            if actor:
                self._courier.post(actor, Mail(attempt, address, messages))

    def send(self, address: Address, message: Message) -> None:
        assert self._attempt
        self._post(self._attempt.number, address, [message])

    def halt(self) -> None:
        assert self._attempt
        # Replacing the actor of a source that cannot replay would lose what it keeps, so we wait for that one.
        precious = () if self._attempt.plan.source.traits().replayable else self._attempt.addresses(SOURCE)
        patience = {address: None if address in precious else _SECONDS_TO_HALT for address in dict(self.actors)}
        self._halt(patience, None)

    def _halt(self, patience: dict[Address, float | None], driver_patience: float | None) -> None:
        with self._lock:
            actors = {address: actor for address, actor in self.actors.items() if address in patience}
        calls = {address: actor.halt.remote(patience[address]) for address, actor in actors.items()}
        for host in self._in_driver.values():
            host.halt(driver_patience)
        for address, call in calls.items():
            with suppress(RayError):
                if ray.get(call, timeout=patience[address] and self._actor_timeout):
                    continue
            self._discard(address, actors[address])

    def close(self) -> None:
        """Give connectors a moment to let go, then end every actor."""
        self._closed.set()
        self._halt(dict.fromkeys(dict(self.actors), _SECONDS_TO_HALT), _SECONDS_TO_HALT)
        self._report_driver()
        for host in self._in_driver.values():
            host.seat.close_kept_reader()
        actors = dict(self.actors)
        if calls := [actor.close.remote() for address, actor in actors.items() if address.stage == SOURCE]:
            ray.wait(calls, num_returns=len(calls), timeout=self._actor_timeout)
        for address, actor in actors.items():
            self._discard(address, actor)
