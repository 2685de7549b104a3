"""Counts each payment exactly once, whatever crashes.

The procedure first stores the record's stable id. For a record that it has seen, that breaks the primary key, which
rolls the whole call back; the sink takes this as delivery.
"""

import polars as pl

from voltray import Pipeline, sinks, sources


def define(pipeline: Pipeline) -> None:
    schema = {"card": pl.Int64, "amount": pl.Int64}
    count = sinks.voltdb_procedure("CountOnce", parameters=["card", "id", "card", "amount"], duplicates="skip")
    (
        pipeline.consume_from_source(sources.kafka(group_id="count-once", format="json", schema=schema))
        .with_id()
        .terminate_with_sink(count)
    )
