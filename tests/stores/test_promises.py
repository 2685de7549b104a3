"""What both stores promise."""

import json
from datetime import date
from itertools import count
from typing import Any

import polars as pl
import pytest
from sinks_for_tests import CallbackSink
from stores_help import TEN_SECONDS, contents, event, lose_mail, once_each, open_shelf, rows, sliding_by_batch, summing

from voltray import ConfigError, Pipeline, VoltrayError, agg, col, sinks, sources, windows
from voltray.core.chunk import Chunk
from voltray.core.sources import Reader, Source, Traits
from voltray.core.windows.stored_session import Session
from voltray.testing import LogSource, Simulation, run


def test_an_open_window_does_not_hold_back_the_commit_and_outlives_a_kill(store):
    log = LogSource()
    log.append([event(1, 1), event(2, 2), event(3, 3)])
    pipeline, kept = summing(log, store())
    with Simulation(pipeline) as first:
        first.run_until(lambda: "0" in log.bookmarks and log.bookmarks["0"].position == 3)
    log.append([event(4, 4), event(15)])
    with Simulation(pipeline) as second:
        second.advance("2s")
        assert second.stop().records_read == 2
    assert rows(kept.records) == [("a", 0, 10_000, 4, 10)]


def test_a_replay_of_the_whole_log_counts_nothing_twice(store):
    log = LogSource()
    log.append([event(1), event(2), event(11), event(12)])
    pipeline, kept = summing(log, store())
    for more in ([], [event(13), event(25)]):
        log.bookmarks.clear()
        log.append(more)
        with Simulation(pipeline) as simulation:
            simulation.advance("1s")
            simulation.stop()
    assert simulation.status().total("covered_records") == 4
    assert rows(kept.records) == [("a", 0, 10_000, 2, 2), ("a", 10_000, 20_000, 3, 3)]


def test_a_log_that_is_shorter_than_what_the_store_covers_stops_the_job(store):
    old, new = LogSource(), LogSource()
    old.append([event(1), event(2), event(3)])
    new.append([event(4)])
    with Simulation(summing(old, store())[0]) as simulation:
        simulation.advance("1s")
    with pytest.raises(VoltrayError, match=r"partition 0 ends at 1, but the store .* up to 3"):
        run(summing(new, store())[0])
    assert new.bookmarks == {}


def test_a_record_for_a_closed_window_is_late_after_a_restart(store):
    log, late = LogSource(), sinks.memory()
    pipeline, kept = summing(log, store(), windows.tumbling("10s", time="ts", late=late))
    for events in ([event(1), event(2), event(30)], [event(3)]):
        log.append(events)
        with Simulation(pipeline) as simulation:
            simulation.advance("1s")
            simulation.stop()
    assert rows(kept.records) == [("a", 0, 10_000, 2, 2)]
    assert late.records == [event(3)]


@pytest.mark.parametrize("where", ["its own partition", "another partition"])
def test_a_late_record_whose_report_was_lost_is_reported_again_and_its_neighbours_count_once(store, where):
    log, partition = LogSource(2), int(where == "another partition")

    def start(late):
        window = windows.tumbling("10s", time="ts", grace="0s", late=late, idle_timeout="1s")
        pipeline, kept = summing(log, store(), window)
        return Simulation(pipeline), kept

    first, _ = start(sinks.memory())
    lose_mail(first, "late")
    with first:
        log.append([event(15)])
        first.advance("2s")
        log.append([event(3), event(16)], partition)
        first.advance("2s")
    assert sum(cover.position for cover in contents(store())[0].covers) == 3

    second, kept = start(late := sinks.memory())
    with second:
        log.append([event(25)])
        second.advance("3s")
    assert late.records == [event(3)]
    assert rows(kept.records) == [("a", 10_000, 20_000, 2, 2)]
    assert not any(cover.refused for cover in contents(store())[0].covers)


def test_results_stay_in_the_store_until_delivered_and_come_again_with_the_same_id(store):
    offered = []

    def fail(results):
        offered.extend(results)
        raise VoltrayError("the sink has failed")

    log = LogSource()
    log.append([event(1), event(15)])
    with pytest.raises(VoltrayError, match="the sink has failed"):
        run(summing(log, store(), sink=CallbackSink(write=fail))[0])
    assert len(contents(store())[0].outbox) == 1

    pipeline, kept = summing(log, store())
    with Simulation(pipeline) as simulation:
        simulation.advance("1s")
    assert kept.records == offered
    assert rows(offered) == [("a", 0, 10_000, 1, 1)]
    manifest, pages = contents(store())
    assert (manifest.outbox, len(pages)) == ([], 1)


def test_every_aggregate_and_kind_of_key_gives_what_memory_gives(store):
    frame = pl.select(n=pl.int_range(1500)).with_columns(
        text=pl.when(col("n") % 7 > 0).then(pl.format("größe {}", col("n") % 11)),
        number=col("n") % 3 - 1.0,
        day=pl.lit(date(2026, 1, 1)) + pl.duration(days=col("n") % 2),
        ts=col("n") * 7919 % 1500 * 20,
        huge=col("n") + 2**62,
    )
    aggregates = {
        "count": agg.count(),
        "sum": agg.sum("huge"),
        "mean": agg.mean("n"),
        "min": agg.min("text"),
        "first": agg.first("n"),
        "distinct": agg.distinct_count("n"),
        "all": agg.collect("n"),
        "top": agg.top_k("n", 2),
        "own": agg.custom("n", create=set, add=lambda s, n: s | {n % 5}, merge=set.union, result=len),
    }

    def results(place):
        kept = sinks.memory()
        keyed = Pipeline().consume_from_source(sources.collection(frame)).key_by("text", "number", "day")
        run(
            keyed.window(windows.sliding("20s", "10s", time="ts"))
            .aggregate(store=place, **aggregates)
            .terminate_with_sink(kept)
        )
        return sorted(kept.records, key=repr)

    expected = results(None)
    assert len(expected) > 200
    assert results(store(merge_size="32KiB")) == expected


def test_a_large_state_is_never_read_all_at_once(store, monkeypatch):
    budget, keys, largest = 128 * 1024, 30_000, []
    put = Session.put
    monkeypatch.setattr(Session, "put", lambda self, page: largest.append(page.estimated_size()) or put(self, page))
    events = [event(number % 10, number, f"key {number % keys}") for number in range(keys * 4 // 3)]
    log = LogSource(batch_size=1000)
    log.append(events)
    window = windows.tumbling("10s", time="ts", grace="1m", late="drop")
    pipeline, kept = summing(log, store(merge_size=budget), window)
    with Simulation(pipeline) as simulation:
        simulation.advance("1s")
        simulation.stop()
    assert sum(page.size for page in contents(store())[0].pages) > 8 * budget
    log.append([event(100)])
    with Simulation(pipeline) as simulation:
        simulation.advance("1s")
    assert rows(kept.records) == sliding_by_batch(events, 10_000, 10_000)
    assert max(largest) < 2 * budget


class Socket(Source):
    """Cannot replay, and numbers its records from zero each time it is opened."""

    arriving: Any
    acknowledged: Any
    openings: Any

    def traits(self):
        return Traits(replayable=False, durable=True)

    def open(self, assignment, context):
        return SocketReader(self)


class SocketReader(Reader):
    def __init__(self, source):
        self._source, self._identity, self._position = source, str(next(source.openings)), 0

    def read(self, limit, timeout):
        if not self._source.arriving:
            return []
        self._position += 1
        return [Chunk("0", [self._source.arriving.pop(0)], self._position, self._identity)]

    def confirm(self, partition, position):
        self._source.acknowledged.append(position)


@pytest.mark.parametrize("steps", [3, 7, 12])
def test_a_source_that_cannot_replay_is_acknowledged_once_stored(store, steps):
    source = Socket(arriving=[], acknowledged=[], openings=count())
    pipeline, kept = summing(source, store(contributor_timeout="1s") if store().kind() == "voltdb" else store())
    with Simulation(pipeline, seed=steps) as first:
        first.advance("1s")
        source.arriving.extend(event(second) for second in range(5))
        first.run_until(lambda: len(source.arriving) < 5)
        for _ in range(steps):
            first.step()
        first.crash("window")
        first.run_until(lambda: source.acknowledged == [1, 2, 3, 4, 5])
    assert kept.records == []
    source.arriving.extend([event(6), event(7), event(15)])
    with Simulation(pipeline) as second:
        second.run_until(lambda: kept.records)
    assert rows(kept.records) == [("a", 0, 10_000, 7, 7)]


def test_windows_by_the_time_of_arrival_close_after_a_restart(store):
    log = LogSource()
    log.append([event(0, 5), event(0, 6)])
    pipeline, kept = summing(log, store(), windows.tumbling("1h"))
    with Simulation(pipeline) as first:
        first.advance("1s")
    assert kept.records == []
    with Simulation(pipeline) as second:
        second.clock.sleep(3600)
        second.advance("1s")
    assert [row["total"] for row in kept.records] == [11]


@pytest.mark.parametrize("window", [windows.tumbling("10s", time="ts"), windows.count(100)], ids=["time", "count"])
def test_a_batch_job_that_is_run_again_starts_afresh(store, window):
    events = [event(1)] * 40
    with pytest.raises(VoltrayError):
        run(summing(sources.collection([*events, event(2, "not a number")]), store(), window)[0])
    for _ in range(2):
        pipeline, kept = summing(sources.collection(events), store(), window)
        run(pipeline)
        assert [row["total"] for row in kept.records] == [40]
        assert contents(store())[1] == set()


@pytest.mark.parametrize("seed", range(2))
def test_files_count_once_across_crashes(store, tmp_path, seed):
    events = [event(number % 30, number) for number in range(600)]
    for part in range(3):
        (tmp_path / f"{part}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in events[part::3]))
    source = sources.file(str(tmp_path / "*.jsonl"), format="json")
    pipeline, kept = summing(source, store(), windows.tumbling("10s", time="ts"))
    with Simulation(pipeline, parallelism=2, seed=seed) as simulation:
        for least in (5, 100):
            simulation.run_until(lambda least=least: simulation.status().total("records_in", "window") >= least / 5)
            simulation.crash()
        simulation.wait()
    assert rows(once_each(kept.records)) == sliding_by_batch(events, 10_000, 10_000)


def test_a_key_of_another_type_is_refused_even_after_a_restart(store):
    log, dead = LogSource(), sinks.memory()
    pipeline, kept = summing(log, store())
    pipeline.pipeline.on_error(dead_letter=dead)
    for events in ([event(1, key=1)], [event(2, key="1"), event(15, key=1)]):
        log.append(events)
        with Simulation(pipeline) as simulation:
            simulation.advance("1s")
            simulation.stop()
    assert rows(kept.records) == [(1, 0, 10_000, 1, 1)]
    assert [letter.value for letter in dead.records] == [event(2, key="1")]


def test_a_changed_window_is_refused_and_harms_nothing(store):
    log = LogSource()
    log.append([event(1)])
    with Simulation(summing(log, store())[0]) as simulation:
        simulation.advance("1s")
    before = contents(store())
    with pytest.raises(VoltrayError, match=r"holds a window tumbling\(10000000 us.*Put the old definition back"):
        run(summing(log, store(), windows.tumbling("20s", time="ts", late="drop"))[0])
    assert contents(store()) == before


def test_pages_left_by_a_crash_are_deleted_and_a_missing_one_is_reported(store):
    log = LogSource()
    log.append([event(1)])
    with open_shelf(store()) as shelf:
        shelf.put("0123456789ab-1", b"never listed")
    with Simulation(summing(log, store())[0]) as simulation:
        simulation.advance("1s")
    manifest, pages = contents(store())
    assert pages == {manifest.pages[0].name}
    with open_shelf(store()) as shelf:
        shelf.delete(list(pages))
    log.append([event(15)])
    with pytest.raises(VoltrayError, match=r"is damaged: its page .* is missing"):
        run(summing(log, store())[0])


@pytest.mark.parametrize("size", [1, 2**20, 2**21 + 5])
def test_a_shelf_keeps_pages_of_any_size_and_swaps_only_from_the_current_version(store, size):
    run(summing(sources.collection([]), store("other"))[0])
    page = (bytes(range(251)) * (size // 251 + 1))[:size]
    with open_shelf(store()) as shelf:
        shelf.put(name := f"page-{size}", page)
        assert (shelf.get(name), shelf.names()) == (page, [name])
        shelf.delete([name, "absent"])
        assert (shelf.get(name), shelf.names(), shelf.load()) == (None, [], (0, b""))
        assert [shelf.swap(version, b"%d" % n) for n, version in enumerate([0, 0, 1, 1])] == [True, False, True, False]
        assert shelf.load() == (2, b"2")


def test_a_store_is_refused_where_it_could_not_tell_a_replay(store):
    minutes = Pipeline().consume_from_source(LogSource()).window(TEN_SECONDS).aggregate(n=agg.count())
    days = minutes.window(windows.tumbling("1d")).aggregate(n=agg.sum("n"), store=store())
    with pytest.raises(ConfigError, match="must follow the source, or another window with a store"):
        run(days.terminate_with_sink(sinks.memory()))


@pytest.mark.parametrize("size", ["plenty", 5, "-1MB"])
def test_a_bad_merge_size_is_named(store, size):
    with pytest.raises(ConfigError, match="is not a size of 1 KiB or more"):
        run(summing(LogSource(), store(merge_size=size))[0])
