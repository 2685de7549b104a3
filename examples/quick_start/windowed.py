"""Sums each user's large payments by five minutes: python windowed.py"""

from voltray import Pipeline, agg, col, sinks, sources, windows

payments = [
    {"user_id": "ada", "amount": 250, "ts": "2026-01-01T12:00:10Z"},
    {"user_id": "bo", "amount": 40, "ts": "2026-01-01T12:01:00Z"},
    {"user_id": "ada", "amount": 900, "ts": "2026-01-01T12:06:00Z"},
    {"user_id": "ada", "amount": 120, "ts": "2026-01-01T12:04:59Z"},
]
(
    Pipeline("aggregation-job")
    .consume_from_source(sources.collection(payments))
    .filter(col("amount") > 100)
    .key_by("user_id")
    .window(windows.tumbling("5m", time="ts"))
    .aggregate(agg.sum("amount"))
    .terminate_with_sink(sinks.stdout())
    .execute()
)
