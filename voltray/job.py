"""A pipeline that is running on Ray."""

from __future__ import annotations

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Self, Unpack

from voltray.core.clock import Clock
from voltray.core.context import log
from voltray.core.errors import ConfigError, VoltrayError, suggestion
from voltray.core.guarantees import cautions, guarantees
from voltray.core.plan import Plan
from voltray.core.values import seconds
from voltray.engine.messages import Message
from voltray.engine.node import TICK_SECONDS
from voltray.engine.preflight import preflight
from voltray.engine.status import ExecutionReport, Status
from voltray.engine.supervisor import Supervisor
from voltray.observability.logs import log_to_stderr
from voltray.observability.observer import ObserveOptions, Observer

_SOURCES_PER_CPU = 4


class RunOptions(ObserveOptions, total=False):
    parallelism: int | None
    """The most source actors to run; by default four for each CPU."""
    min_parallelism: int | None
    """Start with this many source actors, and follow the load between it and `parallelism`."""
    scale_interval: timedelta | str | None
    """How long the load is watched for each decision to scale; by default 10 s."""
    source_cpus: float | None
    """What each source actor holds on a cluster; by default 0.1, or 1 with `min_parallelism`."""
    placement_timeout: timedelta | str | None
    """How long an actor may wait for room on a cluster; by default 10 minutes."""
    address: str | None
    """A Ray cluster to join, or "local" to embed Ray. By default this machine's cluster, if it is in one."""
    stop_timeout: timedelta | str
    """How long a stop request may take to drain; by default 30 s."""
    actor_timeout: timedelta | str
    """How long an actor may be silent before it is replaced; by default 10 s."""


class Job:
    """Its supervisor runs on a thread of this process. Leaving a `with` block stops it."""

    def __init__(self, plan: Plan, **options: Unpack[RunOptions]) -> None:
        if unknown := options.keys() - RunOptions.__annotations__.keys():
            name = unknown.pop()
            raise ConfigError(f'there is no run option "{name}"{suggestion(name, RunOptions.__annotations__)}')
        parallelism = options.get("parallelism")
        if parallelism is not None and parallelism < 1:
            raise ConfigError(f"parallelism must be at least 1, not {parallelism}")
        try:
            actor_timeout = seconds(options.get("actor_timeout", "10s"))
            stop_timeout = seconds(options.get("stop_timeout", "30s"))
        except ValueError as error:
            raise ConfigError(str(error)) from None
        if not log.hasHandlers():
            log_to_stderr(logging.WARNING)
        from voltray.actors import runtime, shipping
        from voltray.actors.hosts import RayHosts
        from voltray.actors.steering import Scaling, Steering

        scaling = Scaling.of(options)
        self.plan = plan
        self._inbox: SimpleQueue[tuple[int, list[Message]]] = SimpleQueue()
        self._error: BaseException | None = None
        self._over = threading.Event()
        shipping.require_portable(plan)
        with ExitStack() as resources:
            observer = Observer(plan, options)
            resources.callback(observer.close)
            self.url = observer.url
            """Where the live view and the metrics are served, given a `metrics_port`."""
            # The coordinator opens first, so that joining a consumer group overlaps with Ray's start.
            coordinator, context = preflight(plan, Clock(), parallelism or os.cpu_count() or 1)
            resources.callback(coordinator.close)
            for sink, promise in guarantees(plan).items():
                log.info("%s: %s", sink, promise)
            for caution in cautions(plan):
                log.warning("%s", caution)
            runtime.connect(options.get("address"))
            self.hosts = RayHosts(
                lambda *mail: self._inbox.put(mail), actor_timeout, scaling.source_cpus, scaling.placement_timeout
            )
            resources.callback(self.hosts.close)
            parallelism = parallelism or _SOURCES_PER_CPU * self.hosts.cpus()
            self._supervisor = Supervisor(plan, coordinator, self.hosts, context, parallelism, stop_timeout)
            self._steering = Steering(plan.name, self._supervisor, self.hosts, scaling, options.get("parallelism"))
            resources.callback(self._steering.close)
            observer.watch(self._supervisor)
            threading.Thread(target=self._run, args=[resources.pop_all()], name="supervisor", daemon=True).start()

    def _run(self, resources: ExitStack) -> None:
        try:
            with resources:
                for _ in self._supervisor.run():
                    self._read_mail(TICK_SECONDS)
        except BaseException as error:
            self._error = error
        self._read_mail(0)
        self._over.set()

    def _read_mail(self, timeout: float) -> None:
        with suppress(Empty):
            for wait in [timeout, *[0] * self._inbox.qsize()]:
                attempt, messages = self._inbox.get(timeout=wait)
                for message in messages:
                    self._supervisor.handle(attempt, message)

    def status(self) -> Status:
        """Totals and conditions, about two seconds old at most."""
        return self._supervisor.status()

    def done(self) -> bool:
        return self._over.is_set()

    def rescale(self, parallelism: int, min_parallelism: int | None = None) -> None:
        """Drain, commit, and go on with at most this many source actors. With a minimum, follow the load."""
        self._steering.rescale(parallelism, min_parallelism)

    def request_stop(self) -> None:
        """Ask the pipeline to stop reading, drain and commit, without waiting for that."""
        self._supervisor.stop()

    def stop(self) -> ExecutionReport:
        self.request_stop()
        return self.wait()

    def wait(self, timeout: float | None = None) -> ExecutionReport:
        """Wait for the end.

        Raises:
            VoltrayError: the pipeline failed.
            TimeoutError: it is still running.
        """
        if not self._over.wait(timeout):
            raise TimeoutError(f"{self.plan.name} is still running")
        if isinstance(self._error, VoltrayError):
            raise self._error.with_traceback(None)
        if self._error:
            raise self._error
        return self.status().report()

    @contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        """Inside, Ctrl-C and SIGTERM ask for a stop, and a second Ctrl-C interrupts at once."""

        def on_signal(number: int, frame: object) -> None:
            log.warning("stopping; press Ctrl-C again to leave without draining")
            signal.signal(signal.SIGINT, signal.default_int_handler)
            self.request_stop()

        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                    if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:
                        undo.callback(signal.signal, number, signal.signal(number, on_signal))
            yield

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if not self.done():
            with suppress(*([VoltrayError] if kind else [])):
                self.stop()
