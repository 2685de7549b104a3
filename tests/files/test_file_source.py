import gzip
import json
import os
import random
import shutil
import sys
from pathlib import Path

import polars as pl
import pytest
from files.file_helpers import read, saved

from voltray import BadRecord, ConfigError, Pipeline, VoltrayError, col, sinks, sources
from voltray.connectors.files.lines import split_lines
from voltray.connectors.files.positions import StoredListing
from voltray.core.clock import Clock
from voltray.core.sources import Bookmark
from voltray.testing import Simulation, run
from voltray.testing.conformance import SourceConformance, SourceSubject

SAMPLES = Path(__file__).parent / "samples"


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


class TestGrowingFile(SourceConformance):
    @pytest.fixture(params=[bytes, gzip.compress])
    def subject(self, tmp_path, request):
        path = saved(tmp_path, b"")

        def send(records):
            with path.open("ab") as file:
                file.write(request.param(json_lines(records)))

        return SourceSubject(sources.file(path, format="json", positions=tmp_path / "positions.json"), send)


class TestFolderOfTables(SourceConformance):
    @pytest.fixture(params=["csv", "parquet"])
    def subject(self, tmp_path, request):
        def send(records):
            getattr(pl.DataFrame(records), f"write_{request.param}")(tmp_path / f"{records[0]['n']:03}")

        return SourceSubject(sources.file(tmp_path, format=request.param, positions=tmp_path / "positions"), send)


class TestStdin(SourceConformance):
    @pytest.fixture
    def subject(self, tmp_path, monkeypatch):
        path = saved(tmp_path, b"")
        with path.open() as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            yield SourceSubject(sources.stdin(format="json"), lambda records: path.write_bytes(json_lines(records)))


@pytest.mark.parametrize(
    ("format", "text", "first"), [("lines", b"a\nb", "a"), ("csv", b"n;x\n1;2,5\n", {"n": 1, "x": 2.5})]
)
def test_stdin_gives_records_while_its_pipe_is_open(monkeypatch, format, text, first):
    reading, writing = os.pipe()
    kept = sinks.memory()
    with open(reading) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        pipeline = Pipeline("piped").consume_from_source(sources.stdin(format=format)).terminate_with_sink(kept)
        with Simulation(pipeline, clock=Clock()) as simulation:
            os.write(writing, text)
            simulation.run_until(lambda: kept.records, "60s")
            assert kept.records == [first]
            os.close(writing)
            simulation.wait()
    assert len(kept.records) == (2 if format == "lines" else 1)


def test_paths_folders_and_patterns(tmp_path):
    folder = tmp_path / "odd [name]"
    (folder / "deep").mkdir(parents=True)
    for name in ("b.log", "a, [1].log", ".hidden.log", "deep/c.log", "d.txt"):
        saved(folder, name, name)
    assert read(folder)[0] == ["a, [1].log", "b.log", "d.txt"]
    assert read(folder / "a, [1].log")[0] == ["a, [1].log"]
    assert read(f"{folder}/**/*.log")[0] == ["a, [1].log", "b.log", "deep/c.log"]
    assert read([folder / "d.txt", folder / "*.txt", folder / "b.log"])[0] == ["d.txt", "b.log"]
    assert sorted(read(folder, parallelism=3)[0]) == ["a, [1].log", "b.log", "d.txt"]
    with pytest.raises(VoltrayError, match=r'no file matches .*did you mean "d\.txt"'):
        read(folder / "d.text")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_text_is_the_same_however_it_was_saved(tmp_path, encoding, ending, pack):
    lines = ["Grüße", "", "世界 \u2028 🙂", "last"]
    assert read(saved(tmp_path, pack(ending.join(lines).encode(encoding)))) == (lines, [])


def test_another_encoding_must_be_named(tmp_path):
    path = saved(tmp_path, "ok\nGrüße\n".encode("cp1252"))
    records, (letter,) = read(path)
    assert (records, letter.position, letter.value) == (["ok"], 2, b"Gr\xfc\xdfe")
    assert 'encoding="cp1252"' in letter.error
    assert read(path, encoding="cp1252") == (["ok", "Grüße"], [])


@pytest.mark.parametrize("seed", range(200))
def test_lines_do_not_depend_on_where_reads_end(seed):
    chance = random.Random(seed)
    text = b"".join(chance.choices([b"a", b"bcd", b"\n", b"\r", b"\r\n"], k=40))
    cuts = sorted(chance.choices(range(len(text)), k=chance.randrange(30)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    found = [
        (number, None if block.problem else line)
        for block in split_lines(pieces, 5)
        for number, line in zip(block.numbers, block.values, strict=True)
    ]
    assert found == [(number, None if len(line) > 5 else line) for number, line in enumerate(text.splitlines(), 1)]


def test_an_endless_line_is_refused_before_it_ends():
    pieces = iter([b"x" * 1000] * 1000)
    assert "max_line_size" in next(split_lines(pieces, 2500)).problem
    assert len(list(pieces)) == 997


def test_bad_json_lines_are_named_by_their_line(tmp_path):
    path = saved(tmp_path, '{"a": 1}\n\n{"a":\n  \n' + "x" * 100 + '\n{"a": 2}\n')
    records, dead = read(path, format="jsonl", max_line_size=50)
    assert records == [{"a": 1}, {"a": 2}]
    assert [(letter.position, letter.value) for letter in dead] == [(3, '{"a":'), (5, "x" * 100)]
    with pytest.raises(BadRecord, match=r"input@\w+:3: "):
        run(Pipeline("p").consume_from_source(sources.file(path, format="json")).terminate_with_sink(sinks.blackhole()))


@pytest.mark.parametrize(
    ("content", "format", "message"),
    [
        (b'[\n  {"a": 1}\n]', "json", "one JSON document"),
        (b"PK\x03\x04...", "csv", "workbook"),
        (b"PAR1\x15\x04", "lines", 'format="parquet"'),
        (b"a,b\n1,2\n", "parquet", "[Pp]arquet"),
        (gzip.compress(b"line\n" * 1000)[:-12], "lines", "ended before"),
    ],
)
def test_a_file_of_another_kind_gets_one_clear_error(tmp_path, content, format, message):
    with pytest.raises(VoltrayError, match=f"cannot read .*input: .*{message}"):
        read(saved(tmp_path, content), format=format)


def test_options_that_cannot_work_are_refused(tmp_path):
    for options in ({"schema": {"a": int}}, {"encoding": "klingon"}, {"max_line_size": "big"}):
        with pytest.raises(ConfigError):
            read(tmp_path, **options)


def test_parquet_with_a_schema_loses_nothing(tmp_path):
    pl.DataFrame({"a": [1.0, 2.0], "b": [1.5, 2.5], "c": ["x", "y"]}).write_parquet(tmp_path / "t", row_group_size=1)
    assert read(tmp_path, format="parquet", schema={"c": str, "a": int})[0] == [{"c": "x", "a": 1}, {"c": "y", "a": 2}]
    with pytest.raises(VoltrayError, match="truncated"):
        read(tmp_path, format="parquet", schema={"b": int})


def test_a_shorter_file_that_starts_alike_is_read_from_its_start(tmp_path, monkeypatch):
    head = [f"line {n}" for n in range(20_000)]
    path, output, positions = tmp_path / "input", tmp_path / "output", tmp_path / "positions.json"
    synced = {}
    real_fsync, real_commit = os.fsync, StoredListing.commit

    def fsync(descriptor):
        real_fsync(descriptor)
        synced[os.fstat(descriptor).st_ino] = os.fstat(descriptor).st_size

    def commit(self, bookmarks):
        for bookmark in bookmarks.values():
            newest = max(output.iterdir())
            assert newest.read_bytes()[: synced[newest.stat().st_ino]].count(b"\n") >= bookmark.position - 1
            assert output.stat().st_ino in synced
        real_commit(self, bookmarks)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(StoredListing, "commit", commit)

    def copy(lines):
        path.write_text("".join(f"{line}\n" for line in lines))
        source = sources.file(path, positions=positions)
        run(Pipeline("copy").consume_from_source(source).terminate_with_sink(sinks.file(output)), clock=Clock())
        assert json.loads(positions.read_text())["files"][str(path)]["position"] == len(lines) + 1

    copy([*head, "old 1", "old 2"])
    copy([*head, "new"])
    copy([*head, "new"])
    assert [file.read_text().splitlines() for file in sorted(output.iterdir())] == [
        [*head, "old 1", "old 2"],
        [*head, "new"],
    ]


def test_a_replaced_file_has_new_ids_and_a_grown_one_keeps_them(tmp_path):
    def ids(text):
        return [each.id for each in read(saved(tmp_path, text), format="json", positions=tmp_path / "kept")[1]]

    (first,), (second,), (other,) = ids("a\n"), ids("a\nb\n"), ids("c\n")
    assert second == first.removesuffix("1") + "2"
    assert other != first


def test_a_line_that_was_still_being_written_is_read_again_whole(tmp_path):
    positions = tmp_path / "kept"
    assert read(saved(tmp_path, "one\ntw"), positions=positions)[0] == ["one", "tw"]
    assert read(saved(tmp_path, "one\ntwo\nthree"), positions=positions)[0] == ["two", "three"]
    assert read(saved(tmp_path, "one\ntwo\nthree\nfour\n"), positions=positions)[0] == ["four"]


def test_a_file_that_is_replaced_during_a_run_stops_it(tmp_path):
    path = saved(tmp_path, "one\n")
    with Simulation(Pipeline("p").consume_from_source(sources.file(path)).terminate_with_sink(sinks.memory())) as job:
        path.write_text("two\n")
        with pytest.raises(VoltrayError, match="replaced"):
            job.wait()


def test_positions_stored_in_format_1_still_open(tmp_path):
    data = str(shutil.copy(SAMPLES / "letters.txt", tmp_path))
    positions = saved(tmp_path, (SAMPLES / "positions-1.json").read_text().replace("/data/letters.txt", data), "kept")
    listing = StoredListing([data], positions)
    assert listing.load([data]) == {data: Bookmark(3, "the runtime's own text")}
    with pytest.raises(VoltrayError, match="another running pipeline"):
        read(data, positions=positions)
    listing.close()
    assert read(data, positions=positions)[0] == ["c", "d"]


@pytest.mark.parametrize(("text", "message"), [('{"voltray_positions": 2}', "newer voltray"), ("x", "not a file of")])
def test_unknown_positions_are_refused_and_left_alone(tmp_path, text, message):
    with pytest.raises(VoltrayError, match=message):
        read(saved(tmp_path, "a\n"), positions=saved(tmp_path, text, "kept"))
    assert (tmp_path / "kept").read_text() == text


def test_file_to_file_on_ray(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in range(2):
        pl.DataFrame({"n": range(part, 10_000, 2)}).with_columns(text=pl.lit("a,b")).write_csv(f"{part}.csv")
    pipeline = Pipeline("files")
    stream = pipeline.consume_from_source(sources.file("*.csv", format="csv", positions="kept")).filter(col("n") > 9)
    stream.terminate_with_sink(sinks.file("out", format="parquet"))
    stream.terminate_with_sink(sinks.single_file("all.jsonl")).execute(parallelism=2)
    expected = [{"n": n, "text": "a,b"} for n in range(10, 10_000)]
    assert pl.read_parquet("out/*.parquet").sort("n").to_dicts() == expected
    assert pl.read_ndjson("all.jsonl").sort("n").to_dicts() == expected
