"""Follows sampled batches through one node.

Spans are plain tuples that go to the driver with the node's totals, so no actor loads OpenTelemetry.
"""

from __future__ import annotations

import random
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

HEADER = "traceparent"
_SAMPLED_PARENT = re.compile(rb"00-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-[0-9a-f][13579bdf]")
_MOST_WAITING = 64
_MOST_SPANS = 10_000
_MOST_STAMPED = 100
# A pipeline that seeds the shared generator would otherwise repeat ids.
_random = random.SystemRandom()


class Sampling(NamedTuple):
    ratio: float | None = None
    """The share of batches that start a trace. `None` is about one a second, whatever the load."""
    follows_parents: bool = True
    """Whether a record's own sampled trace is continued."""


class Link(NamedTuple):
    """A place in a trace, from which the next node goes on."""

    trace: int
    span: int
    ours: bool
    """The trace began in this pipeline, and so belongs to a batch rather than to one record."""


class FinishedSpan(NamedTuple):
    trace: int
    span: int
    parent: int | None
    stage: str
    activity: str
    """One of deliver (from the read to the last confirmation), process and encode."""
    instance: int
    start: float
    end: float
    records: int | None


@dataclass
class _Trail:
    link: Link
    latest: dict[str, int] = field(default_factory=dict)
    """For each stage of this node, its last span in this trace."""


def new_link(trace: int | None = None) -> Link:
    return Link(trace or _random.getrandbits(128) or 1, _span_id(), trace is None)


def _span_id() -> int:
    return _random.getrandbits(64) or 1


def sampled_parent(headers: Iterable[tuple[str, Any]] | None) -> tuple[int, int] | None:
    """The trace and span that a record's headers name, if that trace is being recorded."""
    for name, value in headers or ():
        if name == HEADER and isinstance(value, bytes | str):
            found = _SAMPLED_PARENT.fullmatch(value.encode(errors="replace") if isinstance(value, str) else value)
            return (int(found[1], 16), int(found[2], 16)) if found else None
    return None


class Tracer:
    """`before` gives, for each stage, the stages that feed it."""

    def __init__(self, sampling: Sampling | None = None, before: Mapping[str, Sequence[str]] = {}) -> None:
        self.sampling = sampling
        self.trails: dict[int, _Trail] = {}
        """The traces that the work in hand belongs to."""
        self.finished: deque[FinishedSpan] = deque(maxlen=_MOST_SPANS)
        self._before = before
        self._waiting: deque[_Trail] = deque(maxlen=_MOST_WAITING)
        self._resumed = False

    def follow(self, links: Iterable[Link]) -> None:
        """The work from now on belongs to these traces."""
        self.rest()
        self.trails = {link.trace: _Trail(link) for link in links}

    def rest(self) -> None:
        """The work in hand is over. Traces that led to no output wait for `resume`, as in a window or transaction."""
        if not self._resumed:
            self._waiting += self.trails.values()
        self.trails, self._resumed = {}, False

    def resume(self) -> None:
        """Output is on its way, and belongs to the waiting traces too."""
        self._resumed = True
        while self._waiting:
            trail = self._waiting.pop()
            self.trails.setdefault(trail.link.trace, trail)

    def begin(self, stage: str) -> list[tuple[int, int, int]]:
        """Start a span in each trace. Gives their traces, ids and parents."""
        started = []
        for trace, trail in self.trails.items():
            parent = self._parent(trail, stage)
            trail.latest[stage] = _span_id()
            started.append((trace, trail.latest[stage], parent))
        return started

    def _parent(self, trail: _Trail, stage: str) -> int:
        return next(
            (trail.latest[name] for name in self._before.get(stage, ()) if name in trail.latest), trail.link.span
        )

    def links(self, destination: str) -> tuple[Link, ...]:
        """What to send along with a batch."""
        return tuple(
            trail.link._replace(span=trail.latest.get(destination) or self._parent(trail, destination))
            for trail in self.trails.values()
        )

    def stamped(self, stage: str, headers: Sequence[Any] | None, count: int) -> Sequence[Any] | None:
        """The headers of `count` outgoing records, with `traceparent` naming this stage's span where it should.

        A record keeps a trace of its own. A batch's trace goes on its first records that have none.
        """
        if not self.trails:
            return headers
        links = {link.trace: link for link in self.links(stage)}
        ours = next((link for link in links.values() if link.ours), None)
        result = list(headers or [None] * count)
        continued = bool(headers) and not all(link.ours for link in links.values())
        for row, given in enumerate(result if continued else result[:_MOST_STAMPED]):
            pairs = list(given.items() if isinstance(given, Mapping) else given or ())
            others = [pair for pair in pairs if pair[0] != HEADER]
            if len(others) == len(pairs):
                link = ours if row < _MOST_STAMPED else None
            else:
                parent = sampled_parent(pairs)
                link = links.get(parent[0]) if parent else None
            if link:
                result[row] = [*others, (HEADER, f"00-{link.trace:032x}-{link.span:016x}-01".encode())]
        return result

    def take_finished(self) -> list[FinishedSpan]:
        """Any thread may call this."""
        spans = []
        try:
            while True:
                spans.append(self.finished.popleft())
        except IndexError:
            return spans
