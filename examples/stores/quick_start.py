"""Sums each user's large payments over five minutes, with the open windows in RocksDB.

Needs the "rocksdb" extra. Run it with `python quick_start.py`.
"""

import tempfile
from datetime import UTC, datetime, timedelta

from voltray import Pipeline, agg, col, sinks, sources, stores, windows

NOON = datetime(2026, 1, 5, 12, tzinfo=UTC)
PAYMENTS = [
    {"user_id": user, "amount": amount, "time": NOON + timedelta(minutes=minute)}
    for user, amount, minute in [("ann", 150, 0), ("bob", 80, 1), ("ann", 200, 3), ("bob", 500, 4), ("ann", 120, 6)]
]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as state:
        (
            Pipeline("aggregation-job")
            .consume_from_source(sources.collection(PAYMENTS))
            .filter(col("amount") > 100)
            .key_by("user_id")
            .window(windows.tumbling("5m", time="time"))
            .aggregate(agg.sum("amount"), store=stores.rocksdb(state))
            .terminate_with_sink(sinks.stdout())
            .execute()
        )
