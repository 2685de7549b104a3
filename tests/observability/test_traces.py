import socket

import pytest
from observability.watching import Observed, ancestry, attributes

from voltray import ConfigError, Pipeline, agg, sinks, sources, windows
from voltray.core.clock import Clock
from voltray.core.tracing import Sampling, sampled_parent
from voltray.observability import environment
from voltray.testing import LogSource

TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def tidy(record):
    return record


def paths_to(otlp, name):
    return [[each.name for each in ancestry(otlp.spans, span)] for span in otlp.spans if span.name == name]


def test_branches_are_siblings(otlp):
    stream = Pipeline("forks").consume_from_source(sources.collection([1])).process_with(tidy)
    stream.process_with(str).terminate_with_sink(sinks.memory())
    with Observed(stream.terminate_with_sink(sinks.blackhole())) as job:
        job.wait()
    trunk = ["process source", "decode source", "process tidy"]
    assert paths_to(otlp, "send memory") == [[*trunk, "process str", "create memory", "send memory"]]
    assert paths_to(otlp, "send blackhole") == [[*trunk, "create blackhole", "send blackhole"]]
    assert otlp.services == {"forks"}


def test_a_trace_waits_in_a_window_for_the_next_result(otlp):
    log = LogSource()
    stream = Pipeline().consume_from_source(log).window(windows.tumbling("10s", time="ts", late="drop"))
    with Observed(stream.aggregate(n=agg.count()).terminate_with_sink(sinks.memory())) as job:
        for time in (1000, 60_000):
            log.append([{"ts": time}])
            job.advance("3s")
    paths = paths_to(otlp, "send memory")
    assert len(paths) == 2
    assert all(path[0] == "process source" and len(path) == 6 for path in paths)


@pytest.mark.parametrize(
    ("sampler", "argument", "least", "most"),
    [("", "", 9, 11), ("always_on", "", 200, 200), ("traceidratio", "0.5", 55, 145), ("always_off", "", 0, 0)],
)
def test_sampling(otlp, monkeypatch, sampler, argument, least, most):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", sampler)
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", argument)
    source = sources.generate(str, tps=20, max_event_count=200, events_per_batch=1)
    with Observed(Pipeline().consume_from_source(source).terminate_with_sink(sinks.blackhole())) as job:
        job.wait()
    assert least <= len({span.trace_id for span in otlp.spans}) <= most


@pytest.mark.parametrize("exactly_once", [False, True])
def test_traceparent_is_continued_and_passed_on(otlp, kafka, group, monkeypatch, exactly_once):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_always_on")
    topic, out = kafka.create_topic(), kafka.create_topic()
    unsampled = f"00-{'1' * 32}-{SPAN}-00".encode()
    kafka.send(topic, ["sampled"], headers={"traceparent": f"00-{TRACE}-{SPAN}-01", "tracestate": "a=b"})
    kafka.send(topic, ["unsampled"], headers={"traceparent": unsampled})
    kafka.send(topic, ["garbled"], headers={"traceparent": b"\xff"})
    kafka.send(topic, ["bare"] * 600)
    source = sources.kafka(topic, bootstrap_servers=kafka.address, group_id=group, format="text", bounded=True)
    stream = Pipeline().consume_from_source(source).process_with(tidy)
    with Observed(stream.terminate_with_sink(sinks.kafka(out, exactly_once=exactly_once)), clock=Clock()) as job:
        job.wait()
    messages = kafka.read(out)
    assert [message.value() for message in messages] == [b"sampled", b"unsampled", b"garbled", *[b"bare"] * 600]
    continued, untouched, garbled, bare = (dict(message.headers()) for message in messages[:4])
    assert (untouched, garbled) == ({"traceparent": unsampled}, {"traceparent": b"\xff"})
    assert continued["tracestate"] == b"a=b"
    creators = {f"00-{each.trace_id.hex()}-{each.span_id.hex()}-01".encode(): each for each in otlp.spans}
    path = ancestry(otlp.spans, creators[continued["traceparent"]])
    assert [span.name for span in path] == [f"process {topic}", "decode source", "process tidy", f"create {out}"]
    assert (path[0].trace_id.hex(), path[0].parent_span_id.hex()) == (TRACE, SPAN)
    assert attributes(path[0])["messaging.consumer.group.name"] == group
    assert f"send {out}" in [span.name for span in otlp.spans if span.parent_span_id == path[-1].span_id]
    assert creators[bare["traceparent"]].trace_id.hex() != TRACE


@pytest.mark.parametrize(
    "value", [None, b"", f"00-{'0' * 32}-{SPAN}-01", f"00-{TRACE}-{'0' * 16}-01", f"00-{TRACE}-{SPAN}-02", "\ud800"]
)
def test_an_invalid_or_unsampled_parent_is_not_continued(value):
    assert sampled_parent([("traceparent", value)]) is None


def test_the_standard_variables(monkeypatch):
    assert environment.exporter_name("traces") is None
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://127.0.0.1:1/v1/traces")
    assert (environment.exporter_name("traces"), environment.exporter_name("metrics")) == ("otlp_proto_http", None)
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_always_off")
    assert environment.sampling() == Sampling(0, follows_parents=True)
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "10%")
    with pytest.raises(ConfigError, match="from 0 to 1"):
        environment.sampling()
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    assert environment.exporter_name("traces") is None


def test_a_collector_that_never_answers_does_not_hold_up_the_end(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "20")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        pipeline = Pipeline().consume_from_source(sources.collection([1])).terminate_with_sink(sinks.blackhole())
        with Observed(pipeline) as job:
            assert job.wait().records_written == 1
    assert "has not taken the last metrics or traces" in caplog.text
