"""Invents a minute of bids, and prints each auction's count and best price for every 20 seconds.

voltray run examples/demo.py
"""

import random
from datetime import UTC, datetime, timedelta

from voltray import Pipeline, agg, col, sinks, sources, windows

OPENING = datetime(2026, 1, 1, 12, tzinfo=UTC)


def bid(number: int) -> dict:
    time = OPENING + timedelta(microseconds=300 * number)
    return {"auction": random.choice(["bicycle", "guitar", "telescope"]), "price": random.randrange(1000), "ts": time}


def describe(row: dict) -> str:
    return f"{row['window_end']:%H:%M:%S}  {row['auction']:<10} {row['bids']:>6,} bids, the best at {row['best']}"


def define(pipeline: Pipeline) -> None:
    (
        pipeline.consume_from_source(sources.generate(bid, max_event_count=200_000))
        .filter(col("price") >= 100)
        .key_by("auction")
        .window(windows.tumbling("20s", time="ts"))
        .aggregate(bids=agg.count(), best=agg.max("price"))
        .process_with(describe)
        .terminate_with_sink(sinks.stdout())
    )
