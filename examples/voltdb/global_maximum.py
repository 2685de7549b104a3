"""The largest payment of all: each worker offers the largest of its batch, and VoltDB keeps the winner.

Offering a value twice changes nothing, so the result is exact after any crash.
"""

import polars as pl

from voltray import Pipeline, Stream, col, emitters, sinks, sources


def local_maxima(pipeline: Pipeline, group: str) -> Stream:
    payments = pipeline.consume_from_source(sources.kafka(group_id=group, format="json", schema={"amount": pl.Int64}))
    return payments.process_batches(lambda frame: frame.select(col("amount").max()).drop_nulls())


def as_sink(pipeline: Pipeline) -> None:
    """Others read the result from the table."""
    local_maxima(pipeline, "maximum-sink").terminate_with_sink(sinks.voltdb_procedure("OfferMaximum"))


def as_emitter(pipeline: Pipeline) -> None:
    """The pipeline goes on with the maximum so far."""
    (
        local_maxima(pipeline, "maximum-emitter")
        .terminate_with_emitter(emitters.voltdb_procedure("OfferMaximum"))
        .emit("on_each_response")
        .process_with(lambda response: {"maximum": response.tables[-1][0]["AMOUNT"]})
        .terminate_with_sink(sinks.stdout())
    )
