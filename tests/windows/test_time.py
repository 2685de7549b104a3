import json
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from voltray import BadRecord, ConfigError, Pipeline, VoltrayError, agg, sinks, sources, windows
from voltray.core.clock import Clock
from voltray.core.sources import Bookmark
from voltray.core.windows import states, task
from voltray.testing import LogSource, Simulation, run


def events(*seconds, key="a", value=1):
    return [{"k": key, "ts": round(second * 1000), "v": value} for second in seconds]


class Job:
    """Sums `v` by key; `restart` kills the whole process first."""

    def __init__(self, window=None, log=None, stage=None, parallelism=4, **options):
        self.log = log or LogSource()
        self.kept, self.dead = sinks.memory(), sinks.memory()
        stream = Pipeline().on_error(dead_letter=self.dead).consume_from_source(self.log)
        stream = stream.process_with(stage) if stage else stream
        windowed = stream.key_by("k").window(window or windows.tumbling("10s", time="ts"))
        self.pipeline = windowed.aggregate(total=agg.sum("v"), **options).terminate_with_sink(self.kept)
        self.simulation = Simulation(self.pipeline, parallelism=parallelism)

    def send(self, records, partition=0, then="0s"):
        self.log.append(records, partition)
        self.simulation.advance(then)

    def restart(self):
        self.simulation.kill()
        self.simulation = Simulation(self.pipeline)

    def totals(self):
        return [row["total"] for row in self.kept.records]


def test_an_open_window_survives_a_kill_after_commits():
    job = Job()
    job.send([*events(1, value=1), *events(2, value=2), *events(3, value=3)], then="3s")
    job.restart()
    job.send([*events(4, value=4), *events(30)])
    bounds = {"window_start": datetime.fromtimestamp(0, UTC), "window_end": datetime.fromtimestamp(10, UTC)}
    assert job.kept.records == [{"k": "a", **bounds, "total": 10}]


def test_an_empty_partition_holds_the_watermark_until_it_is_idle():
    job = Job(log=LogSource(2))
    job.send([*events(1, key="A"), *events(25, key="B")], then="5s")
    assert job.totals() == []
    assert job.simulation.status().conditions("watermark") == {"window": "held at the beginning by 1"}
    job.simulation.advance("6s")
    assert [row["k"] for row in job.kept.records] == ["A"]


@pytest.mark.parametrize("parallelism", [1, 2])
@pytest.mark.parametrize("batch_size", [7, 1000])
@pytest.mark.parametrize("blocking", [0, 5])
def test_a_partition_with_a_backlog_is_never_idle(parallelism, batch_size, blocking):
    def stage(row):
        job.simulation.clock.sleep(blocking if row["ts"] % 100_000 == 0 else 0)
        return row

    job = Job(
        windows.tumbling("10s", time="ts", idle_timeout="2s"), LogSource(2, batch_size=batch_size), stage, parallelism
    )
    job.log.append(events(*range(600), 1000), 0)
    job.send(events(*range(600), 1000), 1, then="1s")
    job.simulation.advance("1s")
    assert (job.totals(), job.dead.records) == ([20] * 60, [])


def test_a_partition_that_runs_ahead_waits_when_windows_crowd(monkeypatch):
    monkeypatch.setattr(task, "CROWDED_ROWS", 20)
    job = Job(log=LogSource(2, batch_size=10))
    job.log.append(events(1), 1)
    job.send(events(*range(0, 10_000, 10)), 0, then="1s")
    assert job.simulation.status().total("records_in", "source") < 200
    job.simulation.advance("15s")
    assert job.totals() == [2] + [1] * 997


def test_a_record_of_an_idle_partition_is_late_if_its_window_closed_meanwhile():
    job = Job(log=LogSource(2))
    job.send(events(1, 30), then="11s")
    job.send(events(2, 31), partition=1)
    assert (job.totals(), [(letter.partition, letter.position) for letter in job.dead.records]) == ([1], [("1", 0)])


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (1_831_536_000_000, "max_ahead"),
        (1_800_000_000 * 10**6, 'time_unit="us"'),
        (1_800_000_000, 'time_unit="s"'),
        (None, "no time"),
    ],
)
def test_an_impossible_time_is_a_bad_record_and_moves_no_watermark(wrong, complaint):
    job = Job()
    job.send([*events(1), {"k": "a", "ts": wrong, "v": 1}, *events(2, 3, 30)])
    assert job.totals() == [3]
    assert [(letter.position, complaint in letter.error) for letter in job.dead.records] == [(1, True)]


def test_times_may_be_texts_datetimes_or_numbers():
    moment = datetime(2026, 1, 31, 12, tzinfo=UTC)
    texts = ["2026-01-31T12:00:00Z", "2026-01-31T14:00:00.5+02:00", "2026-01-31 12:00:01", "20260131T120002Z"]
    job = Job(windows.tumbling("1m", time="ts", close_after_silence="1s"))
    times = [*texts, moment, int(moment.timestamp() * 1000), moment.timestamp() * 1000 + 0.5, "31/01/2026"]
    job.send([{"k": "a", "ts": each, "v": 1} for each in times], then="2s")
    assert [(row["window_start"], row["total"]) for row in job.kept.records] == [(moment, 7)]
    assert "is not ISO-8601" in job.dead.records[0].error


def test_a_delivered_window_is_not_reopened_after_a_restart():
    job = Job()
    job.send(events(1, 2, 30), then="3s")
    job.restart()
    job.send(events(3, 60))
    assert job.totals() == [2, 1]
    assert [(letter.position, letter.error[:10]) for letter in job.dead.records] == [(3, "LateRecord")]


def test_windows_close_at_the_end_of_input_but_not_on_a_stop_request():
    ended = Job(log=sources.collection(events(3, 1, 2)))
    ended.simulation.wait()
    assert ended.totals() == [3]
    stopped = Job()
    stopped.send(events(1, 2, 3))
    stopped.simulation.stop()
    assert stopped.totals() == []
    stopped.restart()
    stopped.send(events(4, 30))
    assert stopped.totals() == [4]


@pytest.mark.parametrize("order", [(0, 50, 25), (25, 0, 50), (50, 25, 0), (0, 25, 50)])
def test_a_record_between_two_sessions_joins_them(order):
    job = Job(windows.session("30s", time="ts", grace="1m"))
    for second in (*order, 500):
        job.send(events(second))
    assert [(row["window_end"].timestamp(), row["total"], row["truncated"]) for row in job.kept.records] == [
        (80, 3, False)
    ]


def test_a_session_is_cut_and_marked_at_its_cap():
    job = Job(windows.session("30s", time="ts", maximum_duration="1m"))
    job.send(events(40, 55, 65, 500))
    assert [(row["window_end"].timestamp(), row["total"], row["truncated"]) for row in job.kept.records] == [
        (60, 2, True),
        (95, 1, False),
    ]


def test_timers_ignore_a_system_clock_that_steps_back(monkeypatch):
    kept = sinks.memory()
    log = LogSource()
    stream = Pipeline().consume_from_source(log).window(windows.tumbling("200ms"))
    simulation = Simulation(stream.aggregate(n=agg.count()).terminate_with_sink(kept), clock=Clock())
    log.append([1])
    simulation.run_until(lambda: kept.records, "10s")
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() - 3600)
    log.append([2])
    simulation.run_until(lambda: len(kept.records) == 2, "10s")
    assert kept.records[0]["window_end"] <= kept.records[1]["window_start"]


def test_an_arrival_window_holds_the_commit_and_counts_each_record_at_least_once():
    job = Job(windows.tumbling("1m"))
    job.send(events(0, 0), then="10s")
    assert not job.log.bookmarks
    job.restart()
    job.simulation.advance("62s")
    assert (job.totals(), job.log.bookmarks["0"].position) == ([2], 2)


def test_count_windows_fill_by_key_and_a_quiet_key_does_not_pin_the_commit():
    job = Job(windows.count(3, max_wait="1m"), LogSource(batch_size=2))
    job.send(
        [*events(0, key="quiet", value=100), *(row for value in range(1, 8) for row in events(0, value=value))],
        then="5s",
    )
    assert (job.totals(), job.log.bookmarks) == ([6, 15], {})
    job.simulation.advance("1m")
    assert (sorted(job.totals()), job.log.bookmarks["0"].position) == ([6, 7, 15, 100], 8)


def test_without_durability_input_is_committed_at_once_and_a_stop_emits():
    job = Job(durable=False)
    job.send(events(1, 2), then="2s")
    assert (job.totals(), job.log.bookmarks["0"].position) == ([], 2)
    job.simulation.stop()
    assert job.totals() == [2]


@pytest.mark.parametrize("window", [windows.tumbling("2s", time="ts"), windows.sliding("5s", "2s", time="ts")])
def test_closing_in_pages_gives_the_same_results(window, monkeypatch):
    def results():
        job = Job(window, sources.collection([row for key in "abc" for row in events(*range(0, 90, 1), key=key)]))
        job.simulation.wait()
        return sorted(tuple(row.values()) for row in job.kept.records)

    whole = results()
    monkeypatch.setattr(states, "_ROWS_PER_PAGE", 5)
    assert results() == whole


def test_late_records_must_have_somewhere_to_go():
    def counted(source, window):
        return (
            Pipeline()
            .consume_from_source(source)
            .window(window)
            .aggregate(agg.count())
            .terminate_with_sink(sinks.memory())
        )

    with pytest.raises(ConfigError, match="too late"):
        run(counted(LogSource(), windows.tumbling("1s", time="ts")))
    with pytest.raises(ConfigError, match="must name a time"):
        run(counted(sources.collection([1]), windows.tumbling("1s")))
    with pytest.raises(ConfigError, match="durable=False"):
        run(counted(sources.collection(iter([1])), windows.tumbling("1s")))
    with pytest.raises(BadRecord, match="no time"):
        run(counted(sources.collection([{"ts": None}]), windows.tumbling("1s", time="ts")))
    assert (
        run(
            counted(sources.collection(events(60, 1)), windows.tumbling("1s", time="ts", grace="0s", late="drop"))
        ).late_records
        == 1
    )


def test_changed_windows_refuse_to_start_and_say_how_to_go_on():
    job = Job()
    job.send(events(1, 30), then="2s")
    with pytest.raises(VoltrayError, match=r"windows have changed.*new group_id"):
        Job(windows.tumbling("20s", time="ts"), job.log).simulation.advance()


def test_stored_offset_metadata_of_format_1_still_opens():
    stored = json.loads(Path(__file__).with_name("offset_metadata_1.json").read_text())
    log = LogSource()
    log.append(events(1, 2, 21, 30))
    log.bookmarks["0"] = Bookmark(stored["offset"], stored["metadata"])
    job = Job(log=log)
    job.send(events(3, 26, 60))
    assert (job.totals(), [letter.position for letter in job.dead.records]) == ([2, 1], [4])


def test_offset_metadata_of_a_newer_format_is_refused_and_that_of_other_tools_ignored():
    log = LogSource()
    log.bookmarks["0"] = Bookmark(0, "set by another tool")
    Job(log=log).simulation.advance()
    log.bookmarks["0"] = Bookmark(0, '{"voltray": 2}')
    with pytest.raises(VoltrayError, match="newer voltray"):
        Job(log=log).simulation.advance()


def test_the_gauge_counts_open_windows_and_not_partial_aggregates():
    job = Job(log=LogSource(batch_size=1))
    for _ in range(3):
        job.send([*events(1, key="a"), *events(2, key="b")], then="2s")
    assert job.simulation.status().meters["window", 0].gauges["open_windows", "window"] == 2
