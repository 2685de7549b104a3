"""Releases work in the order in which it began, once every branch has confirmed it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(slots=True)
class Entry:
    unconfirmed: int = 0
    """Deliveries made for this entry that are not done."""
    on_release: list[Callable[[], None]] = field(default_factory=list)
    unconsumed: int = 0
    _on_consumed: Callable[[], None] | None = None

    def when_consumed(self, action: Callable[[], None]) -> None:
        """Run `action` once every delivery made so far has been consumed, which may be long before it is done."""
        self._on_consumed = action
        self.note_consumed(0)

    def note_consumed(self, deliveries: int) -> None:
        self.unconsumed -= deliveries
        if self._on_consumed and not self.unconsumed:
            self._on_consumed()
            self._on_consumed = None


class Ledger:
    def __init__(self) -> None:
        self._entries: deque[Entry] = deque()

    def __len__(self) -> int:
        return len(self._entries)

    def open(self) -> Entry:
        self._entries.append(Entry())
        return self._entries[-1]

    def after_all(self, action: Callable[[], None]) -> None:
        """Run `action` once everything entered so far has been confirmed."""
        (self._entries[-1] if self._entries else self.open()).on_release.append(action)

    def release(self) -> None:
        while self._entries and not self._entries[0].unconfirmed:
            for action in self._entries.popleft().on_release:
                action()
