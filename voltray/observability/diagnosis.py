"""Says whether a pipeline keeps up, and which stage is to blame if not."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from voltray.core.plan import SOURCE, Plan
from voltray.core.secrets import masked
from voltray.engine.messages import SUPERVISOR
from voltray.engine.status import Status
from voltray.observability.rates import Rates
from voltray.observability.stages import Stage
from voltray.observability.words import amount, duration

_HELD_BACK = 0.25
_SATURATED = 0.8
_LAG_SECONDS_THAT_MATTER = 2
_LAG_RECORDS_THAT_MATTER = 10
STALLS_UNTIL_DEAD = 10

Level = Literal["neutral", "good", "warning", "bad"]


class Verdict(NamedTuple):
    status: str
    level: Level
    cause: str
    stage: str | None = None
    """The stage to blame."""
    ready: bool = True
    alive: bool = True
    """False only where a restart could help. In an outage it would not, and could lose what a source holds."""


STARTING = Verdict("starting", "neutral", "Waiting for partitions, for actors, or for stages to open.", ready=False)


class Backlog(NamedTuple):
    records: float | None = None
    growth: float = 0.0
    """Records a second."""
    ends: bool = False
    """The input is bounded, so a backlog is no fault."""


def _has_opened(status: Status) -> bool:
    """Whether every partition is being read. Placing an actor, or loading a model, may take long and is no stall."""
    read = {name for address, meter in status.meters.items() if address.stage == SOURCE for name in meter.positions}
    return status.state != "starting" and read >= status.meters[SUPERVISOR].positions.keys()


class Doctor:
    def __init__(self, plan: Plan, stages: Mapping[str, Stage], stall_timeout: float) -> None:
        self._plan = plan
        self._stages = stages
        self._stall_timeout = stall_timeout
        self._moved: tuple[float, float] = 0, 0.0
        """How many records all stages had taken, and the last time that this grew or nothing was waiting."""

    def examine(self, status: Status, rates: Rates, backlog: Backlog) -> Verdict:
        if status.state == "failed":
            return Verdict("failed", "bad", "The pipeline has stopped with an error.", ready=False, alive=False)
        if status.state == "finished":
            return Verdict("finished", "good", "Everything that was read has been delivered.", ready=False)
        stall = self._stall(status, rates, backlog)
        if trouble := self._outage(status) or stall:
            return trouble
        if not _has_opened(status) or not rates.known():
            return STARTING
        if status.state == "draining":
            return Verdict("draining", "neutral", "Delivering what has been read.", ready=False)
        return self._pace(rates, backlog)

    def _outage(self, status: Status) -> Verdict | None:
        outages = status.conditions("outage")
        names = [name for name in dict.fromkeys([*self._stages, *outages]) if name in outages]
        if not names:
            return None
        others = f" Also waiting: {', '.join(names[1:])}." if names[1:] else ""
        cause = f"{names[0]}: {masked(outages[names[0]]).rstrip('.')}. Retrying.{others}"
        return Verdict("outage", "bad", cause, names[0], ready=False)

    def _stall(self, status: Status, rates: Rates, backlog: Backlog) -> Verdict | None:
        taken = status.total("records_in")
        waiting = (
            status.state == "running" and _has_opened(status) and (backlog.records or status.conditions("blocked_by"))
        )
        if taken != self._moved[0] or not waiting or status.conditions("outage"):
            self._moved = taken, status.seconds
        seconds, stage = max(((time, name) for name, time in status.running_for().items()), default=(0.0, SOURCE))
        cause = f"{self._title(stage)} has spent {duration(seconds)} on one batch."
        if seconds < self._stall_timeout:
            seconds, stage = status.seconds - self._moved[1], self._end_of_backpressure(rates)
            cause = f"Records are waiting, but {self._title(stage)} has taken none for {duration(seconds)}."
        if seconds < self._stall_timeout:
            return None
        alive = seconds < self._stall_timeout * STALLS_UNTIL_DEAD
        return Verdict("stalled", "bad", cause[0].upper() + cause[1:], stage, ready=False, alive=alive)

    def _end_of_backpressure(self, rates: Rates) -> str:
        """The actors that hold others back, and are not themselves held back."""
        host = SOURCE
        while host in self._plan.phases and rates.share("blocked_seconds", host, host) >= _HELD_BACK:
            host = max((rates.share("backpressure_seconds", to, host), to) for to in self._plan.destinations(host))[1]
        return host

    def _pace(self, rates: Rates, backlog: Backlog) -> Verdict:
        rate = rates.per_second("records_in", SOURCE)
        host = self._end_of_backpressure(rates)
        records = backlog.records or 0
        behind = records > max(rate * _LAG_SECONDS_THAT_MATTER, _LAG_RECORDS_THAT_MATTER)
        if not behind and host == SOURCE and rates.share("busy_seconds", None, host) < _SATURATED:
            if backlog.ends:
                return Verdict("running", "good", "No stage is at its limit.")
            return Verdict("keeping up", "good", "No stage is at its limit." if rate else "Waiting for records.")
        busy, stage = max((rates.share("busy_seconds", name, host), name) for name in self._stages)
        if host == SOURCE and busy < (reading := 1 - rates.share("busy_seconds", None, host)):
            # A source's actor that has a backlog spends in reading whatever time it spends in no stage.
            busy, stage = reading, SOURCE
        stage = stage if busy else host
        cause = f"The bottleneck is {self._title(stage)}, busy {busy:.0%} of the time."
        if backlog.ends:
            return Verdict("running", "good", cause, stage)
        if not behind:
            return Verdict("at its limit", "warning", cause, stage)
        if backlog.growth < 0:
            left = duration(records / -backlog.growth)
            return Verdict("catching up", "warning", f"{cause} The lag will be gone in about {left}.", stage)
        trend = f" The lag grows by {amount(backlog.growth)} records a second." if backlog.growth else ""
        return Verdict("falling behind", "warning", cause + trend, stage)

    def _title(self, name: str) -> str:
        return "the source" if name == SOURCE else f"the {self._stages[name].role} {name}"
