"""The workloads in voltray, in its default settings."""

from __future__ import annotations

import time

import polars as pl

from benchmarks.engines import job as shared
from benchmarks.engines.job import Job
from voltray import Pipeline, Stream, agg, col, lit, processors, sinks, sources, when, windows

BIDS = {"auction": int, "bidder": int, "price": int, "channel": str, "ts": int}
_UNTUNED_SCHEMAS = {
    "tiny": {"a": int, "p": int},
    "wide": BIDS | {f"c{number}": str if number % 4 == 0 else int for number in range(195)},
    "nested": BIDS
    | {"buyer": {"name": str, "address": {"city": str, "zip": int}}, "items": [{"sku": int, "quantity": int}]},
}
_WINDOW, _SLIDE = f"{shared.WINDOW_MS}ms", f"{shared.SLIDE_MS}ms"
_BY_TS = {"time": "ts", "late": "drop"}


def _on_bids(bids: Stream, job: Job) -> Stream:
    match job.query:
        case "transform" | "files":
            return bids.select("auction", "bidder", col("price") * 2, "ts")
        case "function":
            return bids.process_with(shared.transform)
        case "filter":
            return bids.filter(col("bidder") % 100 == 0)
        case "onnx_batched":
            scoring = processors.onnx(job.model, inputs={"x": shared.FEATURES}, outputs={"y": "score"})
            return bids.process_with(scoring).select("auction", "ts", "score")
        case "tumbling":
            window = windows.tumbling(_WINDOW, **_BY_TS)
        case "sliding":
            window = windows.sliding(_WINDOW, _SLIDE, **_BY_TS)
        case "sessions":
            window = windows.session(f"{shared.SESSION_GAP_MS}ms", **_BY_TS)
        case untuned:
            return bids.with_columns(col("p" if untuned == "tiny" else "price") * 2)
    return bids.key_by("auction").window(window).aggregate(n=agg.count(), total=agg.sum("price"))


def _nexmark(events: Stream, query: str) -> Stream:
    fields = [col("bid").struct.field(name) for name in shared.NEXMARK_FIELDS[query]]
    bids = events.filter(col("event_type") == shared.BID).select(*fields, "ts")
    match query:
        case "q0":
            return bids
        case "q1":
            return bids.with_columns(col("price") * 0.908)
        case "q2":
            return bids.filter(col("auction") % 123 == 0).select("auction", "price")
        case "q5":
            counts = bids.key_by("auction").window(windows.sliding(_WINDOW, _SLIDE, **_BY_TS)).aggregate(n=agg.count())
            rank = col("n").cast(pl.Int64) * shared.Q5_SHIFT + col("auction")
            best = counts.window(windows.tumbling(_SLIDE, late="drop")).aggregate(rank=agg.max(rank))
            start = col("window_end") - pl.duration(milliseconds=shared.WINDOW_MS)
            return best.select(
                window_start=start, auction=col("rank") % shared.Q5_SHIFT, num=col("rank") // shared.Q5_SHIFT
            )
        case "q7":
            top = agg.top_k(pl.struct("auction", "bidder", "price"), 1, by="price")
            best = bids.window(windows.tumbling(_WINDOW, **_BY_TS)).aggregate(top=top)
            return best.select(
                "window_start", *(col("top").list.first().struct.field(name) for name in shared.FEATURES)
            )
        case "q11":
            return bids.key_by("bidder").window(windows.session(_WINDOW, **_BY_TS)).aggregate(n=agg.count())
        case "q12":
            # Without `time`, the window would go by the Kafka timestamp, which is when the backlog was stored.
            stamped = bids.process_batches(lambda frame: frame.with_columns(now=lit(time.time_ns() // 10**6)))
            size = f"{shared.Q12_WINDOW_MS}ms"
            window = windows.tumbling(size, time="now", grace="0s", late="drop", close_after_silence=size)
            return stamped.key_by("bidder").window(window).aggregate(n=agg.count())
        case "q13":
            side = pl.select(key=pl.int_range(shared.SIDE_INPUT_ROWS)).with_columns(value=col("key").cast(pl.String))
            joined = bids.with_columns(key=col("auction") % shared.SIDE_INPUT_ROWS).lookup(side, on="key")
            return joined.select("auction", "bidder", "price", "ts", "value")
    hour = col("ts") // 3_600_000 % 24
    other = when(hour.is_in([7, 19])).then(lit("otherTime")).otherwise(lit("nightTime"))
    kept = bids.with_columns(col("price") * 0.908).filter((col("price") > 1_000_000) & (col("price") < 50_000_000))
    return kept.with_columns(
        time_of_day=when(hour.is_between(8, 18)).then(lit("dayTime")).otherwise(other),
        c_count=col("extra").str.count_matches("c", literal=True),
    )


def pipeline_for(job: Job) -> Pipeline:
    pipeline = Pipeline(job.query)
    if job.query == "files":
        bids = pipeline.consume_from_source(sources.file(f"{job.input}/*.jsonl", format="jsonl", schema=BIDS))
        _on_bids(bids, job).terminate_with_sink(sinks.file(job.output, format="jsonl"))
        return pipeline
    if fields := shared.NEXMARK_FIELDS.get(job.query):
        schema = {"event_type": int, "ts": int, "bid": {name: str if name == "extra" else int for name in fields}}
    else:
        schema = None if job.query == "function" else _UNTUNED_SCHEMAS.get(job.query, BIDS)
    if job.query == "some-bad":
        pipeline.on_error(dead_letter=sinks.kafka(f"{job.output}-dead"))
    source = sources.kafka(job.input, bootstrap_servers=job.broker, group_id=job.output, format="json", schema=schema)
    records = pipeline.consume_from_source(source)
    results = _nexmark(records, job.query) if fields else _on_bids(records, job)
    results.terminate_with_sink(sinks.kafka(job.output, format="json", exactly_once=job.exactly_once))
    return pipeline
