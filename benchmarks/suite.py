"""Runs the chosen workloads in turn, and keeps each result as soon as it is known."""

from __future__ import annotations

import json
import os
import platform
import tempfile
import time
import traceback
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks import inputs, probes, report, throughput
from benchmarks.bench import Bench, say
from benchmarks.checking import Expectation
from benchmarks.engines.job import WORKERS
from benchmarks.processes import Engines, RunFailed
from benchmarks.workloads import PYTHON_PEERS, WORKLOADS, Workload
from voltray.sandbox import KafkaServer

_LATENCY_ENGINES = ("voltray", "flink", *PYTHON_PEERS)
_BROKER = {"log.segment.delete.delay.ms": 0, "log.initial.task.delay.ms": 0}


def engines_for(name: str, asked: list[str] | None) -> list[str]:
    if name in WORKLOADS:
        usual, slower = WORKLOADS[name].engines, WORKLOADS[name].slower_engines
    else:
        usual, slower = _LATENCY_ENGINES if name == "latency" else ("voltray",), ()
    return [engine for engine in (*usual, *slower) if engine in asked] if asked else list(usual)


class Suite:
    def __init__(self, bench: Bench, options: Namespace) -> None:
        self._bench, self._options = bench, options
        self.runs: list[report.Run] = []
        self._measured: dict[tuple[object, ...], dict[str, float]] = {}
        self._pathway_threads: dict[bool, int] = {}

    def run(self, name: str) -> None:
        engines = engines_for(name, self._options.engines)
        workload = WORKLOADS.get(name) if engines else None
        expectation = workload and Expectation(workload, self._bench.frame(workload.input))
        for repeat in range(self._options.repeats):
            for engine in engines:
                if workload:
                    measure = partial(self._rate, workload, expectation, engine, repeat)
                elif name == "latency":
                    measure = partial(probes.latency, self._bench, engine)
                else:
                    measure = partial(probes.CHECKS[name], self._bench)
                self._record(name, engine, measure)

    def _rate(self, workload: Workload, expectation: Expectation, engine: str, repeat: int) -> dict[str, float]:
        job = (workload.input.name, workload.query_for(engine), engine, repeat)
        if job not in self._measured:
            measure = partial(throughput.measure, self._bench, workload, expectation, engine)
            self._measured[job] = self._best_of_pathway(workload, measure) if engine == "pathway" else measure()
        return self._measured[job]

    def _best_of_pathway(self, workload: Workload, measure: Callable[[int], dict[str, float]]) -> dict[str, float]:
        """Tries one thread and two on the first workload with windows, and the first without."""
        known = self._pathway_threads.get(bool(workload.keys))
        trials = [measure(threads) | {"threads": threads} for threads in ([known] if known else [WORKERS, 1])]
        best = max(trials, key=lambda figures: (not report.is_doubtful(figures), figures["rate"]))
        self._pathway_threads[bool(workload.keys)] = int(best["threads"])
        return best

    def _record(self, name: str, engine: str, measure: Callable[[], dict[str, float]]) -> None:
        began = time.monotonic()
        try:
            figures = {figure: float(value) for figure, value in measure().items()}
            outcome = {"figures": figures}
            words = ", ".join(f"{figure} {report.number(value)}" for figure, value in figures.items())
            words += " (too short to trust)" * report.is_doubtful(figures)
        except Exception as error:
            reason = str(error) if isinstance(error, RunFailed) else f"{error!r}\n{traceback.format_exc(-3)}"
            outcome, words = {"error": reason}, f"FAILED: {reason}"
        say(f"{name} / {engine} [{time.monotonic() - began:.0f} s]: {words}")
        self.runs.append({"workload": name, "engine": engine, **outcome})
        machine = {"cpus": os.cpu_count(), "platform": platform.platform(), "python": platform.python_version()}
        settings = {"scale": self._options.scale, "seconds": self._options.seconds}
        self._options.json.write_text(json.dumps({**machine, **settings, "runs": self.runs}, indent=1))


def run(options: Namespace) -> int:
    folder = Path(tempfile.gettempdir())
    options.json.parent.mkdir(parents=True, exist_ok=True)
    if any(name.startswith("onnx") for name in options.workloads):
        inputs.save_model(folder / "model.onnx")
    with KafkaServer(properties=_BROKER) as kafka, closing(Engines(folder)) as engines:
        suite = Suite(Bench(kafka, engines, folder, options.scale, options.seconds, options.timeout), options)
        try:
            for name in options.workloads:
                suite.run(name)
        finally:
            print(report.markdown(suite.runs), flush=True)
    return int(any("error" in each for each in suite.runs))
