"""Positions keep the runtime's text, so windows on files go on from one run to the next."""

import json

from voltray import Pipeline, agg, sinks, sources, windows
from voltray.testing import Simulation, run


def add(path, seconds):
    with path.open("a") as file:
        file.writelines(json.dumps({"ts": 1_700_000_000_000 + second * 1000}) + "\n" for second in seconds)


def counting(folder, **window):
    pipeline, kept, dead = Pipeline("counts"), sinks.memory(), sinks.memory()
    pipeline.on_error(dead_letter=dead)
    source = sources.file(folder / "*.jsonl", format="json", positions=folder / "positions")
    stream = pipeline.consume_from_source(source).window(windows.tumbling("10s", time="ts", **window))
    stream.aggregate(n=agg.count()).terminate_with_sink(kept)
    return pipeline, lambda: [row["n"] for row in kept.records], dead


def test_a_stopped_run_leaves_its_open_windows_to_the_next(tmp_path):
    add(tmp_path / "a.jsonl", range(1000))
    pipeline, counts, _ = counting(tmp_path, grace="0s")
    with Simulation(pipeline) as simulation:
        simulation.run_until(counts)
        simulation.stop()
    assert len(counts()) < 100
    run(pipeline)
    assert counts() == [10] * 100


def test_later_files_go_on_and_records_of_closed_windows_are_never_dropped(tmp_path):
    pipeline, counts, dead = counting(tmp_path)
    add(tmp_path / "a.jsonl", [1, 2, 3])
    run(pipeline)
    run(pipeline)
    assert counts() == [3]
    add(tmp_path / "a.jsonl", [11])
    add(tmp_path / "b.jsonl", [12, 4, 25])
    run(pipeline)
    assert (counts(), [letter.position for letter in dead.records]) == ([3, 2, 1], [2])
