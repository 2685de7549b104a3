"""Plans, starts, watches and restarts a pipeline's nodes, and commits what they confirm."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, TypeVar

from voltray.core.context import Context, log
from voltray.core.errors import Outage, Rewind, VoltrayError
from voltray.core.meter import Key
from voltray.core.plan import SOURCE, Plan
from voltray.core.sources import Assignment, Bookmark, Coordinator
from voltray.core.tracing import FinishedSpan, Sampling
from voltray.engine.attempt import Attempt, count_nodes
from voltray.engine.bookkeeping import Books
from voltray.engine.committing import Committer, TransactionalCommitter
from voltray.engine.messages import (
    SUPERVISOR,
    Address,
    Close,
    Closed,
    Committed,
    Confirmed,
    Failed,
    Measured,
    Message,
    Stop,
)
from voltray.engine.status import Status

T = TypeVar("T")
Waiting = Generator[None, None, T]
"""Yields whenever it needs a message or some time to pass."""

_MOST_FRUITLESS_RESTARTS = 5
_SECONDS_OF_A_SOUND_ATTEMPT = 300
_SECONDS_BETWEEN_TRIES = 0.5
_MOST_SPANS = 20_000


class Hosts(Protocol):
    """Where nodes run. Whatever they send to the supervisor must reach `Supervisor.handle`."""

    def cpus(self) -> int: ...

    def launch(self, attempt: Attempt, assignments: Sequence[Assignment]) -> None:
        """Start a node at each of the attempt's addresses."""

    def halt(self) -> None:
        """End every node's work; a host that does not let go is replaced."""

    def send(self, address: Address, message: Message) -> None: ...


@dataclass
class _Run:
    """The supervisor's view of the current attempt."""

    attempt: Attempt
    books: Books
    committer: Committer | TransactionalCommitter
    drained: set[Address] = field(default_factory=set)
    closed: set[Address] = field(default_factory=set)
    error: VoltrayError | None = None
    moving: bool = False


class Supervisor:
    """Drive `run`, and call `handle` between its steps. `stop`, `parallelism` and `status` suit any thread."""

    def __init__(
        self,
        plan: Plan,
        coordinator: Coordinator,
        hosts: Hosts,
        context: Context,
        parallelism: int,
        stop_timeout: float,
    ) -> None:
        self.parallelism = parallelism
        """The most source nodes to run. A change drains the pipeline and starts it again."""
        self.state = "starting"
        self.attempt: Attempt | None = None
        self.sampling: Sampling | None = None
        """Set this before `run` to trace. Whoever does so takes what arrives in `spans`."""
        self.spans: deque[FinishedSpan] = deque(maxlen=_MOST_SPANS)
        self._plan = plan
        self._coordinator = coordinator
        self._hosts = hosts
        self._context = context
        self._stop_timeout = stop_timeout
        self._stop_deadline: float | None = None
        self._began = context.clock.monotonic()
        self._current: _Run | None = None
        self._stored: dict[str, Bookmark] = {}
        self._confirmed: dict[str, Bookmark] = {}
        self._by_host: dict[str, Measured] = {}
        self._by_address: dict[Address, Measured] = {}
        self._fruitless = 0

    def stop(self) -> None:
        if self._stop_deadline is None:
            self._stop_deadline = self._context.clock.monotonic() + self._stop_timeout

    def rearrange(self) -> None:
        """Drain, commit and launch again, so that the hosts can move nodes with nothing repeated."""
        if current := self._current:
            current.moving = True

    def status(self) -> Status:
        now = self._context.clock.monotonic()
        own = self._context.meter.snapshot(now)
        counters: Counter[Key] = Counter(own.counters)
        hosts = [measured.meter for measured in list(self._by_host.values())]
        for meter in hosts:
            counters.update(meter.counters)
        meters = {address: measured.meter for address, measured in dict(self._by_address).items()}
        return Status(self.state, now - self._began, counters, meters | {SUPERVISOR: own}, [own, *hosts])

    def handle(self, attempt: int, message: Message) -> None:
        current = self._current
        if isinstance(message, Measured):
            self._by_host[message.host] = self._by_address[message.sender] = message
            self.spans += message.meter.spans
        elif current is None or attempt != current.attempt.number:
            return
        elif isinstance(message, Confirmed):
            current.books.confirm(message)
            if message.drained:
                current.drained.add(message.sender)
        elif isinstance(message, Committed) and isinstance(current.committer, TransactionalCommitter):
            current.committer.committed(message.sender)
        elif isinstance(message, Closed):
            current.closed.add(message.sender)
        elif isinstance(message, Failed) and (current.error is None or isinstance(current.error, Rewind)):
            current.error = message.error

    def run(self) -> Waiting[None]:
        """Ends when the input has, or after a stop request.

        Raises:
            VoltrayError: the job has failed. What had been confirmed is committed, if it can be.
        """
        try:
            while not (yield from self._attempt()):
                pass
            self.state = "finished"
        except Exception:
            self.state = "failed"
            if self._current and isinstance(self._current.committer, Committer):
                with suppress(VoltrayError):
                    self._current.committer.commit(hurry=True)
            raise

    def _attempt(self) -> Waiting[bool]:
        """Returns whether the job is over."""
        self.state = "starting"
        while True:
            self._coordinator.settled()
            if partitions := self._coordinator.partitions():
                break
            if self._stop_deadline is not None:
                return True
            yield
        current = self._current = yield from self._launch(list(partitions))
        self.state = "running"
        began = self._context.clock.monotonic()
        try:
            over = yield from self._supervise(current, list(partitions))
        except Rewind as reason:
            self._hosts.halt()
            lasted = self._context.clock.monotonic() - began > _SECONDS_OF_A_SOUND_ATTEMPT
            self._fruitless = 0 if lasted or current.committer.progressed() else self._fruitless + 1
            if self._fruitless > _MOST_FRUITLESS_RESTARTS:
                raise VoltrayError(
                    f"{reason}\nGiving up: {self._fruitless} attempts in a row got no further."
                ) from None
            log.warning("%s; starting again from the confirmed positions", reason)
            self._context.count("restarts")
            over = False
        self._confirmed = current.books.bookmarks()
        return over

    def _launch(self, partitions: list[str]) -> Waiting[_Run]:
        plan = self._plan
        self._current = None
        if sink := plan.transactional_sink():
            # Only what a transaction stored counts, and only once no earlier one can still commit.
            self._confirmed = {}
            yield from self._retrying(partial(plan.sinks[sink].fence, plan.source, partitions, self._context))
        if unknown := [name for name in partitions if name not in self._confirmed]:
            loaded = yield from self._retrying(partial(self._coordinator.load, unknown))
            self._stored |= loaded
            self._confirmed |= loaded
        bookmarks = {name: self._confirmed[name] for name in partitions}
        sources = self._sources(partitions)
        books = Books(plan, bookmarks, sources)
        groups = [tuple(partitions[instance::sources]) for instance in range(sources)]
        number = self.attempt.number + 1 if self.attempt else 1
        counts = count_nodes(plan, sources, self._hosts.cpus())
        attempt = Attempt(number, self._context.run_id, plan, counts, groups, books.resumption(), self.sampling)
        self.attempt = attempt
        self._context.meter.positions = {name: bookmark.position for name, bookmark in bookmarks.items()}
        assignments = [
            Assignment({name: bookmarks[name].position for name in group}, self._coordinator.for_reader(group))
            for group in groups
        ]
        self._by_address = {}
        self._hosts.launch(attempt, assignments)
        if sink:
            return _Run(
                attempt,
                books,
                TransactionalCommitter(books, self._coordinator, self._context, attempt, self._hosts.send),
            )
        return _Run(attempt, books, Committer(books, self._coordinator, self._context, self._stored))

    def _sources(self, partitions: Sequence[str]) -> int:
        return 1 if self._plan.source.traits().in_driver else min(self.parallelism, len(partitions))

    def _supervise(self, current: _Run, partitions: list[str]) -> Waiting[bool]:
        sources = current.attempt.addresses(SOURCE)
        rearranging = False
        while len(current.drained) < len(sources):
            if self.state == "running":
                assigned = list(self._coordinator.partitions() or ())
                rearranging = current.moving or assigned != partitions or self._sources(partitions) != len(sources)
                if rearranging or self._stop_deadline is not None:
                    self.state = "draining"
                    for source in sources:
                        self._hosts.send(source, Stop())
            current.committer.commit()
            yield from self._wait()
        while not current.committer.commit(hurry=True):
            yield from self._wait()
        nodes = current.attempt.addresses()
        for address in nodes:
            self._hosts.send(address, Close())
        while len(current.closed) < len(nodes):
            yield from self._wait()
        return not rearranging or self._stop_deadline is not None

    def _wait(self) -> Waiting[None]:
        yield
        # Raises if the source has failed, or a newer copy has taken over.
        self._coordinator.partitions()
        if self._current and self._current.error:
            raise self._current.error
        if self._stop_deadline is not None and self._context.clock.monotonic() > self._stop_deadline:
            causes = "".join(f"\n{problem}" for problem in self.status().problems())
            raise VoltrayError(
                f"could not finish within {self._stop_timeout:g} s of the stop request; "
                f"what was not delivered has not been committed{causes}"
            )

    def _retrying(self, operation: Callable[[], T]) -> Waiting[T]:
        while True:
            try:
                result = operation()
            except Outage as outage:
                self._context.note_outage(outage)
                next_try = self._context.clock.monotonic() + _SECONDS_BETWEEN_TRIES
                while self._context.clock.monotonic() < next_try:
                    yield from self._wait()
            else:
                self._context.note_success()
                return result
