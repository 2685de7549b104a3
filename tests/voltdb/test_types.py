"""Values arrive exactly as they were sent, or their record is rejected."""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
import voltclient
import voltdbclient
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from voltray.connectors.voltdb import decoding, encoding
from voltray.connectors.voltdb.types import Slot, VoltType, conform
from voltray.core.columns import to_frame

POLYGON = "POLYGON ((0.0 0.0, 1.0 0.0, 0.0 1.0, 0.0 0.0))"
quick = settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    database=None,
    suppress_health_check=HealthCheck,
)


def extremes(most):
    return st.sampled_from([-most, most]) | st.integers(-most, most)


VALUES = {
    "TINYINT": extremes(2**7 - 1),
    "SMALLINT": extremes(2**15 - 1),
    "INTEGER": extremes(2**31 - 1),
    "BIGINT": extremes(2**63 - 1),
    "FLOAT": st.floats(min_value=-1.5e308, allow_infinity=False),
    "DECIMAL": extremes(10**38 - 1).map(lambda digits: Decimal(f"{digits}e-12")),
    "VARCHAR(100)": (st.text(max_size=100) | st.just("żółć 日本語 🚀")).filter(lambda text: text != "\\N"),
    "VARBINARY(100)": st.binary(max_size=100),
    "TIMESTAMP": st.datetimes(
        datetime(1600, 1, 1),
        datetime(9999, 1, 1),
        timezones=st.sampled_from([UTC, timezone(timedelta(hours=5, minutes=45)), timezone(timedelta(hours=-11))]),
    ),
    "GEOGRAPHY_POINT": st.tuples(st.floats(-179, 180), st.floats(-89, 89)),
    "GEOGRAPHY": st.just(POLYGON),
}
NAMES = [f"C{place}" for place in range(len(VALUES))]
rows_of_every_type = st.lists(st.tuples(*(st.none() | values for values in VALUES.values())), min_size=1, max_size=20)


@pytest.fixture(scope="module")
def everything(create):
    columns = ", ".join(f"{name} {kind}" for name, kind in zip(NAMES, VALUES, strict=True))
    return create(f"CREATE TABLE {{t}} (k INTEGER NOT NULL PRIMARY KEY, {columns}); PARTITION TABLE {{t}} ON COLUMN k;")


@pytest.mark.parametrize("way", ["call", "load"])
@pytest.mark.parametrize("shape", ["rows", "frame"])
@quick
@given(rows=rows_of_every_type)
def test_every_type_reads_back_the_same(voltdb, client, everything, way, shape, rows):
    records = [(key, *row) for key, row in enumerate(rows)]
    if shape == "frame":
        records = to_frame([dict(zip(["K", *NAMES], record, strict=True)) for record in records])
    replies = (
        client.call_many(f"{everything}.upsert", records)
        if way == "call"
        else client.load(everything, records, upsert=True)
    )
    assert replies.rejections == []

    # The vendor's client reads a timestamp through a float, so it is asked for the microseconds.
    listed = ", ".join(NAMES).replace("C8", "CAST(C8 AS VARCHAR) AS C8")
    theirs = voltdb.sql(f"SELECT {listed} FROM {everything} WHERE k < {len(rows)} ORDER BY k")
    readers = {"C7": bytes, "C8": lambda text: datetime.fromisoformat(text).replace(tzinfo=UTC), "C10": str}
    assert [
        tuple(value if value is None else readers.get(name, lambda same: same)(value) for name, value in row.items())
        for row in theirs
    ] == rows

    ours, calls = client.call_many(f"{everything}.select", [[key] for key in range(len(rows))]).table()
    assert calls.tolist() == list(range(len(rows)))
    assert [(*row[1:10], row[10] and tuple(row[10]), row[11]) for row in ours.rows()] == rows


@pytest.fixture(scope="module")
def members(create, client):
    kinds = list(VALUES)[:9]
    table = create(
        f"CREATE TABLE {{t}} ({', '.join(f'{name} {kind}' for name, kind in zip(NAMES, kinds, strict=False))});"
        + "".join(
            f"CREATE PROCEDURE {{t}}{name} AS SELECT COUNT(*) FROM {{t}} WHERE {name} IN ?;" for name in NAMES[:9]
        )
    )
    row = (1, 2, 3, 4, 0.5, Decimal("1.25"), "é", b"\0\xff", datetime(2024, 1, 1, tzinfo=UTC))
    assert client.load(table, [row]).rejections == []
    return table, row


# SQL has no use for an array of TINYINT, which the server reads as a VARBINARY.
@pytest.mark.parametrize("place", range(1, 9), ids=list(VALUES)[1:9])
def test_arrays_of_every_type_arrive_whole(client, members, place):
    table, row = members
    other = (9, 9, 9, 9, 9.5, Decimal("-9"), "", b"", datetime(1999, 1, 1, tzinfo=UTC))[place]
    arrays = [[], [other], [other] * 300 + [row[place]], [], [row[place]]]
    replies = client.call_many(f"{table}C{place}", [[array] for array in arrays])
    assert replies.rejections == []
    assert replies.table()[0].to_series().to_list() == [0, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("TINYINT", 128),
        ("TINYINT", -128),
        ("SMALLINT", 2**15),
        ("INTEGER", 2**32 + 1),
        ("INTEGER", 1.5),
        ("INTEGER", "1.5"),
        ("INTEGER", Decimal("1.5")),
        ("INTEGER", float("nan")),
        ("BIGINT", -(2**63)),
        ("BIGINT", 2**63),
        ("BIGINT", 2**200),
        ("BIGINT", 1e19),
        ("BIGINT", datetime(2024, 1, 1)),
        ("FLOAT", 2**53 + 1),
        ("FLOAT", float("-inf")),
        ("FLOAT", "many"),
        ("DECIMAL", Decimal("0.0000000000001")),
        ("DECIMAL", Decimal(10**26)),
        ("DECIMAL", Decimal("NaN")),
        ("DECIMAL", "0.0000000000001"),
        ("DECIMAL", 1 / 3),
        ("DECIMAL", 1e-15),
        ("VARCHAR", b"\xff"),
        ("VARCHAR", "\ud800"),
        ("VARCHAR", {"a": 1}),
        ("VARCHAR", object()),
        ("VARBINARY", "00ff"),
        ("TIMESTAMP", 1_700_000_000_000),
        ("TIMESTAMP", 1_700_000_000),
        ("TIMESTAMP", "yesterday"),
        ("GEOGRAPHY_POINT", (181.0, 0.0)),
        ("GEOGRAPHY", "POLYGON (0 0)"),
    ],
    ids=lambda each: ascii(each)[:20],
)
def test_a_value_that_does_not_fit_is_named(kind, value):
    _, reasons = conform([None, value, None], Slot("X", VoltType[kind]))
    assert list(reasons) == [1]
    assert f"does not fit X ({kind})" in reasons[1]


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        ("INTEGER", [1, 2.0, "3", True, np.int16(5), Decimal(6), None], [1, 2, 3, 1, 5, 6, None]),
        ("DECIMAL", [0.1 + 0.2, "1.5", 2, Decimal("-0")], [Decimal("0.3"), Decimal("1.5"), 2, 0]),
        ("VARCHAR", [7, "é", "é".encode(), 1.5], ["7", "é", "é", "1.5"]),
        ("VARCHAR", [7, 1.5], ["7", "1.5"]),
        ("VARBINARY", [b"a", bytearray(b"b")], [b"a", b"b"]),
        (
            "TIMESTAMP",
            ["1970-01-01T01:00:01+01:00", "1970-01-01 00:00:02", datetime(1970, 1, 1, 0, 0, 3), date(1970, 1, 2), 5],
            [10**6, 2 * 10**6, 3 * 10**6, 86_400 * 10**6, 5],
        ),
    ],
)
def test_values_of_mixed_types_are_each_judged_alone(kind, values, expected):
    series, reasons = conform(values, Slot("X", VoltType[kind]))
    assert (series.to_list(), reasons) == (expected, {})


def test_a_frames_time_zone_is_honoured_and_nanoseconds_are_not_dropped():
    times = pl.Series([10**9, 10**9 + 1]).cast(pl.Datetime("ns", "Asia/Tokyo"))
    series, reasons = conform(times, Slot("X", VoltType.TIMESTAMP))
    assert (series[0], list(reasons)) == (10**6, [1])


def test_an_array_with_one_misfit_is_rejected_whole():
    _, reasons = conform([[1], [1, 2**40], None, [0] * 40_000, 5, []], Slot("X", VoltType.INTEGER, array=True))
    assert sorted(reasons) == [1, 2, 3, 4]


def test_dates_are_laid_out_as_by_the_vendors_client():
    """Only servers newer than the sandbox's have this type."""
    slot, days = Slot("X", VoltType.DATE), [date(2024, 2, 29), None]
    for day, row in zip(days, encoding.table_rows([slot], [conform(days, slot)[0]]).to_pylist(), strict=True):
        serializer = voltdbclient.FastSerializer()
        serializer.writeDate(day)
        assert row[4:] == bytes(serializer.getRawBytes())
        assert decoding._column(row, np.array([4]), VoltType.DATE)[0].to_list() == [day]


@quick
@given(keys=st.lists(extremes(2**63 - 1), min_size=1) | st.lists(st.text(max_size=70), min_size=1))
def test_keys_hash_as_in_the_vendors_client(client, keys):
    ring = voltclient.ElasticHashinator.from_bytes(client.call("@Statistics", "TOPO", 0)[1]["HASHCONFIG"][0])
    kind = VoltType.VARCHAR if isinstance(keys[0], str) else VoltType.BIGINT
    assert client.partitions(pl.Series(keys)).tolist() == [ring.get_partition_for_parameter(kind, key) for key in keys]
