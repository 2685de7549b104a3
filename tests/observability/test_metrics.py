import json
import random
import socket
import subprocess
import sys

import pytest
from observability.watching import Observed, get, metric

from voltray import ConfigError, Pipeline, agg, metrics, sinks, sources, windows
from voltray.core.clock import Clock
from voltray.core.meter import Histogram
from voltray.observability.observer import Observer
from voltray.testing import LogSource, eventually


def parse(text):
    return int(text)


def numbers(log, function=parse):
    pipeline = Pipeline("numbers").on_error(dead_letter=sinks.memory())
    return pipeline.consume_from_source(log).process_with(function).terminate_with_sink(sinks.blackhole())


def test_counts_equal_what_happened():
    log = LogSource(2)
    log.append(["1", "22", "x"])
    log.append(["4444"], partition=1)
    with Observed(numbers(log)) as job:
        job.advance("2s")
        text = job.scrape()
    assert metric(text, "voltray_records_in_total", stage="source", pipeline="numbers") == 4
    assert metric(text, "voltray_received_bytes_total", stage="source") == 8
    assert metric(text, "voltray_records_out_total", stage="parse") == 3
    assert metric(text, "voltray_records_written_total", stage="blackhole") == 3
    assert metric(text, "voltray_errors_total", stage="parse") == metric(text, "voltray_dead_letters_total") == 1
    assert metric(text, "voltray_errors_total", stage="source") == metric(text, "voltray_restarts_total") == 0
    assert metric(text, "voltray_end_to_end_duration_seconds_count") == 4
    assert metric(text, "voltray_actors", stage="parse") == 2


def test_time_is_charged_once_to_the_stage_that_spent_it():
    log = LogSource()
    log.append({"ts": time} for time in [*[1000] * 100, 60_000])

    def slow(row):
        job.clock.sleep(3)
        return row

    stream = Pipeline().consume_from_source(log).window(windows.tumbling("10s", time="ts", late="drop"))
    with Observed(stream.aggregate(n=agg.count()).process_with(slow).terminate_with_sink(sinks.blackhole())) as job:
        job.advance("5s")
        log.append([{"ts": 2000}])
        job.advance("2s")
        text = job.scrape()
    assert metric(text, "voltray_busy_seconds_total", stage="slow") == pytest.approx(3)
    assert metric(text, "voltray_busy_seconds_total") == pytest.approx(3)
    assert metric(text, "voltray_records_in_total", stage="window") == 102
    assert 50 <= metric(text, "voltray_watermark_seconds") <= 55
    assert metric(text, "voltray_open_windows") == metric(text, "voltray_late_records_total") == 1


def test_users_metrics_are_summed_over_actors():
    seen = metrics.counter("orders.seen", "Orders, by parity.")
    size = metrics.histogram("orders.size", buckets=[10, 100])
    last = metrics.gauge("orders.last")

    def note(number):
        seen.add(parity=["even", "odd"][number % 2])
        size.record(number)
        size.record(float("nan"))
        last.set(number)
        return number

    assert note(7) == 7  # Outside a pipeline nothing is counted.
    log = LogSource(2)
    log.append([1, 2, 30])
    log.append([400], partition=1)
    with Observed(numbers(log, note)) as job:
        job.advance("1s")
        text = job.scrape()
    assert metric(text, "orders_seen_total", parity="even", stage="note") == 3
    assert metric(text, "orders_seen_total", parity="odd") == 1
    assert [metric(text, "orders_size_bucket", le=bound) for bound in ("10.0", "100.0", "+Inf")] == [2, 3, 4]
    assert metric(text, "orders_size_sum") == 433
    assert metric(text, "orders_last") == 430


def test_a_label_with_endless_values_is_cut_off_and_still_counted():
    seen = metrics.counter("seen")
    log = LogSource()
    log.append(range(3000))
    with Observed(numbers(log, lambda number: seen.add(id=f'"\\\n\ud800{number}') or number)) as job:
        job.advance("1s")
        text = job.scrape()
    assert metric(text, "seen_total") == 3000
    assert metric(text, "seen_total", otel_metric_overflow="true") == 3000 - metrics.MOST_SERIES


@pytest.mark.parametrize("name", ["", "two words", "9lives", "voltray.errors"])
def test_a_bad_metric_name_is_refused(name):
    with pytest.raises(ConfigError, match="name"):
        metrics.counter(name)


def test_a_quantile_lies_in_the_bucket_of_the_true_one():
    generator = random.Random(1)
    for _ in range(100):
        values = sorted(10 ** generator.uniform(-4, 2) for _ in range(101))
        parts = [Histogram(), Histogram()]
        for value in values:
            generator.choice(parts).add(value)
        merged = Histogram.merged(parts)
        estimate = merged.quantile(0.5)
        assert [estimate <= bound for bound in merged.bounds] == [values[50] <= bound for bound in merged.bounds]


def test_kafka_lag_grows_while_the_readers_stand_still(kafka, group):
    topic, out = kafka.create_topic(partitions=2), kafka.create_topic()
    kafka.send(topic, range(10))
    source = sources.kafka(topic, bootstrap_servers=kafka.address, group_id=group)
    with Observed(Pipeline().consume_from_source(source).terminate_with_sink(sinks.kafka(out)), clock=Clock()) as job:
        job.run_until(lambda: job.status().total("records_written") == 10 and job.look().now.commit_lag == 0, "60s")
        kafka.send(topic, range(25))
        eventually(lambda: metric(job.scrape(), "voltray_read_lag") == 25)
        text = job.scrape()
    assert metric(text, "voltray_commit_lag") == 25
    labels = {"messaging_system": "kafka", "messaging_destination_name": topic, "messaging_consumer_group_name": group}
    assert metric(text, "messaging_client_consumed_messages_total", **labels) == 10
    assert metric(text, "messaging_client_sent_messages_total", messaging_destination_name=out) == 10


def test_otlp_gets_the_final_totals(otlp):
    with Observed(numbers(sources.collection(["1", "2"])), {"metrics_port": None}) as job:
        job.wait()
    assert sum(point.as_int for point in otlp.metrics["voltray.records.written"].sum.data_points) == 2
    assert otlp.metrics["voltray.end_to_end.duration"].histogram.data_points[0].count == 2


def test_the_port_is_read_only_and_keeps_to_this_machine():
    with Observed(numbers(LogSource())) as job:
        assert job.url.startswith("http://127.0.0.1:")
        assert get(job.url, method="POST")[0] == 501
        assert get(job.url, headers={"Host": "localhost:1"})[0] == 200
        assert get(job.url, headers={"Host": "some.example"})[0] == 403
        assert get(f"{job.url}/../page.py")[0] == 404


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ConfigError, match="already in use"):
        Observer(numbers(LogSource()).pipeline.plan(), {"metrics_port": taken.getsockname()[1]})


def test_nothing_is_loaded_when_nothing_is_asked_for():
    script = """
import json, sys, threading
from voltray import Pipeline, sinks, sources
from voltray.observability.observer import Observer
from voltray.testing import Simulation
pipeline = Pipeline().consume_from_source(sources.collection([1])).terminate_with_sink(sinks.blackhole()).pipeline
simulation = Simulation(pipeline)
Observer(pipeline.plan(), {}).watch(simulation._supervisor)
simulation.wait()
print(json.dumps([threading.active_count(), [name for name in sys.modules if name.startswith("opentelemetry")]]))
"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", script])) == [1, []]
