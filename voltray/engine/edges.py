"""The two ends of the link between two nodes: credit and acknowledgements."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from voltray.core.batch import Rejection
from voltray.core.destinations import Part
from voltray.core.errors import summary, user_traceback
from voltray.engine.ledger import Entry
from voltray.engine.messages import Address, Delivery, Ending, Progress, Send

CREDIT_BYTES = 8 * 2**20
CREDIT_DELIVERIES = 4


@dataclass
class Sent:
    number: int
    entry: Entry
    parts: Sequence[Part]
    """Kept until consumed, so that a rejected row can name its source record."""
    size: int


class Edge:
    """The sender's end."""

    def __init__(self, sender: Address, target: Address, send: Send) -> None:
        self.target = target
        self.frontiers: dict[str, int] = {}
        self._sender = sender
        self._send = send
        self._count = 0
        self._unconsumed: deque[Sent] = deque()
        self._undone: deque[Entry] = deque()

    def has_credit(self) -> bool:
        return len(self._unconsumed) < CREDIT_DELIVERIES and sum(sent.size for sent in self._unconsumed) < CREDIT_BYTES

    def deliver(self, entry: Entry, parts: Sequence[Part], payload: bytes, ending: Ending | None) -> None:
        self._count += 1
        entry.unconfirmed += 1
        entry.unconsumed += 1
        self._unconsumed.append(Sent(self._count, entry, parts, len(payload)))
        self._undone.append(entry)
        self._send(self.target, Delivery(self._sender, self._count, payload, ending))

    def hear(self, progress: Progress) -> Iterator[Sent]:
        """Take in a report, and give the deliveries that it newly says are consumed."""
        self.frontiers = progress.frontiers
        while self._count - len(self._undone) < progress.done:
            self._undone.popleft().unconfirmed -= 1
        while self._unconsumed and self._unconsumed[0].number <= progress.consumed:
            self._unconsumed[0].entry.note_consumed(1)
            yield self._unconsumed.popleft()


@dataclass
class _Input:
    progress: Progress
    reported: Progress
    finished: set[int] = field(default_factory=set)


class Inlet:
    """The receiver's end of all its edges. It reports only what has changed, so idle edges are silent."""

    def __init__(self, address: Address, senders: Sequence[Address], send: Send) -> None:
        self.waiting: deque[Delivery] = deque()
        self._send = send
        self._inputs = {sender: _Input(Progress(address), Progress(address)) for sender in senders}

    def reject(self, delivery: Delivery, piece: int, rejections: Sequence[Rejection]) -> None:
        as_text = [Rejection(row, f"{summary(error)}\n{user_traceback(error)}".strip()) for row, error in rejections]
        self._inputs[delivery.sender].progress.rejections.append((delivery.number, piece, as_text))

    def consumed(self, delivery: Delivery) -> None:
        self._inputs[delivery.sender].progress.consumed = delivery.number

    def done(self, sender: Address, number: int) -> None:
        source = self._inputs[sender]
        source.finished.add(number)
        while source.progress.done + 1 in source.finished:
            source.progress.done += 1
            source.finished.remove(source.progress.done)

    def report(self, frontiers: dict[str, int] | None = None, feedback: Any = None) -> None:
        for sender, source in self._inputs.items():
            progress = replace(source.progress, frontiers=dict(frontiers or {}), feedback=feedback)
            if progress != source.reported:
                self._send(sender, progress)
                source.progress.rejections = []
                source.reported = replace(progress, rejections=[])
