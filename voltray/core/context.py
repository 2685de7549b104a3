"""What the runtime hands a connector or processor when it opens it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import tenacity

from voltray.core.clock import Clock
from voltray.core.errors import AccessRefused, Outage
from voltray.core.meter import Histogram, Incident, Meter
from voltray.core.redaction import without_contents
from voltray.core.tracing import FinishedSpan, Tracer

T = TypeVar("T")
log = logging.getLogger("voltray")

_BACKOFF = tenacity.wait_exponential(multiplier=0.05, max=3) + tenacity.wait_random(0, 0.05)
_SECONDS_BETWEEN_WARNINGS = 30
_SECONDS_BETWEEN_INCIDENTS = 1
_MOST_INCIDENTS = 5


class _Running(threading.local):
    context: Context | None = None


running = _Running()
"""Holds the context of the stage that this thread is in, for code that is handed none."""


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
    source_durable: bool = False
    """The source goes on from an earlier run's positions, so even a first attempt can see records again."""
    source_replayable: bool = True
    """The source is a log, which repeats records only from where a reader was opened."""
    threads: int = 1
    """This actor's share of the machine's cores."""
    gpus: float = 0
    """The GPUs that this actor holds."""
    fetch: Callable[[Path], Path] = Path
    """Given the absolute path of a file on the driver, a current copy on this machine. Raises `OSError`."""
    clock: Clock = field(default_factory=Clock)
    meter: Meter = field(default_factory=Meter)
    delivered: Mapping[str, int] = field(default_factory=dict)
    """For each window stage, its frontier at the start of this attempt: the end of the last window delivered."""
    resume: Mapping[str, int] = field(default_factory=dict)
    """For each window stage, the end of the last window that it need not rebuild, not even for a later window."""
    tracer: Tracer = field(default_factory=Tracer)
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

    def observe(self, name: str, seconds: float, times: int = 1) -> None:
        """Add a duration to a histogram, as if it had been measured that many times."""
        if (histogram := self.meter.histograms.get((name, self.stage))) is None:
            histogram = self.meter.histograms[name, self.stage] = Histogram()
        histogram.add(seconds, times)

    def progress(self, done: float, size: float) -> None:
        """A reader whose input ends says how much of its share it has read, in a unit of its choice."""
        self.gauge("input_done", done)
        self.gauge("input_size", size)

    def note_bad_record(self, place: str, error: str, contents: Callable[[], Iterable[object]]) -> None:
        """Keep an error for the live view, without what it quotes of `contents`. A flood is thinned out."""
        now, incidents = self.clock.now(), self.meter.incidents
        own = [each for each in incidents if each.stage == self.stage]
        if len(own) == _MOST_INCIDENTS:
            if now - own[-1].time < _SECONDS_BETWEEN_INCIDENTS:
                return
            incidents = tuple(each for each in incidents if each is not own[0])
        self.meter.incidents = (*incidents, Incident(now, self.stage, place, without_contents(error, contents())))

    @contextmanager
    def working(self, records: int | None = None, activity: str = "process") -> Iterator[None]:
        """Charge the time inside to this stage, less what a stage nested in it takes."""
        outer, began = running.context, self.clock.monotonic()
        if outer:
            outer._charge(began)
        running.context, self.meter.working = self, (self.stage, began)
        spans = self.tracer.begin(self.stage) if self.tracer.trails else ()
        try:
            yield
        finally:
            ended = self.clock.monotonic()
            self._charge(ended)
            running.context = outer
            if outer:
                outer.meter.working = outer.stage, ended
            self.observe(f"{activity}_seconds", ended - began)
            if activity == "encode" and records:
                self.count("records_fed", records)
            if spans:
                now = self.clock.now()
                rest = self.stage, activity, self.instance, now - (ended - began), now, records
                self.tracer.finished += (FinishedSpan(trace, span, parent, *rest) for trace, span, parent in spans)

    def _charge(self, now: float) -> None:
        working, self.meter.working = self.meter.working, None
        if working:
            self.count("busy_seconds", now - working[1])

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
                before_sleep=lambda state: self.note_outage(state.outcome.exception() if state.outcome else None),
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
