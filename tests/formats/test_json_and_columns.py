import json
import math
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from voltray import Pipeline, col, sinks, sources
from voltray.connectors.files.csv import CsvFormat
from voltray.core.batch import Batch, dumps
from voltray.core.clock import Clock
from voltray.core.columns import DEEPEST_NESTING, to_frame, to_rows
from voltray.core.context import Context
from voltray.core.formats.json import JsonFormat, encode_json, encode_json_lines, encode_json_value
from voltray.core.formats.plain import as_list
from voltray.core.isolate import isolate
from voltray.testing import run

seeded = settings(
    phases=["generate"],
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=120,
    suppress_health_check=["too_slow"],
)
MOMENTS = {"min_value": datetime(2, 1, 1), "max_value": datetime(9998, 1, 1)}
SCALARS = {
    pl.Boolean(): st.booleans(),
    pl.Int8(): st.integers(-128, 127),
    pl.Int64(): st.integers(-(2**63), 2**63 - 1),
    pl.UInt64(): st.integers(0, 2**64 - 1),
    pl.Float32(): st.floats(width=32),
    pl.Float64(): st.floats(),
    pl.String(): st.text(max_size=5),
    pl.Binary(): st.binary(max_size=5),
    pl.Date(): st.dates(),
    pl.Time(): st.times(),
    pl.Datetime("us"): st.datetimes(**MOMENTS),
    pl.Datetime("us", "UTC"): st.datetimes(**MOMENTS, timezones=st.just(UTC)),
    pl.Duration("us"): st.timedeltas(timedelta(-9999), timedelta(9999)),
    pl.Decimal(38, 9): st.decimals(-(10**9), 10**9, places=9),
}
NAMES = st.sampled_from(["a", "b", "c d", "*", "^a.*$"])
TYPES = st.recursive(
    st.sampled_from(list(SCALARS)),
    lambda inner: inner.map(pl.List) | st.dictionaries(NAMES, inner, min_size=1, max_size=2).map(pl.Struct),
    max_leaves=3,
)


def values(dtype):
    if isinstance(dtype, pl.List):
        return st.none() | st.lists(values(dtype.inner), max_size=3)
    if isinstance(dtype, pl.Struct):
        return st.none() | st.fixed_dictionaries({field.name: values(field.dtype) for field in dtype.fields})
    return st.none() | SCALARS[dtype]


@st.composite
def tables(draw):
    schema = draw(st.dictionaries(NAMES, TYPES, min_size=1, max_size=3))
    row = st.fixed_dictionaries({name: values(dtype) for name, dtype in schema.items()})
    return pl.Schema(schema), draw(st.lists(row, min_size=1, max_size=6))


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def same(first, second):
    """Equal, but that NaN equals itself, and an absent field equals a null one."""
    if isinstance(first, dict) and isinstance(second, dict):
        return all(same(first.get(name), second.get(name)) for name in {*first, *second})
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, bool) != isinstance(second, bool):
        return False
    return first == second or (first != first and second != second)


def decode(schema, messages):
    data, rejections = JsonFormat().decoder(schema, Context())(messages)
    return Batch(data, None), [row for row, _ in rejections]


@seeded
@given(tables())
def test_rows_and_frames_give_the_same_json(table):
    schema, rows = table
    batch, rejected = decode(schema, list(map(encode_json_value, rows)))
    assert not rejected
    from_frame = list(map(strict, as_list(encode_json(Batch.of(batch.frame())))))
    assert from_frame == list(map(strict, encode_json(Batch.of(batch.rows()))))
    for data in (batch.frame(), batch.rows()):
        assert encode_json_lines(Batch.of(data)).split(b"\n") == [*as_list(encode_json(Batch.of(data))), b""]
    assert from_frame == [strict(encode_json_value(row)) for row in rows]


ANYTHING = st.recursive(
    st.one_of(st.none(), st.integers(), st.decimals(), st.decimals(places=2), *SCALARS.values()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)
RECORDS = st.lists(st.dictionaries(NAMES, ANYTHING, max_size=2), min_size=1, max_size=5)


def through_columns(batch):
    return batch.with_data(batch.frame())


@seeded
@given(RECORDS | tables().map(lambda table: table[1]))
def test_rows_become_columns_without_loss_whatever_their_neighbours(rows):
    result = isolate(through_columns, Batch.of(rows))
    kept = {
        int(row): back for batch in result.batches for row, back in zip(batch.chunk_rows(), batch.rows(), strict=True)
    }
    assert all(same(rows[row], back) for row, back in kept.items()), kept
    assert list(kept) == [row for row in range(len(rows)) if isolate(through_columns, Batch.of([rows[row]])).batches]


@pytest.mark.parametrize(
    "column",
    [
        [[1], [], None, [2, 3]],
        [[], []],
        [[[1], []], None, [None]],
        [{"a": [1]}, None, {"a": None}],
        [[{"a": 1}], [None]],
        [None, [date(2024, 1, 2)]],
        [[Decimal("1.5")], []],
        [Decimal("1.5"), Decimal("100")],
        [datetime(2024, 1, 1, tzinfo=timezone(timedelta(hours=2))), None],
        [1] * 200 + [1.9],
    ],
)
def test_ordinary_columns_are_not_refused(column):
    rows = [{"x": value} for value in column]
    assert to_rows(to_frame(rows)) == rows


@seeded
@given(tables(), st.lists(ANYTHING | st.dictionaries(NAMES, ANYTHING), max_size=4), st.randoms(use_true_random=False))
def test_decoding_does_not_depend_on_where_batches_end(table, others, chance):
    schema, rows = table
    messages = [*map(encode_json_value, rows + others), b"", b"{", b"{}{}"]
    chance.shuffle(messages)
    for each in (schema, None):
        together, rejected = decode(each, messages)
        alone = [decode(each, [message]) for message in messages]
        assert rejected == [row for row, (_, bad) in enumerate(alone) if bad]
        assert same(together.rows(), [row for batch, _ in alone for row in batch.rows()])


@seeded
@given(tables(), st.lists(ANYTHING, min_size=1, max_size=5))
def test_csv_does_not_depend_on_batches_or_on_frames(table, cells):
    def encode(data, columns):
        return CsvFormat(columns=columns).validated().encoder(Context())(Batch.of(data))

    rows = [{"a": cell, "b": 1} for cell in cells]
    assert encode(rows, ["a", "b"]) == [line for row in rows for line in encode([row], ["a", "b"])]
    frame = decode(table[0], list(map(encode_json_value, table[1])))[0].frame()
    assert encode(frame, frame.columns) == encode(to_rows(frame), frame.columns)


@pytest.mark.parametrize(
    ("dtype", "text"),
    [
        (pl.Int64, "1.9"),
        (pl.Int64, '"1"'),
        (pl.Int64, "true"),
        (pl.Int8, "128"),
        (pl.UInt64, str(2**64)),
        (pl.Float32, "1e39"),
        (pl.String, "1"),
        (pl.Date, '"2024-02-30"'),
        (pl.Decimal(5, 2), "1.005"),
        (pl.Decimal(5, 2), "1000"),
        (pl.Enum(["x"]), '"y"'),
        (pl.List(pl.Enum(["x"])), '["y"]'),
        (pl.List(pl.UInt64), f"[{2**64}]"),
        (pl.Struct({"b": pl.Decimal(5, 2)}), '{"b": 1000}'),
        (pl.Struct({"b": pl.UInt64}), f'{{"b": {2**64}}}'),
        (pl.Datetime("ns"), '"9000-01-01T00:00:00"'),
        (pl.Duration("us"), '"P999999999D"'),
    ],
)
def test_a_value_that_does_not_fit_its_type_is_a_bad_record(dtype, text):
    batch, rejected = decode(pl.Schema({"a": dtype}), [b"{}", f'{{"a": {text}}}'.encode(), b'{"a": null}'])
    assert (batch.rows(), rejected) == ([{"a": None}] * 2, [1])


@pytest.mark.parametrize("depth", [DEEPEST_NESTING + 1, 600, 1_000_000])
@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'{"a":', b"}")])
def test_json_that_is_nested_too_deep_is_a_bad_record(depth, opening, closing):
    messages = [opening * n + b"1" + closing * n for n in (DEEPEST_NESTING, depth)]
    records, ((row, error),) = JsonFormat().decoder(None, Context())(messages)
    assert (row, str(error)) == (1, "the JSON is nested more than 64 deep")
    assert dumps(records) and len(to_frame(records)) == 1


@pytest.mark.parametrize("schema", [None, {"n": int, "text": str}, {"n": int, "text": str, "day": date}])
def test_each_bad_message_of_a_batch_is_a_dead_letter_of_its_own(kafka, schema):
    messages = [
        b'{"n": 1, "text": "a"}',
        b'{"n": 2, "te',
        b'{\n  "n": 3,\n  "text": "c"\n}',
        b'{"n": 4, "text": "\xff"}',
        b'{"n": 5}{"n": 6}',
        b"",
        b'{"n": 7, "text": "g"}',
    ]
    # Batches start small and double, so the last of these rounds is read as one batch.
    topic, dead, kept = kafka.create_topic(), kafka.create_topic(), sinks.memory()
    kafka.send(topic, messages * 3)
    pipeline = Pipeline("mixed")
    pipeline.on_error(dead_letter=sinks.kafka(dead))
    source = sources.kafka(topic, bootstrap_servers=kafka.address, bounded=True, format="json", schema=schema)
    pipeline.consume_from_source(source).terminate_with_sink(kept)
    run(pipeline, clock=Clock())
    assert [(row["n"], row["text"]) for row in kept.records] == [(1, "a"), (3, "c"), (7, "g")] * 3
    letters = [(int(dict(each.headers())["voltray.position"]), each.value()) for each in kafka.read(dead)]
    assert letters == [(offset, messages[offset % 7]) for offset in range(21) if offset % 7 in (1, 3, 4, 5)]


@pytest.mark.parametrize("columnar", [False, True])
def test_nan_is_null_in_the_json_of_every_sink(kafka, tmp_path, capsys, columnar):
    rows = [{"x": 1.5, "xs": [1.0]}, {"x": math.nan, "xs": [math.inf]}, {"x": 2.5, "xs": []}]
    topic = kafka.create_topic()
    pipeline = Pipeline("nan")
    stream = pipeline.consume_from_source(sources.collection(rows))
    stream = stream.with_columns(col("x")) if columnar else stream
    stream.terminate_with_sink(sinks.kafka(topic, bootstrap_servers=kafka.address, format="json"))
    stream.terminate_with_sink(sinks.single_file(tmp_path / "one"))
    stream.terminate_with_sink(sinks.file(tmp_path / "many", format="json"))
    stream.terminate_with_sink(sinks.stdout())
    run(pipeline, clock=Clock())
    files = [path.read_text().splitlines() for path in (tmp_path / "one", *(tmp_path / "many").iterdir())]
    for lines in ([each.value() for each in kafka.read(topic)], capsys.readouterr().out.splitlines(), *files):
        assert list(map(strict, lines)) == [rows[0], {"x": None, "xs": [None]}, rows[2]]
