"""What is run: each workload's input, its result as a batch computation, its engines and its targets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import polars as pl
from polars import col

from benchmarks import inputs
from benchmarks.engines import job as shared
from benchmarks.inputs import Input

Batch = Callable[[pl.DataFrame], pl.DataFrame]
PYTHON_PEERS = ("pathway", "bytewax", "quix")
EXACTLY_ONCE = "voltray-exactly-once"
ENGINES = ("voltray", EXACTLY_ONCE, "bare", "flink", *PYTHON_PEERS)


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    input: Input
    expected: Batch
    """The results, each with a `lane` whose rows come out in about the order of their time `at`."""
    engines: tuple[str, ...] = ("voltray",)
    slower_engines: tuple[str, ...] = ()
    """Those that can express it too, but run only when asked for."""
    floors: Mapping[str, float] = field(default_factory=dict)
    """The least ratio of voltray's rate to that of "python" (the fastest Python peer), "bare" or "flink"."""
    query: str = ""
    """What the engines are told to run, by default `name`."""
    keys: tuple[str, ...] = ()
    """The columns that tell a window's results apart."""
    same_as: Mapping[str, str] = field(default_factory=dict)
    """For an engine, another workload that is the same job."""
    quiet_keys: bool = False
    """Most keys get no further record after their window."""
    by_arrival: bool = False
    """Windows go by the wall clock, so only each key's total can be checked."""
    patience: float = 1
    """Output that comes in few, large steps is watched this many times longer."""

    def query_for(self, engine: str) -> str:
        return self.same_as.get(engine) or self.query or self.name


def _rows(*columns: str | pl.Expr, where: pl.Expr | bool = True) -> Batch:
    return lambda frame: frame.filter(where).select(*columns, lane="partition", at="ts")


def _fixed_windows(frame: pl.DataFrame, keys: list[str], step: int, **sums: pl.Expr) -> pl.DataFrame:
    slices = frame.group_by(*keys, start=col("ts") // step * step).agg(n=pl.len().cast(pl.Int64), **sums)
    copies = [slices.with_columns(col("start") - back) for back in range(0, shared.WINDOW_MS, step)]
    windows = pl.concat(copies).group_by(*keys, "start").sum().rename({"start": "window_start"})
    return windows.with_columns(at=col("window_start") + shared.WINDOW_MS)


def _count_and_sum(step: int, frame: pl.DataFrame) -> pl.DataFrame:
    return _fixed_windows(frame, ["auction"], step, total=col("price").sum()).with_columns(lane=col("auction") % 2)


def _sessions(frame: pl.DataFrame, key: str, gap: int, **sums: pl.Expr) -> pl.DataFrame:
    numbered = frame.with_columns(session=(col("ts").diff().fill_null(0) > gap).cum_sum().over(key))
    return (
        numbered.group_by(key, "session")
        .agg(window_start=col("ts").min(), n=pl.len().cast(pl.Int64), **sums, **_lane_and_time(gap))
        .drop("session")
    )


def _lane_and_time(delay: int) -> dict[str, pl.Expr]:
    return {"lane": col("partition").first(), "at": col("ts").max() + delay}


def _scored(frame: pl.DataFrame) -> pl.DataFrame:
    return _rows("auction", "ts", inputs.model_scores(frame))(frame)


def _q5(bids: pl.DataFrame) -> pl.DataFrame:
    counts = _fixed_windows(bids, ["auction"], shared.SLIDE_MS)
    busiest = counts.sort("n", "auction").unique("window_start", keep="last")
    return busiest.select("window_start", "auction", "at", num="n", lane=0)


def _q7(bids: pl.DataFrame) -> pl.DataFrame:
    start = (col("ts") // shared.WINDOW_MS * shared.WINDOW_MS).alias("window_start")
    highest = bids.group_by(start).agg(col("auction", "bidder", "price").get(col("price").arg_max()))
    return highest.with_columns(lane=0, at=col("window_start") + shared.WINDOW_MS)


_EUROS = col("price") * 0.908
_HOUR = pl.from_epoch("ts", "ms").dt.hour()
_TIME_OF_DAY = (
    pl.when(_HOUR.is_between(8, 18))
    .then(pl.lit("dayTime"))
    .when((_HOUR <= 6) | (_HOUR >= 20))
    .then(pl.lit("nightTime"))
    .otherwise(pl.lit("otherTime"))
)
_Q14 = _rows(
    *("auction", "bidder", _EUROS, "ts", "extra"),
    _TIME_OF_DAY.alias("time_of_day"),
    col("extra").str.count_matches("c").cast(pl.Int64).alias("c_count"),
    where=_EUROS.is_between(1_000_000, 50_000_000, closed="none"),
)
_SIDE_VALUE = (col("auction") % shared.SIDE_INPUT_ROWS).cast(pl.String).alias("value")
_TRANSFORMED = _rows("auction", "bidder", col("price") * 2, "ts")
_TUMBLING = partial(_count_and_sum, shared.WINDOW_MS)
_ALL_DOUBLED = (pl.exclude("partition", "price"), col("price") * 2)


def _windows(name: str, source: Input, expected: Batch, *engines: str, **details: object) -> Workload:
    details = {"floors": {"python": 2}, "keys": ("auction", "window_start"), **details}
    return Workload(name, "windows", source, expected, ("voltray", "flink", *engines), **details)


def _nexmark(name: str, on_bids: Batch, peer: str, *slower: str, **details: object) -> Workload:
    def expected(events: pl.DataFrame) -> pl.DataFrame:
        return on_bids(events.filter(col("event_type") == shared.BID))

    floors = {"python": 2.2, "flink": 0.85}
    return Workload(name, "nexmark", inputs.NEXMARK, expected, ("voltray", "flink", peer), slower, floors, **details)


def _untuned(source: Input, expected: Batch | None = None) -> Workload:
    return Workload(source.name, "untuned", source, expected or _rows(*_ALL_DOUBLED))


_ALL = [
    Workload("transform", "records", inputs.BIDS, _TRANSFORMED, ENGINES, floors={"python": 2.5, "bare": 0.85}),
    Workload(
        *("function", "records", inputs.BIDS, _TRANSFORMED, ("voltray", "bare", "flink", *PYTHON_PEERS)),
        floors={"python": 2.2, "bare": 0.8},
        same_as=dict.fromkeys(["flink", "bytewax", "quix"], "transform"),
    ),
    Workload(
        *("filter", "records", inputs.BIDS, _rows(pl.exclude("partition"), where=col("bidder") % 100 == 0)),
        *(("voltray", "bare", "flink", "bytewax"), ("pathway", "quix")),
        floors={"bare": 0.85},
    ),
    _windows("tumbling", inputs.BIDS, _TUMBLING, EXACTLY_ONCE, "bare", *PYTHON_PEERS, floors={"python": 4, "flink": 1}),
    _windows(
        *("sliding", inputs.BIDS, partial(_count_and_sum, shared.SLIDE_MS), "pathway"),
        slower_engines=("bytewax", "quix"),
        floors={"flink": 1.5},
    ),
    _windows(
        "sessions",
        inputs.BIDS,
        lambda frame: _sessions(frame, "auction", shared.SESSION_GAP_MS, total=col("price").sum()),
        "bytewax",
        slower_engines=("pathway", "quix"),
    ),
    _windows(
        *("million-keys", inputs.MILLION_KEYS, _TUMBLING, "pathway"),
        slower_engines=("bytewax",),
        query="tumbling",
        quiet_keys=True,
        patience=2,
    ),
    _windows(
        *("hot-key", inputs.HOT_KEY, _TUMBLING, "pathway"), slower_engines=("bare", "bytewax", "quix"), query="tumbling"
    ),
    _nexmark("q0", _rows("auction", "bidder", "price", "ts", "extra"), "bytewax", "pathway"),
    _nexmark("q1", _rows("auction", "bidder", _EUROS, "ts", "extra"), "bytewax", "pathway"),
    _nexmark("q2", _rows("auction", "price", where=col("auction") % 123 == 0), "bytewax", "pathway"),
    _nexmark("q5", _q5, "pathway", keys=("window_start",)),
    _nexmark("q7", _q7, "pathway", keys=("window_start",)),
    _nexmark(
        *("q11", lambda bids: _sessions(bids, "bidder", shared.WINDOW_MS), "bytewax", "pathway"),
        keys=("bidder", "window_start"),
        quiet_keys=True,
    ),
    _nexmark(
        *("q12", lambda bids: bids.group_by("bidder").agg(n=pl.len().cast(pl.Int64), **_lane_and_time(0))),
        *("pathway", "bytewax"),
        keys=("bidder",),
        by_arrival=True,
    ),
    _nexmark("q13", _rows("auction", "bidder", "price", "ts", _SIDE_VALUE), "bytewax", "pathway"),
    _nexmark("q14", _Q14, "bytewax", "pathway"),
    Workload("files", "others", inputs.BID_FILES, _TRANSFORMED, ("voltray", "pathway", "bytewax"), (), {"python": 5}),
    Workload(
        *("onnx-each", "others", inputs.BIDS, _scored, ("voltray", *PYTHON_PEERS), (), {"python": 5}, "onnx_each"),
        same_as={"voltray": "onnx_batched"},
    ),
    Workload(
        *("onnx-batched", "others", inputs.BIDS, _scored, ("voltray", "pathway", "bytewax")),
        floors={"python": 2},
        query="onnx_batched",
    ),
    _untuned(inputs.TINY, _rows(col("auction").alias("a"), (col("price") * 2).alias("p"))),
    *map(_untuned, [inputs.LARGE, inputs.WIDE, inputs.NESTED, inputs.NON_ASCII, inputs.MANY_PARTITIONS]),
    _untuned(inputs.SOME_BAD, _rows(*_ALL_DOUBLED, where=~inputs.is_bad())),
]
WORKLOADS = {workload.name: workload for workload in _ALL}
