"""Stores the bookmarks of one attempt: through the source, or inside a sink's transactions."""

from __future__ import annotations

from collections.abc import Mapping

from voltray.core.context import Context
from voltray.core.errors import Outage
from voltray.core.sources import Bookmark, Coordinator
from voltray.engine.attempt import Attempt
from voltray.engine.bookkeeping import Books
from voltray.engine.messages import Address, Commit, Send

_SECONDS_BETWEEN_COMMITS = 1.0
_SECONDS_BETWEEN_TRANSACTIONS = 0.1


class Committer:
    def __init__(
        self, books: Books, coordinator: Coordinator, context: Context, stored: Mapping[str, Bookmark]
    ) -> None:
        self._books = books
        self._coordinator = coordinator
        self._context = context
        self._stored = dict(stored)
        self._due = context.clock.monotonic() + _SECONDS_BETWEEN_COMMITS
        self._covered_at_first = books.covered()

    def progressed(self) -> bool:
        """Whether the next attempt would start further on than this one did."""
        return self._books.covered() != self._covered_at_first

    def commit(self, hurry: bool = False) -> bool:
        """Commit what has changed, if it is time to. Returns whether everything confirmed is known to be stored."""
        now = self._context.clock.monotonic()
        if now < self._due and not (hurry and ("outage", self._context.stage) not in self._context.meter.conditions):
            return False
        self._due = now + _SECONDS_BETWEEN_COMMITS
        bookmarks = self._books.bookmarks()
        if changed := {name: each for name, each in bookmarks.items() if each != self._stored.get(name)}:
            try:
                self._coordinator.commit(changed)
            except Outage as outage:
                self._context.note_outage(outage)
                return False
            self._stored |= changed
            self._context.meter.positions |= {name: each.position for name, each in changed.items()}
            self._context.count("epochs_committed")
        self._context.note_success()
        return True


class TransactionalCommitter:
    """Keeps one transaction in flight in each node of the transactional sink."""

    def __init__(self, books: Books, coordinator: Coordinator, context: Context, attempt: Attempt, send: Send) -> None:
        self._books = books
        self._coordinator = coordinator
        self._context = context
        self._send = send
        sinks = attempt.addresses(attempt.plan.transactional_sink())
        self._partitions = {sink: attempt.partitions_at(sink) for sink in sinks}
        self._due = dict.fromkeys(sinks, 0.0)
        self._in_flight: set[Address] = set()
        self._offered = books.bookmarks()
        self._progressed = False

    def progressed(self) -> bool:
        return self._progressed

    def committed(self, sink: Address) -> None:
        self._progressed = True
        self._in_flight.remove(sink)
        self._context.meter.positions |= {name: self._offered[name].position for name in self._partitions[sink]}
        self._context.count("epochs_committed")

    def commit(self, hurry: bool = False) -> bool:
        now = self._context.clock.monotonic()
        bookmarks = self._books.bookmarks()
        for sink, partitions in self._partitions.items():
            if sink in self._in_flight or (now < self._due[sink] and not hurry):
                continue
            if changed := {name: bookmarks[name] for name in partitions if bookmarks[name] != self._offered[name]}:
                self._send(sink, Commit(self._books.covered(), self._coordinator.for_transaction(changed)))
                self._offered |= changed
                self._in_flight.add(sink)
                self._due[sink] = now + _SECONDS_BETWEEN_TRANSACTIONS
        return not self._in_flight and bookmarks == self._offered
