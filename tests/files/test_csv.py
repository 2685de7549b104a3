import csv
import io
import random
from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pytest
from files.file_helpers import read, saved, write

from voltray import VoltrayError, sinks
from voltray.connectors.files import source
from voltray.connectors.files.csv import CsvFormat
from voltray.core.batch import Batch
from voltray.core.context import Context

ROWS = [
    {"id": 1, "name": "Zoë, A", "price": 1234.5, "day": date(2024, 1, 2), "zip": "01234", "paid": True},
    {"id": 2, "name": None, "price": None, "day": date(2024, 3, 25), "zip": "99999", "paid": False},
]
SCHEMA = {"id": int, "name": str, "price": float, "day": date, "zip": str, "paid": bool}
CLEAN = 'id,name,price,day,zip,paid\n1,"Zoë, A",1234.5,2024-01-02,01234,true\n2,,,2024-03-25,99999,false\n'
HEADER, FIRST, SECOND = CLEAN.splitlines(keepends=True)


def dated(first, second):
    return CLEAN.replace("2024-01-02", first).replace("2024-03-25", second)


SAVED = {
    "clean": CLEAN,
    "Excel's UTF-8": CLEAN.replace("\n", "\r\n").replace("true", "TRUE").encode("utf-8-sig"),
    "Excel's Unicode text": CLEAN.replace(",", "\t").replace("\t A", ", A").encode("utf-16"),
    "German": "id;name;price;day;zip;paid\n1;Zoë, A;1.234,5;02.01.2024;01234;true\n2;;;25.03.2024;99999;false\n",
    "hint": "sep=|\n" + CLEAN.replace(",", "|").replace("| A", ", A"),
    "title": "Sales, by day\n\n" + CLEAN,
    "padded title": "Sales,,,,,\nMade,2024-05-01,,,,\n,,,,,\n" + CLEAN,
    "empty rows": f"\n{HEADER}\n{FIRST},,,,,\n  \n{SECOND}\n\n",
    "two files joined": HEADER + FIRST + HEADER + SECOND,
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "rows that end in a comma": HEADER + (FIRST + SECOND).replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", ", ").replace(",  A", ", A"),
    "thousands": CLEAN.replace("1234.5", '"1,234.50"').replace(",,,", ",,N/A,"),
    "American": dated("1/2/2024", "3/25/2024"),
    "British": dated("02/01/24", "25/03/24"),
    "month names": dated("2-Jan-24", '"March 25, 2024"'),
}


@pytest.mark.parametrize("schema", [None, SCHEMA])
@pytest.mark.parametrize("way", SAVED)
def test_a_table_is_the_same_however_it_was_saved(tmp_path, way, schema):
    assert read(saved(tmp_path, SAVED[way]), format="csv", schema=schema) == (ROWS, [])


@pytest.mark.parametrize(
    ("text", "message", "options", "value"),
    [
        ("n,x\n1,01/02/2024\n", "line 2.*'01/02/2024'.*day_first", {"day_first": True}, date(2024, 2, 1)),
        ("n,x\n1,01/02/2024\n", "day_first", {"day_first": False}, date(2024, 1, 2)),
        ("n;x\n1;1.234\n", "line 2.*'1.234'.*decimal", {"decimal": ","}, 1234),
        ('n,x\n1,"1,234"\n', "decimal", {"decimal": ","}, 1.234),
        ("1,2\n3,4\n", "line 1 looks like data", {"header": False, "columns": ["n", "x"]}, 2),
        ("n,x,\na,b,c\nd,e,f\n", 'either may be the header.*"skip_lines": 0', {"skip_lines": 0}, "b"),
        ("By,Ann\nn,x,y\nd,e,f\n", "either may be the header", {"skip_lines": 1}, "e"),
        ("x,x\n1,2\n", 'two columns "x"', {"columns": ["n", "x"]}, 2),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_option_that_settles_it(tmp_path, text, message, options, value):
    path = saved(tmp_path, text)
    with pytest.raises(VoltrayError, match=message):
        read(path, format="csv")
    assert read(path, format={"csv": options})[0][0]["x"] == value


def test_times(tmp_path):
    text = "a;b;c\n2024-01-02T03:04:05Z;1/13/2024 3:04 PM;1.2.10\n2024-01-02 05:04:05+02:00;1/2/2024 12:00:01 AM;1.2.11"
    moment = datetime(2024, 1, 2, 3, 4, 5, tzinfo=UTC)
    assert read(saved(tmp_path, text), format="csv")[0] == [
        {"a": moment, "b": datetime(2024, 1, 13, 15, 4), "c": "1.2.10"},
        {"a": moment, "b": datetime(2024, 1, 2, 0, 0, 1), "c": "1.2.11"},
    ]


def test_bad_rows_stand_alone_with_their_lines(tmp_path):
    rows = ["Title", "n,x", "1,a", "2", "3,b,c", '4,"two', 'lines"', "5.5,d", '6,"stray', "7,e", '8,"f"', '9,5" disk']
    records, dead = read(saved(tmp_path, "\n".join([*rows, '10,"cut'])), format="csv", schema={"n": int, "x": str})
    assert [tuple(row.values()) for row in records] == [(1, "a"), (4, "two\nlines"), (7, "e"), (8, "f"), (9, '5" disk')]
    assert [letter.position for letter in dead] == [4, 5, 8, 9, 13]
    assert [letter.value for letter in dead] == ["2", "3,b,c", "5.5,d", '6,"stray', '10,"cut']


def test_no_row_is_taken_for_a_title_or_a_comment(tmp_path):
    records, dead = read(saved(tmp_path, "a,b\n#1,2\n3,4,5\n"), format="csv")
    assert (records, [letter.position for letter in dead]) == ([{"a": "#1", "b": 2}], [3])


def test_a_value_past_the_sample_is_never_rounded(tmp_path):
    records, (letter,) = read(saved(tmp_path, "n,x\n" + "1,a\n" * 25_000 + "1.9,a\n"), format="csv")
    assert (len(records), letter.position) == (25_000, 25_002)
    assert "schema" in letter.error


def test_a_schema_finds_its_columns_or_says_which_is_missing(tmp_path):
    path = saved(tmp_path, "Unit Price,other\n1.50,x\n1.505,y\n")
    records, dead = read(path, format="csv", schema={"unit_price": pl.Decimal(10, 2)})
    assert (records, len(dead)) == ([{"unit_price": Decimal("1.50")}], 1)
    with pytest.raises(VoltrayError, match='no column "others"; did you mean "other"'):
        read(path, format="csv", schema={"others": str})


@pytest.mark.parametrize("text", ["", "\n\n", "a,b\n", ",,\n"])
def test_an_empty_table(tmp_path, text):
    assert read(saved(tmp_path, text), format="csv") == ([], [])


@pytest.mark.parametrize("seed", range(25))
def test_what_pythons_csv_writes_is_read_wherever_reads_end(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(source, "PIECE_BYTES", chance.choice([7, 50, 10_000]))
    rows = [
        {"n": n} | {name: "".join(chance.choices('ab ,;"\né', k=chance.randrange(1, 6))) for name in "xy"}
        for n in range(30)
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, ["n", "x", "y"], delimiter=chance.choice(",;\t|"), quoting=chance.choice([0, 1]))
    writer.writeheader()
    writer.writerows(rows)
    assert read(saved(tmp_path, text.getvalue()), format="csv") == (rows, [])


def test_text_stays_text_in_a_spreadsheet_and_reads_back(tmp_path):
    texts = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", " =1", "'=1", "'plain", "-5", "a=b"]
    rows = [{"=name": text, "n": -1} for text in texts]
    write(rows, sinks.single_file(tmp_path / "out.csv", format="csv"))
    with (tmp_path / "out.csv").open() as file:
        cells = list(csv.reader(file))
    assert cells == [["'=name", "n"], *([f"'{text}", "-1"] for text in texts[:7]), *([t, "-1"] for t in texts[7:])]
    assert read(tmp_path / "out.csv", format="csv") == (rows, [])


def test_rows_go_under_the_columns_that_the_file_has(tmp_path):
    path = saved(tmp_path, "b,a\n0,0\n")
    records = [{"a": 1, "b": 2}, {"a": 1.5}, {"a": 3, "c": 4}, {"b": [1, "x"], "a": 2**70, "c": None}]
    (letter,) = write(records, sinks.single_file(path, format="csv"))
    assert (letter.position, 'no column "c"' in letter.error) == (2, True)
    assert path.read_text() == f'b,a\n0,0\n2,1\n,1.5\n"[1,""x""]",{2**70}\n'


def test_messages_are_single_rows():
    format, schema = CsvFormat().validated(), pl.Schema({"n": pl.Int64, "x": pl.String})
    rows = [{"n": 1, "x": "two\nlines"}, {"n": 2, "x": "=1"}]
    messages = format.encoder(Context())(Batch.of(rows))
    assert messages == [b'1,"two\nlines"', b"2,'=1"]
    for bad in ([b"3,a\n4,b", b""], [b'5,"a', b'b"'], [b"6,\xff", b"x,y"]):
        frame, rejections = format.decoder(schema, Context())([messages[0], *bad, messages[1] + b"\n"])
        assert (frame.to_dicts(), [row for row, _ in rejections]) == (rows, [1, 2])


def test_odd_cells_in_a_column_of_numbers(tmp_path, caplog):
    records, dead = read(saved(tmp_path, "a,b\n(1.50),1\n2.5-,2\n#DIV/0!,3\n4,about 4\n"), format="csv")
    assert records == [{"a": -1.5, "b": "1"}, {"a": -2.5, "b": "2"}, {"a": 4, "b": "about 4"}]
    assert [letter.position for letter in dead] == [4]
    assert "on line 5, \"b\" is 'about 4', so this column of numbers is read as text" in caplog.text


def test_the_unnamed_index_that_pandas_writes(tmp_path):
    assert read(saved(tmp_path, ",a\n0,x\n"), format="csv") == ([{"column_1": 0, "a": "x"}], [])
