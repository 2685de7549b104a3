"""The bare loop: confluent-kafka and Polars on one partition, waiting for no acknowledgement and committing nothing."""

from __future__ import annotations

import gc
from collections import deque
from itertools import repeat

import msgspec
import polars as pl
from confluent_kafka import Consumer, Message, Producer, TopicPartition

from benchmarks.engines.job import GRACE_MS, TUNED_PRODUCER, WINDOW_MS, Job, transform

BIDS = {"auction": pl.Int64, "bidder": pl.Int64, "price": pl.Int64, "channel": pl.String, "ts": pl.Int64}
_decode, _encode = msgspec.json.Decoder().decode, msgspec.json.Encoder().encode


def _frame(messages):
    return pl.read_ndjson(b"\n".join(map(Message.value, messages)), schema=BIDS)


def _texts(frame):
    return frame.to_struct().struct.json_encode().to_list()


def by_expression(messages):
    frame = _frame(messages).select("auction", "bidder", pl.col("price") * 2, "ts")
    return _texts(frame), map(Message.key, messages)


def by_function(messages):
    return map(_encode, map(transform, map(_decode, map(Message.value, messages)))), map(Message.key, messages)


def one_in_a_hundred(messages):
    kept = _frame(messages).with_row_index().filter(pl.col("bidder") % 100 == 0)
    return _texts(kept.drop("index")), [messages[row].key() for row in kept["index"]]


class Tumbling:
    """Needs no shuffle, since each auction keeps to one partition."""

    def __init__(self):
        self.open = []

    def __call__(self, messages):
        frame = _frame(messages)
        start = (pl.col("ts") // WINDOW_MS * WINDOW_MS).alias("window_start")
        partial = frame.group_by("auction", start).agg(n=pl.len().cast(pl.Int64), total=pl.col("price").sum())
        merged = pl.concat([*self.open, partial]).group_by("auction", "window_start").sum()
        closed = pl.col("window_start") + WINDOW_MS <= frame["ts"][-1] - GRACE_MS
        self.open = [merged.filter(~closed)]
        return _texts(merged.filter(closed)), repeat(None)


def main(job: Job) -> None:
    steps = {"transform": by_expression, "function": by_function, "filter": one_in_a_hundred, "tumbling": Tumbling()}
    step = steps[job.query]
    servers = {"bootstrap.servers": job.broker}
    consumer = Consumer(servers | {"group.id": "bare", "enable.auto.commit": False, "fetch.queue.backoff.ms": 2})
    consumer.assign([TopicPartition(job.input, job.worker, 0)])
    producer = Producer(
        servers | TUNED_PRODUCER | {"queue.buffering.max.messages": 0, "delivery.report.only.error": True}
    )
    gc.freeze()
    gc.set_threshold(100_000)
    while True:
        if messages := consumer.consume(20_000, 0.05):
            deque(map(producer.produce, repeat(job.output), *step(messages)), maxlen=0)
        producer.poll(0)
        while len(producer) > 200_000:
            producer.poll(0.005)


if __name__ == "__main__":
    main(Job.given())
