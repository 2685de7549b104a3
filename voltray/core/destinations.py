"""The contracts of sinks and emitters: the actors at which a phase ends."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import polars as pl

from voltray.core.batch import Batch, Rejection, Result
from voltray.core.chunk import Chunk
from voltray.core.context import Context
from voltray.core.isolate import isolate
from voltray.core.options import Options
from voltray.core.sources import Source


class Part(NamedTuple):
    """One batch for one of a destination's actors."""

    batch: Batch
    target: int = 0
    refused: Callable[[Sequence[Rejection]], Result] | None = None
    """Says what the destination's rejections mean, where the batch's rows are not the stream's records."""


@dataclass
class InputState:
    """How far the input of an actor has come."""

    read_at: float
    """When the input was last looked at, by the monotonic clock."""
    caught_up: Collection[str] = ()
    """The partitions that were at the end of their log then."""
    ended: Collection[str] = ()
    """The partitions that have ended for good."""
    frontier: int | None = None
    """After a window: the end of the last window that it closed."""
    confirmed: Sequence[tuple[str, int]] = ()
    """Partitions, with the position before which every output has been confirmed since the last look."""


class Feeder:
    """A destination's agent in each actor that sends to it. This one encodes batches and sends them on."""

    def __init__(self, encode: Callable[[Batch], Batch | Result] | None = None) -> None:
        self._encode = encode

    def feed(self, batch: Batch) -> tuple[list[Part], Result]:
        """What to send, and what was rejected or diverted on the way."""
        result = isolate(self._encode, batch) if self._encode else Result([batch])
        return [Part(encoded) for encoded in result.batches], result

    def replay(self, batch: Batch) -> tuple[list[Part], Result]:
        """Like `feed`, for records that an earlier attempt dealt with. Only windows that replay rebuilds get these."""
        raise NotImplementedError

    def ready(self) -> bool:
        """False keeps the sender from taking input, until `hear` has brought what is missing."""
        return True

    def begin(self, chunk: Chunk) -> int | None:
        """Called before a chunk enters the stages. May give a position that no batch may straddle."""
        return None

    def advance(self, state: InputState) -> list[Part]:
        """Called after each round of input, and a few times a second without any."""
        return []

    def hear(self, target: int, feedback: Any) -> None:
        """Receives `EmitterTask.feedback`."""

    def too_far_ahead(self) -> Collection[str] | None:
        """The partitions that should wait for the others, or `None` if it does not matter here."""
        return None

    def highest_times(self) -> dict[str, int]:
        """For a window that is rebuilt by replay: the latest time seen in each partition. Filled in on a restart."""
        return {}

    def close(self) -> None:
        """Called once, last."""


class Destination(Options):
    def label(self) -> str:
        """Its name in plans, logs and dead letters."""
        return self.kind()

    def check(self, context: Context) -> None:
        """Runs in the driver before Ray starts. Raise a `VoltrayError` that names what cannot be reached."""

    def actors(self, suggested: int) -> int:
        """How many actors to run."""
        return suggested

    def encoder(self, context: Context) -> Callable[[Batch], Batch | Result] | None:
        """A step with no effects that runs before the hop, like a `Stage`. Only its output's data and note cross.

        Here a batch still knows its records' ids, keys and headers.
        """
        return None

    def feeder(self, context: Context, targets: int) -> Feeder:
        return Feeder(self.encoder(context))


class Writer(ABC):
    """Writes for one sink actor. Every call comes from the same thread."""

    @abstractmethod
    def write(self, batch: Batch) -> Sequence[Rejection] | None:
        """Return once the destination has accepted or refused every record, keeping each key's last write last.

        Raises:
            Outage: nothing is known to be wrong with the records; the same batch object will be offered again.
        """

    def commit(self, batches: Sequence[Batch], bookmarks: Any) -> None:
        """Transactional sinks only: write the batches and `Coordinator.for_transaction`'s bookmarks, all or nothing.

        Raises:
            Rewind: the transaction failed, or its outcome is unknown.
        """
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Called once, last."""


class Sink(Destination):
    """Where records end. The docstring of a subclass says what a retry or a replay does to them."""

    role = "sink"

    in_driver: ClassVar[bool] = False
    """The writer needs the driver's process."""

    def deletes(self) -> bool:
        """Whether tombstones that went round the stages should arrive here, as `Record`s with no value."""
        return False

    def transactional(self) -> bool:
        """Whether this sink commits the source's positions together with its output."""
        return False

    def refuses_source(self, source: Source) -> str | None:
        """Transactional sinks only: why this source's positions cannot join a transaction, if they cannot."""
        return None

    def fence(self, source: Source, partitions: Sequence[str], context: Context) -> None:
        """Transactional sinks only: make sure that no earlier writer for these partitions can still commit."""

    @abstractmethod
    def open(self, context: Context) -> Writer: ...


class Output(Protocol):
    """What an emitter's task acts through."""

    def emit(self, trigger: str, records: Batch | list[Any] | pl.DataFrame) -> None:
        """Start these records down the trigger's phase."""

    def when_delivered(self, action: Callable[[], None]) -> None:
        """Call `action` once everything emitted so far has been confirmed. That may be after `finish`."""

    def hold(self) -> Callable[[], None]:
        """Keep the batch being accepted from counting as done, until the function returned is called.

        Without a hold, a batch is done once everything emitted during `accept` has been delivered. Call the function
        after emitting the last record that depends on the batch; a crash before then replays the batch.
        """


class EmitterTask(ABC):
    """The work of one emitter actor. Every call comes from the same thread, and state is lost on a restart."""

    @abstractmethod
    def accept(self, batch: Batch, output: Output) -> Sequence[Rejection] | None:
        """Take in a batch. After an `Outage` the same batch is offered again, so raise it before emitting."""

    def deadline(self) -> float | None:
        """When to call `on_timer`, by `context.clock.monotonic`. Asked after every other call."""
        return None

    def on_timer(self, output: Output) -> None:  # noqa: B027
        """The deadline has come."""

    def behind(self) -> bool:
        """Whether it has more to emit already. Its timer is then called, as credit allows, before any more input."""
        return False

    def finish(self, output: Output, complete: bool) -> None:  # noqa: B027
        """No more input will come: emit and release whatever is held. `complete` is false on a stop request."""

    def frontier(self) -> int | None:
        """Windows only: the end of the last window closed."""
        return None

    def feedback(self) -> Any:
        """A value for `Feeder.hear`, sent whenever it changes."""
        return None

    def close(self) -> None:  # noqa: B027
        """Called once, last."""


class Emitter(Destination):
    """Ends one phase and starts another for each trigger, at times of its own choosing."""

    role = "emitter"

    triggers: ClassVar[tuple[str, ...]] = ()
    shuffles: ClassVar[bool] = False
    """Its feeder sends to every actor. Otherwise each sender keeps to one, which keeps a partition's order."""
    needs_ids: ClassVar[bool] = False
    """Stable ids cross the hop, so that `Batch.ids` gives them in `accept`, and `Batch.with_data` passes them on."""
    repeatable: ClassVar[bool] = True
    """False if it has effects, which a replay repeats."""

    def placed(self, upstream: Upstream) -> Emitter:
        """This emitter as it works at its place in the plan. Raise `ConfigError` if it cannot work there."""
        return self

    def replay_rule(self) -> ReplayRule | None:
        """Set for a window that is rebuilt by replaying the source."""
        return None

    def exclusive(self) -> bool:
        """Whether its results are right only if this copy of the job reads every partition."""
        return False

    def tied_to_machine(self) -> str | None:
        """Why it cannot run on a cluster of several machines, if it cannot."""
        return None

    def diverts_to(self) -> Sequence[str]:
        """The names of the sinks that its feeder diverts records to."""
        return ()

    def weakens(self) -> str | None:
        """Why records that pass through can be lost, if they can."""
        return None

    @abstractmethod
    def open(self, context: Context) -> EmitterTask: ...


class Upstream(NamedTuple):
    """What stands before an emitter in the plan."""

    name: str
    """The emitter's own name there."""
    source: Source
    emitters: tuple[Emitter, ...]
    """Those between the source and here, in order."""
    handles_errors: bool
    transactional: bool
    """The plan has a transactional sink."""


class ReplayRule(Protocol):
    """Tells the supervisor how far back a window stage must replay. Times are microseconds."""

    def fingerprint(self) -> str:
        """Changes when stored frontiers would no longer mean the same."""

    def needed_from(self, frontier: int) -> int:
        """The earliest time of a record that can feed a window ending after `frontier`."""
