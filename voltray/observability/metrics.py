"""The supervisor's totals as OpenTelemetry metrics."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from typing import Any

from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from voltray.core.meter import Histogram, Instrument, Series
from voltray.core.plan import SOURCE
from voltray.core.secrets import masked
from voltray.engine.status import Status
from voltray.observability.monitor import Monitor
from voltray.observability.stages import Stage
from voltray.observability.words import is_date

SCOPE = InstrumentationScope("voltray", version("voltray"))
Sample = tuple[Instrument, dict[str, str], float | Histogram]

_EVERY_STAGE = ("source", "processor", "emitter", "sink")
_SENDERS = ("source", "emitter")
# A measure, its metric, and the roles that show it from the start: an alert cannot see a rise from nothing.
_COUNTERS = {
    "records_in": ("records.in", "{record}", "Records that a stage took in.", _EVERY_STAGE),
    "records_out": ("records.out", "{record}", "Records that a stage passed on.", ("processor", "emitter")),
    "records_written": ("records.written", "{record}", "Records that a destination confirmed.", ("sink",)),
    "bytes_in": ("received", "By", "Bytes read by a source, or sent to a stage's actors.", (*_SENDERS, "sink")),
    "errors": ("errors", "{record}", "Records that a stage refused.", _EVERY_STAGE),
    "dead_letters": ("dead_letters", "{record}", "Refused records that went to a sink.", _EVERY_STAGE),
    "skipped": ("skipped", "{record}", "Refused records that were let go.", _EVERY_STAGE),
    "late_records": ("late_records", "{record}", "Records whose window had closed.", ("emitter",)),
    "retries": ("retries", "{retry}", "Operations repeated because of an outage.", _EVERY_STAGE),
    "busy_seconds": ("busy", "s", "Time spent working, over all actors.", _EVERY_STAGE),
    "blocked_seconds": ("blocked", "s", "Time spent waiting for a later stage, over all actors.", _SENDERS),
    "backpressure_seconds": ("backpressure", "s", "Time that earlier stages waited for this.", ("emitter", "sink")),
}
_OF_THE_PIPELINE = {
    "restarts": Instrument("counter", "voltray.restarts", "Times that the actors were started again.", "{restart}"),
    "epochs_committed": Instrument("counter", "voltray.commits", "Rounds of commits.", "{commit}"),
}
_HISTOGRAMS = {
    "end_to_end_seconds": ("voltray.end_to_end.duration", "From a record's read until every branch confirmed it."),
    "process_seconds": ("voltray.batch.duration", "How long a stage took over a batch."),
    "encode_seconds": ("voltray.encode.duration", "How long a batch took to prepare for an emitter or sink."),
    "voltdb_seconds": ("voltray.voltdb.duration", "The round trip of a VoltDB call."),
    "model_seconds": ("voltray.model.duration", "How long a model took over a batch."),
}
_GAUGES: dict[str, tuple[str, str, Callable[[list[float]], float]]] = {
    "watermark": ("s", "The event time up to which windows have closed, since 1970.", min),
    "open_windows": ("{window}", "Windows that have records and no result yet.", sum),
    "input_done": ("", "How much of a bounded input has been read.", sum),
    "input_size": ("", "The size of a bounded input, in the same unit.", sum),
}
_READ_LAG = Instrument("gauge", "voltray.read_lag", "Records that are yet to be read.", "{record}")
_COMMIT_LAG = Instrument("gauge", "voltray.commit_lag", "Records that a new run would read.", "{record}")
_READY = Instrument("gauge", "voltray.ready", "1 while the pipeline runs with no outage or stall.")
_STALLED = Instrument("gauge", "voltray.stalled", "1 for the stage at which the pipeline has stalled.")
_OUTAGE = Instrument("gauge", "voltray.outage", "1 for a stage that waits for an outside system.")
_BOTTLENECK = Instrument("gauge", "voltray.bottleneck", "1 for the stage that limits the pipeline.")
_ACTORS = Instrument("gauge", "voltray.actors", "Actors that run a stage.", "{actor}")
_CONSUMED = Instrument("counter", "messaging.client.consumed.messages", "Messages delivered to us.", "{message}")
_SENT = Instrument("counter", "messaging.client.sent.messages", "Messages sent to the broker.", "{message}")
_SEND_DURATION = Instrument("histogram", "messaging.client.operation.duration", "Sending a batch.", "s")
_PROCESS_DURATION = Instrument("histogram", "messaging.process.duration", "Processing a batch.", "s")


def messaging_attributes(stage: Stage, operation: str) -> dict[str, str]:
    """As OpenTelemetry's conventions name them; none for a stage that talks to no broker."""
    if stage.kind not in ("kafka", "mqtt"):
        return {}
    attributes = {
        "messaging.system": stage.kind,
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": stage.topic,
        "messaging.consumer.group.name": getattr(stage.options, "group_id", None),
    }
    return {name: masked(value) for name, value in attributes.items() if value}


class Producer(export.MetricProducer):
    """The totals are already sums over the cluster, so they go to the SDK's readers as they are."""

    def __init__(self, monitor: Monitor, status: Callable[[], Status | None]) -> None:
        self._monitor = monitor
        self._status = status
        self._began = time.time_ns()

    def produce(self, timeout_millis: float = 10_000) -> Iterable[export.ScopeMetrics]:
        samples: list[Sample] = [(_READY, {}, int(self._monitor.reading.verdict.ready))]
        if status := self._status():
            samples += [*self._counters(status), *self._gauges(status), *self._histograms(status)]
            samples += [*self._messaging(status), *_users(status)]
        points: dict[Instrument, list[Any]] = defaultdict(list)
        times = self._began, time.time_ns()
        for instrument, labels, value in samples:
            points[instrument].append(_point({"pipeline": self._monitor.plan.name, **labels}, times, value))
        return [export.ScopeMetrics(SCOPE, [_metric(*pair) for pair in points.items()], "")]

    def _labels(self, name: str) -> dict[str, str]:
        stage = self._monitor.stages.get(name)
        return {"stage": name, "role": stage.role if stage else "supervisor"}

    def _counters(self, status: Status) -> Iterator[Sample]:
        for measure, instrument in _OF_THE_PIPELINE.items():
            yield instrument, {}, status.total(measure)
        stages = self._monitor.stages.values()
        zeros = {
            (measure, each.name): 0 for measure, row in _COUNTERS.items() for each in stages if each.role in row[3]
        }
        taken = {("records_in", each.name): status.total(each.intake, each.name) for each in stages}
        for (measure, stage), value in {**zeros, **status.counters, **taken}.items():
            if measure not in (*_OF_THE_PIPELINE, "records_fed"):
                name, unit, description, _ = _COUNTERS.get(measure, (measure, "", "", ()))
                yield Instrument("counter", f"voltray.{name}", description, unit), self._labels(stage), value

    def _gauges(self, status: Status) -> Iterator[Sample]:
        for instrument, lag in zip((_READ_LAG, _COMMIT_LAG), self._monitor.lags(status), strict=True):
            if lag is not None:
                yield instrument, {}, lag
        for measure, stage in {key for meter in status.meters.values() for key in meter.gauges}:
            unit, description, combine = _GAUGES.get(measure, ("", "", sum))
            value = combine(status.gauges(measure, stage))
            if measure != "read_lag" and (measure != "watermark" or is_date(value)):
                yield Instrument("gauge", f"voltray.{measure}", description, unit), self._labels(stage), value
        verdict, outages = self._monitor.reading.verdict, status.conditions("outage")
        for name in dict.fromkeys([*self._monitor.stages, "commit"]):
            yield _OUTAGE, self._labels(name), int(name in outages)
        for name, each in self._monitor.stages.items():
            labels, blamed = self._labels(name), verdict.stage == name
            yield _STALLED, labels, int(blamed and verdict.status == "stalled")
            yield _BOTTLENECK, labels, int(blamed)
            yield _ACTORS, labels, sum(address.stage == each.host for address in status.meters)

    def _histograms(self, status: Status) -> Iterator[Sample]:
        for measure, stage in {key for meter in status.all_meters for key in meter.histograms}:
            name, description = _HISTOGRAMS.get(measure, (f"voltray.{measure.removesuffix('_seconds')}.duration", ""))
            yield Instrument("histogram", name, description, "s"), self._labels(stage), status.histogram(measure, stage)

    def _messaging(self, status: Status) -> Iterator[Sample]:
        source = self._monitor.stages[SOURCE]
        for name, stage in self._monitor.stages.items():
            labels, durations = self._labels(name), status.histogram("process_seconds", name)
            if stage.role == "source" and (attributes := messaging_attributes(stage, "receive")):
                yield _CONSUMED, labels | attributes, status.total("records_in", name)
            elif stage.role == "sink" and (attributes := messaging_attributes(stage, "send")):
                yield _SENT, labels | attributes, status.total("records_in", name)
                yield _SEND_DURATION, labels | attributes, durations
            elif stage.role == "processor" and (attributes := messaging_attributes(source, "process")):
                yield _PROCESS_DURATION, labels | attributes, durations


def _users(status: Status) -> Iterator[Sample]:
    living = {meter.identity for meter in status.meters.values()}
    parts: dict[Series, list[Any]] = defaultdict(list)
    for meter in status.all_meters:
        for series, value in meter.custom.items():
            if series[0].kind != "gauge" or meter.identity in living:
                parts[series].append(value)
    for (instrument, stage, labels), values in parts.items():
        total = Histogram.merged(values) if instrument.kind == "histogram" else sum(values)
        # A label may come from a record, and one that cannot be encoded would fail the whole scrape.
        texts = {name: text.encode(errors="backslashreplace").decode() for name, text in labels}
        yield instrument, {"stage": stage, **texts}, total


def _point(labels: dict[str, str], times: tuple[int, int], value: float | Histogram) -> Any:
    if not isinstance(value, Histogram):
        return export.NumberDataPoint(labels, *times, value)
    return export.HistogramDataPoint(
        labels, *times, sum(value.counts), value.total, value.counts, value.bounds, None, None
    )


def _metric(instrument: Instrument, points: list[Any]) -> export.Metric:
    cumulative = export.AggregationTemporality.CUMULATIVE
    data: export.DataT = export.Gauge(points)
    if instrument.kind != "gauge":
        data = (
            export.Sum(points, cumulative, True)
            if instrument.kind == "counter"
            else export.Histogram(points, cumulative)
        )
    return export.Metric(instrument.name, instrument.description, instrument.unit, data)
