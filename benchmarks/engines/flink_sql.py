"""The workloads in Flink SQL."""

from __future__ import annotations

from pathlib import Path

from benchmarks.engines import job as shared
from benchmarks.engines.job import Job


def _interval(milliseconds: int) -> str:
    return f"INTERVAL '{milliseconds / 1000:g}' SECOND"


_WINDOW = _interval(shared.WINDOW_MS)
_TUMBLE = f"TABLE(TUMBLE(TABLE bids, DESCRIPTOR(event_time), {_WINDOW}))"
_HOP = f"TABLE(HOP(TABLE bids, DESCRIPTOR(event_time), {_interval(shared.SLIDE_MS)}, {_WINDOW}))"
_BOUNDS = "window_start, window_end"
_BOUND_COLUMNS = "window_start TIMESTAMP(3), window_end TIMESTAMP(3)"
_BID_COLUMNS = "auction BIGINT, bidder BIGINT, price BIGINT"
_EURO_COLUMNS = "auction BIGINT, bidder BIGINT, price DOUBLE, ts BIGINT, extra STRING"
_HOUR = "MOD(ts / 3600000, 24)"


def _sessions(key: str, gap: int) -> str:
    return f"TABLE(SESSION(TABLE bids PARTITION BY {key}, DESCRIPTOR(event_time), {_interval(gap)}))"


def _count_and_sum(windows: str) -> tuple[str, str]:
    return (
        f"auction BIGINT, {_BOUND_COLUMNS}, n BIGINT, total BIGINT",
        f"SELECT auction, {_BOUNDS}, COUNT(*), SUM(price) FROM {windows} GROUP BY auction, {_BOUNDS}",
    )


def _count_by_bidder(windows: str) -> tuple[str, str]:
    return (
        f"bidder BIGINT, {_BOUND_COLUMNS}, n BIGINT",
        f"SELECT bidder, {_BOUNDS}, COUNT(*) FROM {windows} GROUP BY bidder, {_BOUNDS}",
    )


_QUERIES = {
    "transform": (f"k BYTES, {_BID_COLUMNS}, ts BIGINT", "SELECT k, auction, bidder, price * 2, ts FROM bids"),
    "filter": (f"k BYTES, {_BID_COLUMNS}, channel STRING, ts BIGINT", "SELECT * FROM bids WHERE MOD(bidder, 100) = 0"),
    "tumbling": _count_and_sum(_TUMBLE),
    "sliding": _count_and_sum(_HOP),
    "sessions": _count_and_sum(_sessions("auction", shared.SESSION_GAP_MS)),
    "q0": (f"{_BID_COLUMNS}, ts BIGINT, extra STRING", "SELECT auction, bidder, price, ts, extra FROM bids"),
    "q1": (_EURO_COLUMNS, "SELECT auction, bidder, price * 0.908E0, ts, extra FROM bids"),
    "q2": ("auction BIGINT, price BIGINT", "SELECT auction, price FROM bids WHERE MOD(auction, 123) = 0"),
    "q5": (
        "window_start TIMESTAMP(3), auction BIGINT, num BIGINT",
        f"""SELECT window_start, MOD(best, {shared.Q5_SHIFT}), best / {shared.Q5_SHIFT} FROM (
              SELECT window_start, MAX(n * {shared.Q5_SHIFT} + auction) AS best FROM (
                SELECT auction, {_BOUNDS}, COUNT(*) AS n FROM {_HOP} GROUP BY auction, {_BOUNDS}
              ) GROUP BY {_BOUNDS})""",
    ),
    "q7": (
        f"window_start TIMESTAMP(3), {_BID_COLUMNS}",
        f"""SELECT window_start, auction, bidder, price FROM (
              SELECT *, ROW_NUMBER() OVER (PARTITION BY {_BOUNDS} ORDER BY price DESC) AS place FROM {_TUMBLE}
            ) WHERE place <= 1""",
    ),
    "q11": _count_by_bidder(_sessions("bidder", shared.WINDOW_MS)),
    "q12": _count_by_bidder(f"TABLE(TUMBLE(TABLE bids, DESCRIPTOR(arrival), {_interval(shared.Q12_WINDOW_MS)}))"),
    "q13": (
        f"{_BID_COLUMNS}, ts BIGINT, `value` STRING",
        f"SELECT auction, bidder, price, ts, side_input(MOD(auction, {shared.SIDE_INPUT_ROWS})) FROM bids",
    ),
    "q14": (
        f"{_EURO_COLUMNS}, time_of_day STRING, c_count BIGINT",
        f"""SELECT auction, bidder, price * 0.908E0, ts, extra,
              CASE WHEN {_HOUR} BETWEEN 8 AND 18 THEN 'dayTime'
                   WHEN {_HOUR} IN (7, 19) THEN 'otherTime' ELSE 'nightTime' END,
              count_c(extra)
            FROM bids WHERE price * 0.908E0 > 1000000 AND price * 0.908E0 < 50000000""",
    ),
}
_KEYED = {"key.format": "raw", "key.fields": "k", "value.fields-include": "EXCEPT_KEY"}
_SETTINGS = {
    "table.local-time-zone": "UTC",
    "restart-strategy.type": "none",
    "rest.bind-address": "127.0.0.1",
    "taskmanager.memory.managed.size": "512m",
}
_TUNED_SETTINGS = {
    "parallelism.default": shared.WORKERS,
    "pipeline.object-reuse": "true",
    "table.optimizer.agg-phase-strategy": "TWO_PHASE",
    "execution.checkpointing.interval": "5s",
}
_TUNED_SOURCE = {"properties.max.poll.records": 5000}
_TUNED_SINK = {"properties.linger.ms": 20, "properties.batch.size": 256 * 1024}


def _table(name: str, columns: str, job: Job, topic: str, options: dict[str, object]) -> str:
    common = {"connector": "kafka", "topic": topic, "properties.bootstrap.servers": job.broker, "value.format": "json"}
    listed = ", ".join(f"'{option}' = '{value}'" for option, value in (common | options).items())
    return f"CREATE TABLE {name} ({columns}) WITH ({listed})"


def _statements(job: Job) -> list[str]:
    columns, select = _QUERIES[job.query]
    keyed = _KEYED if columns.startswith("k BYTES") else {}
    reading = {"properties.group.id": job.output, "scan.startup.mode": "earliest-offset"} | keyed
    reading |= _TUNED_SOURCE if job.tuned else {}
    time_name, time_columns = "", ""
    if "event_time" in select:
        watermark = f"WATERMARK FOR event_time AS event_time - {_interval(shared.GRACE_MS)}"
        time_name, time_columns = ", event_time", f", event_time AS TO_TIMESTAMP_LTZ(ts, 3), {watermark}"
    elif "arrival" in select:
        time_name, time_columns = ", arrival", ", arrival AS PROCTIME()"
    if fields := shared.NEXMARK_FIELDS.get(job.query):
        bid = ", ".join(f"{name} {'STRING' if name == 'extra' else 'BIGINT'}" for name in fields)
        unnested = ", ".join(f"bid.{name} AS {name}" for name in fields)
        source = [
            _table("events", f"event_type INT, ts BIGINT, bid ROW<{bid}>{time_columns}", job, job.input, reading),
            f"CREATE VIEW bids AS SELECT {unnested}, ts{time_name} FROM events WHERE event_type = {shared.BID}",
        ]
    else:
        declared = f"{'k BYTES, ' if keyed else ''}{_BID_COLUMNS}, channel STRING, ts BIGINT{time_columns}"
        source = [_table("bids", declared, job, job.input, reading)]
    writing = {"value.json.timestamp-format.standard": "ISO-8601"} | keyed | (_TUNED_SINK if job.tuned else {})
    return [*source, _table("results", columns, job, job.output, writing), f"INSERT INTO results {select}"]


def write_files(job: Job) -> None:
    """Put what RunSql.java reads into the job's folder."""
    checkpoints = {"execution.checkpointing.dir": Path(job.folder, "checkpoints").as_uri()}
    settings = _SETTINGS | (_TUNED_SETTINGS | checkpoints if job.tuned else {})
    Path(job.folder, "settings.txt").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    Path(job.folder, "job.sql").write_text(";".join(_statements(job)))
