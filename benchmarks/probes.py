"""Measurements other than a rate. Each returns named figures."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import polars as pl
from confluent_kafka import Producer
from polars import col

from benchmarks import inputs, throughput
from benchmarks.bench import Bench
from benchmarks.processes import Processes, RunFailed
from benchmarks.storage import Topic

T = TypeVar("T")
_RECORDS_PER_SECOND = 10_000
_SECONDS_BETWEEN_SENDS = 0.005
_BID = b'{"auction":%d,"bidder":%d,"price":50,"channel":"Google","ts":%d}'


class Feed:
    """Sends bids that are numbered by `bidder`, and whose `ts` is the time of sending."""

    def __init__(self, bench: Bench) -> None:
        self.topic, self.sent = bench.topic("live"), 0
        self._producer = Producer({"bootstrap.servers": bench.kafka.address, "linger.ms": 1})
        self._send(2)
        self._producer.flush(20)

    def _send(self, count: int) -> None:
        now = time.time_ns() // 10**6
        for number in range(self.sent, self.sent + count):
            auction = 1000 + number % 1000
            self._producer.produce(self.topic.name, _BID % (auction, number, now), b"%d" % auction, auction % 2)
        self.sent += count
        self._producer.poll(0)

    @contextmanager
    def flowing(self) -> Iterator[None]:
        stop = threading.Event()

        def flow() -> None:
            began, before = time.monotonic(), self.sent
            while not stop.wait(_SECONDS_BETWEEN_SENDS):
                self._send(int((time.monotonic() - began) * _RECORDS_PER_SECOND) - (self.sent - before))
            self._producer.flush(20)

        thread = threading.Thread(target=flow)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def delivered(self, output: Topic) -> pl.DataFrame:
        """The first arrival of every bid. Raises `RunFailed` if one is missing or wrong."""
        arrivals = output.with_arrivals().sort("arrived").unique("bidder", keep="first")
        right = (col("bidder") < self.sent) & (col("auction") == 1000 + col("bidder") % 1000) & (col("price") == 100)
        if (count := len(arrivals.filter(right))) != self.sent or len(arrivals) != self.sent:
            raise RunFailed(
                f"{count:,} of {self.sent:,} records arrived rightly, and {len(arrivals) - count:,} wrongly"
            )
        return arrivals


def _until(found: Callable[[], T | None], processes: Processes, bench: Bench, what: str) -> T:
    deadline = time.monotonic() + bench.timeout
    while not (result := found()):
        if (processes.ended() and not found()) or time.monotonic() > deadline:
            raise processes.failure(f"gave up waiting for {what}")
        time.sleep(0.1)
    return result


def latency(bench: Bench, engine: str) -> dict[str, float]:
    """From a record's sending to its result's arrival at the broker, with the engine in its default settings."""
    if engine == "flink":
        throughput.warm_up_jvm(bench)
    feed = Feed(bench)
    job, output = bench.job("transform", feed.topic.name, tuned=False)
    with bench.engines.running(engine, job) as processes:
        _until(lambda: output.records() >= feed.sent, processes, bench, "the first records")
        with feed.flowing():
            time.sleep(bench.seconds * (1 if engine == "flink" else 0.4))
            began, cpu = time.time(), processes.cpu_seconds()
            time.sleep(bench.seconds * 1.2)
            ended, cpu = time.time(), processes.cpu_seconds() - cpu
            time.sleep(0.3)
        _until(lambda: output.records() >= feed.sent, processes, bench, "the last records")
    timed = feed.delivered(output).filter(col("ts").is_between(began * 1000, ended * 1000))
    delays = timed["arrived"] - timed["ts"]
    return {"p50_ms": delays.median(), "p99_ms": delays.quantile(0.99), "cores": cpu / (ended - began)}


def _idle_cores(processes: Processes, bench: Bench) -> float:
    time.sleep(bench.seconds * 0.6)
    cpu = processes.cpu_seconds()
    time.sleep(bench.seconds * 1.4)
    return (processes.cpu_seconds() - cpu) / (bench.seconds * 1.4)


def start_and_idle(bench: Bench) -> dict[str, float]:
    """From launching the interpreter to the first record's arrival, and then with nothing to read."""
    feed = Feed(bench)
    job, output = bench.job("ray_alone", feed.topic.name)
    with bench.engines.running("voltray", job) as processes:
        ray_start = _until(lambda: job.noted("ready"), processes, bench, "Ray") - processes.launched
        ray_idle = _idle_cores(processes, bench)
    job, output = bench.job("transform", feed.topic.name)
    with bench.engines.running("voltray", job) as processes:
        _until(lambda: output.records() >= feed.sent, processes, bench, "the first records")
        idle = _idle_cores(processes, bench)
    start = feed.delivered(output)["arrived"].min() / 1000 - processes.launched
    return {
        "ray_start_s": ray_start,
        "first_record_s": start,
        "start_beyond_ray_s": start - ray_start,
        "ray_idle_percent": ray_idle * 100,
        "idle_beyond_ray_percent": (idle - ray_idle) * 100,
    }


def recovery(bench: Bench) -> dict[str, float]:
    """From an actor's SIGKILL until both partitions have delivered a record that was sent after it."""
    feed = Feed(bench)
    job, output = bench.job("transform", feed.topic.name)
    kills = {}
    with bench.engines.running("voltray", job) as processes:
        _until(lambda: output.records() >= feed.sent, processes, bench, "the first records")
        for role in ("source", "sink"):
            with feed.flowing():
                time.sleep(1.5)
                processes.tell(role)
                kills[role] = _until(lambda role=role: job.noted(role), processes, bench, f"the {role}'s death")
                time.sleep(3.5)
            caught_up = lambda: output.with_arrivals()["bidder"].n_unique() >= feed.sent  # noqa: E731
            _until(caught_up, processes, bench, f"every record, after the {role}'s death")
    arrivals = feed.delivered(output)

    def resumed(kill: float) -> float:
        later = arrivals.filter(col("ts") > kill * 1000 + 10)
        return later.group_by(col("auction") % 2).agg(col("arrived").min())["arrived"].max() / 1000 - kill

    return {f"resume_after_{role}_death_s": resumed(kill) for role, kill in kills.items()}


def backlog(bench: Bench) -> dict[str, float]:
    """Peak memory while transforming all of a backlog, and all of one ten times larger."""

    def peak(source: inputs.Input) -> float:
        job, output = bench.job("transform", bench.place_of(source))
        megabytes, records = [], round(source.records * bench.scale)
        with bench.engines.running("voltray", job) as processes:

            def finished() -> bool:
                time.sleep(0.15)
                megabytes.append(processes.megabytes())
                return output.records() >= records

            _until(finished, processes, bench, "the end of the backlog")
        output.delete()
        return max(megabytes)

    small, large = peak(inputs.FEW_BIDS), peak(inputs.BIDS)
    return {"small_backlog_mb": small, "large_backlog_mb": large, "memory_growth_percent": (large / small - 1) * 100}


def frames(bench: Bench) -> dict[str, float]:
    """Frames of 20,000 rows, filtered and projected in one source actor and added up in one sink actor."""
    job, _ = bench.job("frames", str(max(20, round(4000 * bench.scale))))
    with bench.engines.running("voltray", job) as processes:
        _until(processes.ended, processes, bench, "the last frame")
    return {"frame_rows_per_s": float(Path(job.folder, "rate").read_text())}


CHECKS = {"start": start_and_idle, "recovery": recovery, "backlog": backlog, "frames": frames}
