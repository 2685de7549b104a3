"""Changes a running job: its parallelism, by itself or on request, and the machines that it runs on."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from voltray.actors import runtime
from voltray.actors.control import Control, JobState
from voltray.actors.hosts import RayHosts
from voltray.core.context import log
from voltray.core.errors import ConfigError
from voltray.core.plan import SOURCE
from voltray.core.values import seconds
from voltray.engine.scaling import Autoscaler, Reading
from voltray.engine.supervisor import Supervisor

_SECONDS_BETWEEN_LOOKS = 0.5
_LOOKS_PER_SURVEY = 4
_SHARE_OF_A_FIXED_SOURCE = 0.1


@dataclass(frozen=True)
class Scaling:
    """The run options about resources, checked."""

    least: int | None
    interval: float
    source_cpus: float
    placement_timeout: float

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Scaling:
        least, most, cpus = options.get("min_parallelism"), options.get("parallelism"), options.get("source_cpus")
        if least is not None and not 1 <= least <= (most or least):
            raise ConfigError(f"min_parallelism must be at least 1 and no more than parallelism, not {least}")
        if cpus is not None and (cpus < 0.01 or (cpus > 1 and cpus % 1)):
            raise ConfigError(f"source_cpus must be between 0.01 and 1, or a whole number, not {cpus}")
        try:
            interval = seconds(options.get("scale_interval") or "10s")
            placement_timeout = seconds(options.get("placement_timeout") or "10m")
        except ValueError as error:
            raise ConfigError(str(error)) from None
        if interval < 2:
            raise ConfigError("scale_interval must be at least 2s, since the actors report no more often")
        # An actor is added only when the others have no time to spare, so it needs a core of its own.
        return cls(least, interval, cpus or (1 if least else _SHARE_OF_A_FIXED_SOURCE), placement_timeout)


class Steering:
    """Further source actors are started before the pipeline drains, so it runs on while Ray finds room for them."""

    def __init__(self, name: str, supervisor: Supervisor, hosts: RayHosts, scaling: Scaling, most: int | None) -> None:
        self._name = name
        self._supervisor = supervisor
        self._hosts = hosts
        self._interval = scaling.interval
        self._attempt = 0
        self._scaler = Autoscaler(supervisor.parallelism, supervisor.parallelism, scaling.interval)
        if scaling.least:
            # A cluster may grow, so there only the number of partitions sets a limit.
            most = most or (max(scaling.least, supervisor.parallelism) if runtime.embedded() else sys.maxsize)
            self._scaler = Autoscaler(scaling.least, most, scaling.interval)
            supervisor.parallelism = scaling.least
        self._closed = threading.Event()
        self._control = Control(self._describe, self.rescale)
        self._thread = threading.Thread(target=self._run, name="steering", daemon=True)
        self._thread.start()

    def rescale(self, most: int, least: int | None = None) -> None:
        """With `least`, parallelism follows the load between the two."""
        if not 1 <= (most if least is None else least) <= most:
            raise ConfigError(f"parallelism must be at least 1, and no less than its minimum, not {most}")
        scaler = Autoscaler(least or most, most, self._interval)
        scaler.wanted = max(scaler.least, min(most, self._supervisor.parallelism))
        self._scaler = scaler

    def _describe(self) -> JobState:
        attempt, scaler = self._supervisor.attempt, self._scaler
        sources, partitions = (attempt.counts[SOURCE], sum(map(len, attempt.partitions))) if attempt else (0, 0)
        return JobState(self._name, self._supervisor.state, sources, partitions, scaler.least, scaler.most)

    def _run(self) -> None:
        looks = 0
        while not self._closed.wait(_SECONDS_BETWEEN_LOOKS):
            if self._supervisor.state != "running":
                continue
            self._scale()
            looks += 1
            if looks % _LOOKS_PER_SURVEY == 0 and (reason := self._hosts.reason_to_move()):
                log.info("%s; draining, to move actors", reason)
                self._supervisor.rearrange()

    def _scale(self) -> None:
        supervisor, scaler, attempt = self._supervisor, self._scaler, self._supervisor.attempt
        assert attempt
        if attempt.number != self._attempt:
            self._attempt = attempt.number
            scaler.restart()
        if scaler.least < scaler.most and (reading := Reading.of(supervisor.status(), attempt.addresses())):
            scaler.observe(reading)
        sources = attempt.addresses(SOURCE)
        useful = 1 if attempt.in_driver(sources[0]) else min(scaler.wanted, sum(map(len, attempt.partitions)))
        ready = self._hosts.reserve(max(0, useful - len(sources)))
        if ready is None or supervisor.attempt is not attempt:
            return
        possible = min(useful, len(sources) + ready)
        parallelism = scaler.wanted if possible == useful else possible
        if parallelism != supervisor.parallelism and possible != len(sources):
            log.info("going from %d to %d source actors", len(sources), possible)
        supervisor.parallelism = parallelism

    def close(self) -> None:
        self._closed.set()
        self._control.close()
        self._thread.join()
