"""Reads some partitions, runs the first phase, and tells the supervisor what has been confirmed."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from voltray.core.batch import Batch
from voltray.core.chunk import Chunk
from voltray.core.context import Context
from voltray.core.destinations import InputState
from voltray.core.errors import Outage
from voltray.core.plan import SOURCE, walk
from voltray.core.sources import TOMBSTONES, Assignment, Reader
from voltray.engine import tombstones
from voltray.engine.attempt import Attempt
from voltray.engine.intake import Intake
from voltray.engine.messages import SUPERVISOR, Address, Confirmed, Message, Progress, Send, Span, Stop
from voltray.engine.node import TICK_SECONDS, Node, opened
from voltray.engine.outlet import Outlet
from voltray.engine.pacing import Pacer
from voltray.engine.phase import Outcome


@dataclass
class Keepsake:
    """What a host keeps between attempts for a source that cannot replay."""

    reader: Reader | None = None
    context: Context | None = None
    unconfirmed: deque[Chunk] = field(default_factory=deque)


class SourceNode(Node):
    def __init__(
        self,
        attempt: Attempt,
        address: Address,
        context: Context,
        send: Send,
        resources: ExitStack,
        assignment: Assignment,
        keepsake: Keepsake,
    ) -> None:
        plan = attempt.plan
        self._address = address
        self._context = context
        self._send = send
        self._traits = plan.source.traits()
        self._kept = keepsake
        self._reader = keepsake.reader or opened(partial(plan.source.open, assignment), context)
        if self._traits.replayable:
            resources.callback(self._reader.close)
        elif keepsake.context:
            keepsake.context.clock = context.clock
        else:
            keepsake.reader, keepsake.context = self._reader, context
        self._resend = deque(keepsake.unconfirmed)
        self._intake = Intake(context, assignment.starts)
        self._decoder = plan.source.decoder(context)
        self._outlet = Outlet(attempt, address, context, send, resources)
        ends = {end for end in walk(plan.phases[SOURCE][SOURCE]) if isinstance(end, str)}
        self._deleting = [name for name, sink in plan.sinks.items() if name in ends and sink.deletes()]
        self._windows = {name: self._outlet.feeders[name] for name in plan.replay_rules() if name in ends}
        for name, feeder in self._windows.items():
            for partition in assignment.starts:
                if (time := attempt.resumption.highest[partition].get(name)) is not None:
                    feeder.highest_times()[partition] = time
        done = attempt.resumption.done
        self._replay_until = {name: done[name] for name, start in assignment.starts.items() if start < done[name]}
        self._pacer = Pacer()
        self._paused: Collection[str] = ()
        self._stop_requested = self._reading_over = False
        self._active_at = self._report_due = context.clock.monotonic()
        self._report_interval = 0.0 if plan.transactional_sink() else TICK_SECONDS
        self._spans: list[Span] = []
        self._newly_confirmed: list[tuple[str, int]] = []
        self._reported: tuple[dict[str, int], bool] = {}, False

    def handle(self, message: Message) -> None:
        if isinstance(message, Progress):
            self._outlet.hear(message)
        elif isinstance(message, Stop):
            self._stop_requested = True

    def step(self, may_block: bool) -> float | None:
        self._outlet.ledger.release()
        self._report()
        if self._reading_over:
            return TICK_SECONDS
        if self._stop_requested and not self._resend:
            self._reading_over = True
            self._outlet.flush("stopped")
            return 0
        if not self._outlet.has_credit():
            return TICK_SECONDS
        return 0 if self._round(may_block) or may_block else TICK_SECONDS

    def _round(self, may_block: bool) -> bool:
        """Read once and send the result on. Returns whether anything happened."""
        clock = self._context.clock
        chunks = [self._resend.popleft()] if self._resend else self._read(may_block)
        state = InputState(clock.monotonic(), () if self._resend else set(self._reader.caught_up()))
        delivered = self._intake.begin(chunks)
        for chunk in chunks:
            self._process(chunk)
        ended = () if self._resend else self._reader.ended()
        self._reading_over = len(ended) == len(self._context.partitions)
        if self._traits.finite:
            state.ended = ended
        state.confirmed, self._newly_confirmed = self._newly_confirmed, []
        self._outlet.advance(state)
        entry = self._outlet.ledger.open() if chunks else None
        self._outlet.flush(("complete" if self._traits.finite else "stopped") if self._reading_over else None, entry)
        if entry:
            entry.on_release += partial(self._confirm, list(map(self._span, chunks))), delivered
            records = sum(map(len, chunks))
            entry.when_consumed(lambda: self._pacer.observe(records, clock.monotonic() - state.read_at))
            self._active_at = clock.monotonic()
        return bool(chunks) or self._reading_over

    def _read(self, may_block: bool) -> Sequence[Chunk]:
        if (ahead := set(self._outlet.too_far_ahead())) != set(self._paused):
            self._paused = ahead
            self._reader.pause(ahead)
        # Messages wait while the reader does, so it waits only briefly while replies are likely.
        quiet = self._context.clock.monotonic() - self._active_at
        timeout = min(max(quiet, 0.002), TICK_SECONDS) if may_block else 0
        try:
            chunks = self._reader.read(self._pacer.limit, timeout)
        except Outage as outage:
            self._context.note_outage(outage)
            self._context.clock.sleep(timeout)
            return []
        if chunks:
            self._context.note_success()
        if not self._traits.replayable:
            self._kept.unconfirmed.extend(chunks)
        return chunks

    def _process(self, chunk: Chunk) -> None:
        done = self._replay_until.get(chunk.partition)
        if done is not None and chunk.end >= done:
            del self._replay_until[chunk.partition]
        if not len(chunk):
            return
        with self._context.working():
            try:
                decoded = self._decoder.decode(chunk)
            except Outage:
                decoded = self._context.retrying(partial(self._decoder.decode, chunk))
        self._context.count("records_in", len(chunk))
        undecodable = Outcome()
        for batch, rejections in decoded.rejected:
            positions = batch.positions() if done is not None else None
            new = [each for each in rejections if positions is None or positions[each.row] >= done]
            undecodable.rejected += [(SOURCE, batch, new)] if new else []
        self._outlet.send(undecodable)
        graves = dict(decoded.diverted).get(TOMBSTONES)
        if graves and done is not None:
            graves = graves.take(np.flatnonzero(graves.positions() >= done))
        if graves and self._deleting:
            self._process_with_tombstones(decoded.batches, graves, done)
            return
        if graves:
            self._context.count("tombstones_skipped", len(graves))
        for batch in decoded.batches:
            self._outlet.send(self._outlet.run(SOURCE, batch, done))

    def _process_with_tombstones(self, batches: Sequence[Batch], graves: Batch, done: int | None) -> None:
        if self._outlet.phase.keeps_records and len(batches) == 1:
            outcome = self._outlet.run(SOURCE, batches[0], done)
            tombstones.put_back(outcome, graves, self._deleting)
            self._outlet.send(outcome)
            return
        for run, dead in tombstones.runs_between(batches, graves):
            self._outlet.send(
                Outcome([(sink, run) for sink in self._deleting]) if dead else self._outlet.run(SOURCE, run, done)
            )

    def _span(self, chunk: Chunk) -> Span:
        times = {name: feeder.highest_times().get(chunk.partition) for name, feeder in self._windows.items()}
        return Span(chunk.partition, chunk.end, {name: time for name, time in times.items() if time is not None})

    def _confirm(self, spans: list[Span]) -> None:
        for span in spans:
            self._reader.confirm(span.partition, span.end)
            self._newly_confirmed.append((span.partition, span.end))
            if not self._traits.replayable:
                self._kept.unconfirmed.popleft()
        self._spans += spans

    def _report(self) -> None:
        frontiers, drained = dict(self._outlet.frontiers), self._reading_over and not len(self._outlet.ledger)
        now = self._context.clock.monotonic()
        if (self._spans or (frontiers, drained) != self._reported) and (drained or now >= self._report_due):
            self._send(SUPERVISOR, Confirmed(self._address, self._spans, frontiers, drained))
            self._spans, self._reported, self._report_due = [], (frontiers, drained), now + self._report_interval
