"""Finds the bad records of a batch, and lets the others go on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from polars.exceptions import PanicException

from voltray.core.batch import Batch, Rejection, Result, join, joinable
from voltray.core.errors import VoltrayError


def isolate(apply: Callable[[Batch], Batch | Result], batch: Batch) -> Result:
    """Apply a step that has no effects, halving the batch on an error until each bad record stands alone.

    A `VoltrayError` is about the pipeline, not a record, and passes through.
    """
    result = Result()
    pending = [batch]
    while pending:
        piece = pending.pop()
        try:
            result.add(apply(piece))
        except VoltrayError:
            raise
        except (Exception, PanicException) as error:
            if len(piece) == 1:
                result.rejected.append((piece, [Rejection(0, error)]))
            else:
                middle = len(piece) // 2
                pending += piece.take(np.arange(middle, len(piece))), piece.take(np.arange(middle))
    if len(result.batches) > 1:
        result.batches = _rejoin(result.batches)
    return result


def _rejoin(pieces: list[Batch]) -> list[Batch]:
    runs = [[pieces[0]]]
    for piece in pieces[1:]:
        if piece.chunk is runs[-1][0].chunk and joinable(runs[-1][0], piece):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return [join(run) for run in runs]


def each(function: Callable[[Any], Any], items: list[Any]) -> tuple[list[Any], list[Rejection]]:
    """Call `function` once for each item. Returns the results of the calls that worked, and the others' errors."""
    if hasattr(function, "try_each"):  # A script, whose calls are dear, takes them all at once.
        return function.try_each(items)  # type: ignore[no-any-return]
    results: list[Any] = []
    rejections: list[Rejection] = []
    calls = map(function, items)
    while True:
        # `extend` keeps what it had appended when a call raises, and `calls` goes on with the next item.
        try:
            results.extend(calls)
        except VoltrayError:
            raise
        except Exception as error:
            rejections.append(Rejection(len(results) + len(rejections), error))
            continue
        done = len(results) + len(rejections)
        if done == len(items):
            return results, rejections
        rejections.append(Rejection(done, "the function raised StopIteration"))
