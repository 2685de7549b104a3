"""Each payment with its card's totals so far. A STREAM stores no payment; the VIEW on it holds the sums.

A replay after a crash adds its payments again. count_once.py shows how to prevent that.
"""

import polars as pl

from voltray import Pipeline, emitters, sinks, sources


def define(pipeline: Pipeline) -> None:
    schema = {"card": pl.Int64, "amount": pl.Int64}
    add = emitters.voltdb_procedure("AddPayment", parameters=["card", "amount", "card"], rows_of=1)
    (
        pipeline.consume_from_source(sources.kafka(group_id="running-totals", format="json", schema=schema))
        .terminate_with_emitter(add)
        .emit("on_each_response")
        .select("card", "amount", payments="PAYMENTS", total="TOTAL")
        .terminate_with_sink(sinks.stdout())
    )
