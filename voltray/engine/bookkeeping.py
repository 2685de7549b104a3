"""Turns what the sources have confirmed into the bookmarks that are safe to commit."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from voltray.core.errors import VoltrayError
from voltray.core.plan import SOURCE, Plan
from voltray.core.sources import Bookmark
from voltray.engine.messages import Confirmed, Span

FORMAT_VERSION = 1
_MOST_SPANS = 2000


class _Versioned(msgspec.Struct):
    voltray: int


class _Metadata(_Versioned):
    """The text beside a committed position. docs/guarantees.md describes the format."""

    windows: str
    frontiers: dict[str, int]
    highest: dict[str, int]
    done: int


@dataclass(frozen=True)
class Resumption:
    """What nodes must know of earlier attempts."""

    done: dict[str, int]
    """For each partition, the position below which records feed only windows."""
    highest: dict[str, dict[str, int]]
    """For each partition and window stage, the latest time seen before the partition's starting position."""
    delivered: dict[str, int]
    resume: dict[str, int]


@dataclass
class _Partition:
    passed: Span
    """The last stretch that no open window needs."""
    done: int
    waiting: deque[Span] = field(default_factory=deque)


class Books:
    """The supervisor's record of one attempt."""

    def __init__(self, plan: Plan, bookmarks: Mapping[str, Bookmark], sources: int) -> None:
        self._rules = plan.replay_rules()
        self._later = {name: [each for each in plan.destinations(name) if each in self._rules] for name in plan.phases}
        definitions = repr([(name, rule.fingerprint()) for name, rule in self._rules.items()])
        self._fingerprint = hashlib.sha256(definitions.encode()).hexdigest()[:12]
        self._frontiers: dict[str, int] = {}
        self._reported: list[dict[str, int]] = [{} for _ in range(sources)]
        self._partitions = {name: self._open(name, bookmark) for name, bookmark in bookmarks.items()}

    def _open(self, name: str, bookmark: Bookmark) -> _Partition:
        try:
            version = msgspec.json.decode(bookmark.metadata, type=_Versioned).voltray
        except msgspec.DecodeError:
            return _Partition(Span(name, bookmark.position, {}), bookmark.position)
        if version > FORMAT_VERSION:
            raise VoltrayError(f"the position of {name} was stored by a newer voltray, in format {version}; upgrade")
        stored = msgspec.json.decode(bookmark.metadata, type=_Metadata)
        if stored.windows != self._fingerprint:
            raise VoltrayError(
                f"the windows have changed since the position of {name} was stored, so its open windows cannot be "
                "rebuilt. Put the old windows back, or start afresh with a new group_id (or positions) and a "
                "starting_offset early enough for the new windows"
            )
        for stage, frontier in stored.frontiers.items():
            self._raise_frontier(stage, frontier)
        return _Partition(Span(name, bookmark.position, stored.highest), stored.done)

    def _raise_frontier(self, stage: str, frontier: int) -> None:
        self._frontiers[stage] = max(frontier, self._frontiers.get(stage, frontier))

    def confirm(self, report: Confirmed) -> None:
        self._reported[report.sender.instance] = report.frontiers
        for stage in report.frontiers:
            if all(stage in reported for reported in self._reported):
                self._raise_frontier(stage, min(reported[stage] for reported in self._reported))
        for span in report.spans:
            partition = self._partitions[span.partition]
            partition.done = max(partition.done, span.end)
            partition.waiting.append(span)
            if len(partition.waiting) > _MOST_SPANS:
                # Forgetting where a stretch ended can only make a commit more cautious.
                partition.waiting = deque(list(partition.waiting)[::2])

    def _resume(self, stage: str) -> int | None:
        """The end of the last window of `stage` that is delivered, and that no later window still needs."""
        bounds = [self._frontiers.get(stage), *map(self._needed_from, self._later[stage])]
        return None if None in bounds else min(bound for bound in bounds if bound is not None)

    def _needed_from(self, stage: str) -> int | None:
        resume = self._resume(stage)
        return None if resume is None else self._rules[stage].needed_from(resume)

    def bookmarks(self) -> dict[str, Bookmark]:
        needed = {stage: self._needed_from(stage) for stage in self._later[SOURCE]}

        def feeds_open_window(span: Span) -> bool:
            return any((bound := needed[stage]) is None or time >= bound for stage, time in span.highest.items())

        bookmarks = {}
        for name, partition in self._partitions.items():
            while partition.waiting and not feeds_open_window(partition.waiting[0]):
                partition.passed = partition.waiting.popleft()
            metadata = _Metadata(
                FORMAT_VERSION, self._fingerprint, self._frontiers, partition.passed.highest, partition.done
            )
            text = msgspec.json.encode(metadata, order="deterministic").decode() if self._rules else ""
            bookmarks[name] = Bookmark(partition.passed.end, text)
        return bookmarks

    def covered(self) -> dict[str, int]:
        """For each partition and window stage, the position before which every output is confirmed."""
        return {name: partition.done for name, partition in self._partitions.items()} | self._frontiers

    def resumption(self) -> Resumption:
        return Resumption(
            {name: partition.done for name, partition in self._partitions.items()},
            {name: partition.passed.highest for name, partition in self._partitions.items()},
            dict(self._frontiers),
            {stage: resume for stage in self._rules if (resume := self._resume(stage)) is not None},
        )
