"""YAML pipelines beside the same pipelines in Python: `python -m benchmarks.features.definitions [--scale 0.1]`.

Each reads JSON lines from a file, filters and reshapes them, and writes JSON lines. They run without Ray, which treats
them all alike and so would only bring the ratios closer to 1.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import polars as pl

from voltray import Pipeline, Stream, col, sinks, sources
from voltray.core.clock import Clock
from voltray.definitions import load_definition
from voltray.testing import run

PAIRS = 5
SHAPES = {"small": (200_000, 8), "large": (25_000, 1000)}
"""The number of records, and the length of the note in each."""
SCHEMA = {"auction": "int", "price": "int", "note": "str"}


def convert(bid: dict[str, Any]) -> dict[str, Any] | None:
    if bid["price"] % 10 == 0:
        return None
    return {"auction": bid["auction"], "cents": bid["price"] * 100, "note": bid["note"].upper()}


def by_function(bids: Stream[Any]) -> Stream[Any]:
    return bids.process_with(convert)


def by_expression(bids: Stream[Any]) -> Stream[Any]:
    kept = bids.filter(col("price") % 10 != 0)
    return kept.select("auction", cents=col("price") * 100, note=col("note").str.to_uppercase())


SQL = """
  - filter: price % 10 <> 0
  - select: auction, price * 100 AS cents, upper(note) AS note
"""
PYTHON = """
  - python: |
      def process(bid):
          if bid["price"] % 10 == 0:
              return None
          return {"auction": bid["auction"], "cents": bid["price"] * 100, "note": bid["note"].upper()}
"""
JAVASCRIPT = """
  - javascript: |
      function process(bid) {
        if (bid.price % 10 == 0) return null;
        return {auction: bid.auction, cents: bid.price * 100, note: bid.note.toUpperCase()};
      }
"""
CASES = [("SQL", SQL, by_expression, 0.95), ("Inline Python", PYTHON, by_function, 0.95)]
CASES += [("JavaScript", JAVASCRIPT, by_function, 0.25)]


def in_python(folder: Path, stages: Callable[[Stream[Any]], Stream[Any]], schema: dict[str, str] | None) -> Pipeline:
    bids = Pipeline().consume_from_source(sources.file(str(folder / "in.jsonl"), format="json", schema=schema))
    return stages(bids).terminate_with_sink(sinks.single_file(str(folder / "out.jsonl"), overwrite=True)).pipeline


def in_yaml(folder: Path, processors: str, schema: dict[str, str] | None) -> Pipeline:
    (folder / "pipeline.yaml").write_text(
        f"source:\n  file: {{path: '{folder}/in.jsonl', format: json, schema: {schema or 'null'}}}\n"
        f"processors:{processors}"
        f"sink:\n  single-file: {{path: '{folder}/out.jsonl', overwrite: true}}\n"
    )
    return load_definition(folder / "pipeline.yaml")


def seconds_of(pipeline: Pipeline, folder: Path, expected: bytes, timer: Callable[[], float]) -> float:
    began = timer()
    run(pipeline, parallelism=1, clock=Clock())
    taken = timer() - began
    if (folder / "out.jsonl").read_bytes() != expected:
        raise SystemExit(f"{pipeline.graph.name} wrote the wrong output")
    (folder / "out.jsonl").unlink()
    return taken


def write_input(folder: Path, count: int, note_length: int) -> bytes:
    """Returns the output that it should give."""
    number = pl.int_range(count)
    note = number.cast(pl.String).str.pad_start(note_length, "n")
    bids = pl.select(auction=number % 1009, price=number * 7919 % 100_003, note=note)
    bids.write_ndjson(folder / "in.jsonl")
    return pl.DataFrame(list(filter(None, map(convert, bids.iter_rows(named=True))))).write_ndjson().encode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="Multiplies the number of records.")
    parser.add_argument("--cpu", action="store_true", help="Measure CPU time, as suits a busy machine.")
    arguments = parser.parse_args()
    timer = time.process_time if arguments.cpu else time.perf_counter
    print("| Form | Records | YAML, a second | Python, a second | Ratio | Floor |\n|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for shape, (count, note_length) in SHAPES.items():
            count = max(10, int(count * arguments.scale))
            expected = write_input(folder, count, note_length)
            for form, processors, stages, floor in CASES:
                schema = SCHEMA if stages is by_expression else None
                both = in_yaml(folder, processors, schema), in_python(folder, stages, schema)
                # The first pair warms up. The others take turns to go first.
                orders = [both[:: -1 if number % 2 else 1] for number in range(PAIRS + 1)]
                pairs = [{each: seconds_of(each, folder, expected, timer) for each in order} for order in orders][1:]
                ours, theirs = (count / statistics.median(pair[each] for pair in pairs) for each in both)
                ratio = statistics.median(pair[both[1]] / pair[both[0]] for pair in pairs)
                print(f"| {form} | {shape} | {ours:,.0f} | {theirs:,.0f} | {ratio:.2f}x | {floor}x |", flush=True)


if __name__ == "__main__":
    main()
