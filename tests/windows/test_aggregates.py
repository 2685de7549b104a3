import random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from voltray import ConfigError, Pipeline, agg, col, sinks, sources, windows
from voltray.testing import LogSource, Simulation, run

AGGREGATES = {
    "n": (agg.count(), pl.len()),
    "present": (agg.count("v"), col("v").count()),
    "total": (agg.sum("v"), col("v").sum()),
    "doubled": (agg.sum(col("v") * 2), (col("v") * 2).sum()),
    "by_function": (agg.sum(lambda row: row["ts"]), col("ts").sum()),
    "low": (agg.min("v"), col("v").min()),
    "high": (agg.max("text"), col("text").max()),
    "mean": (agg.mean("v"), col("v").mean()),
    "std": (agg.std("v"), col("v").std()),
    "first": (agg.first("v"), col("v").sort_by("ts").first()),
    "last": (agg.last("text"), col("text").sort_by("ts").last()),
    "distinct": (agg.distinct_count("v"), col("v").drop_nulls().n_unique()),
    "all": (agg.collect("v"), col("v").sort_by("ts")),
    "top": (agg.top_k("v", 2), col("v").drop_nulls().sort(descending=True).head(2)),
    "newest": (agg.top_k("text", 2, by="ts"), col("text").sort_by("ts", descending=True).head(2)),
    "letters": (
        agg.custom("text", create=set, add=lambda s, t: s | {t[0]}, merge=set.union, result=len),
        col("text").str.head(1).n_unique(),
    ),
}


def aggregated(source, window, **aggregates):
    kept = sinks.memory()
    stream = Pipeline().consume_from_source(source).key_by("k").window(window)
    return stream.aggregate(**aggregates).terminate_with_sink(kept), kept


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("shape", ["rows", "frame", "partitions"])
def test_every_aggregate_equals_polars_however_records_arrive(seed, shape):
    chance = random.Random(seed)
    rows = [
        {"k": chance.choice(["a", "b", None]), "ts": ts, "v": chance.choice([None, 1, 2, 7, -5]), "text": f"{ts % 7}é"}
        for ts in chance.sample(range(40_000), 60)
    ]
    ours = {name: pair[0] for name, pair in AGGREGATES.items()}
    if shape == "partitions":
        log = LogSource(3, batch_size=chance.choice([1, 4]))
        for row in rows:
            log.append([row], chance.randrange(3))
        window = windows.tumbling("10s", time="ts", grace="1h", late="drop", close_after_silence="1s")
        pipeline, kept = aggregated(log, window, **ours)
        Simulation(pipeline, seed=seed).advance("2s")
    else:
        source = sources.collection(rows if shape == "rows" else pl.DataFrame(rows))
        pipeline, kept = aggregated(source, windows.tumbling("10s", time="ts"), **ours)
        run(pipeline)
    start = (col("ts") // 10_000 * 10_000_000).cast(pl.Datetime("us", "UTC")).alias("window_start")
    expected = pl.DataFrame(rows).group_by("k", start).agg(**{name: pair[1] for name, pair in AGGREGATES.items()})
    found = pl.DataFrame(kept.records, infer_schema_length=None).drop("window_end")
    assert_frame_equal(found.sort("k", "window_start"), expected.sort("k", "window_start"), check_dtypes=False)


def results(rows, **aggregates):
    pipeline, kept = aggregated(sources.collection(rows), windows.tumbling("10s", time="ts"), **aggregates)
    dead = sinks.memory()
    pipeline.pipeline.on_error(dead_letter=dead)
    run(pipeline)
    return kept.records, dead.records


def test_sums_widen_instead_of_wrapping():
    small = pl.DataFrame({"k": 1, "ts": 0, "v": pl.Series([100] * 3, dtype=pl.Int8)})
    assert results(small, total=agg.sum("v"))[0][0]["total"] == 300
    assert results([{"k": 1, "ts": 0, "v": 2**62}] * 4, total=agg.sum("v"))[0][0]["total"] == 2**64


def test_a_float_after_many_integers_is_not_truncated():
    rows = [{"k": 1, "ts": 0, "v": 1}] * 200 + [{"k": 1, "ts": 0, "v": 1.5}]
    assert results(rows, total=agg.sum("v"))[0][0]["total"] == 201.5


def test_a_standard_deviation_survives_a_large_offset():
    rows = [{"k": 1, "ts": 0, "v": 1e12 + v} for v in (1, 2, 3)]
    assert results(rows, std=agg.std("v"))[0][0]["std"] == pytest.approx(1)


def test_values_and_keys_of_the_wrong_type_are_bad_records():
    rows = [
        {"k": 1, "ts": 0, "v": 1},
        {"k": 1, "ts": 0, "v": "x"},
        {"k": "1", "ts": 0, "v": 1},
        {"k": 1, "ts": 0, "v": 2},
    ]
    kept, dead = results(rows, total=agg.sum("v"))
    assert [(row["k"], row["total"]) for row in kept] == [(1, 3)]
    assert sorted(letter.position for letter in dead) == [1, 2]


def test_aggregates_name_themselves_and_may_not_collide():
    stream = Pipeline().consume_from_source(sources.collection([{"ts": 0, "price": 2}]))
    windowed = stream.window(windows.tumbling("1s", time="ts"))
    kept = sinks.memory()
    run(windowed.aggregate(agg.count(), agg.sum("price"), agg.max(col("price") * 2)).terminate_with_sink(kept))
    assert list(kept.records[0]) == ["window_start", "window_end", "count", "sum_price", "max_price"]
    with pytest.raises(ConfigError, match='two fields named "count"'):
        windowed.aggregate(agg.count(), count=agg.sum("price"))
