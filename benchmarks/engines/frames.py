"""A source of ready frames and a sink that adds them up, which time the hop between two actors."""

from __future__ import annotations

import time
from pathlib import Path

from benchmarks.engines.job import Job
from benchmarks.inputs import bids
from voltray import Pipeline, col
from voltray.core.chunk import Chunk
from voltray.core.destinations import Sink, Writer
from voltray.core.sources import Reader, Source, Traits

_ROWS = 20_000
_KEPT = col("price") > 5000
_PROJECTED = ("auction", "bidder", col("price") * 2, "ts")


class RepeatedSource(Source):
    """The same frame of bids, again and again."""

    frames: int

    def traits(self):
        return Traits(finite=True)

    def open(self, assignment, context):
        return _Repeater(self.frames, assignment)


class _Repeater(Reader):
    def __init__(self, frames, assignment):
        ((self._partition, self._position),) = assignment.starts.items()
        self._frame, self._end = bids(_ROWS).drop("partition"), frames * _ROWS

    def read(self, limit, timeout):
        if self.ended():
            return []
        self._position += _ROWS
        return [Chunk(self._partition, self._frame, self._position)]

    def ended(self):
        return [self._partition] if self._position >= self._end else []


class CountingSink(Sink):
    """Logs the time, the rows and the sum of the prices of each batch."""

    path: str

    def actors(self, suggested):
        return 1

    def open(self, context):
        return _Counter(self.path)


class _Counter(Writer):
    def __init__(self, path):
        self._log = open(path, "w", buffering=1)  # noqa: SIM115

    def write(self, batch):
        print(time.monotonic(), len(batch), batch.frame()["price"].sum(), file=self._log)

    def close(self):
        self._log.close()


def run(job: Job) -> None:
    """The job's input is the number of frames. Leaves the input rows a second in a file named rate."""
    frames, log = int(job.input), Path(job.folder, "batches")
    stream = Pipeline("frames").consume_from_source(RepeatedSource(frames=frames))
    stream.filter(_KEPT).select(*_PROJECTED).terminate_with_sink(CountingSink(path=str(log))).execute()
    times, rows, sums = zip(*(map(float, line.split()) for line in log.read_text().splitlines()), strict=True)
    one = bids(_ROWS).filter(_KEPT).select(*_PROJECTED)
    if (sum(rows), sum(sums)) != (frames * len(one), frames * one["price"].sum()):
        raise SystemExit(f"wrong result: {sum(rows)} rows, whose prices add up to {sum(sums)}")
    warm = len(times) // 5
    rate = sum(rows[warm + 1 :]) * _ROWS / len(one) / (times[-1] - times[warm])
    Path(job.folder, "rate").write_text(repr(rate))
