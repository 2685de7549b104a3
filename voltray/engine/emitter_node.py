"""Runs an emitter's task and the phases after it, and passes acknowledgements through."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from voltray.core.batch import Batch
from voltray.core.chunk import DerivedChunk
from voltray.core.context import Context
from voltray.core.destinations import InputState
from voltray.core.errors import ConfigError, suggestion
from voltray.engine.attempt import Attempt
from voltray.engine.edges import Inlet
from voltray.engine.messages import Address, Delivery, Ending, Message, Piece, Progress, Send
from voltray.engine.node import TICK_SECONDS, Node, opened
from voltray.engine.outlet import Outlet


@dataclass
class _Accepted:
    sender: Address
    number: int
    holds: int = 0


class EmitterNode(Node):
    """It is also the `Output` that its task acts through."""

    def __init__(self, attempt: Attempt, address: Address, context: Context, send: Send, resources: ExitStack) -> None:
        emitter = attempt.plan.emitters[address.stage]
        self._context = context
        self._triggers = emitter.triggers
        self._replayed = emitter.replay_rule() is not None
        self._senders = attempt.senders(address)
        self._inlet = Inlet(address, self._senders, send)
        self._task = opened(emitter.open, context)
        resources.callback(self._task.close)
        self._outlet = Outlet(attempt, address, context, send, resources)
        self._identity = f"{context.run_id}/{address}/{attempt.number}"
        self._emitted = 0
        self._accepting: _Accepted | None = None
        self._after_flush: list[Callable[[], None]] = []
        self._endings: list[tuple[Ending, Callable[[], None]]] = []
        self._finished = False
        self._frontier: int | None = None

    def handle(self, message: Message) -> None:
        if isinstance(message, Progress):
            self._outlet.hear(message)
        elif isinstance(message, Delivery):
            self._inlet.waiting.append(message)

    def step(self, may_block: bool) -> float | None:
        wait = None
        if not self._finished:
            wait = self._round() if self._outlet.has_credit() else TICK_SECONDS
        self._outlet.ledger.release()
        self._inlet.report(self._outlet.frontiers, self._task.feedback())
        return wait

    def _round(self) -> float:
        now = self._context.clock.monotonic
        self._context.tracer.rest()
        if self._inlet.waiting and not self._task.behind():
            self._accept(self._inlet.waiting.popleft())
        if (deadline := self._task.deadline()) is not None and deadline <= now():
            self._call(partial(self._task.on_timer, self))
        ending: Ending | None = None
        if len(self._endings) == len(self._senders) and not self._task.behind():
            ending = "complete" if all(each == "complete" for each, _ in self._endings) else "stopped"
            self._call(partial(self._task.finish, self, ending == "complete"))
            self._finished = True
            for _, release in self._endings:
                release()
        frontier = self._task.frontier()
        self._outlet.advance(InputState(now(), (), [self._context.stage] if ending == "complete" else (), frontier))
        self._outlet.flush(ending)
        if self._replayed and frontier is not None and frontier != self._frontier:
            self._frontier = frontier
            self._outlet.pass_frontier(self._context.stage, frontier)
        while self._after_flush:
            self._outlet.ledger.after_all(self._after_flush.pop(0))
        if self._inlet.waiting:
            return 0
        deadline = self._task.deadline()
        return TICK_SECONDS if deadline is None else min(max(0, deadline - now()), TICK_SECONDS)

    def _call(self, operation: Callable[[], Any]) -> Any:
        with self._context.working():
            return self._context.retrying(operation)

    def _accept(self, delivery: Delivery) -> None:
        self._accepting = _Accepted(delivery.sender, delivery.number)
        release = self.hold()
        pieces: list[Piece] = pickle.loads(delivery.payload)
        self._context.tracer.follow(link for piece in pieces for link in piece.traces)
        for place, piece in enumerate(pieces):
            chunk = DerivedChunk(
                piece.partition, piece.data, len(piece.data), make_ids=piece.ids.copy if piece.ids else None
            )
            self._context.count("records_in", len(chunk))
            if rejections := self._call(partial(self._task.accept, Batch(piece.data, chunk, note=piece.note), self)):
                self._inlet.reject(delivery, place, rejections)
        self._accepting = None
        self._inlet.consumed(delivery)
        if delivery.ending:
            self._endings.append((delivery.ending, release))
        else:
            release()

    def hold(self) -> Callable[[], None]:
        accepted = self._accepting
        if accepted is None:
            raise ConfigError(f"{self._context.stage} called hold() outside accept()")
        accepted.holds += 1
        calls = [accepted]
        return lambda: self.when_delivered(partial(self._let_go, calls.pop())) if calls else None

    def when_delivered(self, action: Callable[[], None]) -> None:
        self._after_flush.append(action)

    def _let_go(self, accepted: _Accepted) -> None:
        accepted.holds -= 1
        if not accepted.holds:
            self._inlet.done(accepted.sender, accepted.number)

    def emit(self, trigger: str, records: Batch | list[Any] | pl.DataFrame) -> None:
        if trigger not in self._triggers:
            raise ConfigError(f'{self._context.stage} has no trigger "{trigger}"{suggestion(trigger, self._triggers)}')
        if not len(records):
            return
        self._emitted += len(records)
        self._context.count("records_out", len(records))
        self._context.tracer.resume()
        if not isinstance(records, Batch):
            records = Batch(records, DerivedChunk(self._context.stage, records, self._emitted, self._identity))
        batches = [records]
        if self._replayed and not self._outlet.phase.keeps_records:
            # A frontier may fall between any two window ends, so no untraceable output may span two.
            cuts = np.flatnonzero(np.diff(records.positions())) + 1
            batches = [records.take(rows) for rows in np.split(np.arange(len(records)), cuts)]
        for batch in batches:
            self._outlet.send(self._outlet.run(trigger, batch, self._context.delivered.get(self._context.stage)))
