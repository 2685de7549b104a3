"""Time, as something that a test can replace."""

from __future__ import annotations

import threading
import time


class Abandoned(BaseException):
    """Unwinds a waiting thread whose attempt is over. User code must not catch it, hence the base class."""


class Clock:
    """The real time. Timers use `monotonic`; `now` is the date."""

    def __init__(self) -> None:
        self._abandoned = threading.Event()
        self._offset = time.time() - time.monotonic()

    def monotonic(self) -> float:
        return time.monotonic()

    def now(self) -> float:
        """Seconds since 1970. Follows the system clock forwards, and keeps its own pace when that steps back."""
        elapsed = time.monotonic()
        self._offset = max(self._offset, time.time() - elapsed)
        return elapsed + self._offset

    def sleep(self, seconds: float) -> None:
        """Wait. Raises `Abandoned` at once if the work that waits is no longer wanted."""
        if self._abandoned.wait(seconds):
            raise Abandoned

    def abandon(self) -> None:
        self._abandoned.set()
