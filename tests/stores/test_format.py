"""What an earlier release stored must open in this one."""

import base64
import json

import polars as pl
import pytest
import rocksdict
from stores import sample
from stores_help import open_shelf, summing

from voltray import VoltrayError, sinks, sources
from voltray.core.windows.stored_pages import stable_hashes
from voltray.testing import LogSource, Simulation, run


def lay_out(place, manifest, pages, request):
    """Writes the documented layout by hand."""
    manifest, pages = json.dumps(manifest).encode(), {name: base64.b64decode(page) for name, page in pages.items()}
    if place.kind() == "rocksdb":
        with rocksdict.Rdict(str(place.path / "window"), rocksdict.Options(raw_mode=True)) as database:
            database[b"manifest"] = (7).to_bytes(8, "big") + manifest
            for name, page in pages.items():
                database[b"page/" + name.encode()] = page
        return
    sql = request.getfixturevalue("voltdb").sql
    sql(f"INSERT INTO voltray_windows_1 (name, version, manifest) VALUES ('{place.name}', 7, '{manifest.hex()}')")
    for name, page in pages.items():
        values = f"'{name}', 0, '{place.name}', '{page.hex()}'"
        sql(f"INSERT INTO voltray_pages_1 (page, part, name, contents) VALUES ({values})")


@pytest.mark.parametrize("shape", sample.WINDOWS)
def test_the_sample_of_format_1_goes_on_where_it_left_off(store, shape, request):
    run(summing(sources.collection([]), store("other"))[0])
    stored = json.loads(sample.PATH.read_text())[shape]
    if store().kind() == "voltdb":
        # A shared store files everything under the job's name.
        for entry in (*stored["manifest"]["covers"], *stored["manifest"]["members"].values()):
            entry["job"] = "sample"
    lay_out(store(), stored["manifest"], stored["pages"], request)

    def results(place):
        log, kept = LogSource(), sinks.memory()
        log.append([*sample.EVENTS, {"k": "end", "ts": 900_000, "v": 0}])
        with Simulation(sample.define(log, sample.WINDOWS[shape], place, kept)) as simulation:
            simulation.advance("1s")
            covered = simulation.status().total("covered_records")
        frame = kept.frame().with_columns(pl.col("std").round(6)).sort("k", "all")
        return covered, (frame.drop("window_start", "window_end") if shape == "count" else frame).rows()

    covered, resumed = results(store())
    assert covered == stored["manifest"]["covers"][0]["position"] > 0
    assert resumed == results(None)[1]


def test_a_newer_format_is_refused(store):
    run(summing(sources.collection([]), store("other"))[0])
    with open_shelf(store()) as shelf:
        shelf.swap(0, b'{"voltray": 2}')
    with pytest.raises(VoltrayError, match="written by a newer voltray, in format 2; upgrade"):
        run(summing(sources.collection([]), store())[0])


def test_keys_keep_their_branches():
    frame = pl.DataFrame({"text": ["a", "größe", None], "whole": [1, -7, None], "real": [1.0, -7.0, None]})
    assert stable_hashes(frame, ["whole"]).tolist() == stable_hashes(frame, ["real"]).tolist()
    assert (stable_hashes(frame, ["text", "whole"]) % 8**6).tolist() == [107024, 79735, 0]
