"""Seeded crashes of nodes and of whole runs, against a batch computation."""

import random
from collections import defaultdict

import pytest
from stores_help import contents, once_each, rows, sessions_by_batch, sliding_by_batch, summing

from voltray import Pipeline, agg, sinks, windows
from voltray.testing import LogSource, Simulation

TIMING = {"time": "ts", "grace": "5s", "late": "drop", "idle_timeout": "1d"}
SHAPES = {
    "tumbling": (windows.tumbling("10s", **TIMING), lambda events: sliding_by_batch(events, 10_000, 10_000)),
    "sliding": (windows.sliding("10s", "4s", **TIMING), lambda events: sliding_by_batch(events, 10_000, 4000)),
    "session": (windows.session("3s", **TIMING), lambda events: sessions_by_batch(events, 3000)),
}
END = {"k": "end", "ts": 900_000, "v": 0}


def events_of(chance, count, keys=12):
    """Out of order by less than the grace."""
    return [
        {"k": f"key {chance.randrange(keys)}", "ts": place * 60_000 // count + chance.randrange(4000), "v": place}
        for place in range(count)
    ]


def torment(define, log, partitions, chance, last=()):
    """Append the records bit by bit, with crashes, kills, stops and rescaling in between."""

    def start():
        return Simulation(define(), parallelism=chance.randint(1, 3), seed=chance.random())

    simulation, left = start(), [list(each) for each in partitions]
    while any(left):
        for number, records in enumerate(left):
            count = chance.randrange(25)
            log.append(records[:count], number)
            del records[:count]
        for _ in range(chance.randrange(60)):
            if not simulation.step():
                simulation.clock.sleep(0.3)
        trouble = chance.choice(["crash", "crash", "kill", "stop", "rescale", "rest"])
        if trouble in ("kill", "stop"):
            getattr(simulation, trouble)()
            now, simulation = simulation.clock.now(), start()
            simulation.clock.sleep(now - simulation.clock.now())
        elif trouble == "rescale":
            simulation.rescale(chance.randint(1, 3))
        elif trouble == "rest" or simulation.status().total("restarts") >= 4:
            simulation.advance("2s")
        else:
            simulation.crash()
    for number in range(len(partitions)):
        log.append(last, number)
    simulation.advance("5s")
    return simulation


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", SHAPES)
def test_time_windows_match_a_batch_computation(store, shape, seed):
    chance, (window, by_batch) = random.Random(seed), SHAPES[shape]
    partitions = [events_of(chance, 120) for _ in range(3)]
    log, kept = LogSource(3, batch_size=chance.choice([4, 50])), sinks.memory()
    place = store(merge_size=1024) if seed % 2 else store()

    torment(lambda: summing(log, place, window, sink=kept)[0], log, partitions, chance, [END]).stop()

    assert rows(once_each(kept.records)) == by_batch([each for own in partitions for each in own])
    manifest, pages = contents(place)
    assert not manifest.outbox
    assert pages == {page.name for page in manifest.pages}
    assert sum(page.rows for page in manifest.pages) <= len(partitions)


@pytest.mark.parametrize("seed", range(4))
def test_count_windows_take_each_record_once_and_in_order(store, seed):
    chance = random.Random(seed)
    events, log, kept = events_of(chance, 250, keys=30), LogSource(batch_size=7), sinks.memory()

    def define():
        keyed = Pipeline().consume_from_source(log).key_by("k").window(windows.count(4, max_wait="1h"))
        counted = keyed.aggregate(values=agg.collect("v"), store=store(merge_size=1024) if seed % 2 else store())
        return counted.with_id().terminate_with_sink(kept)

    simulation = torment(define, log, [events], chance)
    simulation.clock.sleep(3600)
    simulation.advance("1s")
    simulation.stop()

    by_key = defaultdict(list)
    for each in events:
        by_key[each["k"]].append(each["v"])
    expected = [(key, own[start : start + 4]) for key, own in by_key.items() for start in range(0, len(own), 4)]
    assert sorted((row["k"], row["values"]) for row in once_each(kept.records)) == sorted(expected)


@pytest.mark.parametrize("seed", range(3))
def test_a_stored_window_after_another_counts_each_result_once(store, seed):
    chance = random.Random(seed)
    partitions, log, kept = [events_of(chance, 120) for _ in range(2)], LogSource(2, batch_size=9), sinks.memory()

    def define():
        short = Pipeline().consume_from_source(log).key_by("k").window(windows.tumbling("2s", **TIMING))
        long = short.aggregate(n=agg.count(), v=agg.sum("v"), store=store()).key_by("k").window(windows.tumbling("20s"))
        totals = long.aggregate(n=agg.sum("n"), total=agg.sum("v"), store=store("long"))
        return totals.with_id().terminate_with_sink(kept)

    torment(define, log, partitions, chance, [END]).stop()

    assert rows(once_each(kept.records)) == sliding_by_batch(partitions[0] + partitions[1], 20_000, 20_000)


@pytest.mark.parametrize("seed", range(3))
def test_whole_batch_functions_count_once_wherever_a_replay_cuts_its_batches(store, seed):
    chance = random.Random(seed)
    events, log, kept = events_of(chance, 250), LogSource(), sinks.memory()

    def define():
        stream = Pipeline().consume_from_source(log).process_batches(lambda frame: frame.reverse())
        totals = stream.key_by("k").window(windows.tumbling("10s", **TIMING | {"grace": "2m"}))
        return totals.aggregate(n=agg.count(), total=agg.sum("v"), store=store()).with_id().terminate_with_sink(kept)

    torment(define, log, [events], chance, [END]).stop()

    assert rows(once_each(kept.records)) == sliding_by_batch(events, 10_000, 10_000)


@pytest.mark.parametrize("seed", range(6))
def test_each_record_is_counted_once_or_reported_and_never_both(store, seed):
    """Idle partitions make records late at the window's node; others are late, or bad, at the source."""
    chance = random.Random(seed)
    partitions = [events_of(chance, 100) for _ in range(2)]
    for number, each in enumerate(partitions[0] + partitions[1]):
        each["v"] = 2 * number
        each["ts"] = chance.choices([each["ts"], each["ts"] - 20_000, None], [8, 1, 1])[0]
    log, kept, reported = LogSource(2, batch_size=9), sinks.memory(), sinks.memory()
    window = windows.tumbling("5s", time="ts", grace="1s", idle_timeout="200ms")

    def define():
        pipeline = Pipeline().on_error(dead_letter=reported)
        twice = pipeline.consume_from_source(log).flat_map(
            lambda row: [row, {**row, "v": row["v"] + 1, "ts": 70_000}][: 1 + (row["v"] == 150)]
        )
        values = twice.key_by("k").window(window).aggregate(values=agg.collect("v"), store=store())
        return values.with_id().terminate_with_sink(kept)

    torment(define, log, partitions, chance, [END]).stop()

    counted = [value for row in once_each(kept.records) for value in row["values"]]
    refused = {letter.value["v"] + letter.id.endswith("#1") for letter in reported.records}
    assert refused
    assert sorted([*counted, *refused]) == sorted([*range(0, 400, 2), 151])
