"""The contract of a processor: a step that runs inside the actor before it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

from voltray.core.batch import Batch, Result
from voltray.core.context import Context
from voltray.core.options import Options

OTHERWISE = "<otherwise>"
"""Where a stage that splits its stream diverts the second part."""


class Stage(ABC):
    @abstractmethod
    def apply(self, batch: Batch) -> Batch | Result:
        """Process a batch that is not empty, keeping its order.

        After an `Outage` the call is repeated, and any other `VoltrayError` stops the pipeline. After any other
        exception it is repeated on ever smaller parts, until the bad records stand alone.
        """

    def close(self) -> None:  # noqa: B027
        """Called once, last."""


class Processor(Options):
    role = "processor"

    repeatable: ClassVar[bool] = True
    """False if it has effects or changing answers, which matters when a window replays its input."""
    keeps_records: ClassVar[bool] = True
    """False if its output cannot be traced to single input records."""

    def label(self) -> str:
        """Its name in plans, logs and dead letters."""
        return self.kind()

    def check(self, context: Context) -> None:
        """Runs in the driver before Ray starts. Raise a `VoltrayError` that names what cannot be reached."""

    @abstractmethod
    def open(self, context: Context) -> Stage: ...
