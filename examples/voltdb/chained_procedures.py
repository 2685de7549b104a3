"""Two partitionings in a row: the card's partition knows its account, and the account's partition books the payment.

A booking is an upsert under the record's stable id, so the balances are exact after any crash.
"""

import polars as pl

from voltray import Pipeline, ProcedureRequest, emitters, sinks, sources


def booking(response) -> ProcedureRequest:
    payment, (owners,) = response.record, response.tables
    if not owners:
        raise LookupError(f"card {payment['card']} has no account")
    return ProcedureRequest("Book", [owners[0]["ACCOUNT"], payment["id"], payment["amount"]])


def define(pipeline: Pipeline) -> None:
    schema = {"card": pl.Int64, "amount": pl.Int64}
    (
        pipeline.on_error(dead_letter=sinks.stdout())
        .consume_from_source(sources.kafka(group_id="chained-procedures", format="json", schema=schema))
        .with_id()
        .terminate_with_emitter(emitters.voltdb_procedure("FindAccount", parameters=["card"]))
        .emit("on_each_response")
        .process_with(booking)
        .terminate_with_sink(sinks.voltdb_procedure())
    )
