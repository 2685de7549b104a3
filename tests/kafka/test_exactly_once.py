"""A reader of committed records sees each result once, on real Kafka and Ray."""

import json
import os
import random
import signal
import threading
from collections import Counter
from contextlib import suppress

import polars as pl
import psutil
import pytest
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import OffsetSpec
from processes import actor_pid, running

from voltray import Pipeline, agg, sinks, sources, windows
from voltray.core.errors import Superseded
from voltray.testing import eventually


def written(kafka, topic):
    """How far a topic has come, uncommitted records included."""
    (answer,) = kafka.admin.list_offsets({TopicPartition(topic, 0): OffsetSpec.latest()}).values()
    return answer.result().offset


def counting(kafka, group, topic, out, seen=None):
    pipeline = Pipeline()
    stream = pipeline.consume_from_source(
        sources.kafka(topic, bootstrap_servers=kafka.address, group_id=group, format="json")
    )
    sink = sinks.kafka(out, exactly_once=True)
    stream.terminate_with_sink(seen or sinks.blackhole())
    stream.terminate_with_sink(sink)
    window = windows.tumbling("1s", time="ts", grace="0s", late="drop", idle_timeout="1h")
    return stream.window(window).aggregate(n=agg.count()).select("n").terminate_with_sink(sink)


def test_an_abort_a_timeout_and_a_zombie_leave_each_record_once(kafka, group):
    topic, out = kafka.create_topic(partitions=2), kafka.create_topic()
    sent, seen = [], sinks.memory()

    def send(second, partitions=(0, 1)):
        for partition in partitions:
            sent.append({"ts": second * 1000, "partition": partition})
            kafka.send(topic, sent[-1:], partition=partition)

    def wait_for_all():
        windows_closed = len(sent) // 2 - 1
        found = Counter(message.value() for message in kafka.read(out, at_least=len(sent) + windows_closed))
        each_once = Counter(json.dumps(each, separators=(",", ":")).encode() for each in sent)
        assert found == each_once + Counter({b'{"n":2}': windows_closed})

    with counting(kafka, group, topic, out, seen).start(actor_timeout="6s") as job:
        send(0, partitions=[0])
        kafka.read(out, at_least=1)
        # Taking over the sink's id aborts the first transaction that the other partition is in.
        Producer({"bootstrap.servers": kafka.address, "transactional.id": f"{group}-{topic}/0"}).init_transactions()
        send(0, partitions=[1])
        send(1)
        wait_for_all()
        restarts = job.status().report().restarts
        assert restarts >= 1

        # With the broker frozen, the commit of a transaction times out.
        sink = psutil.Process(actor_pid(job, "kafka"))
        sink.suspend()
        send(2)
        eventually(lambda: sent[-1] in seen.records)
        kafka.process.send_signal(signal.SIGSTOP)
        try:
            sink.resume()
            eventually(lambda: job.status().report().restarts > restarts)
        finally:
            kafka.process.send_signal(signal.SIGCONT)
        wait_for_all()

        zombie = psutil.Process(actor_pid(job, "kafka"))
        zombie.suspend()
        send(3)
        wait_for_all()
        with suppress(psutil.NoSuchProcess):
            zombie.resume()
        send(4)
        wait_for_all()
    wait_for_all()


def test_without_a_shuffle_sinks_scale_and_a_kill_repeats_nothing(kafka, group):
    topic, out = kafka.create_topic(partitions=4), kafka.create_topic()
    for partition in range(4):
        kafka.send(topic, [f"{partition}-{number}" for number in range(20_000)], partition=partition)
    source = sources.kafka(topic, bootstrap_servers=kafka.address, group_id=group, bounded=True, max_poll_records=100)
    job = (
        Pipeline()
        .consume_from_source(source)
        .terminate_with_sink(sinks.kafka(out, exactly_once=True))
        .start(parallelism=2)
    )
    eventually(lambda: written(kafka, out))
    os.kill(actor_pid(job, "kafka"), signal.SIGKILL)
    assert job.wait(180).restarts >= 1
    values = [message.value() for message in kafka.read(out)]
    assert len(values) == len(set(values)) == 80_000


def test_a_newer_copy_displaces_the_older(kafka, group):
    topic, out = kafka.create_topic(), kafka.create_topic()
    older = counting(kafka, group, topic, out).start()
    kafka.send(topic, [{"ts": 0}])
    kafka.read(out, at_least=1)
    with counting(kafka, group, topic, out).start():
        with pytest.raises(Superseded):
            older.wait(60)
        kafka.send(topic, [{"ts": 1000}])
        kafka.read(out, at_least=3)
    assert sorted(message.value() for message in kafka.read(out)) == [b'{"n":1}', b'{"ts":0}', b'{"ts":1000}']


JOB = """
from voltray import agg, sinks, sources, windows

def define(pipeline):
    source = sources.kafka({topic!r}, bootstrap_servers={address!r}, group_id={group!r}, format="json")
    window = windows.sliding("4s", "2s", time="ts", grace="1s", idle_timeout="1h", late="drop")
    sums = pipeline.consume_from_source(source).key_by("k").window(window).aggregate(n=agg.count(), total=agg.sum("v"))
    sums.terminate_with_sink(sinks.kafka({out!r}, exactly_once=True))
"""


@pytest.mark.timeout(900)
def test_a_windowed_job_survives_twenty_kills_with_no_gap_and_no_duplicate(kafka, group, tmp_path):
    chance = random.Random(4)
    topic, out = kafka.create_topic(partitions=3), kafka.create_topic()
    (tmp_path / "job.py").write_text(JOB.format(topic=topic, out=out, group=group, address=kafka.address))
    events, enough = [], threading.Event()

    def keep_sending():
        producer, values, second = Producer({"bootstrap.servers": kafka.address}), random.Random(1), 1
        while not enough.wait(0.02):
            second += 1
            producer.poll(0)
            for number in range(30):
                events.append(
                    {
                        "k": values.randrange(20),
                        "v": values.randrange(100),
                        "ts": second * 1000 - values.randrange(1000),
                    }
                )
                producer.produce(topic, json.dumps(events[-1]), partition=number % 3)
        for partition in range(3):
            producer.produce(topic, json.dumps({"k": 0, "v": 0, "ts": (second + 100) * 1000}), partition=partition)
        producer.flush()

    def await_output():
        before = written(kafka, out)
        eventually(lambda: written(kafka, out) > before + 5, 120)

    sender = threading.Thread(target=keep_sending)
    sender.start()
    try:
        for parallelism in (1, 3, 2, 1, 3):
            with running(tmp_path, "job.py", "-p", parallelism) as command:
                for kills in range(1, 4):
                    await_output()
                    processes = psutil.Process(command.process.pid).children(recursive=True)
                    chance.choice([each for each in processes if is_node_actor(each)]).kill()
                    eventually(lambda: command.stderr().count("starting again") >= kills)  # noqa: B023
                await_output()
    finally:
        enough.set()
        sender.join()

    starts = [(pl.col("ts") // 2000 - back) * 2000 for back in (0, 1)]
    windowed = pl.concat(pl.DataFrame(events).with_columns(start=start) for start in starts)
    expected = windowed.group_by("k", "start").agg(pl.len(), pl.col("v").sum())
    with running(tmp_path, "job.py", "-p", 2) as command:
        kafka.read(out, at_least=len(expected), timeout=120)
        command.signal(signal.SIGTERM)
        assert command.process.wait(60) == 0
    found = pl.DataFrame([json.loads(message.value()) for message in kafka.read(out)])
    found = found.select("k", pl.col("window_start").str.to_datetime(time_zone="UTC").dt.epoch("ms"), "n", "total")
    assert sorted(found.rows()) == sorted(expected.rows())


def is_node_actor(process):
    with suppress(psutil.NoSuchProcess, psutil.ZombieProcess):
        return "NodeActor" in "".join(process.cmdline()[:1])
    return False
