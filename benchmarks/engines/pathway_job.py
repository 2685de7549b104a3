"""The workloads in Pathway, with persistence off.

Its fixed windows are a plain group-by, which is its fastest form. They revise earlier output instead of closing.
"""

from __future__ import annotations

import time

import pathway as pw

from benchmarks.engines import job as shared
from benchmarks.engines.job import Job

this, reducers = pw.this, pw.reducers
# Without a bound it reads far ahead of its output, and that work would go uncounted in a run that is cut short.
_TUNED_READING = {"autocommit_duration_ms": 250, "max_backlog_size": 200_000}


class Bid(pw.Schema):
    auction: int
    bidder: int
    price: int
    channel: str
    ts: int


def _start(step):
    return this.ts // step * step


def _sliding(table, *keys, **sums):
    """Sums by slice first, so that only slices are copied into the windows that they overlap."""
    slices = table.with_columns(part=_start(shared.SLIDE_MS)).groupby(*keys, this.part)
    slices = slices.reduce(*keys, this.part, n=reducers.count(), **sums)
    starts = pw.make_tuple(*(this.part - back for back in range(0, shared.WINDOW_MS, shared.SLIDE_MS)))
    windows = slices.with_columns(window_start=starts).flatten(this.window_start).groupby(*keys, this.window_start)
    return windows.reduce(*keys, this.window_start, **{name: reducers.sum(this[name]) for name in ["n", *sums]})


def _sessions(table, key, gap, **sums):
    windows = table.windowby(table.ts, window=pw.temporal.session(max_gap=gap), instance=table[key])
    return windows.reduce(**{key: this._pw_instance}, window_start=this._pw_window_start, n=reducers.count(), **sums)


def _on_bids(bids, job):
    total, model = reducers.sum(this.price), job.model

    @pw.udf(deterministic=True)
    def doubled(price: int) -> int:
        return price * 2

    @pw.udf(deterministic=True)
    def score_one(auction: int, bidder: int, price: int) -> float:
        return shared.scores(model, [[auction, bidder, price]])[0]

    @pw.udf(deterministic=True, max_batch_size=1024)
    def score_many(auction: list[int], bidder: list[int], price: list[int]) -> list[float]:
        return shared.scores(model, list(map(list, zip(auction, bidder, price, strict=True))))

    match job.query:
        case "transform" | "files":
            return bids.select(this.auction, this.bidder, price=this.price * 2, ts=this.ts)
        case "function":
            return bids.select(this.auction, this.bidder, price=doubled(this.price), ts=this.ts)
        case "filter":
            return bids.filter(this.bidder % 100 == 0)
        case "tumbling":
            windows = bids.with_columns(window_start=_start(shared.WINDOW_MS)).groupby(this.auction, this.window_start)
            return windows.reduce(this.auction, this.window_start, n=reducers.count(), total=total)
        case "sliding":
            return _sliding(bids, this.auction, total=total)
        case "sessions":
            return _sessions(bids, "auction", shared.SESSION_GAP_MS, total=total)
    score = score_one if job.query == "onnx_each" else score_many
    return bids.select(this.auction, this.ts, score=score(this.auction, this.bidder, this.price))


def _nexmark(events, query):
    bids = events.filter(this.event_type == shared.BID).without(this.event_type)
    match query:
        case "q0":
            return bids
        case "q1":
            return bids.with_columns(price=this.price * 0.908)
        case "q2":
            return bids.filter(this.auction % 123 == 0).without(this.ts)
        case "q5":
            counts = _sliding(bids, this.auction).with_columns(rank=this.n * shared.Q5_SHIFT + this.auction)
            best = counts.groupby(this.window_start).reduce(this.window_start, rank=reducers.max(this.rank))
            return best.select(this.window_start, auction=this.rank % shared.Q5_SHIFT, num=this.rank // shared.Q5_SHIFT)
        case "q7":
            windows = bids.with_columns(window_start=_start(shared.WINDOW_MS)).groupby(this.window_start)
            top = reducers.max(pw.make_tuple(this.price, this.auction, this.bidder))
            best = windows.reduce(this.window_start, top=top)
            return best.select(this.window_start, price=this.top[0], auction=this.top[1], bidder=this.top[2])
        case "q11":
            return _sessions(bids, "bidder", shared.WINDOW_MS)
        case "q12":
            now = pw.udf(
                lambda bidder: time.time_ns() // 10**6 // shared.Q12_WINDOW_MS, return_type=int, deterministic=True
            )
            windows = bids.with_columns(window=now(this.bidder)).groupby(this.bidder, this.window)
            return windows.reduce(this.bidder, n=reducers.count())
        case "q13":
            rows = [(key, str(key)) for key in range(shared.SIDE_INPUT_ROWS)]
            side = pw.debug.table_from_rows(pw.schema_from_types(key=int, value=str), rows)
            keyed = bids.with_columns(key=this.auction % shared.SIDE_INPUT_ROWS)
            joined = keyed.asof_now_join(side, keyed.key == side.key)
            return joined.select(pw.left.auction, pw.left.bidder, pw.left.price, pw.left.ts, pw.right.value)
    hour = this.ts // 3_600_000 % 24
    other = pw.if_else((hour == 7) | (hour == 19), "otherTime", "nightTime")
    kept = bids.with_columns(price=this.price * 0.908).filter((this.price > 1_000_000) & (this.price < 50_000_000))
    return kept.with_columns(
        time_of_day=pw.if_else((hour >= 8) & (hour <= 18), "dayTime", other), c_count=this.extra.str.count("c")
    )


def main(job: Job) -> None:
    pw.set_license_key(None)
    pw.set_monitoring_config(server_endpoint=None)
    reading = _TUNED_READING if job.tuned else {}
    servers = {"bootstrap.servers": job.broker}
    consumer = servers | {"group.id": job.output, "auto.offset.reset": "earliest"}
    if job.tuned:
        consumer |= shared.TUNED_CONSUMER | {"heartbeat.interval.ms": "200"}
    if job.query == "files":
        bids = pw.io.jsonlines.read(job.input, schema=Bid, mode="static", **reading)
        pw.io.jsonlines.write(_on_bids(bids, job), f"{job.output}/out.jsonl")
    else:
        if fields := shared.NEXMARK_FIELDS.get(job.query):
            defaults = {name: "" if name == "extra" else 0 for name in ["event_type", "ts", *fields]}
            schema = pw.schema_builder(
                {name: pw.column_definition(dtype=type(value), default_value=value) for name, value in defaults.items()}
            )
            paths = {name: f"/bid/{name}" for name in fields}
            events = pw.io.kafka.read(
                consumer, job.input, schema=schema, format="json", json_field_paths=paths, **reading
            )
            results = _nexmark(events, job.query)
        else:
            results = _on_bids(pw.io.kafka.read(consumer, job.input, schema=Bid, format="json", **reading), job)
        pw.io.kafka.write(results, servers | (shared.TUNED_PRODUCER if job.tuned else {}), job.output, format="json")
    job.note("reading")
    pw.run(monitoring_level=pw.MonitoringLevel.NONE, default_logging=False)


if __name__ == "__main__":
    main(Job.given())
