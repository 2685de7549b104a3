"""What a host needs of a source, emitter or sink node."""

from __future__ import annotations

from abc import ABC, abstractmethod

from voltray.engine.messages import Message

TICK_SECONDS = 0.1
"""How often a node that waits looks at the clock."""


class Node(ABC):
    """Every call comes from one thread."""

    @abstractmethod
    def handle(self, message: Message) -> None: ...

    @abstractmethod
    def step(self, may_block: bool) -> float | None:
        """Do one round of work. Returns the seconds until the next is due, or `None` if only a message can bring one."""
