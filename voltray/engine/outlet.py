"""The sending half of a source or emitter node: its phase, its feeders, its edges and its ledger."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from voltray.core.batch import Batch, Decoded, Rejection, Result, dumps
from voltray.core.context import Context
from voltray.core.destinations import Feeder, InputState, Part
from voltray.core.errors import VoltrayError, summary
from voltray.engine.attempt import Attempt
from voltray.engine.bad_records import BadRecords
from voltray.engine.edges import Edge
from voltray.engine.ledger import Entry, Ledger
from voltray.engine.messages import Address, Ending, Piece, Progress, Send
from voltray.engine.phase import Outcome, Phase


class Outlet:
    """Work is gathered by `send` and `advance`, and leaves at `flush` as one delivery on each edge."""

    def __init__(self, attempt: Attempt, address: Address, context: Context, send: Send, resources: ExitStack) -> None:
        plan = self._plan = attempt.plan
        self.ledger = Ledger()
        self.phase = Phase(plan, context, resources)
        self.frontiers: dict[str, int] = {}
        """For each window stage downstream, its frontier, once all that we had sent when we heard it is done."""
        self.feeders: dict[str, Feeder] = {}
        self._context = context
        self._contexts: dict[str, Context] = {}
        self._edges: dict[str, list[Edge]] = {}
        for name in plan.destinations(address.stage):
            self._edges[name] = [Edge(address, target, send) for target in attempt.targets(address, name)]
            own = self._contexts[name] = context.for_stage(name)
            self.feeders[name] = own.retrying(partial(plan.destination(name).feeder, own, len(self._edges[name])))
            resources.callback(self.feeders[name].close)
        self._bad_records = BadRecords(plan, context)
        self._gathered: dict[Edge, list[Part]] = defaultdict(list)
        self._heard: dict[str, int] = {}
        self._blocked: tuple[str, float] | None = None

    def has_credit(self) -> bool:
        """Credit is checked before taking more input, so an edge can be overdrawn by one round's output."""
        waiting_for = next((name for name, edges in self._edges.items() if not all(map(Edge.has_credit, edges))), None)
        now = self._context.clock.monotonic()
        if self._blocked:
            name, since = self._blocked
            self._context.count("blocked_seconds", now - since)
            self._contexts[name].count("backpressure_seconds", now - since)
        self._blocked = None if waiting_for is None else (waiting_for, now)
        self._context.condition("blocked_by", waiting_for)
        return waiting_for is None and all(feeder.ready() for feeder in self.feeders.values())

    def run(self, trigger: str, batch: Batch, done: int | None = None) -> Outcome:
        """Run a phase. Records before position `done` feed only windows, at once; `send` takes the rest."""
        for cut in sorted({feeder.begin(batch.chunk) or 0 for feeder in self.feeders.values()} - {0}):
            if (before := batch.positions() < cut).any() and not before.all():
                self.send(self.run(trigger, batch.take(np.flatnonzero(before)), done))
                batch = batch.take(np.flatnonzero(~before))
        if done is not None:
            earlier = batch.positions() < done
            if earlier.any():
                self.send(self.phase.run(trigger, batch.take(np.flatnonzero(earlier)), True), replaying=True)
                batch = batch.take(np.flatnonzero(~earlier))
        return self.phase.run(trigger, batch, False) if len(batch) else Outcome()

    def send(self, outcome: Outcome, replaying: bool = False) -> None:
        while outcome.outputs or outcome.rejected:
            for stage, batch, rejections in outcome.rejected:
                outcome.outputs += self._bad_records.handle(stage, batch, rejections)
            outputs, outcome = outcome.outputs, Outcome()
            for name, batch in outputs:
                context, feeder = self._contexts[name], self.feeders[name]
                feed = feeder.replay if replaying and name in self._plan.emitters else feeder.feed
                with context.working(len(batch), "encode"):
                    parts, result = context.retrying(partial(feed, batch))
                self._gather(name, parts)
                outcome.add_leftovers(name, result)

    def advance(self, state: InputState) -> None:
        for name, feeder in self.feeders.items():
            self._gather(name, feeder.advance(state))

    def too_far_ahead(self) -> Collection[str]:
        # One stage decides, since two that disagreed on which partition is behind would stop them all.
        opinions = (feeder.too_far_ahead() for feeder in self.feeders.values())
        return next((opinion for opinion in opinions if opinion is not None), ())

    def _gather(self, name: str, parts: Sequence[Part]) -> None:
        for part in parts:
            self._gathered[self._edges[name][part.target]].append(part)

    def flush(self, ending: Ending | None = None, entry: Entry | None = None) -> None:
        """Send what has been gathered. An `ending` tells every emitter that this is the last."""
        if ending:
            for name in self._plan.emitters.keys() & self._edges.keys():
                for edge in self._edges[name]:
                    self._gathered.setdefault(edge, [])
        for edge, parts in self._gathered.items():
            entry = entry or self.ledger.open()
            name = edge.target.stage
            try:
                payload = dumps([self._piece(name, part.batch) for part in parts])
            except Exception as error:
                raise VoltrayError(f"a record for {name} cannot travel between actors: {summary(error)}") from None
            self._contexts[name].count("bytes_in", len(payload))
            edge.deliver(entry, parts, payload, ending)
        self._gathered.clear()

    def _piece(self, name: str, batch: Batch) -> Piece:
        emitter = self._plan.emitters.get(name)
        return Piece(
            batch.frame() if isinstance(batch.data, Decoded) else batch.data,
            batch.note,
            batch.chunk.partition,
            batch.ids() if emitter and emitter.needs_ids else None,
            batch.positions() if not emitter and self._plan.sinks[name].transactional() else None,
            self._context.tracer.links(name),
        )

    def hear(self, progress: Progress) -> None:
        name = progress.sender.stage
        target, edge = next(pair for pair in enumerate(self._edges[name]) if pair[1].target == progress.sender)
        for sent in edge.hear(progress):
            for number, place, rejections in progress.rejections:
                if number == sent.number:
                    self._refused(name, sent.parts[place], rejections)
                    self.flush(entry=sent.entry)
        if progress.feedback is not None:
            self.feeders[name].hear(target, progress.feedback)
        for stage in progress.frontiers:
            heard = [each.frontiers.get(stage) for each in self._edges[name]]
            frontier = None if None in heard else min(each for each in heard if each is not None)
            if frontier is not None and frontier != self._heard.get(stage):
                self.pass_frontier(stage, frontier)

    def pass_frontier(self, stage: str, frontier: int) -> None:
        self._heard[stage] = frontier
        self.ledger.after_all(partial(self.frontiers.__setitem__, stage, frontier))

    def _refused(self, name: str, part: Part, rejections: Sequence[Rejection]) -> None:
        outcome = Outcome()
        outcome.add_leftovers(
            name, part.refused(rejections) if part.refused else Result([], [(part.batch, rejections)])
        )
        self.send(outcome)
