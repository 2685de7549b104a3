"""Runs the real ledger, window and supervisor code through random crashes, and compares with a batch computation."""

import random
from collections import Counter
from typing import Any

import polars as pl
import pytest

from voltray import Pipeline, agg, col, sinks, windows
from voltray.core.destinations import Sink, Writer
from voltray.engine.bookkeeping import Books
from voltray.testing import LogSource, Simulation

GRACE = 2_000
FAR = 900_000
# Each has a size and a slide, or a gap and a cap, in seconds.
SHAPES = [("tumbling", 5, 5), ("sliding", 6, 2), ("sliding", 5, 2), ("session", 3, 20)]


class TransactionSink(Sink):
    """Stores records and the log's bookmarks in one step, as a Kafka transaction does."""

    records: Any
    log: Any

    def transactional(self):
        return True

    def open(self, context):
        return TransactionWriter(self)


class TransactionWriter(Writer):
    def __init__(self, sink):
        self.sink = sink

    def write(self, batch):
        raise AssertionError("a transactional sink only commits")

    def commit(self, batches, bookmarks):
        self.sink.records.extend(row for batch in batches for row in batch.rows())
        self.sink.log.bookmarks.update(bookmarks)


class Scenario:
    def __init__(self, seed):
        chance = self.chance = random.Random(seed)
        self.kind, self.size, self.slide = chance.choice(SHAPES)
        self.chained = chance.choice([None, None, "by end", "by start"])
        self.raw_branch = chance.random() < 0.5
        self.exactly_once = chance.random() < 0.5
        self.log = LogSource(chance.randint(1, 3), batch_size=chance.choice([1, 3, 8, 50]))
        self.output = []
        self.late = sinks.memory()
        self.plain_sinks = []
        self.partitions = [self.events(number) for number in range(self.log.partitions)]

    def events(self, partition):
        time, events = 0, []
        for number in range(self.chance.randint(0, 20)):
            time += self.chance.choice([0, 500, 1_000, 4_000])
            disorder = self.chance.choice([0, 0, 0, 1_000, 2_000, 6_000])
            events.append(
                {"id": partition * 100 + number, "k": self.chance.randrange(3), "ts": max(0, time - disorder)}
            )
        return [*events, {"id": partition * 100 + 99, "k": 9, "ts": FAR}]

    def pipeline(self):
        pipeline = Pipeline()
        transaction = TransactionSink(records=self.output, log=self.log)

        def write(stream, tag):
            self.plain_sinks.append(sinks.memory())
            tagged = stream.with_columns(tag=pl.lit(tag))
            tagged.terminate_with_sink(transaction if self.exactly_once else self.plain_sinks[-1])

        common = {"time": "ts", "grace": f"{GRACE}ms", "late": self.late, "idle_timeout": "1d"}
        size, slide = f"{self.size}s", f"{self.slide}s"
        window = {
            "tumbling": windows.tumbling(size, **common),
            "sliding": windows.sliding(size, slide, **common),
            "session": windows.session(size, maximum_duration=slide, **common),
        }[self.kind]
        events = pipeline.consume_from_source(self.log)
        if self.raw_branch:
            write(events, "raw")
        first = events.key_by("k").window(window).aggregate(n=agg.count(), ids=agg.sum("id"))
        write(first, "first")
        if self.chained:
            later = windows.sliding("20s", "10s", time="window_start" if self.chained == "by start" else None)
            write(first.window(later).aggregate(n=agg.sum("n"), ids=agg.sum("ids")), "second")
        return pipeline

    def start(self):
        return Simulation(self.pipeline(), parallelism=self.chance.randint(1, 4), seed=self.chance.random())

    def play(self):
        chance = self.chance
        unsent = [list(events) for events in self.partitions]
        simulation = self.start()
        for _ in range(chance.randint(4, 10)):
            for number, events in enumerate(unsent):
                count = chance.randint(0, 6)
                self.log.append(events[:count], number)
                del events[:count]
            for _ in range(chance.randint(5, 60)):
                if not simulation.step() or chance.random() < 0.05:
                    simulation.clock.sleep(chance.choice([0.1, 1.0]))
            fault = chance.choice(["actor", "process", "process", "stop", "rescale", None])
            if fault == "actor":
                simulation.crash()
            elif fault == "rescale":
                simulation.rescale(chance.randint(1, 4))
            elif fault:
                simulation.kill() if fault == "process" else simulation.stop()
                simulation = self.start()
        for number, events in enumerate(unsent):
            self.log.append(events, number)
        simulation.advance("0.3s")
        simulation.stop()

    def found(self):
        def milliseconds(time):
            return round(time.timestamp() * 1000)

        return Counter(
            ("raw", row["id"])
            if row["tag"] == "raw"
            else (
                row["tag"],
                row.get("k"),
                *map(milliseconds, (row["window_start"], row["window_end"])),
                row["n"],
                row["ids"],
            )
            for row in self.output + [row for sink in self.plain_sinks for row in sink.records]
        )

    def expected(self):
        size, slide = self.size * 1000, self.slide * 1000
        events = pl.concat(pl.DataFrame(each).with_columns(high=col("ts").cum_max()) for each in self.partitions)
        watermark = col("high") - GRACE
        first_end = ((col("ts") - size) // slide + 1) * slide + size
        late = col("ts") < watermark if self.kind == "session" else first_end <= watermark
        timely = events.filter(~late, col("ts") < FAR).with_columns(n=1, ids="id")
        first = sessions(timely, size, slide) if self.kind == "session" else sliding(timely, size, slide, ["k"])
        rows = [("first", *row) for row in first.select("k", "start", "end", "n", "ids").iter_rows()]
        if self.chained:
            timed = first.select("n", "ids", ts=col("start") if self.chained == "by start" else col("end") - 1)
            second = sliding(timed, 20_000, 10_000, []).select("start", "end", "n", "ids")
            rows += [("second", None, *row) for row in second.iter_rows()]
        rows += [("raw", number) for number in events["id"] if self.raw_branch]
        return Counter(rows), set(events.filter(late)["id"])

    def is_right(self):
        self.play()
        (expected, late), found = self.expected(), self.found()
        # At least once allows repeats, but each must be the whole and right result.
        same = found == expected if self.exactly_once else found.keys() == expected.keys()
        return same and {row["id"] for row in self.late.records} == late


def sliding(events, size, slide, keys):
    starts = pl.DataFrame({"start": range(-size // slide * slide, 200_000, slide)})
    inside = events.join(starts, how="cross").filter(col("start") <= col("ts"), col("ts") < col("start") + size)
    return inside.group_by(*keys, "start").agg(col("n", "ids").sum()).with_columns(end=col("start") + size)


def sessions(events, gap, cap):
    ordered = events.with_columns(period=col("ts") // cap).sort("k", "ts")
    numbered = ordered.with_columns(session=(col("ts").diff() >= gap).fill_null(True).cum_sum())
    end = pl.min_horizontal(col("ts").max() + gap, (col("ts").max() // cap + 1) * cap)
    return numbered.group_by("k", "period", "session").agg(col("n", "ids").sum(), start=col("ts").min(), end=end)


@pytest.mark.parametrize("first_seed", range(0, 300, 50))
def test_results_equal_a_batch_computation_whatever_crashes(first_seed):
    assert [seed for seed in range(first_seed, first_seed + 50) if not Scenario(seed).is_right()] == []


def test_the_simulation_notices_a_commit_that_passes_an_open_window(monkeypatch):
    honest = Books._needed_from
    monkeypatch.setattr(Books, "_needed_from", lambda *args: (time := honest(*args)) and time + 5_000_000)
    assert any(not Scenario(seed).is_right() for seed in range(50))
