"""The part of a stored window that runs in its senders: drops what the store has, and says what is new."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from voltray.core.batch import Batch, Rejection, Result
from voltray.core.chunk import Chunk, DerivedChunk, Indices
from voltray.core.context import Context
from voltray.core.destinations import Feeder, InputState, Part
from voltray.core.errors import VoltrayError
from voltray.core.sources import Traits
from voltray.core.windows.counting import CountFeeder
from voltray.core.windows.definition import Definition
from voltray.core.windows.feeder import WindowFeeder
from voltray.core.windows.shapes import TimeWindow
from voltray.core.windows.stored_manifest import Cover, Origin
from voltray.core.windows.times import NEVER
from voltray.core.windows.watermarks import Mark

_ODD = 0x1E3779B97F4A7C15


class Briefing(NamedTuple):
    """Feedback: what the store covered when this attempt began."""

    covers: Sequence[Cover]


class Progress(NamedTuple):
    position: int
    highest: int
    refused: Indices
    """A position and an ordinal for each late or bad record whose report may not have been delivered."""


class Receipt(NamedTuple):
    """Ends each delivery. The partials before it are stored together with it, or not at all."""

    sender: int
    senders: int
    progress: dict[Origin, Progress]
    mark: Mark | None
    answered: int
    """How many refusals by the receiving node this sender has dealt with."""
    ended: bool


def pack_refused(records: Indices) -> bytes:
    steps = np.diff(np.unique(records, axis=0), axis=0, prepend=0)
    return zlib.compress(steps.astype("<i8").tobytes()) if len(records) else b""


def _unpack_refused(data: bytes) -> Indices:
    return np.frombuffer(zlib.decompress(data) if data else b"", "<i8").reshape(-1, 2).cumsum(axis=0)


def _identify(batch: Batch) -> Indices:
    ordinal = np.zeros(len(batch), np.int64)
    for level in batch.ordinals:
        ordinal = ordinal * _ODD + level
    return np.column_stack([batch.positions(), ordinal])


def _among(records: Indices, others: Indices) -> NDArray[np.bool_]:
    return np.isin(records[:, 0] * _ODD + records[:, 1], others[:, 0] * _ODD + others[:, 1])


@dataclass
class _Track:
    covered: int = 0
    """Records before this position were stored by an earlier attempt."""
    position: int = 0
    refused: Indices = field(default_factory=lambda: _unpack_refused(b""))


class StoredFeeder(Feeder):
    def __init__(self, definition: Definition, context: Context, traits: Traits) -> None:
        self._reads_log = definition.reads_source and traits.durable and traits.replayable
        self._unreached: dict[Origin, int] = {}
        self._definition = definition
        self._context = context
        self._timed = isinstance(definition.window, TimeWindow)
        self._inner = (WindowFeeder if self._timed else CountFeeder)(definition, context, 1)
        self._briefed = False
        self._tracks: dict[Origin, _Track] = {}
        self._origin = Origin("", "")
        self._chunk_covered = False
        self._cut: int | None = None
        self._changed: set[Origin] = set()
        self._with_refused: set[Origin] = set()
        self._mark: Mark | None = None
        self._answered = 0
        self._said: tuple[Mark | None, int, bool] | None = None

    def hear(self, target: int, feedback: Any) -> None:
        if self._briefed:
            return
        self._briefed = True
        for cover in feedback.covers:
            if self._definition.reads_source and cover.partition not in self._context.partitions:
                continue
            self._tracks[cover.origin] = _Track(cover.position, cover.position, _unpack_refused(cover.refused))
            if self._reads_log and not cover.identity:
                self._unreached[cover.origin] = cover.position
            if cover.refused:
                self._with_refused.add(cover.origin)
            if cover.highest > NEVER and self._definition.reads_source:
                self._inner.highest_times()[cover.partition] = cover.highest

    def ready(self) -> bool:
        return self._briefed

    def begin(self, chunk: Chunk) -> int | None:
        self._origin = Origin(chunk.partition, chunk.identity)
        track = self._tracks.setdefault(self._origin, _Track())
        self._chunk_covered = chunk.end <= track.covered
        track.position = max(track.position, chunk.end)
        self._changed.add(self._origin)
        partly = self._definition.reads_source and not self._chunk_covered and len(chunk)
        self._cut = track.covered if partly and chunk.positions(np.zeros(1, np.int64))[0] < track.covered else None
        return self._cut

    def feed(self, batch: Batch) -> tuple[list[Part], Result]:
        origin, track = self._origin, self._tracks[self._origin]
        if self._chunk_covered or (self._cut and batch.positions()[0] < self._cut):
            if isinstance(batch.chunk, DerivedChunk):
                # These records cannot be told apart, so all are checked again and none is counted.
                self._context.count("covered_records", len(batch))
                return [], (self._inner.replay if self._timed else self._inner.feed)(batch)[1]
            records = _identify(batch)
            again = np.flatnonzero(_among(records, track.refused))
            track.refused = track.refused[~_among(track.refused, records)]
            self._context.count("covered_records", len(batch) - len(again))
            if not len(again):
                return [], Result()
            batch = batch.take(again)
        parts, result = self._inner.feed(batch)
        self._note_refused(origin, result)
        return [part._replace(refused=partial(self._refused, origin, part)) for part in parts], result

    def _refused(self, origin: Origin, part: Part, rejections: Sequence[Rejection]) -> Result:
        result = part.refused(rejections) if part.refused else Result(rejected=[(part.batch, rejections)])
        self._note_refused(origin, result)
        self._answered += 1
        return result

    def _note_refused(self, origin: Origin, result: Result) -> None:
        """The store will cover these before their dead letters are safe, so a replay must pick them out again."""
        batches = [batch.take([each.row for each in rejections]) for batch, rejections in result.rejected]
        batches += [batch for _, batch in result.diverted]
        if found := [_identify(batch) for batch in batches if not isinstance(batch.chunk, DerivedChunk)]:
            track = self._tracks[origin]
            track.refused = np.concatenate([track.refused, *found])
            self._changed.add(origin)
            self._with_refused.add(origin)

    def _forget_reported(self, confirmed: dict[str, int]) -> None:
        for origin in [each for each in self._with_refused if each.partition in confirmed]:
            track = self._tracks[origin]
            track.refused = track.refused[track.refused[:, 0] >= confirmed[origin.partition]]
            self._changed.add(origin)
            if not len(track.refused):
                self._with_refused.remove(origin)

    def _require_same_log(self, state: InputState) -> None:
        """In a topic that was made anew, the stored positions would drop records that were never counted."""
        for origin, covered in list(self._unreached.items()):
            read = self._context.meter.positions[origin.partition]
            if read >= covered:
                del self._unreached[origin]
            elif origin.partition in state.caught_up:
                raise VoltrayError(
                    f"partition {origin.partition} ends at {read}, but the store of {self._definition.name} has its "
                    f"records up to {covered}. If the topic was made anew, give the window a new store, and the "
                    "source a new group_id"
                )

    def advance(self, state: InputState) -> list[Part]:
        self._require_same_log(state)
        self._forget_reported(dict(state.confirmed))
        for part in self._inner.advance(state):
            self._mark = part.batch.note
        reads_source = self._definition.reads_source
        ended = len(state.ended) >= (len(self._context.partitions) if reads_source else 1)
        if not self._changed and self._said == (self._mark, self._answered, ended):
            return []
        self._said = self._mark, self._answered, ended
        times = self._inner.highest_times()
        progress = {
            origin: Progress(
                self._tracks[origin].position,
                times.get(origin.partition, NEVER) if reads_source else max(times.values(), default=NEVER),
                self._tracks[origin].refused,
            )
            for origin in self._changed
        }
        self._changed = set()
        receipt = Receipt(self._context.instance, self._context.instances, progress, *self._said)
        return [Part(Batch.of([], note=receipt))]
