"""The contract of a source."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from voltray.core.batch import Batch, Result
from voltray.core.chunk import Chunk
from voltray.core.context import Context
from voltray.core.options import Options


class Bookmark(NamedTuple):
    """Where a partition goes on from, with the runtime's own text to keep beside it."""

    position: int = 0
    metadata: str = ""


@dataclass(frozen=True)
class Traits:
    """What the runtime may assume of a source."""

    replayable: bool = True
    """A reader can be opened at any earlier position. If not, its actor keeps what is unconfirmed."""
    durable: bool = False
    """Committed positions, or acknowledgements, outlive the process."""
    finite: bool = False
    """The input ends for good, so every window closes when the readers have ended."""
    timestamps: bool = False
    """Chunks carry the source's own time for each record."""
    arrival_time: bool = True
    """A window may go by the time of arrival. For stored data that means nothing."""
    in_driver: bool = False
    """The reader needs the driver's process: its standard input, or an object that cannot travel."""


class Coordinator:
    """The supervisor's side of a source: which partitions exist, and where each goes on from.

    This one serves fixed partitions and stores nothing; the supervisor itself remembers positions within a run.
    """

    def __init__(self, partitions: Sequence[str] = ("0",)) -> None:
        self._partitions = list(partitions)

    def partitions(self) -> Sequence[str] | None:
        """The partitions that this job should read now, or `None` while that is unknown. Must not block.

        When the answer changes, the pipeline drains, commits, calls `settled` and starts again.
        """
        return self._partitions

    def settled(self) -> None:
        """Nothing is being read, and all that will be committed of earlier reading has been."""

    def load(self, partitions: Sequence[str]) -> Mapping[str, Bookmark]:
        """The stored bookmarks, with starting positions for partitions that have none. May raise `Outage`."""
        return dict.fromkeys(partitions, Bookmark())

    def commit(self, bookmarks: Mapping[str, Bookmark]) -> None:
        """Store bookmarks. After an `Outage` they are offered again later."""

    def for_transaction(self, bookmarks: Mapping[str, Bookmark]) -> Any:
        """Bookmarks in the picklable form in which a transactional sink commits them."""
        raise NotImplementedError

    def for_reader(self, partitions: Sequence[str]) -> Any:
        """Whatever else the reader of these partitions must be told. It arrives as `Assignment.detail`."""
        return None

    def close(self) -> None:
        """Called once, last."""


class Assignment(NamedTuple):
    starts: Mapping[str, int]
    """The partitions to read, and the position to start each at."""
    detail: Any = None


class Reader(ABC):
    """Reads some partitions inside one actor. Every call comes from the same thread."""

    @abstractmethod
    def read(self, limit: int, timeout: float) -> Sequence[Chunk]:
        """Up to about `limit` records, and a few megabytes. Wait up to `timeout` for the first, and never for more.

        Raises:
            Outage: the call will be repeated.
        """

    def ended(self) -> Collection[str]:
        """The partitions that will give nothing more."""
        return ()

    def caught_up(self) -> Collection[str]:
        """The partitions that had nothing further when last read. Only these can count as idle."""
        return ()

    def pause(self, partitions: Collection[str]) -> None:  # noqa: B027
        """Read all but these partitions from now on. A reader may ignore this; open windows then take more memory."""

    def confirm(self, partition: str, position: int) -> None:  # noqa: B027
        """Everything before `position` has been delivered: the time to acknowledge it to a sender who waits."""

    def close(self) -> None:  # noqa: B027
        """Called once, last."""


class Source(Options):
    """Where records come from. The docstring of a subclass states its guarantee."""

    role = "source"

    def traits(self) -> Traits:
        return Traits()

    def check(self, context: Context) -> None:
        """Runs in the driver before Ray starts. Raise a `VoltrayError` that names what cannot be reached."""

    def coordinate(self, context: Context, parallelism: int, exclusive: bool) -> Coordinator:
        """`exclusive` says that this copy of the job must have every partition, for its windows or transactions."""
        return Coordinator()

    @abstractmethod
    def open(self, assignment: Assignment, context: Context) -> Reader: ...

    def decoder(self, context: Context) -> Decoder:
        return Decoder()

    def log_ends(self, context: Context) -> Callable[[Collection[str]], Mapping[str, int]] | None:
        """A way to ask where partitions end now, which gives the lag even while the readers are held back.

        It is called about once a second on a thread of the driver, if anything watches. It may raise `Outage`.
        """
        return None


class Decoder:
    """Turns chunks into records. This one takes a chunk's values as they are."""

    def decode(self, chunk: Chunk) -> Result:
        """Tombstones that stages must not see are diverted to `TOMBSTONES`. May raise `Outage`."""
        return Result([Batch(chunk.values, chunk)])


TOMBSTONES = "<tombstones>"
