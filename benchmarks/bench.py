"""What every measurement shares: the broker, the inputs and the engines."""

from __future__ import annotations

import itertools
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from benchmarks import storage
from benchmarks.engines.job import Job
from benchmarks.inputs import SOME_BAD, Input
from benchmarks.processes import Engines
from voltray.sandbox import KafkaServer


def say(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)


@dataclass
class Bench:
    kafka: KafkaServer
    engines: Engines
    folder: Path
    scale: float
    seconds: float
    """How long a steady rate is watched."""
    timeout: float
    _places: dict[str, str] = field(default_factory=dict)
    _numbers: itertools.count = field(default_factory=itertools.count)

    def frame(self, source: Input) -> pl.DataFrame:
        return source.make(max(100, round(source.records * self.scale)))

    def place_of(self, source: Input) -> str:
        """The topic or folder that holds this input, which is stored on first use."""
        if source.name not in self._places:
            began, frame = time.monotonic(), self.frame(source)
            self._places[source.name] = storage.store(source, frame, self.kafka, self.folder)
            say(f"stored {len(frame):,} records of {source.name} in {time.monotonic() - began:.0f} s")
        return self._places[source.name]

    def topic(self, kind: str) -> storage.Topic:
        return storage.Topic(self.kafka, f"{kind}-{next(self._numbers)}")

    def job(self, query: str, source: str, **options: object) -> tuple[Job, storage.Topic | storage.Folder]:
        """A job with a new folder and a new output."""
        folder = self.folder / f"run-{next(self._numbers)}"
        folder.mkdir()
        output = storage.Folder(folder / "output") if query == "files" else self.topic("output")
        if query == SOME_BAD.name:
            self.kafka.create_topic(f"{output.name}-dead", 2)
        return Job(query, self.kafka.address, source, output.name, str(folder), **options), output
