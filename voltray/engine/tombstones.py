"""Takes tombstones round the stages, and puts them back in their places before the sinks that can delete."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from voltray.core.batch import Batch, join
from voltray.engine.phase import Outcome


def runs_between(batches: Sequence[Batch], tombstones: Batch) -> Iterator[tuple[Batch, bool]]:
    """Records and tombstones in their order, as runs of one kind. The flag is true for tombstones."""
    graves = tombstones.chunk_rows()
    start = 0
    for batch in batches:
        before = np.searchsorted(graves, batch.chunk_rows())
        for rows in np.split(np.arange(len(batch)), np.flatnonzero(np.diff(before)) + 1):
            if (stop := int(before[rows[0]])) > start:
                yield tombstones.take(np.arange(start, stop)), True
                start = stop
            yield batch.take(rows), False
    if start < len(graves):
        yield tombstones.take(np.arange(start, len(graves))), True


def put_back(outcome: Outcome, tombstones: Batch, sinks: Sequence[str]) -> None:
    for sink in sinks:
        pieces = [replace(batch, data=batch.rows()) for name, batch in outcome.outputs if name == sink]
        pieces.append(tombstones)
        depth = max(len(piece.ordinals) for piece in pieces)
        padding = [(np.zeros(len(piece), np.int64),) * (depth - len(piece.ordinals)) for piece in pieces]
        merged = join([replace(each, ordinals=each.ordinals + pad) for each, pad in zip(pieces, padding, strict=True)])
        outcome.outputs = [pair for pair in outcome.outputs if pair[0] != sink]
        outcome.outputs.append((sink, merged.take(np.argsort(merged.chunk_rows(), kind="stable"))))
