"""Hands metrics and spans to the OpenTelemetry SDK."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Iterable
from importlib.metadata import entry_points
from typing import Any

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanContext, SpanKind, TraceFlags
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from voltray.core.context import log
from voltray.core.errors import ConfigError
from voltray.core.tracing import FinishedSpan
from voltray.observability.metrics import SCOPE, Producer, messaging_attributes
from voltray.observability.monitor import Monitor

_SECONDS_TO_FLUSH = 3


class Exporters:
    """`metrics` and `traces` name the OTLP exporters to use, if any."""

    def __init__(self, monitor: Monitor, producer: Producer, metrics: str | None, traces: str | None) -> None:
        self._monitor = monitor
        self._resource = _resource(monitor.plan.name)
        self._registry = CollectorRegistry()
        self._scraping = threading.Lock()
        ProcessCollector(registry=self._registry)
        scraped = PrometheusMetricReader(scope_info_enabled=False, registry=self._registry)
        # Unlike the other readers, this one has no parameter for it.
        scraped._metric_producers = (producer,)
        readers: list[MetricReader] = [scraped]
        if metrics:
            readers.append(PeriodicExportingMetricReader(_exporter("metrics", metrics), metric_producers=[producer]))
        self._provider = MeterProvider(readers, self._resource, shutdown_on_exit=False)
        self._spans = BatchSpanProcessor(_exporter("traces", traces)) if traces else None

    def scrape(self) -> bytes:
        """In Prometheus's text format."""
        with self._scraping:
            return generate_latest(self._registry)

    def export(self, spans: Iterable[FinishedSpan]) -> None:
        for span in spans:
            if self._spans:
                self._spans.on_end(self._readable(span))

    def _readable(self, span: FinishedSpan) -> ReadableSpan:
        stage = self._monitor.stages[span.stage]
        if span.activity == "deliver":
            operation, kind = "process", SpanKind.CONSUMER
        elif span.activity == "encode":
            operation, kind = ("create" if stage.role == "sink" else "route"), SpanKind.PRODUCER
        elif stage.role == "sink":
            operation, kind = "send", SpanKind.CLIENT
        else:
            operation, kind = ("decode" if stage.role == "source" else "process"), SpanKind.INTERNAL
        messaging = {} if operation == "decode" else messaging_attributes(stage, operation)
        attributes: dict[str, Any] = {"voltray.stage": stage.name, "voltray.instance": span.instance, **messaging}
        if span.records is not None:
            attributes["messaging.batch.message_count"] = span.records
        return ReadableSpan(
            f"{operation} {messaging.get('messaging.destination.name', stage.name)}",
            _context(span.trace, span.span),
            _context(span.trace, span.parent) if span.parent else None,
            self._resource,
            attributes,
            kind=kind,
            start_time=int(span.start * 1e9),
            end_time=int(span.end * 1e9),
            instrumentation_scope=SCOPE,
        )

    def close(self) -> None:
        """Send what is left, but do not let a dead collector hold up the job's end."""
        parts: list[Any] = [self._provider, *filter(None, [self._spans])]
        threads = [threading.Thread(target=part.shutdown, name="flush telemetry", daemon=True) for part in parts]
        deadline = time.monotonic() + _SECONDS_TO_FLUSH
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        if any(thread.is_alive() for thread in threads):
            log.warning("the OTLP endpoint has not taken the last metrics or traces")


def _resource(pipeline: str) -> Resource:
    named = os.environ.get("OTEL_SERVICE_NAME") or f"{SERVICE_NAME}=" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
    return Resource.create({} if named else {SERVICE_NAME: pipeline})


def _exporter(signal: str, name: str) -> Any:
    # The exporters log each try of each request; that one has failed for good is still said.
    logging.getLogger("opentelemetry.exporter").setLevel(
        logging.DEBUG if log.isEnabledFor(logging.DEBUG) else logging.ERROR
    )
    for entry in entry_points(group=f"opentelemetry_{signal}_exporter", name=name):
        return entry.load()()
    raise ConfigError(f"to send {signal} by this protocol, install opentelemetry-exporter-{name.replace('_', '-')}")


def _context(trace: int, span: int) -> SpanContext:
    return SpanContext(trace, span, is_remote=False, trace_flags=TraceFlags(TraceFlags.SAMPLED))
