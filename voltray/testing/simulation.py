"""Runs a pipeline's real nodes and supervisor on one thread, without Ray."""

from __future__ import annotations

import random
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Self

from voltray.builder.pipeline import Pipeline
from voltray.builder.streams import Terminated
from voltray.core.clock import Clock
from voltray.core.errors import Rewind
from voltray.core.plan import SOURCE
from voltray.core.sources import Assignment
from voltray.core.values import seconds
from voltray.engine.attempt import Attempt
from voltray.engine.messages import SUPERVISOR, Address, Failed, Message
from voltray.engine.node import TICK_SECONDS
from voltray.engine.preflight import preflight
from voltray.engine.seat import Seat, Sitting
from voltray.engine.status import ExecutionReport, Status
from voltray.engine.supervisor import Supervisor
from voltray.testing.clock import ManualClock

_LONGEST_WAIT_SECONDS = 3600


class _InProcess:
    """Hosts whose messages wait in a queue for each pair of nodes."""

    def __init__(self, clock: Clock, cpus: int) -> None:
        self.seats: dict[Address, Seat] = {}
        self.sittings: dict[Address, Sitting] = {}
        self.mail: dict[Address, dict[Address, deque[Message]]] = defaultdict(lambda: defaultdict(deque))
        self._clock = clock
        self._cpus = cpus

    def cpus(self) -> int:
        return self._cpus

    def launch(self, attempt: Attempt, assignments: Sequence[Assignment]) -> None:
        self.halt()
        assigned = dict(zip(attempt.addresses(SOURCE), assignments, strict=True))
        for address in attempt.addresses():
            seat = self.seats.setdefault(address, Seat(address))
            self.sittings[address] = Sitting(
                seat, attempt, assigned.get(address), self._clock, partial(self.post, address)
            )

    def halt(self) -> None:
        for sitting in self.sittings.values():
            sitting.abandon()
        self.sittings.clear()
        self.mail.clear()

    def post(self, sender: Address, address: Address, message: Message) -> None:
        self.mail[address][sender].append(message)

    def send(self, address: Address, message: Message) -> None:
        self.post(SUPERVISOR, address, message)


class Simulation:
    """A pipeline that moves only when told to, on a clock that the test controls.

    With a `seed`, nodes take turns in a random order and messages are delayed at random. With `clock=Clock()`, time is
    real, which suits connectors to real servers.
    """

    def __init__(
        self,
        pipeline: Pipeline | Terminated,
        *,
        parallelism: int = 4,
        seed: int | None = None,
        clock: Clock | None = None,
    ) -> None:
        plan = (pipeline.pipeline if isinstance(pipeline, Terminated) else pipeline).plan()
        self.clock = clock or ManualClock()
        self.finished = False
        self._random = None if seed is None else random.Random(seed)
        self._coordinator, context = preflight(plan, self.clock, parallelism)
        self._hosts = _InProcess(self.clock, parallelism)
        self._supervisor = Supervisor(plan, self._coordinator, self._hosts, context, parallelism, stop_timeout=30)
        self._steps = self._supervisor.run()
        self._due: dict[Address, float | None] = {}
        self._attempt = 0

    def step(self) -> bool:
        """Give turns to the nodes that have work, with no time passing. Returns whether any had."""
        if self.finished:
            return False
        if isinstance(self.clock, ManualClock):
            self.clock.limit = self.clock.monotonic() + _LONGEST_WAIT_SECONDS
        ready = self._ready()
        for address in [self._random.choice(ready)] if self._random and ready else ready:
            if address == SUPERVISOR:
                self._supervise()
            elif (sitting := self._hosts.sittings.get(address)) and not sitting.over:
                wait = sitting.turn(self._take_mail(address), may_block=False)
                self._due[address] = None if wait is None else self.clock.monotonic() + wait
        return bool(ready)

    def _ready(self) -> list[Address]:
        return [address for address in (SUPERVISOR, *self._hosts.sittings) if self._has_work(address)]

    def _has_work(self, address: Address) -> bool:
        if address != SUPERVISOR and self._hosts.sittings[address].over:
            return False
        due = self._due.get(address, 0)
        return any(self._hosts.mail[address].values()) or (due is not None and due <= self.clock.monotonic())

    def _take_mail(self, address: Address) -> list[Message]:
        queues = [queue for queue in self._hosts.mail[address].values() if queue]
        if self._random and queues:
            queue = self._random.choice(queues)
            return [queue.popleft() for _ in range(self._random.randint(1, len(queue)))]
        return [queue.popleft() for queue in queues for _ in range(len(queue))]

    def _supervise(self) -> None:
        for message in self._take_mail(SUPERVISOR):
            self._supervisor.handle(self._attempt, message)
        try:
            next(self._steps)
        except StopIteration:
            self.kill()
        except BaseException:
            self.kill()
            raise
        if (attempt := self._supervisor.attempt) and attempt.number != self._attempt:
            self._attempt = attempt.number
            self._due.clear()
        self._due[SUPERVISOR] = self.clock.monotonic() + TICK_SECONDS

    def run_until(self, condition: Callable[[], object], timeout: timedelta | str = "10m") -> None:
        """Work, and let time pass whenever there is none, until `condition` holds.

        Raises:
            TimeoutError: it does not within `timeout` on this clock, or the pipeline has ended without it.
        """
        deadline = self.clock.monotonic() + seconds(timeout)
        self._due.clear()  # The test may have changed the input.
        while not condition():
            if self.finished or self.clock.monotonic() > deadline:
                raise TimeoutError("; ".join([f"the pipeline is {self._supervisor.state}", *self.status().problems()]))
            if not self.step():
                waits = (due - self.clock.monotonic() for due in self._due.values() if due is not None)
                self.clock.sleep(min((wait for wait in waits if wait > 0), default=0) + 1e-9)

    def advance(self, duration: timedelta | str = "0s") -> None:
        """Let this much time pass, and do all the work that it brings."""
        until = self.clock.monotonic() + seconds(duration)
        longer = timedelta(seconds=seconds(duration) + _LONGEST_WAIT_SECONDS)
        self.run_until(lambda: self.finished or (self.clock.monotonic() >= until - 1e-6 and not self._ready()), longer)

    def wait(self) -> ExecutionReport:
        """Run until the input ends."""
        self.run_until(lambda: self.finished)
        return self.status().report()

    def stop(self) -> ExecutionReport:
        """Drain and commit, as on SIGTERM."""
        self._supervisor.stop()
        return self.wait()

    def crash(self, stage: str | None = None) -> None:
        """Kill one node, of this stage or of any, as if its actor had died."""
        living = [address for address in self._hosts.sittings if stage in (None, address.stage)]
        if living:
            address = (self._random or random.Random(0)).choice(living)
            self._hosts.sittings[address].abandon()
            self._hosts.post(address, SUPERVISOR, Failed(address, Rewind(f"the actor {address} has died")))

    def kill(self) -> None:
        """End at once, with nothing drained or committed, as if the whole process had died."""
        if not self.finished:
            self.finished = True
            self._hosts.halt()
            for seat in self._hosts.seats.values():
                seat.close_kept_reader()
            self._coordinator.close()

    def rescale(self, parallelism: int) -> None:
        self._supervisor.parallelism = parallelism

    def status(self) -> Status:
        for seat in self._hosts.seats.values():
            self._supervisor.handle(self._attempt, seat.measured(self.clock))
        return self._supervisor.status()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()


def run(pipeline: Pipeline | Terminated, *, parallelism: int = 4, clock: Clock | None = None) -> ExecutionReport:
    """Run a pipeline whose input ends, without Ray."""
    with Simulation(pipeline, parallelism=parallelism, clock=clock) as simulation:
        return simulation.wait()
