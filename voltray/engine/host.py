"""Runs a seat's nodes on a thread, so that the process stays free to take messages and answer pings."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from voltray.core.clock import Abandoned, Clock
from voltray.core.sources import Assignment
from voltray.engine.attempt import Attempt
from voltray.engine.messages import Address, Message
from voltray.engine.seat import Seat, Sitting

Post = Callable[[int, Address, list[Message]], None]
"""Sends an attempt's messages to an address, keeping their order."""


def drain(inbox: SimpleQueue[list[Message]], timeout: float | None) -> list[Message]:
    """Everything in the inbox, after waiting up to `timeout` for something."""
    messages: list[Message] = []
    with suppress(Empty):
        messages += inbox.get(timeout=timeout)
        while True:
            messages += inbox.get_nowait()
    return messages


class Host:
    def __init__(self, seat: Seat, post: Post) -> None:
        self.seat = seat
        self._post = post
        self._lock = threading.Lock()
        self._inboxes: dict[int, SimpleQueue[list[Message]]] = defaultdict(SimpleQueue)
        self._attempt = 0
        self._clock = Clock()
        self._thread: threading.Thread | None = None

    def receive(self, attempt: int, messages: list[Message]) -> None:
        """A neighbour may start first, so messages of a later attempt wait. Those of an earlier one are dropped."""
        with self._lock:
            if attempt >= self._attempt:
                self._inboxes[attempt].put(messages)

    def start(self, attempt: Attempt, assignment: Assignment | None) -> None:
        with self._lock:
            self._inboxes.pop(self._attempt, None)
            self._attempt = attempt.number
            inbox = self._inboxes[attempt.number]
        self._clock = Clock()
        arguments = attempt, assignment, self._clock, inbox
        self._thread = threading.Thread(target=self._work, args=arguments, name=str(self.seat.address), daemon=True)
        self._thread.start()

    def halt(self, timeout: float | None) -> bool:
        """End the current attempt. Returns whether its thread has let go in time."""
        self._clock.abandon()
        self.receive(self._attempt, [])
        if self._thread:
            self._thread.join(timeout)
        return not (self._thread and self._thread.is_alive())

    def _work(
        self, attempt: Attempt, assignment: Assignment | None, clock: Clock, inbox: SimpleQueue[list[Message]]
    ) -> None:
        outbox: dict[Address, list[Message]] = defaultdict(list)
        sitting = Sitting(self.seat, attempt, assignment, clock, lambda to, message: outbox[to].append(message))
        wait: float | None = 0
        with suppress(Abandoned):
            while not sitting.over:
                messages = drain(inbox, wait)
                clock.sleep(0)
                wait = sitting.turn(messages, may_block=True)
                for address, messages in outbox.items():
                    self._post(attempt.number, address, messages)
                outbox.clear()
        sitting.abandon()
