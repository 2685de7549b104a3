"""The benchmarks' output check passes right results, and fails wrong ones."""

from importlib import import_module
from pathlib import Path

import polars as pl
import pytest


@pytest.fixture(params=["transform", "tumbling"])
def case(request, monkeypatch):
    """A check that returns how many results were right, the right results in order, and the error."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    checking = import_module("benchmarks.checking")
    workload = import_module("benchmarks.workloads").WORKLOADS[request.param]
    frame = workload.input.make(300_000)
    expectation = checking.Expectation(workload, frame)

    def check(rows, complete):
        return expectation.check(expectation.parse(rows.write_ndjson().encode()), complete, provisional=False)

    return check, workload.expected(frame).sort("at").drop("lane", "at"), checking.RunFailed


def test_a_whole_output_passes(case):
    check, rows, _ = case
    assert check(rows, complete=True) == len(rows)


def test_a_prefix_passes_only_if_the_engine_was_stopped(case):
    check, rows, failed = case
    half = rows.head(len(rows) // 2)
    assert check(half, complete=False) == len(half)
    with pytest.raises(failed, match="missing"):
        check(half, complete=True)


@pytest.mark.parametrize("complete", [True, False])
def test_one_missing_repeated_or_wrong_result_fails(case, complete):
    check, rows, failed = case
    wrong = rows.head(1).with_columns(pl.nth(-1) + 1)
    for spoiled, words in [
        (rows[1:], "missing"),
        (rows.vstack(rows[:1]), "repeated"),
        (rows[1:].vstack(wrong), "wrong"),
    ]:
        with pytest.raises(failed, match=words):
            check(spoiled, complete)
