"""What is committed, and when, on real Kafka and Ray."""

import os
import signal
import time

import psutil
import pytest
from processes import actor_pid, running
from sinks_for_tests import GatedSink

from voltray import Pipeline, VoltrayError, sinks, sources
from voltray.sandbox import KafkaServer
from voltray.testing import eventually

QUICK_SESSION = {"session.timeout.ms": 3000, "heartbeat.interval.ms": 300}


def reading(kafka, topic, group, pipeline=None, **options):
    options = {"format": "text", "bootstrap_servers": kafka.address, "group_id": group} | options
    return (pipeline or Pipeline()).consume_from_source(sources.kafka(topic, **options))


def test_a_record_without_an_answer_keeps_the_commit_behind_it(kafka, group, tmp_path):
    topic, sink = kafka.create_topic(), GatedSink(folder=tmp_path)
    sink.block("B")
    kafka.send(topic, "ABC")
    pipeline = (
        reading(kafka, topic, group, max_poll_records=1).filter(lambda text: text != "C").terminate_with_sink(sink)
    )
    job = pipeline.start(stop_timeout="1s")
    eventually(lambda: job.status().total("records_in", "source") == 3 and job.status().problems())
    with pytest.raises(VoltrayError, match="gated: the gate is shut"):
        job.stop()
    assert kafka.committed(group, topic)[0] <= 1
    sink.block()
    with pipeline.start():
        eventually(lambda: kafka.committed(group, topic) == {0: 3})
    assert sink.lines()[-1] == "B"


def test_a_dead_letter_sink_that_is_down_blocks_the_commit(kafka, group, tmp_path):
    topic, kept, dead = kafka.create_topic(), sinks.memory(), GatedSink(folder=tmp_path)
    dead.block("x")
    kafka.send(topic, ["1", "x", "3"])
    pipeline = Pipeline().on_error(dead_letter=dead, handler=lambda letter: letter.value.decode())
    with reading(kafka, topic, group, pipeline).process_with(int).terminate_with_sink(kept).start() as job:
        eventually(lambda: kept.records == [1, 3] and job.status().problems())
        eventually(lambda: kafka.committed(group, topic) == {0: 1})
        dead.block()
        eventually(lambda: kafka.committed(group, topic) == {0: 3})
    assert dead.lines() == ["x"]


def test_a_second_copy_takes_partitions_while_batches_are_in_flight(kafka, group, tmp_path):
    topic, sink = kafka.create_topic(partitions=2), GatedSink(folder=tmp_path, seconds_per_record=0.005)
    for partition in range(2):
        kafka.send(topic, [f"{partition}-{number}" for number in range(1500)], partition=partition)
    pipeline = reading(kafka, topic, group).terminate_with_sink(sink)
    with pipeline.start(parallelism=1) as first:
        eventually(sink.lines)
        with pipeline.start(parallelism=1) as second:
            eventually(lambda: kafka.committed(group, topic) == {0: 1500, 1: 1500}, 120)
            first.request_stop()
    assert second.wait().records_read > 0
    assert len(sink.lines()) == len(set(sink.lines())) == 3000


def test_a_blocked_sink_costs_no_eviction_and_shows_in_the_status(kafka, group, tmp_path):
    topic, sink = kafka.create_topic(), GatedSink(folder=tmp_path, seconds_per_record=9)
    kafka.send(topic, ["slow"])
    properties = QUICK_SESSION | {"max.poll.interval.ms": 3000}
    with reading(kafka, topic, group, properties=properties).terminate_with_sink(sink).start() as job:
        assert "gated: one batch has taken" in eventually(lambda: job.status().problems())[0]
        eventually(lambda: kafka.committed(group, topic) == {0: 1})
    assert (sink.lines(), job.wait().epochs_committed, job.wait().records_read) == (["slow"], 1, 1)


def test_memory_levels_off_behind_a_slow_sink(kafka, group, tmp_path):
    topic, sink = kafka.create_topic(), GatedSink(folder=tmp_path, seconds_per_record=0.1)
    kafka.send(topic, (b"%d" % number + bytes(200_000) for number in range(5000)))
    stream = reading(kafka, topic, group, format="bytes")
    with stream.terminate_with_sink(sink).start() as job:
        eventually(sink.lines)
        actors = [psutil.Process(actor_pid(job, stage)) for stage in ("source", "gated")]
        at_first = sum(actor.memory_info().rss for actor in actors)
        peaks = []
        eventually(lambda: peaks.append(sum(actor.memory_info().rss for actor in actors)) or len(sink.lines()) > 100)
        assert job.status().total("records_in", "source") < 300
    # The budget of docs/architecture.md, for a backlog of 1,000 MB.
    assert max(peaks) - at_first < 150 * 2**20
    kafka.admin.delete_topics([topic])[topic].result()


@pytest.mark.parametrize("victim", ["source", "kafka"])
def test_every_record_arrives_when_an_actor_is_killed(kafka, group, victim):
    topic, out = kafka.create_topic(partitions=2), kafka.create_topic()
    kafka.send(topic, map(str, range(4000)))
    stream = reading(kafka, topic, group).process_with(lambda text: time.sleep(0.001) or text)
    with stream.terminate_with_sink(sinks.kafka(out)).start(parallelism=1) as job:
        kafka.read(out, at_least=100)
        os.kill(actor_pid(job, victim), signal.SIGKILL)
        eventually(lambda: sum(kafka.committed(group, topic).values()) == 4000)
    assert job.wait().restarts == 1
    assert {int(message.value()) for message in kafka.read(out)} == set(range(4000))


def write_copier(folder, kafka, topic, out, group):
    (folder / "copier.py").write_text(f"""
import time
from voltray import sinks, sources

def define(pipeline):
    options = dict(bootstrap_servers={kafka.address!r}, group_id={group!r}, properties={QUICK_SESSION})
    source = sources.kafka({topic!r}, **options)
    stream = pipeline.consume_from_source(source).process_with(lambda record: time.sleep(0.002) or record)
    stream.terminate_with_sink(sinks.kafka({out!r}))
""")
    return folder / "copier.py"


def test_a_killed_process_loses_nothing_and_sigterm_drains(kafka, group, tmp_path):
    topic, out = kafka.create_topic(), kafka.create_topic()
    kafka.send(topic, map(str, range(5000)))
    copier = write_copier(tmp_path, kafka, topic, out, group)
    with running(tmp_path, copier) as command:
        eventually(lambda: kafka.committed(group, topic).get(0), 120)
        command.signal(signal.SIGKILL)
        assert command.leaves_no_process()
    before = len(kafka.read(out))
    with running(tmp_path, copier) as command:
        kafka.read(out, at_least=before + 1, timeout=120)
        command.signal(signal.SIGTERM)
        assert (command.process.wait(60), command.leaves_no_process()) == (0, True)
    assert kafka.committed(group, topic)[0] == int(kafka.read(out)[-1].value()) + 1
    with running(tmp_path, copier):
        eventually(lambda: kafka.committed(group, topic) == {0: 5000}, 120)
    assert {int(message.value()) for message in kafka.read(out)} == set(range(5000))


@pytest.mark.parametrize("trouble", ["broker down", "topic deleted"])
def test_sigterm_in_trouble_fails_by_the_deadline_and_commits_nothing_undelivered(tmp_path, trouble):
    with KafkaServer(properties={"group.min.session.timeout.ms": 1000}) as kafka:
        topic, out = kafka.create_topic(), kafka.create_topic()
        kafka.send(topic, ["delivered"])
        with running(tmp_path, write_copier(tmp_path, kafka, topic, out, "g"), "--stop-timeout", "2s") as command:
            eventually(lambda: kafka.committed("g", topic) == {0: 1}, 120)
            if trouble == "topic deleted":
                kafka.admin.delete_topics([out])[out].result()
            kafka.send(topic, map(str, range(5000)))
            if trouble == "broker down":
                kafka.read(out, at_least=2)
                kafka.kill()
            eventually(lambda: "kafka: Kafka at" in command.stderr())
            command.signal(signal.SIGTERM)
            assert (command.process.wait(60), command.leaves_no_process()) == (1, True)
            assert "could not finish within 2 s" in command.stderr()
        delivered = len(kafka.start().read(out)) if trouble == "broker down" else 1
        assert kafka.committed("g", topic)[0] <= delivered


def test_a_message_that_times_out_is_not_committed_though_the_queue_empties(kafka, group):
    topic, kept = kafka.create_topic(), sinks.memory()
    with KafkaServer() as other:
        out = other.create_topic(partitions=3)
        sink = sinks.kafka(out, bootstrap_servers=other.address, key=str, properties={"message.timeout.ms": 300})
        stream = reading(kafka, topic, group)
        stream.terminate_with_sink(kept)
        with stream.terminate_with_sink(sink).start() as job:
            kafka.send(topic, ["first"])
            eventually(lambda: kafka.committed(group, topic) == {0: 1})
            other.process.send_signal(signal.SIGSTOP)
            kafka.send(topic, "abc")
            eventually(lambda: len(kept.records) == 4 and job.status().total("retries", "kafka") >= 3)
            assert kafka.committed(group, topic) == {0: 1}
            other.process.send_signal(signal.SIGCONT)
            eventually(lambda: kafka.committed(group, topic) == {0: 4})
        assert {message.value() for message in other.read(out)} == {b"first", b"a", b"b", b"c"}
