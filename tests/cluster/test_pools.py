import os
import pickle
import time

import polars as pl
import pytest
import ray
from hypothesis import given, settings
from hypothesis import strategies as st

from voltray import ConfigError, Pipeline, Record, SendTo, VoltrayError, sinks, sources, testing
from voltray.actors.pools import serve, traced
from voltray.core.batch import Batch, dumps
from voltray.core.chunk import Chunk
from voltray.core.context import Context
from voltray.core.processors.functions import FunctionProcessor
from voltray.engine.messages import Address
from voltray.testing import eventually


def varied(record):
    """Drops, repeats, diverts or refuses a record."""
    number = record.value
    if number % 7 == 3:
        raise ValueError(f"not {number}")
    for copy in range(number % 3):
        yield SendTo("aside", number) if number % 5 == 0 else (number, copy)


def described(result):
    made = [*((None, batch) for batch in result.batches), *result.diverted]
    outputs = [
        (to, *row) for to, each in made if len(each) for row in zip(each.rows(), each.ids(), each.keys(), strict=True)
    ]
    return outputs, [batch.ids()[row] for batch, rejections in result.rejected for row, _ in rejections]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 40), min_size=1, max_size=12), min_size=1, max_size=4))
def test_batches_gathered_in_a_pool_come_back_as_if_each_had_been_processed_in_place(partitions):
    stage = FunctionProcessor(varied).validated().open(Context())
    records = [[Record(number, f"key {number}") for number in numbers] for numbers in partitions]
    batches = [Batch(rows, Chunk(str(place), rows, 100)) for place, rows in enumerate(records)]
    replies = pickle.loads(dumps(list(serve(stage, records, may_gather=True))))
    for batch, reply in zip(batches, replies, strict=True):
        assert described(traced(batch, reply)) == described(stage.apply(batch))


def numbers(count, pipeline=None):
    return (pipeline or Pipeline()).consume_from_source(sources.generate(lambda n: {"n": n}, max_event_count=count))


def test_without_ray_a_pooled_stage_runs_in_place():
    kept = sinks.memory()
    testing.run(numbers(5).process_with(lambda row: row["n"] * 2, replicas=3, gpus=1).terminate_with_sink(kept))
    assert kept.records == [0, 2, 4, 6, 8]


@pytest.mark.parametrize(
    ("pool", "message"), [({"replicas": 0}, "greater than 0"), ({"gpus": 1.5}, "whole"), ({"gpu": 1}, '"gpus"')]
)
def test_a_pool_that_cannot_be_is_refused(pool, message):
    with pytest.raises(ConfigError, match=message):
        numbers(1).process_with(str, **pool).terminate_with_sink(sinks.memory()).pipeline.plan()


def test_replicas_share_the_work_and_keep_the_order_and_a_bad_record_keeps_its_origin():
    def work(row):
        return {"n": row["n"], "inverse": 1 / (row["n"] - 700), "worker": os.getpid()}

    kept, dead = sinks.memory(), sinks.memory()
    stream = numbers(3000, Pipeline().on_error(dead_letter=dead)).process_with(work, replicas=2)
    halves = stream.process_batches(lambda frame: frame.with_columns(other=pl.lit(os.getpid())), replicas=1)
    halves.terminate_with_sink(kept).execute()
    frame = kept.frame()
    assert frame["n"].to_list() == [n for n in range(3000) if n != 700]
    assert (frame["worker"].n_unique(), len({*frame["worker"], *frame["other"]})) == (2, 3)
    (letter,) = dead.records
    assert (letter.stage, letter.id.rpartition(":")[2]) == ("work", "700")
    assert "ZeroDivisionError" in letter.error


def test_partitions_are_gathered_and_a_killed_replica_loses_nothing(kafka, group):
    def slowly(record):
        time.sleep(0.001)
        return record.partition, int(record.value)

    topic, kept = kafka.create_topic(partitions=3), sinks.memory()
    for partition in range(3):
        kafka.send(topic, range(1500), partition=partition)
    source = sources.kafka(topic, bootstrap_servers=kafka.address, group_id=group, max_poll_records=50)
    stream = Pipeline().consume_from_source(source).process_with(slowly, replicas=1)
    with stream.terminate_with_sink(kept).start(parallelism=3, actor_timeout="1m") as job:
        eventually(lambda: kept.records)
        ray.kill(job.hosts.actors[Address("slowly", 0)])
        eventually(lambda: len(set(kept.records)) == 4500, 120)
        eventually(lambda: job.status().total("pool_requests") > job.status().total("pool_batches"))
        assert job.stop().restarts == 1
    for partition in range(3):
        assert [n for place, n in dict.fromkeys(kept.records) if place == partition] == list(range(1500))


def test_a_replica_that_cannot_open_stops_the_job_with_the_reason():
    class Broken:
        def open(self):
            raise OSError("no licence file")

        def __call__(self, row):
            return row

    with pytest.raises(VoltrayError, match=r"(?s)Broken failed.*no licence file"):
        numbers(1).process_with(Broken(), replicas=1).terminate_with_sink(sinks.memory()).execute()


def test_an_embedded_ray_refuses_at_once_the_gpus_that_it_lacks():
    with pytest.raises(ConfigError, match=r"str\[0\] needs 64 GPU on one node; free: \d GPU on 127.0.0.1"):
        numbers(1).process_with(str, gpus=64).terminate_with_sink(sinks.memory()).execute()
