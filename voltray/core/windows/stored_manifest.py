"""All that a store knows of a window, apart from its pages' rows. docs/stores.md describes the format."""

from __future__ import annotations

from typing import NamedTuple

import msgspec
from msgspec import Struct

from voltray.core.errors import VoltrayError
from voltray.core.windows.definition import Definition
from voltray.core.windows.shapes import CountWindow
from voltray.core.windows.times import NEVER

FORMAT_VERSION = 1


class Page(Struct, frozen=True):
    """A frame of partial aggregates."""

    name: str
    branch: str
    """The leading octal digits of its keys' hashes, lowest first. Empty, it may hold any key."""
    rows: int
    size: int
    """Bytes in memory."""
    earliest: int
    """No row feeds a window that ends by this time."""
    due: int
    """No frontier before this brings a result from it."""
    closed: int
    """Its keys' windows that end by this time have given their results."""


class Outgoing(Struct, frozen=True):
    """A frame of results that are not known to be delivered."""

    name: str
    first: int
    """How many results the window had given before these."""


class Standing(Struct, frozen=True):
    """How far a member lets windows close; the fields are those of `Mark`."""

    lowest: int | None = NEVER
    slowest: str = ""
    by_clock: int | None = None
    exhausted: bool = False


class Member(Struct):
    """One attempt of one copy of a job."""

    job: str
    run: str
    partitions: list[str]
    emits: bool
    timeout: float
    """It has vanished if `beat` stands still for this many seconds."""
    beat: int = 0
    standing: Standing = Standing()
    ended: bool = False
    """Its input has ended for good."""
    stopped: bool = False
    """It may write no more, and only keeps its partitions' place."""


class Job(Struct, frozen=True):
    run: str = ""
    once: bool = False
    """Its input ends, and its source stores no positions."""


class Origin(NamedTuple):
    """A sequence of records, in which a position always means the same record."""

    partition: str
    identity: str


class Cover(Struct, frozen=True):
    """How much of an origin the pages and results include."""

    job: str
    partition: str
    identity: str
    position: int
    highest: int = NEVER
    """The latest time among those records."""
    refused: bytes = b""
    """Those of them that were late or bad, and that a replay must report again."""

    @property
    def origin(self) -> Origin:
        return Origin(self.partition, self.identity)


class _Versioned(Struct):
    voltray: int


class Manifest(_Versioned):
    id: str
    """Differs each time the window starts afresh."""
    definition: str
    jobs: dict[str, Job] = {}
    members: dict[str, Member] = {}
    emitter: str = ""
    """The member that closes windows and emits them."""
    sealed: int = NEVER
    """The frontier: windows that end by it take no more records."""
    latest: int = NEVER
    results: int = 0
    shape: bytes = b""
    """A page with no rows, which keeps the columns' types."""
    covers: list[Cover] = []
    pages: list[Page] = []
    outbox: list[Outgoing] = []


def encode(manifest: Manifest) -> bytes:
    return msgspec.json.encode(manifest)


def decode(data: bytes, where: str) -> Manifest:
    try:
        version = msgspec.json.decode(data, type=_Versioned).voltray
        if version > FORMAT_VERSION:
            raise VoltrayError(f"{where} was written by a newer voltray, in format {version}; upgrade")
        return msgspec.json.decode(data, type=Manifest)
    except msgspec.DecodeError as error:
        raise VoltrayError(f"{where} is damaged: {error}") from None


def describe(definition: Definition) -> str:
    """What must stay the same for stored partials to keep their meaning. Where values come from may change."""
    window, aggregation = definition.window, definition.aggregation
    if isinstance(window, CountWindow):
        lengths = f"{window.size} records"
    else:
        lengths = ", ".join(f"{length} us" for length in definition.time_window.lengths())
    aggregates = (f"{name}={each.kind}{getattr(each, 'k', '')}" for name, each in aggregation.aggregates.items())
    return f"{window.kind()}({lengths}) by [{', '.join(aggregation.keys)}] of [{', '.join(aggregates)}]"
