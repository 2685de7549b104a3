"""Switches on what a run has asked for. With nothing asked for, it starts no thread and loads no library."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, TypedDict

from voltray.core.context import Context, log
from voltray.core.errors import ConfigError, Outage
from voltray.core.plan import SOURCE, Plan
from voltray.core.values import seconds
from voltray.engine.messages import SUPERVISOR
from voltray.engine.status import Status
from voltray.engine.supervisor import Supervisor
from voltray.observability import environment
from voltray.observability.monitor import Monitor

if TYPE_CHECKING:
    from voltray.observability.exporting import Exporters
    from voltray.observability.terminal import Display

_SECONDS_BETWEEN_LOOKS = 1.0


class ObserveOptions(TypedDict, total=False):
    metrics_port: int | None
    """Serve the live view, /metrics, /healthz and /readyz on this port; 0 takes a free one."""
    metrics_host: str | None
    """The address to serve them on; by default loopback."""
    stall_timeout: timedelta | str
    """How long a batch may take, or waiting records lie still, before that counts as a stall; by default 30 s."""
    progress: bool
    """Show a live table on standard error, or log lines if that is no terminal, and a summary at the end."""


class Observer:
    """Make it before anything slow, so that probes are answered from the start; then give it the supervisor."""

    def __init__(self, plan: Plan, options: ObserveOptions) -> None:
        try:
            self.monitor = Monitor(plan, seconds(options.get("stall_timeout", "30s")))
        except ValueError as error:
            raise ConfigError(f"stall_timeout: {error}") from None
        self.url: str | None = None
        self._supervisor: Supervisor | None = None
        self._exporters: Exporters | None = None
        self._display: Display | None = None
        self._progress = options.get("progress", False)
        self._closed = threading.Event()
        self._looking = threading.Lock()
        port, host = options.get("metrics_port"), options.get("metrics_host")
        if host and port is None:
            raise ConfigError("a metrics host needs a metrics port")
        metrics, traces = environment.exporter_name("metrics"), environment.exporter_name("traces")
        self._sampling = environment.sampling() if traces else None
        with ExitStack() as resources:
            if port is not None or metrics or traces:
                from voltray.observability.exporting import Exporters
                from voltray.observability.metrics import Producer

                self._exporters = Exporters(self.monitor, Producer(self.monitor, self._status), metrics, traces)
                resources.callback(self._exporters.close)
            if port is not None and self._exporters:
                from voltray.observability.server import Server

                server = Server(host or "127.0.0.1", port, self.monitor, self._exporters.scrape)
                resources.callback(server.stop)
                self.url = server.url
                log.info("live view and metrics at %s", self.url)
            self._resources = resources.pop_all()

    def watch(self, supervisor: Supervisor) -> None:
        """Call this before the supervisor runs."""
        supervisor.sampling = self._sampling
        self._supervisor = supervisor
        plan = self.monitor.plan
        if self._progress:
            from voltray.observability.terminal import display_for

            self._display = display_for(plan, self.url)
        if self._display or self._exporters:
            self._repeat("observer", self.look)
            if ask := plan.source.log_ends(Context(pipeline=plan.name, stage=SOURCE)):
                self._repeat("log ends", lambda: self._ask_ends(ask))

    def _status(self) -> Status | None:
        return self._supervisor.status() if self._supervisor else None

    def _repeat(self, name: str, action: Callable[[], None]) -> None:
        def loop() -> None:
            while not self._closed.wait(_SECONDS_BETWEEN_LOOKS):
                try:
                    action()
                except Exception:
                    log.exception("the %s thread has met an error; the pipeline goes on", name)

        threading.Thread(target=loop, name=name, daemon=True).start()

    def _ask_ends(self, ask: Callable[[Collection[str]], Mapping[str, int]]) -> None:
        status = self._status()
        if status and (partitions := status.meters[SUPERVISOR].positions):
            with suppress(Outage):  # The readers report it.
                self.monitor.ends = ask(partitions)

    def look(self) -> None:
        """Bring everything up to date. A thread does this every second."""
        with self._looking:
            if not self._supervisor:
                return
            reading = self.monitor.update(self._supervisor.status())
            if self._exporters:
                spans = self._supervisor.spans
                self._exporters.export(spans.popleft() for _ in range(len(spans)))
            if self._display:
                self._display.show(reading)

    def close(self) -> None:
        self._closed.set()
        # The terminal may have gone, which is one way to ask for a stop.
        with self._resources, suppress(OSError):
            if self._display or self._exporters:
                self.look()
            with self._looking:
                display, self._display = self._display, None
            if display and (status := self._status()):
                display.finish(self.monitor.reading, status.report())
