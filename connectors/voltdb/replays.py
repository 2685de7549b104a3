"""Tells a VoltDB destination which records may have reached the database before."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from voltray.core.batch import Batch, Result
from voltray.core.context import Context
from voltray.core.destinations import Feeder, InputState, Part
from voltray.core.values import AnyCase

Duplicates = Annotated[
    Literal["replayed", "skip", "error"],
    AnyCase,
    Field(
        description='Which unique violations count as delivery: of records that were resent or may be "replayed"; all, '
        'with "skip"; or with "error" only of those resent.'
    ),
]


class Note(NamedTuple):
    """Crosses to the destination with each batch."""

    replayed: bool
    own: Any
    """The encoder's note."""


class ReplayFeeder(Feeder):
    """A log can repeat only what it held when its reader was opened: once that has caught up, records are new."""

    def __init__(self, encode: Callable[[Batch], Batch | Result] | None, duplicates: str, context: Context) -> None:
        super().__init__(encode)
        repeats = context.source_durable or context.attempt > 1
        self._suspect = duplicates == "skip" or (duplicates == "replayed" and repeats)
        self._is_log = duplicates == "replayed" and context.source_durable and context.source_replayable
        self._caught_up: set[str] = set()

    def feed(self, batch: Batch) -> tuple[list[Part], Result]:
        replayed = self._suspect and batch.chunk.partition not in self._caught_up
        parts, result = super().feed(replace(batch, note=None))
        return [Part(replace(part.batch, note=Note(replayed, part.batch.note))) for part in parts], result

    def advance(self, state: InputState) -> list[Part]:
        if self._is_log:
            self._caught_up.update(state.caught_up)
        return []
