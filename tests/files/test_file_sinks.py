import csv
import errno
import gzip
import io
import json
import os
import shutil
from pathlib import Path

import polars as pl
import pytest
from files.file_helpers import read, saved, write

from voltray import ConfigError, Pipeline, VoltrayError, sinks
from voltray.core.batch import Batch
from voltray.core.context import Context
from voltray.testing import LogSource, Simulation, eventually
from voltray.testing.conformance import SinkConformance, SinkSubject


def rows_of(path):
    if path.suffix == ".parquet":
        return pl.read_parquet(path).to_dicts()
    text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()
    if ".csv" in path.suffixes:
        rows = csv.DictReader(io.StringIO(text))
        return [{"n": int(row["n"]), "text": row["text"].replace("'=", "=")} for row in rows]
    return list(map(json.loads, text.splitlines()))


def visible(folder):
    return sorted(folder.glob("[!.]*"))


class TestFileSink(SinkConformance):
    @pytest.fixture(params=[("json", "none"), ("csv", "gzip"), ("parquet", "none")])
    def subject(self, tmp_path, request):
        sink = sinks.file(tmp_path, format=request.param[0], compression=request.param[1], roll_size="1500B")
        return SinkSubject(sink, lambda: [row for path in visible(tmp_path) for row in rows_of(path)])


class TestSingleFileSink(SinkConformance):
    @pytest.fixture(params=[("a.jsonl.gz", None), ("a.csv", "csv"), ("a.parquet", None)])
    def subject(self, tmp_path, request):
        path = tmp_path / "new" / request.param[0]
        return SinkSubject(sinks.single_file(path, format=request.param[1]), lambda: rows_of(path))


def test_files_roll_at_their_size_and_no_record_is_split(tmp_path):
    lines = [f"{n:09}" for n in range(95)] + ["x" * 300, "last"]
    write(lines, sinks.file(tmp_path, roll_size=100))
    assert [path.stat().st_size for path in visible(tmp_path)] == [100] * 9 + [50, 301, 5]
    assert read(tmp_path)[0] == lines


def test_files_roll_by_time(tmp_path):
    log = LogSource()
    pipeline = Pipeline("p").consume_from_source(log).terminate_with_sink(sinks.file(tmp_path, roll_interval="1m"))
    with Simulation(pipeline) as simulation:
        for line in "abc":
            log.append([line])
            simulation.advance("40s")
    assert [path.read_text() for path in visible(tmp_path)] == ["a\nb\n", "c\n"]


def test_a_parquet_file_appears_on_time_without_another_record(tmp_path):
    writer = sinks.file(tmp_path, format="parquet", roll_interval="50ms").validated().open(Context())
    writer.write(Batch.of(pl.DataFrame({"n": [1]})))
    assert rows_of(eventually(lambda: visible(tmp_path))[0]) == [{"n": 1}]
    writer.close()


def test_records_end_in_one_delimiter(tmp_path):
    write(["a", "b|", b"\xff", {"c": 1}, ""], sinks.single_file(tmp_path / "out", delimiter="|"))
    assert (tmp_path / "out").read_bytes() == b'a|b|\xff|{"c":1}||'


def test_a_name_cannot_leave_the_folder(tmp_path):
    write(["a"], sinks.file(tmp_path / "out"), name="../../-rf *\n" + "é" * 300)
    (path,) = (path for path in tmp_path.rglob("*") if path.is_file())
    assert path.parent == tmp_path / "out"
    assert path.name.startswith("_-rf_éé")


def test_a_single_file_is_added_to_unless_told_otherwise(tmp_path):
    path = saved(tmp_path, "no end")
    write(["a"], sinks.single_file(path))
    assert path.read_text() == "no end\na\n"
    log = LogSource()
    pipeline = Pipeline("p").consume_from_source(log).terminate_with_sink(sinks.single_file(path, overwrite=True))
    with Simulation(pipeline) as simulation:
        for line in "bc":
            log.append([line])
            simulation.advance("5s")
            simulation.crash()
    assert path.read_text() == "b\nc\n"


def test_a_full_disk_is_waited_out_and_leaves_no_half_write(tmp_path, monkeypatch):
    failures = iter([False] * 3 + [True] * 3)
    real = os.fsync

    def fsync(descriptor):
        if next(failures, False):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    lines = list(map(str, range(200)))
    write(lines, sinks.single_file(tmp_path / "out"))
    assert next(failures, None) is None
    assert (tmp_path / "out").read_text().split() == lines


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(VoltrayError, match=r"cannot write to .*input/out"):
        write(["a"], sinks.file(saved(tmp_path, "") / "out"))
    with pytest.raises(ConfigError, match='format="csv"'):
        write(["a"], sinks.single_file(tmp_path / "a.csv"))


@pytest.mark.parametrize("cut", [0, 3, 8, 20, 200])
def test_a_spool_in_format_1_that_a_crash_left_becomes_its_file(tmp_path, cut):
    spool = Path(shutil.copy(Path(__file__).parent / "samples/spool-1", tmp_path / ".left.parquet.spool-1"))
    os.truncate(spool, spool.stat().st_size - cut)
    write([], sinks.file(tmp_path, format="parquet"))
    assert list(tmp_path.iterdir()) == [tmp_path / "left.parquet"]
    expected = [{"n": 1}, {"n": 2}] if cut else [{"n": 1, "x": None}, {"n": 2, "x": None}, {"n": 3, "x": "y"}]
    assert rows_of(tmp_path / "left.parquet") == expected


def test_a_living_writer_keeps_its_spool(tmp_path):
    sink = sinks.file(tmp_path, format="parquet")
    writer = sink.validated().open(Context())
    writer.write(Batch.of(pl.DataFrame({"n": [1]})))
    write([], sink)
    assert not visible(tmp_path)
    writer.close()
    assert rows_of(*visible(tmp_path)) == [{"n": 1}]


def test_parquet_columns_widen_and_lose_nothing(tmp_path):
    records = [{"a": None}, {"a": 1, "b": 2**60 + 1}, {"a": 1.5, "c": {"d": [1]}}, {"a": "text"}, {"b": 0.5}, {}]
    dead = write(records, sinks.single_file(tmp_path / "one.parquet"))
    assert sorted(letter.position for letter in dead) == [3, 4, 5]
    assert rows_of(tmp_path / "one.parquet") == [{"a": None, "b": None, "c": None} | each for each in records[:3]]
    assert not write(records[:5], sinks.file(tmp_path / "many", format="parquet"))
    found = [row for path in visible(tmp_path / "many") for row in rows_of(path)]
    assert [{name: value for name, value in row.items() if value} for row in found] == [{}, *records[1:5]]


def test_a_record_of_several_lines_stays_in_one_file(tmp_path):
    records = [f"{n}a\n{n}b" if n % 9 == 0 else f"{n}\n" if n % 31 == 0 else str(n) for n in range(200)]
    write(records, sinks.file(tmp_path, roll_size=20))
    texts = [path.read_text() for path in visible(tmp_path)]
    assert "".join(texts) == "".join(record.removesuffix("\n") + "\n" for record in records)
    assert not any(text.endswith("a\n") for text in texts)
