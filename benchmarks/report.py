"""Turns the saved runs into Markdown. `python -m benchmarks.report FILE...` does so for earlier runs."""

from __future__ import annotations

import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.workloads import ENGINES, EXACTLY_ONCE, PYTHON_PEERS, WORKLOADS

Run = dict[str, Any]
Medians = dict[str, dict[str, dict[str, float]]]
"""By workload, engine and figure."""
NAMES = dict(
    zip(ENGINES, ["voltray", "voltray, exactly once", "Bare loop", "Flink", "Pathway", "Bytewax", "Quix"], strict=True)
)
_BASELINES = {"python": "fastest Python peer", "bare": "bare loop", "flink": "Flink"}
_EXACTLY_ONCE_FLOOR = 0.9
_NEXMARK_FLOOR = 1.25
_SHORTEST_TRUSTED_SECONDS = 1.5
_CHECK_LIMITS = {
    "start_beyond_ray_s": (0, 3),
    "idle_beyond_ray_percent": (0, 2),
    "resume_after_source_death_s": (0, 3),
    "resume_after_sink_death_s": (0, 3),
    "memory_growth_percent": (0, 10),
    "frame_rows_per_s": (7_000_000, 0),
}


def load(paths: Iterable[str | Path]) -> list[Run]:
    return [run for path in paths for run in json.loads(Path(path).read_text())["runs"]]


def medians(runs: Sequence[Run]) -> Medians:
    grouped = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if "figures" in run:
            grouped[run["workload"]][run["engine"]].append(run["figures"])
    return {
        workload: {
            engine: {name: statistics.median(each[name] for each in repeats) for name in repeats[0]}
            for engine, repeats in engines.items()
        }
        for workload, engines in grouped.items()
    }


def is_doubtful(figures: dict[str, float]) -> bool:
    return figures.get("seconds", _SHORTEST_TRUSTED_SECONDS) < _SHORTEST_TRUSTED_SECONDS


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _table(title: str, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"### {title}", "", f"| {' | '.join(heads)} |", "|---" * len(heads) + "|", *lines]) * bool(lines)


def _by_engine(title: str, rates: Medians, figure: str, unit: float = 1) -> str:
    engines = [engine for engine in ENGINES if any(engine in each for each in rates.values())]

    def cell(figures: dict[str, float] | None) -> str:
        return number(figures[figure] / unit) + " (?)" * is_doubtful(figures) if figures else ""

    rows = ([workload, *(cell(each.get(engine)) for engine in engines)] for workload, each in rates.items())
    return _table(title, ["Workload", *map(NAMES.get, engines)], rows)


def ratios(results: dict[str, dict[str, float]]) -> dict[str, float]:
    """voltray's rate over each baseline's."""
    rates = {engine: figures["rate"] for engine, figures in results.items()}
    rates["python"] = max(rates.get(peer, 0) for peer in PYTHON_PEERS)
    return {name: rates["voltray"] / rates[name] for name in _BASELINES if rates.get(name) and "voltray" in rates}


def _judged(ratio: float | None, floor: float | None) -> str:
    if ratio is None:
        return ""
    return f"{ratio:.2f}x" + (f" ({'meets' if ratio >= floor else '**below**'} {floor:g})" if floor else "")


def _ratio_rows(rates: Medians) -> Iterable[list[str]]:
    found = {workload: ratios(results) for workload, results in rates.items()}
    for workload, each in found.items():
        results = rates[workload]
        once = (
            results[EXACTLY_ONCE]["rate"] / results["voltray"]["rate"]
            if {EXACTLY_ONCE, "voltray"} <= {*results}
            else None
        )
        if each or once:
            cells = [_judged(each.get(name), WORKLOADS[workload].floors.get(name)) for name in _BASELINES]
            doubt = " (?)" * any(map(is_doubtful, results.values()))
            yield [workload + doubt, *cells, _judged(once, _EXACTLY_ONCE_FLOOR)]
    nexmark = {workload: each for workload, each in found.items() if WORKLOADS[workload].group == "nexmark"}
    for title, some, floors in [("Nexmark", nexmark, {"flink": _NEXMARK_FLOOR}), ("all", found, {})]:
        values = {name: [each[name] for each in some.values() if name in each] for name in _BASELINES}
        if any(len(each) > 1 for each in values.values()):
            means = [
                _judged(statistics.geometric_mean(v) if v else None, floors.get(name)) for name, v in values.items()
            ]
            yield [f"Geometric mean, {title}", *means, ""]


def _check_rows(results: Medians) -> Iterable[list[str]]:
    for workload in results.keys() - WORKLOADS.keys() - {"latency"}:
        for name, value in results[workload]["voltray"].items():
            least, most = _CHECK_LIMITS.get(name, (0, 0))
            limit = f"at least {least:,}" if least else f"under {most}" if most else ""
            met = value >= least if least else value < most
            yield [workload, name, number(value), limit and f"{limit}: {'met' if met else '**missed**'}"]


def markdown(runs: Sequence[Run]) -> str:
    results = medians(runs)
    rates = {workload: results[workload] for workload in WORKLOADS if workload in results}
    latencies = ([NAMES[engine], *map(number, each.values())] for engine, each in results.get("latency", {}).items())
    failures = ([run["workload"], run["engine"], run["error"].splitlines()[0]] for run in runs if "error" in run)
    ratio_heads = ["Workload", *(f"To {name}" for name in _BASELINES.values()), "Exactly once to at least once"]
    tables = [
        _by_engine("Thousands of input records a second", rates, "rate", 1000),
        _table("voltray's rate as a ratio", ratio_heads, _ratio_rows(rates)),
        _by_engine("Microseconds of CPU per record", rates, "cpu_us"),
        _by_engine("Peak memory in MiB", rates, "megabytes"),
        _table("Latency at 10,000 records a second", ["Engine", "p50 ms", "p99 ms", "Cores used"], latencies),
        _table(
            "voltray alone",
            ["Check", "Figure", "Value", "Target"],
            sorted(_check_rows(results), key=lambda row: row[0]),
        ),
        _table("Failed runs", ["Workload", "Engine", "Reason"], failures),
    ]
    return "\n\n".join(filter(None, tables))


if __name__ == "__main__":
    print(markdown(load(sys.argv[1:])))
