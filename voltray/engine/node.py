"""What a host needs of a source, emitter or sink node."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from voltray.core.context import Context
from voltray.engine.messages import Message

T = TypeVar("T")
TICK_SECONDS = 0.1
"""How often a node that waits looks at the clock."""


class Node(ABC):
    """Every call comes from one thread."""

    @abstractmethod
    def handle(self, message: Message) -> None: ...

    @abstractmethod
    def step(self, may_block: bool) -> float | None:
        """Do one round of work. Returns the seconds until the next, or `None` if only a message can bring one."""


def opened(open_connector: Callable[[Context], T], context: Context) -> T:
    """Open a connector, waiting out outages. That is not yet its first success, since many connect only when used."""
    return context.for_stage(context.stage).retrying(lambda: open_connector(context))
