"""What the runtime hands a connector or processor when it opens it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

import tenacity

from voltray.core.clock import Clock
from voltray.core.errors import AccessRefused, Outage
from voltray.core.meter import Meter

T = TypeVar("T")
log = logging.getLogger("voltray")

_BACKOFF = tenacity.wait_exponential(multiplier=0.05, max=3) + tenacity.wait_random(0, 0.05)
_SECONDS_BETWEEN_WARNINGS = 30


@dataclass
class Context:
    pipeline: str = "pipeline"
    run_id: str = "run"
    """Differs between runs, and stays the same when actors restart."""
    stage: str = ""
    instance: int = 0
    instances: int = 1
    attempt: int = 1
    partitions: tuple[str, ...] = ()
    """The source partitions whose records come this way."""
    threads: int = 1
    """This actor's share of the machine's cores."""
    clock: Clock = field(default_factory=Clock)
    meter: Meter = field(default_factory=Meter)
    delivered: Mapping[str, int] = field(default_factory=dict)
    """For each window stage, its frontier at the start of this attempt: the end of the last window delivered."""
    resume: Mapping[str, int] = field(default_factory=dict)
    """For each window stage, the end of the last window that it need not rebuild, not even for a later window."""
    _succeeded: bool = False
    _warned_at: float | None = None

    def for_stage(self, stage: str) -> Context:
        return replace(self, stage=stage, _succeeded=False, _warned_at=None)

    def count(self, name: str, amount: float = 1) -> None:
        self.meter.counters[name, self.stage] += amount  # type: ignore[assignment]

    def gauge(self, name: str, value: float) -> None:
        self.meter.gauges[name, self.stage] = value

    def condition(self, name: str, text: str | None) -> None:
        """Say in the status what holds this stage up, or with `None` that nothing does."""
        if text is None:
            self.meter.conditions.pop((name, self.stage), None)
        else:
            self.meter.conditions[name, self.stage] = text

    @contextmanager
    def working(self) -> Iterator[None]:
        """Charge the time inside to this stage."""
        began = self.clock.monotonic()
        self.meter.working = self.stage, began
        try:
            yield
        finally:
            self.meter.working = None
            self.count("busy_seconds", self.clock.monotonic() - began)

    def retrying(self, operation: Callable[[], T]) -> T:
        """Call `operation` until it raises no `Outage`, with backoff. The wait is the backpressure."""
        try:
            result = operation()
        except Outage as outage:
            self.note_outage(outage)
            result = tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(Outage),
                wait=_BACKOFF,
                sleep=self.clock.sleep,
                before_sleep=lambda state: self.note_outage(state.outcome and state.outcome.exception()),
            )(operation)
        self.note_success()
        return result

    def note_outage(self, outage: BaseException | None) -> None:
        """Log an outage and show it in the status. A connector that waits one out by itself calls this."""
        if isinstance(outage, AccessRefused) and not self._succeeded and self.attempt == 1:
            raise outage
        self.count("retries")
        self.condition("outage", str(outage))
        now = self.clock.monotonic()
        if self._warned_at is None or now - self._warned_at >= _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = now
            log.warning("%s: %s; retrying", self.stage, outage)

    def note_success(self) -> None:
        self._succeeded = True
        if self._warned_at is not None:
            self._warned_at = None
            self.condition("outage", None)
            log.info("%s: recovered", self.stage)
