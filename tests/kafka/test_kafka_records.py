"""What the Kafka source and sink do with records. These need no Ray."""

import json
import time
from datetime import UTC, datetime

import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import NewPartitions

from voltray import ConfigError, Pipeline, Record, VoltrayError, agg, col, sinks, sources, windows
from voltray.core.clock import Clock
from voltray.sandbox.server import free_port
from voltray.testing import Simulation, run


def source(kafka, topic, **options):
    return sources.kafka(topic, bootstrap_servers=kafka.address, **{"bounded": True} | options)


def copy(kafka, topic, build=lambda stream: stream, sink={}, **options):  # noqa: B006
    out = kafka.create_topic()
    stream = Pipeline().consume_from_source(source(kafka, topic, **options))
    run(build(stream).terminate_with_sink(sinks.kafka(out, **sink)), clock=Clock())
    return kafka.read(out)


def read(kafka, topic, **options):
    kept = sinks.memory()
    stream = Pipeline().consume_from_source(source(kafka, topic, format="text", **options))
    run(stream.terminate_with_sink(kept), clock=Clock())
    return kept.records


FOUR = [b'{"a":1}', None, b"", b"null"]


def test_a_byte_copy_keeps_tombstones_empty_values_keys_and_headers(kafka):
    topic = kafka.create_topic()
    kafka.send(topic, FOUR, key=b"k", headers=[("h", b"1"), ("h", None)])
    copied = [(message.value(), message.key(), message.headers()) for message in copy(kafka, topic)]
    assert copied == [(value, b"k", [("h", b"1"), ("h", None)]) for value in FOUR]


@pytest.mark.parametrize(
    "build",
    [
        lambda stream: stream.process_with(lambda row: {"a": row["a"] * 2}),
        lambda stream: stream.select(col("a") * 2),
        lambda stream: stream.process_batches(lambda frame: frame * 2),
    ],
    ids=["function", "expression", "batches"],
)
def test_a_tombstone_goes_round_the_stages_and_keeps_its_place(kafka, build):
    topic = kafka.create_topic()
    values = [None if number % 3 == 1 else {"a": number} for number in range(30)]
    kafka.send(topic, values, key=b"k")
    copied = copy(kafka, topic, build, format="json")
    assert [message.value() and json.loads(message.value()) for message in copied] == [
        v and {"a": v["a"] * 2} for v in values
    ]
    assert {message.key() for message in copied if message.value() is None} == {b"k"}


def test_a_tombstone_is_counted_where_no_sink_can_delete(kafka):
    topic, kept = kafka.create_topic(), sinks.memory()
    kafka.send(topic, FOUR)
    stream = Pipeline().consume_from_source(source(kafka, topic, format="text"))
    report = run(stream.terminate_with_sink(kept), clock=Clock())
    assert (kept.records, report.records_skipped) == (['{"a":1}', "", "null"], 1)


def test_a_stage_sees_the_envelope_and_may_replace_it(kafka):
    topic = kafka.create_topic(partitions=2)
    kafka.send(topic, ["v"], key="k", partition=1, timestamp=5000)

    def describe(record):
        return Record([record.value, record.key, record.timestamp, record.partition, record.id], key="new")

    (message,) = copy(
        kafka, topic, lambda stream: stream.process_with(describe), format="text", key_format="text", envelope=True
    )
    assert (json.loads(message.value()), message.key()) == (["v", "k", 5000, 1, f"{topic}/1:0"], b"new")


def test_a_column_gives_the_key(kafka):
    topic = kafka.create_topic()
    kafka.send(topic, [{"id": 7}, {}], key="old")
    copied = copy(kafka, topic, sink={"key": "id"}, format="json", schema={"id": int})
    assert [(message.key(), message.value()) for message in copied] == [(b"7", b'{"id":7}'), (None, b'{"id":null}')]


def test_old_events_are_written_with_the_time_of_writing(kafka):
    topic = kafka.create_topic(config={"retention.ms": "-1"})
    kafka.send(topic, ["old"], timestamp=int(time.time() - 365 * 86400) * 1000)
    (message,) = copy(kafka, topic)
    assert time.time() - message.timestamp()[1] / 1000 < 600


def test_several_topics_and_partitions_in_one_reader_keep_their_order(kafka):
    topics, kept = [kafka.create_topic(partitions=3) for _ in range(2)], sinks.memory()
    for topic in topics:
        for partition in range(3):
            kafka.send(topic, map(str, range(500)), partition=partition)
    run(Pipeline().consume_from_source(source(kafka, topics)).terminate_with_sink(kept), parallelism=1, clock=Clock())
    for place in {(topic, partition) for topic in topics for partition in range(3)}:
        own = [(int(each.value), each.offset) for each in kept.records if (each.topic, each.partition) == place]
        assert own == [(number, number) for number in range(500)]


@pytest.mark.parametrize("limit", ["the topic's", "the client's"])
def test_a_message_that_is_too_large_is_a_dead_letter_and_the_last_write_stays_last(kafka, limit):
    topic, dead = kafka.create_topic(), kafka.create_topic()
    out = kafka.create_topic(config={"max.message.bytes": "2000"})
    values = [b"x" * 5000 if number == 20 else b"%d" % number for number in range(30)]
    kafka.send(topic, values, key="k")
    pipeline = Pipeline().on_error(dead_letter=sinks.kafka(dead))
    sink = sinks.kafka(out, properties={"message.max.bytes": 2000} if limit == "the client's" else {})
    run(pipeline.consume_from_source(source(kafka, topic)).terminate_with_sink(sink), clock=Clock())
    written = [message.value() for message in kafka.read(out)]
    assert (set(written), written[-1]) == (set(values) - {values[20]}, b"29")
    (letter,) = kafka.read(dead)
    assert (letter.value(), letter.key(), dict(letter.headers())["voltray.id"]) == (
        values[20],
        b"k",
        f"{topic}/0:20".encode(),
    )


def test_a_bounded_run_with_a_group_goes_on_where_the_last_one_stopped(kafka, group):
    topic = kafka.create_topic()
    kafka.send(topic, "ab")
    assert read(kafka, topic, group_id=group) == ["a", "b"]
    kafka.send(topic, "c")
    assert read(kafka, topic, group_id=group) == ["c"]


def test_a_starting_offset_may_be_a_time(kafka):
    topic = kafka.create_topic(config={"retention.ms": "-1"})
    for second in (10, 20, 30):
        kafka.send(topic, [str(second)], timestamp=second * 1000)
    assert read(kafka, topic, starting_offset=datetime.fromtimestamp(15, UTC)) == ["20", "30"]


def commit(kafka, group, topic, offset):
    consumer = Consumer({"bootstrap.servers": kafka.address, "group.id": group})
    consumer.commit(offsets=[TopicPartition(topic, 0, offset)], asynchronous=False)
    consumer.close()


def test_deleted_records_stop_the_job_unless_going_on_is_asked_for(kafka, group):
    topic = kafka.create_topic()
    kafka.send(topic, map(str, range(22)))
    commit(kafka, group, topic, 5)
    for deletion in kafka.admin.delete_records([TopicPartition(topic, 0, 20)]).values():
        deletion.result()
    with pytest.raises(VoltrayError, match=f"offsets 5 to 19 of {topic}/0 were deleted"):
        read(kafka, topic, group_id=group, starting_offset="latest")
    assert read(kafka, topic, group_id=group, on_missing_offsets="earliest") == ["20", "21"]


def test_a_topic_that_is_shorter_than_the_commit_stops_the_job(kafka, group):
    topic = kafka.create_topic()
    kafka.send(topic, "ab")
    commit(kafka, group, topic, 5)
    with pytest.raises(VoltrayError, match=f"{topic}/0 ends at offset 2, so offsets 2 to 4 are gone"):
        read(kafka, topic, group_id=group)


def test_a_partition_added_to_a_running_job_is_read_from_its_beginning(kafka, group):
    topic, kept = kafka.create_topic(), sinks.memory()
    kafka.send(topic, ["before"])
    live = source(kafka, topic, group_id=group, bounded=False, starting_offset="latest", format="text")
    with Simulation(Pipeline().consume_from_source(live).terminate_with_sink(kept), clock=Clock()) as simulation:
        simulation.run_until(lambda: simulation.status().state == "running", "60s")
        kafka.admin.create_partitions([NewPartitions(topic, 2)])[topic].result()
        simulation.run_until(lambda: len(kafka.admin.list_topics(topic).topics[topic].partitions) == 2, "60s")
        kafka.send(topic, ["new"], partition=1)
        simulation.run_until(lambda: kept.records, "60s")
    assert kept.records == ["new"]


def test_windows_on_kafkas_time_close_by_the_clock_in_silence(kafka, group):
    topic, kept = kafka.create_topic(), sinks.memory()
    kafka.send(topic, "ab", timestamp=int(time.time() * 1000))
    stream = Pipeline().consume_from_source(source(kafka, topic, group_id=group, bounded=False))
    counts = stream.window(windows.tumbling("1s", grace="0s", idle_timeout="200ms", late="drop")).aggregate(
        n=agg.count()
    )
    with Simulation(counts.terminate_with_sink(kept), clock=Clock()) as simulation:
        simulation.run_until(lambda: kept.records, "60s")
    assert kept.records[0]["n"] == 2


def test_a_missing_topic_or_broker_is_named_before_anything_starts(kafka):
    kafka.create_topic("greetings-to-find")
    with pytest.raises(VoltrayError, match='no topic "greetings-to-fnd"; did you mean "greetings-to-find"'):
        read(kafka, "greetings-to-fnd")
    address = f"127.0.0.1:{free_port()}"
    nowhere = sources.kafka("t", bootstrap_servers=address, group_id="g")
    with pytest.raises(VoltrayError, match=f"Kafka at {address} is not available.*refused"):
        run(Pipeline().consume_from_source(nowhere).terminate_with_sink(sinks.blackhole()))


def test_settings_that_would_break_the_guarantee_are_refused(kafka):
    with pytest.raises(ConfigError, match=r"enable\.auto\.commit"):
        read(kafka, "t", properties={"enable.auto.commit": True})
