"""An emitter that groups records into lists."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from pydantic import Field

from voltray.core.batch import Batch
from voltray.core.context import Context
from voltray.core.destinations import Emitter, EmitterTask, Output
from voltray.core.values import Duration, seconds


class BatchingEmitter(Emitter):
    """Emit lists of records through `on_batch`. The source is committed only once a record's list is delivered."""

    triggers = ("on_batch",)

    size: int = Field(default=1000, gt=0, kw_only=False, description="Emit a list once it has this many records.")
    max_wait: Duration = Field(
        default="1s", description="Emit a shorter one once its first record has waited this long."
    )

    def open(self, context: Context) -> EmitterTask:
        return _Batcher(self, context)


class _Batcher(EmitterTask):
    def __init__(self, options: BatchingEmitter, context: Context) -> None:
        self._size = options.size
        self._max_wait = seconds(options.max_wait)
        self._clock = context.clock
        self._waiting: list[Any] = []
        self._holds: deque[Callable[[], None]] = deque()
        self._deadline: float | None = None

    def accept(self, batch: Batch, output: Output) -> None:
        self._waiting += batch.rows()
        if len(self._waiting) >= self._size:
            self._emit(len(self._waiting) - len(self._waiting) % self._size, output)
        if self._waiting:
            self._holds.append(output.hold())
            self._deadline = self._deadline or self._clock.monotonic() + self._max_wait

    def _emit(self, count: int, output: Output) -> None:
        full, self._waiting = self._waiting[:count], self._waiting[count:]
        output.emit("on_batch", [full[start : start + self._size] for start in range(0, count, self._size)])
        self._deadline = None
        while self._holds:
            self._holds.popleft()()

    def deadline(self) -> float | None:
        return self._deadline

    def on_timer(self, output: Output) -> None:
        self._emit(len(self._waiting), output)

    def finish(self, output: Output, complete: bool) -> None:
        self.on_timer(output)
