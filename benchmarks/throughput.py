"""Measures one engine's steady rate on one workload, from the outside."""

from __future__ import annotations

import time
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from benchmarks.bench import Bench, say
from benchmarks.checking import Expectation
from benchmarks.engines.job import WORKERS, Job
from benchmarks.processes import Processes, RunFailed
from benchmarks.storage import Folder, Topic
from benchmarks.workloads import EXACTLY_ONCE, WORKLOADS, Workload

_SAMPLE_SECONDS = 0.1
_MEMORY_SECONDS = 1.5
_QUIET_SECONDS = 2.5
_IDLE_CORES = 0.15
_WARM_UP_SECONDS = {"flink": 3.0, "pathway": 1.5, "quix": 1.5}
_JVM_WARM_UP_SECONDS = 12


@dataclass
class Sample:
    time: float
    cpu: float
    ends: dict[int, int]
    records: float = 0
    """How much of the input the output accounted for."""


@dataclass
class Watch:
    samples: list[Sample]
    megabytes: float
    complete: bool
    """The engine ran out of input."""


def _was_idle(samples: list[Sample], seconds: float) -> bool:
    before = next(each for each in reversed(samples) if each.time < samples[-1].time - seconds)
    return samples[-1].cpu - before.cpu < _IDLE_CORES * seconds


def watch(
    processes: Processes, output: Topic | Folder, seconds: float, timeout: float, results: float = float("inf")
) -> Watch:
    """Sample until `seconds` after the first output, or until the engine has nothing left to do.

    Having written `results` records shortens the silence that shows that.
    """
    samples, megabytes = [Sample(time.time(), processes.cpu_seconds(), output.ends())], 0.0
    first, latest, weighed = None, samples[0], 0.0
    while True:
        time.sleep(_SAMPLE_SECONDS)
        ended = processes.ended()
        ends = output.ends()
        now = Sample(time.time(), processes.cpu_seconds(), ends)
        if sum(ends.values()) > sum(latest.ends.values()):
            first, latest = first or now, now
        samples.append(now)
        if first and now.time > weighed + _MEMORY_SECONDS:
            megabytes, weighed = max(megabytes, processes.megabytes()), now.time
        silence = now.time - latest.time
        quiet = _QUIET_SECONDS / (5 if sum(ends.values()) >= results else 1)
        if ended or (first and silence > quiet and _was_idle(samples, quiet)):
            return Watch(samples, max(megabytes, processes.megabytes()), True)
        if first and now.time > first.time + seconds and (latest is now or silence > seconds):
            return Watch(samples, max(megabytes, processes.megabytes()), False)
        if now.time > samples[0].time + timeout:
            raise processes.failure(f"{'unfinished' if first else 'no output'} after {timeout:g} s")


def _steady_part(samples: list[Sample], warm_up: float, complete: bool) -> tuple[Sample, Sample]:
    """The two samples between which the rate is taken."""
    grown = [now for before, now in pairwise(samples) if now.records > before.records]
    # Output in bursts is measured from the end of one to the end of another.
    burst_ends = [now for now, following in pairwise(grown) if following.time - now.time > 3.5 * _SAMPLE_SECONDS]
    begin = grown[0].time + min(warm_up, (grown[-1].time - grown[0].time) / 3)
    # One partition runs out before the other, so the last of a whole input is left out.
    most = grown[-1].records * (0.92 if complete else 1)
    steady, aligned = (
        [each for each in some if each.time >= begin and each.records <= most] for some in (grown, burst_ends)
    )
    if len(aligned) > 1 and aligned[-1].time - aligned[0].time > (steady[-1].time - steady[0].time) / 2:
        steady = aligned
    if len(steady) > 1:
        return steady[0], steady[-1]
    return (grown[0] if len(grown) > 1 else samples[samples.index(grown[0]) - 1]), grown[-1]


def _account(samples: list[Sample], output: Topic | Folder, expectation: Expectation) -> pl.DataFrame:
    """Reads the output, and fills in each sample's `records`."""
    frames = []
    for part, content in output.contents().items():
        frames.append(expectation.parse(content))
        weights = np.concatenate([[0], frames[-1]["weight"].fill_null(0).cum_sum()])
        lines = np.array([sample.ends.get(part, 0) for sample in samples])
        if content and (positions := output.positions(content)) is not None:
            lines = np.searchsorted(positions, lines, side="right")
        for sample, weight in zip(samples, weights[np.minimum(lines, len(weights) - 1)], strict=True):
            sample.records += weight * expectation.records_per_weight
    if not any(sample.records for sample in samples):
        raise RunFailed("no output")
    return pl.concat(frames, how="vertical_relaxed")


def warm_up_jvm(bench: Bench, workload: Workload = WORKLOADS["transform"]) -> None:
    """Give the compiler a job that is not measured: once with windows, and once without."""
    kind, done = "windows" if workload.keys else "records", bench.engines.jvm_has_run
    if kind not in done:
        job, output = bench.job(workload.query_for("flink"), bench.place_of(workload.input))
        say(f"warming up Flink's JVM on {kind}")
        with bench.engines.running("flink", job) as processes:
            watch(processes, output, _JVM_WARM_UP_SECONDS * min(1, bench.scale) / (1 + len(done)), bench.timeout)
            done.add(kind)
        output.delete()


def measure(
    bench: Bench, workload: Workload, expectation: Expectation, engine: str, threads: int = WORKERS
) -> dict[str, float]:
    if engine == "flink":
        warm_up_jvm(bench, workload)
    drains = engine == "bytewax" and workload.quiet_keys
    # Pathway takes in a whole file before it writes anything, so its output alone would flatter it.
    timed_whole = drains or (engine == "pathway" and workload.input.in_files)
    job, output = bench.job(
        workload.query_for(engine),
        bench.place_of(workload.input),
        exactly_once=engine == EXACTLY_ONCE,
        read_seconds=bench.seconds if drains else None,
    )
    revises = engine == "pathway" and bool(workload.keys)
    provisional = drains or revises or workload.by_arrival
    warm_up = _WARM_UP_SECONDS.get(engine, 1.0)
    try:
        with bench.engines.running(engine, job, threads) as processes:
            seconds = bench.timeout if timed_whole else warm_up + bench.seconds * workload.patience
            countable = isinstance(output, Topic) and not provisional and not job.exactly_once
            results = expectation.closable if countable else float("inf")
            seen = watch(processes, output, seconds, bench.timeout, results)
        written = _account(seen.samples, output, expectation)
    finally:
        output.delete()
    first, last = _whole_run(seen.samples, job) if timed_whole else _steady_part(seen.samples, warm_up, seen.complete)
    records = last.records - first.records
    rate = records / (last.time - first.time)
    try:
        checked = expectation.check(written, seen.complete and not drains, provisional)
    except RunFailed as failure:
        raise RunFailed(f"at {rate:,.0f} records a second, {failure}") from None
    return {
        "rate": rate,
        "cpu_us": (last.cpu - first.cpu) / records * 1e6,
        "megabytes": seen.megabytes,
        "seconds": last.time - first.time,
        "checked": checked,
    }


def _whole_run(samples: list[Sample], job: Job) -> tuple[Sample, Sample]:
    reading = job.noted("reading")
    first = next(sample for sample in samples if sample.time >= reading)
    return first, next(sample for sample in samples if sample.records == samples[-1].records)
