"""Writes what arrives, and acknowledges it."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from voltray.core.batch import Batch, Rejection, join_data, joinable
from voltray.core.context import Context
from voltray.engine.attempt import Attempt
from voltray.engine.edges import CREDIT_BYTES, Inlet
from voltray.engine.messages import SUPERVISOR, Address, Commit, Committed, Delivery, Message, Piece, Send
from voltray.engine.node import Node, opened


def _merged(batches: Sequence[Batch]) -> Iterator[tuple[range, Batch]]:
    """Neighbours joined where they can be, since a write costs a round trip however little it carries."""
    start = 0
    for stop in range(1, len(batches) + 1):
        if stop == len(batches) or not joinable(batches[start], batches[stop]):
            joined = (
                batches[start] if stop == start + 1 else Batch.of(join_data(batches[start:stop]), batches[start].note)
            )
            yield range(start, stop), joined
            start = stop


class SinkNode(Node):
    def __init__(self, attempt: Attempt, address: Address, context: Context, send: Send, resources: ExitStack) -> None:
        self._address = address
        self._context = context
        self._send = send
        self._inlet = Inlet(address, attempt.senders(address), send)
        self._writer = opened(attempt.plan.sinks[address.stage].open, context)
        resources.callback(self._writer.close)

    def handle(self, message: Message) -> None:
        if isinstance(message, Delivery):
            self._inlet.waiting.append(message)

    def step(self, may_block: bool) -> float | None:
        deliveries: list[Delivery] = []
        size = 0
        while self._inlet.waiting and size < CREDIT_BYTES:
            deliveries.append(self._inlet.waiting.popleft())
            size += len(deliveries[-1].payload)
        self._take([(each, *numbered) for each in deliveries for numbered in enumerate(pickle.loads(each.payload))])
        for delivery in deliveries:
            self._inlet.consumed(delivery)
            self._inlet.done(delivery.sender, delivery.number)
        self._inlet.report()
        return 0 if self._inlet.waiting else None

    def _take(self, pieces: list[tuple[Delivery, int, Piece]]) -> None:
        batches = [Batch.of(piece.data, piece.note) for _, _, piece in pieces]
        for members, batch in _merged(batches):
            self._context.tracer.follow(link for member in members for link in pieces[member][2].traces)
            with self._context.working(len(batch)):
                rejections = self._context.retrying(partial(self._writer.write, batch)) or ()
            self._context.count("records_in", len(batch))
            self._context.count("records_written", len(batch) - len(rejections))
            first = 0
            for member in members if rejections else ():
                after = first + len(batches[member])
                if own := [Rejection(row - first, error) for row, error in rejections if first <= row < after]:
                    self._inlet.reject(pieces[member][0], pieces[member][1], own)
                first = after


class TransactionalSinkNode(SinkNode):
    """Acknowledges batches as soon as it holds them, and writes them when the supervisor says what is covered.

    Its acknowledgement lets nothing be committed except by its own transaction, so nothing is lost with it.
    """

    def __init__(self, attempt: Attempt, address: Address, context: Context, send: Send, resources: ExitStack) -> None:
        super().__init__(attempt, address, context, send, resources)
        self._staged: list[Piece] = []
        self._commit: Commit | None = None

    def handle(self, message: Message) -> None:
        super().handle(message)
        if isinstance(message, Commit):
            self._commit = message

    def step(self, may_block: bool) -> float | None:
        if self._inlet.waiting:
            super().step(may_block)
            return 0
        if self._commit:
            batches = [batch for _, batch in _merged(self._unstage(self._commit.covered))]
            self._context.tracer.resume()
            with self._context.working(sum(map(len, batches))):
                self._writer.commit(batches, self._commit.bookmarks)
            self._context.tracer.rest()
            self._context.count("records_written", sum(map(len, batches)))
            self._commit = None
            self._send(SUPERVISOR, Committed(self._address))
        return None

    def _take(self, pieces: list[tuple[Delivery, int, Piece]]) -> None:
        self._staged += (piece for _, _, piece in pieces)
        self._context.tracer.follow(link for _, _, piece in pieces for link in piece.traces)
        self._context.count("records_in", sum(len(piece.data) for _, _, piece in pieces))

    def _unstage(self, covered: dict[str, int]) -> list[Batch]:
        staged, self._staged = self._staged, []
        ready = []
        for piece in staged:
            assert piece.positions is not None
            batch = Batch.of(piece.data, piece.note)
            due = piece.positions < covered.get(piece.partition, np.iinfo(np.int64).min)
            if due.all():
                ready.append(batch)
            elif due.any():
                ready.append(batch.take(np.flatnonzero(due)))
                rest = join_data([batch.take(np.flatnonzero(~due))])
                self._staged.append(piece._replace(data=rest, positions=piece.positions[~due]))
            else:
                self._staged.append(piece)
        return ready
