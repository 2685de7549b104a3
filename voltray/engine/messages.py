"""What the nodes of a running pipeline and their supervisor say to each other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import polars as pl

from voltray.core.batch import Rejection
from voltray.core.chunk import Indices
from voltray.core.errors import VoltrayError
from voltray.core.meter import Meter
from voltray.core.tracing import Link


class Address(NamedTuple):
    stage: str
    instance: int = 0

    def __str__(self) -> str:
        return f"{self.stage}[{self.instance}]"


SUPERVISOR = Address("<supervisor>")
Ending = Literal["complete", "stopped"]


class Piece(NamedTuple):
    """What crosses to the next actor of one batch."""

    data: list[Any] | pl.DataFrame
    note: Any
    partition: str
    ids: list[str] | None
    positions: Indices | None
    traces: tuple[Link, ...] = ()


@dataclass
class Delivery:
    """Downstream: pickled `Piece`s. Numbers count from 1 on each edge."""

    sender: Address
    number: int
    payload: bytes
    ending: Ending | None = None


@dataclass
class Progress:
    """Upstream. The counts are cumulative: credit returns with `consumed`, and `done` is the acknowledgement."""

    sender: Address
    consumed: int = 0
    done: int = 0
    rejections: list[tuple[int, int, list[Rejection]]] = field(default_factory=list)
    """For deliveries newly consumed: the delivery's number, the piece's place in it, and its bad rows."""
    frontiers: dict[str, int] = field(default_factory=dict)
    feedback: Any = None


class Span(NamedTuple):
    """A confirmed stretch of a partition, with the latest time that each window stage had seen by its end."""

    partition: str
    end: int
    highest: dict[str, int]


@dataclass
class Confirmed:
    """From a source to the supervisor."""

    sender: Address
    spans: list[Span]
    frontiers: dict[str, int]
    drained: bool
    """It has stopped reading, and nothing that it read is in flight."""


@dataclass
class Stop:
    """To a source: stop reading, and drain."""


@dataclass
class Commit:
    """To a transactional sink: write what lies before these positions and frontiers, together with the bookmarks."""

    covered: dict[str, int]
    bookmarks: Any


@dataclass
class Committed:
    sender: Address


@dataclass
class Close:
    """To every node, last."""


@dataclass
class Closed:
    sender: Address


@dataclass
class Failed:
    """A node has ended with an error. A `Rewind` asks for a new attempt; any other ends the job."""

    sender: Address
    error: VoltrayError


@dataclass
class Measured:
    """The totals of one host, which go on from attempt to attempt."""

    sender: Address
    host: str
    meter: Meter


Message = Delivery | Progress | Confirmed | Stop | Commit | Committed | Close | Closed | Failed | Measured
Send = Callable[[Address, Message], None]
