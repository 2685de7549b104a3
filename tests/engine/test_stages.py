import asyncio
import random

import polars as pl
import pyarrow as pa
import pytest

from voltray import ConfigError, Pipeline, col, sinks, sources
from voltray.testing import LogSource, Simulation, run


def through(records, build):
    kept = sinks.memory()
    run(build(Pipeline().consume_from_source(sources.collection(records))).terminate_with_sink(kept))
    return kept.records


ROWS = [{"a": 1, "b": "x"}, {"a": 2, "b": None}, {"a": 3, "b": "z"}]


@pytest.mark.parametrize("records", [ROWS, pl.DataFrame(ROWS), pa.Table.from_pylist(ROWS), tuple(ROWS)], ids=type)
def test_functions_and_expressions_mix_freely(records):
    def build(stream):
        return (
            stream.filter(col("a") > 1)
            .process_with(lambda row: row | {"c": row["a"] * 10})
            .with_columns(d=col("c") + 1)
            .filter(lambda row: row["d"] > 0)
            .select("b", "d")
        )

    assert through(records, build) == [{"b": None, "d": 21}, {"b": "z", "d": 31}]


def test_none_drops_and_generators_expand():
    def twice(number):
        yield from (number, -number)

    assert through(range(4), lambda s: s.process_with(lambda n: n if n % 2 else None).process_with(twice)) == [
        1,
        -1,
        3,
        -3,
    ]
    assert through(["a b", ""], lambda s: s.flat_map(str.split)) == ["a", "b"]


def test_an_iterator_is_read_once_and_in_order():
    assert through((number for number in range(100)), lambda s: s) == list(range(100))


def test_async_functions_overlap_within_their_limit_and_keep_order():
    running, peak = set(), []

    async def slow(number):
        running.add(number)
        peak.append(len(running))
        for _ in range(number % 3 + 1):
            await asyncio.sleep(0)
        running.remove(number)
        return number

    assert through(range(64), lambda s: s.process_with(slow, concurrency=4)) == list(range(64))
    assert max(peak) == 4


def test_an_object_is_opened_before_and_closed_after():
    events = []

    class Stage:
        def open(self, context):
            events.append(context.stage)

        def __call__(self, record):
            events.append(record)
            return record

        def close(self):
            events.append("closed")

    through([1, 2], lambda s: s.process_with(Stage()))
    assert events == ["Stage", 1, 2, "closed"]


def test_a_function_that_never_returns_earns_one_warning(caplog):
    assert through(range(5000), lambda s: s.process_with(lambda n: None)) == []
    assert caplog.text.count("is a return missing?") == 1


def test_an_expression_that_spans_rows_is_refused():
    with pytest.raises(ConfigError, match="several records at once"):
        through(ROWS, lambda s: s.filter(col("a") > col("a").mean()))


def test_a_misspelt_column_is_named_with_the_nearest():
    with pytest.raises(ConfigError, match='"prise"; did you mean "price"'):
        through([{"price": 1}], lambda s: s.filter(col("prise") > 0))


@pytest.mark.parametrize("seed", range(20))
def test_results_do_not_depend_on_where_batches_end(seed):
    chance = random.Random(seed)
    rows = [{"v": 1}] + [chance.choice([{}, {"v": None}, {"v": 2}, {"v": 1.9}, {"v": 3, "w": "x"}]) for _ in range(40)]
    log, kept = LogSource(batch_size=chance.choice([1, 2, 5, 100])), sinks.memory()
    log.append(rows)
    Simulation(Pipeline().consume_from_source(log).select(double=col("v") * 2).terminate_with_sink(kept)).advance()
    assert kept.records == [{"double": row.get("v") and row["v"] * 2} for row in rows]


def test_stable_ids_tell_the_outputs_of_a_flat_map_apart():
    log, kept = LogSource(), sinks.memory()
    log.append(["a", "b c"])
    Simulation(Pipeline().consume_from_source(log).flat_map(str.split).with_id().terminate_with_sink(kept)).advance()
    assert [row["id"] for row in kept.records] == ["0:0#0", "0:1#0", "0:1#1"]


def test_process_batches_takes_and_gives_frames():
    assert through(ROWS, lambda s: s.process_batches(lambda frame: frame.drop_nulls())) == [ROWS[0], ROWS[2]]


@pytest.mark.parametrize(("missing", "names"), [("null", ["one", None, "three"]), ("drop", ["one", "three"])])
def test_lookup_adds_a_tables_columns(missing, names):
    table = pl.DataFrame({"a": [3, 1], "name": ["three", "one"]})
    assert [row["name"] for row in through(ROWS, lambda s: s.lookup(table, on="a", missing=missing))] == names


def test_lookup_refuses_a_table_with_repeated_keys():
    with pytest.raises(ConfigError, match="several rows"):
        through(ROWS, lambda s: s.lookup([{"a": 1, "x": 1}, {"a": 1, "x": 2}], on="a"))


def test_generate_keeps_its_rate():
    kept = sinks.memory()
    simulation = Simulation(Pipeline().consume_from_source(sources.generate(str, tps=5)).terminate_with_sink(kept))
    simulation.advance("9.9s")
    assert kept.records == [str(number) for number in range(50)]


def test_frames_of_every_type_cross_between_nodes_unchanged():
    frame = pl.DataFrame(
        {
            "wide": pl.Series([2**100, None], dtype=pl.Int128),
            "nothing": [None, None],
            "choice": pl.Series(["x", "y"], dtype=pl.Enum(["x", "y"])),
            "nested": [{"a": [1]}, None],
        }
    )
    assert through(frame, lambda s: s) == frame.to_dicts()


def test_a_pipeline_runs_under_a_notebooks_event_loop():
    async def cell():
        return through(["a"], lambda s: s.process_with(str.upper))

    assert asyncio.run(cell()) == ["A"]
