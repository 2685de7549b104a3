"""A stage that runs in actors of its own.

The node before it calls out and waits, so order, credit, acknowledgements and records' origins stay with that node.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from pydantic import Field, field_validator

from voltray.core.batch import Batch, Rejection, Result, dumps, join, join_data, joinable
from voltray.core.chunk import Indices
from voltray.core.context import Context
from voltray.core.errors import Rewind, VoltrayError, summary, user_traceback
from voltray.core.isolate import isolate
from voltray.core.plan import Plan
from voltray.core.stages import Processor, Stage

_SECONDS_BETWEEN_LOOKS = 0.2
Data = list[Any] | pl.DataFrame

replicas_of: dict[tuple[str, str], list[Any]] = {}
"""The actors of each pool that this process may call, by run and stage. Without Ray there are none."""


class PoolProcessor(Processor):
    """Run a processor in actors of its own, which all partitions share."""

    processor: Processor = Field(kw_only=False)
    replicas: int = Field(default=1, gt=0, description="How many actors.")
    gpus: float = Field(default=0, ge=0, description="GPUs for each actor: a fraction of one, or a whole number.")
    cpus: int | None = Field(default=None, gt=0, description="Cores for each actor; on a cluster, one by default.")

    @field_validator("gpus")
    @classmethod
    def _whole_above_one(cls, gpus: float) -> float:
        if gpus > 1 and gpus % 1:
            raise ValueError("more than one GPU must be a whole number of them")
        return gpus

    @property
    def repeatable(self) -> bool:  # type: ignore[override]
        return self.processor.repeatable

    @property
    def keeps_records(self) -> bool:  # type: ignore[override]
        return self.processor.keeps_records

    def label(self) -> str:
        return self.processor.label()

    def check(self, context: Context) -> None:
        self.processor.check(replace(context, gpus=self.gpus))

    def open(self, context: Context) -> Stage:
        if replicas := replicas_of.get((context.run_id, context.stage)):
            return _Caller(replicas, context)
        return self.processor.open(replace(context, gpus=self.gpus))


def pooled(processor: Processor, **pool: Any) -> Processor:
    """The processor itself, unless it asks for actors of its own."""
    return PoolProcessor(processor, **pool) if pool else processor


def pools_in(plan: Plan) -> dict[str, PoolProcessor]:
    steps = (step for stage in plan.phases for step in plan.steps(stage))
    return {step.name: step.processor for step in steps if isinstance(step.processor, PoolProcessor)}


class Output(NamedTuple):
    """Records that a replica made, and where in the request each came from."""

    outlet: str | None
    """The named sink that they were diverted to."""
    data: Data
    rows: Indices | None
    """`None` if they cannot be traced to single records."""
    ordinals: tuple[Indices, ...]


class Reply(NamedTuple):
    outputs: list[Output]
    rejections: list[Rejection]


def _data(batch: Batch) -> Data:
    return batch.frame() if batch.columnar else batch.rows()


def serve(stage: Stage, requests: Sequence[Data], may_gather: bool) -> Iterator[Reply]:
    """A reply for each request. Neighbours of one shape go through the stage as one batch."""
    runs: list[list[Batch]] = []
    for batch in map(Batch.of, requests):
        if may_gather and runs and joinable(runs[-1][0], batch):
            runs[-1].append(batch)
        else:
            runs.append([batch])
    for run in runs:
        whole = Batch.of(join_data(run))
        result = isolate(stage.apply, whole)
        rejections = [
            Rejection(int(rows[row]), f"{summary(error)}\n{user_traceback(error)}".strip())
            for piece, rejected in result.rejected
            for rows in [piece.chunk_rows()]
            for row, error in rejected
        ]
        made = [*((None, batch) for batch in result.batches), *result.diverted]
        start = 0
        for request in run:
            end = start + len(request)
            outputs = []
            for outlet, batch in made:
                if batch.chunk is not whole.chunk:
                    outputs.append(Output(outlet, _data(batch), None, ()))
                    continue
                rows = batch.chunk_rows()
                own = batch if len(run) == 1 else batch.take(np.flatnonzero((rows >= start) & (rows < end)))
                outputs.append(Output(outlet, _data(own), own.chunk_rows() - start, own.ordinals))
            yield Reply(outputs, [Rejection(row - start, error) for row, error in rejections if start <= row < end])
            start = end


def traced(request: Batch, reply: Reply) -> Result:
    """A reply, with each record tied to its origin again."""
    result = Result(rejected=[(request, reply.rejections)])
    origins = request.with_data(pl.DataFrame(height=len(request)))
    for outlet, data, rows, ordinals in reply.outputs:
        if not len(data):
            continue
        if rows is None:
            batch = request.detached(data)
        else:
            kept = origins.take(rows)
            batch = replace(kept, data=data, ordinals=(*kept.ordinals, *ordinals))
        result.add(batch if outlet is None else Result(diverted=[(outlet, batch)]))
    return result


class _Caller(Stage):
    """Deals each batch out among the replicas, and puts their replies back in order."""

    def __init__(self, replicas: list[Any], context: Context) -> None:
        self._replicas = replicas
        self._context = context
        self._turn = context.instance
        # With many callers, each keeps only its share of the replicas busy, which saves calls.
        self._ways = -(-len(replicas) // context.instances)

    def apply(self, batch: Batch) -> Result:
        batch = replace(batch, data=_data(batch))
        ways = min(self._ways, len(batch))
        requests = [batch.take(rows) for rows in np.array_split(np.arange(len(batch)), ways)] if ways > 1 else [batch]
        payloads = [dumps(request.data) for request in requests]
        calls = []
        for payload in payloads:
            self._turn += 1
            calls.append(self._replicas[self._turn % len(self._replicas)].apply.remote(self._context.attempt, payload))
        result = Result()
        for request, reply in zip(requests, self._replies(calls), strict=True):
            if isinstance(reply, VoltrayError):
                raise reply
            result.add(traced(request, reply))
        if all(each.chunk is batch.chunk and joinable(result.batches[0], each) for each in result.batches):
            result.batches = result.batches and [join(result.batches)]
        return result

    def _replies(self, calls: list[Any]) -> list[Reply | VoltrayError]:
        import ray

        while True:
            try:
                return list(map(pickle.loads, ray.get(calls, timeout=_SECONDS_BETWEEN_LOOKS)))
            except ray.exceptions.GetTimeoutError:
                self._context.clock.sleep(0)
            except ray.exceptions.RayError:
                raise Rewind(f"an actor of {self._context.stage} was lost") from None
