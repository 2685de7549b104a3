"""Sums each user's payments by the minute, from Kafka to Kafka.

voltray -c kafka.yaml             # at least once
voltray -c exactly_once.yaml      # the same program, exactly once
"""

import polars as pl

from voltray import Pipeline, agg, col, sinks, sources, windows


def define(pipeline: Pipeline) -> None:
    (
        pipeline.with_name("kafka-aggregation-job")
        .consume_from_source(sources.kafka(format="json", schema={"user_id": pl.String, "amount": pl.Float64}))
        .filter(col("amount") > 0)
        .key_by("user_id")
        .window(windows.tumbling("60s", late="drop"))
        .aggregate(agg.sum("amount"))
        .terminate_with_sink(sinks.kafka(format="json", key="user_id"))
    )
