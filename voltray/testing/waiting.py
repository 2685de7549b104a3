"""Waiting for a running pipeline without guessing how long it takes."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def eventually(condition: Callable[[], T], timeout: float = 60) -> T:
    """The first true value that `condition` gives. Raises `TimeoutError` if it gives none in time."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition was still {value!r} after {timeout:g} s")
        time.sleep(0.05)
    return value
