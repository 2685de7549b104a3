"""Windows in RocksDB and in VoltDB against the same windows in memory.

Run it as `python -m benchmarks.features.stores`. Input is a ready-made frame, so that nothing but the window is timed;
any decoding would bring the ratios nearer to 1. "One thread" runs every node in this process, where waiting for the
disk or the database overlaps with nothing. "Ray" is timed from the first batch to the last result.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from voltray import Pipeline, agg, col, resources, sinks, sources, stores, windows
from voltray.core.clock import Clock
from voltray.sandbox import VoltDBServer
from voltray.testing import run

RECORDS = 3_000_000
_START = 1_767_614_400_000
_TIMING: dict[str, Any] = {"time": "ts", "grace": "1s", "late": "drop"}
# The name, the window, how many keys, how many windows each record falls in, and whether to use Ray.
WORKLOADS = [
    ("tumbling 10 s, 1,000 keys", windows.tumbling("10s", **_TIMING), 1000, 1, False),
    ("tumbling 1 d, 500,000 keys", windows.tumbling("1d", **_TIMING), 500_000, 1, False),
    ("sliding 10 s by 2 s, 1,000 keys", windows.sliding("10s", "2s", **_TIMING), 1000, 5, False),
    ("session 2 s, 10,000 keys", windows.session("2s", **_TIMING), 10_000, 1, False),
    ("count 100, 1,000 keys", windows.count(100), 1000, 1, False),
    ("tumbling 10 s, 1,000 keys", windows.tumbling("10s", **_TIMING), 1000, 1, True),
]


def events(records: int, keys: int) -> pl.DataFrame:
    """Fifty thousand for each second of event time."""
    random = np.random.default_rng(keys)
    times = _START + np.arange(records) // 50
    return pl.DataFrame(
        {"k": random.integers(keys, size=records), "ts": times, "v": random.integers(999, size=records)}
    )


def _stamped(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(at=time.time())


def seconds_for(frame: pl.DataFrame, window: Any, store: Any, overlap: int, on_ray: bool) -> float:
    kept, first = sinks.memory(), sinks.memory()
    stream = Pipeline("stores").consume_from_source(sources.collection(frame))
    totals = stream.key_by("k").window(window).aggregate(n=agg.count(), total=agg.sum("v"), store=store)
    if on_ray:
        stream.filter(col("ts") == _START).process_batches(_stamped).terminate_with_sink(first)
        totals.process_batches(_stamped).terminate_with_sink(kept).execute()
        seconds = kept.frame()["at"].to_numpy().max() - first.frame()["at"].to_numpy().min()
    else:
        began = time.perf_counter()
        run(totals.terminate_with_sink(kept), clock=Clock())
        seconds = time.perf_counter() - began
    found = kept.frame().select("n", "total").sum().row(0)
    if found != (expected := (len(frame) * overlap, int(frame["v"].sum()) * overlap)):
        raise SystemExit(f"wrong results: {found}, not {expected}")
    return float(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-ray", action="store_true")
    arguments = parser.parse_args()
    with VoltDBServer() as server, tempfile.TemporaryDirectory() as folder:
        database = resources.voltdb(servers=server.address)
        places: list[Callable[[str], Any]] = [
            lambda name: None,
            lambda name: stores.rocksdb(Path(folder, name)),
            lambda name: stores.voltdb(name, resource=database),
        ]
        for place in places:
            seconds_for(events(200_000, 1000), WORKLOADS[0][1], place("warm-up"), 1, False)
        print("| Window | Run on | In memory, records/s | RocksDB | VoltDB |\n|---|---|--:|--:|--:|")
        for name, window, keys, overlap, on_ray in WORKLOADS:
            if on_ray and arguments.no_ray:
                continue
            frame = events(int(RECORDS * arguments.scale * (2 if on_ray else 1)), keys)
            rounds = [
                [seconds_for(frame, window, place(uuid.uuid4().hex), overlap, on_ray) for place in places]
                for _ in range(arguments.rounds)
            ]
            rate = len(frame) / statistics.median(each[0] for each in rounds)
            rocks, volt = (statistics.median(each[0] / each[place] for each in rounds) for place in (1, 2))
            print(
                f"| {name} | {'Ray' if on_ray else 'one thread'} | {rate:,.0f} | {rocks:.2f}x | {volt:.2f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()
