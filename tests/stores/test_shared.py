"""Several jobs feed one window in VoltDB."""

import random
from contextlib import ExitStack

import pytest
from stores_help import TEN_SECONDS, contents, event, once_each, pass_time, rows, sliding_by_batch, summing, together

from voltray import ConfigError, VoltrayError, resources, sinks, sources, stores, windows
from voltray.connectors.voltdb.store import VoltdbShelf
from voltray.core.clock import Clock
from voltray.core.errors import Outage
from voltray.testing import LogSource, ManualClock, Simulation, run


@pytest.fixture
def start(volt_store):
    """Starts a job on the test's window. Its results are in `kept`."""
    clock = ManualClock()
    with ExitStack() as running:

        def start(name, source, window=TEN_SECONDS, sink=None, seed=None, **options):
            pipeline, kept = summing(source, volt_store(**options), window, name=name, sink=sink)
            simulation = running.enter_context(Simulation(pipeline, clock=clock, seed=seed))
            simulation.kept = kept
            return simulation

        yield start


def log_of(*events):
    log = LogSource()
    log.append(events)
    return log


def test_a_window_waits_for_the_slowest_job_and_only_one_emits(start):
    slow = log_of(event(2, 10))
    jobs = [start("a", log_of(event(1), event(25)), contributors="a, b"), start("b", slow)]
    pass_time(jobs, 2)
    assert [job.kept.records for job in jobs] == [[], []]
    assert any('of the job "b"' in text for job in jobs for text in job.status().conditions("watermark").values())
    slow.append([event(3, 10), event(11)])
    pass_time(jobs, 2)
    assert sorted(rows(job.kept.records) for job in jobs) == [[], [("a", 0, 10_000, 3, 21)]]


def test_a_named_contributor_is_waited_for_until_its_timeout(start):
    first = start("a", log_of(event(1), event(15)), contributors=["b", "never"], contributor_timeout="5s")
    pass_time([first], 2)
    jobs = [first, start("b", log_of(event(2), event(16)), emit=False)]
    pass_time(jobs, 2)
    assert first.kept.records == []
    pass_time(jobs, 2)
    assert rows(first.kept.records) == [("a", 0, 10_000, 2, 2)]


def test_a_vanished_job_holds_windows_only_until_its_timeout_and_its_records_still_count(start, caplog):
    log, late = log_of(event(2, 10)), sinks.memory()
    window = windows.tumbling("10s", time="ts", grace="0s", late=late, idle_timeout="1d")
    staying = start("a", log_of(event(1), event(15)), contributors=["b"])
    vanishing = start("b", log, window, emit=False, contributor_timeout="3s")
    pass_time([staying, vanishing], 5)
    pass_time([staying], 2)
    assert staying.kept.records == []
    pass_time([staying], 2)
    assert rows(staying.kept.records) == [("a", 0, 10_000, 2, 11)]
    assert 'the job "b" has been silent for 3 s' in caplog.text

    # It was only frozen. What it has for the closed window is late, and it is a member again.
    log.append([event(3, 100), event(12, 1000), event(20, 0)])
    pass_time([staying, vanishing], 12)
    assert late.records == [event(3, 100)]
    assert rows(staying.kept.records)[1:] == [("a", 10_000, 20_000, 2, 1001)]


def test_another_job_takes_over_emitting(start):
    first = start("a", log_of(event(1)), contributor_timeout="2s")
    pass_time([first], 1)
    second = start("b", log_of(event(2), event(15)))
    pass_time([first, second], 1)
    first.kill()
    together([second], lambda: second.kept.records)
    assert rows(second.kept.records) == [("a", 0, 10_000, 2, 2)]


def test_a_zombie_is_fenced_by_its_successor(start):
    log = log_of(event(1))
    zombie = start("a", log)
    pass_time([zombie], 0.5)
    log.append([event(2), event(3)])
    successor = start("a", log)
    pass_time([successor], 0.5)
    together([zombie], lambda: zombie.status().report().restarts)
    zombie.kill()
    log.append([event(15)])
    together([successor], lambda: successor.kept.records)
    assert rows(successor.kept.records) == [("a", 0, 10_000, 3, 3)]


@pytest.mark.parametrize("both_emit", [False, True])
@pytest.mark.parametrize("window", [windows.tumbling("10s", time="ts"), windows.count(1000)], ids=["time", "count"])
def test_jobs_whose_input_ends_finish_with_every_window_emitted(start, volt_store, window, both_emit):
    short = start("a", sources.collection([event(1)]), window, contributors=["b"])
    pass_time([short], 1)
    jobs = [short, start("b", sources.collection([event(2)] * 300), window, emit=both_emit)]
    together(jobs, lambda: all(job.finished for job in jobs), seconds=10)
    assert [row["n"] for job in jobs for row in job.kept.records] == [301]
    assert contents(volt_store())[1] == set()


@pytest.mark.parametrize("seed", range(4))
def test_crashing_jobs_and_lost_replies_match_a_batch_computation(start, volt_store, monkeypatch, seed):
    chance, kept, swap = random.Random(seed), sinks.memory(), VoltdbShelf.swap

    def unreliable(shelf, version, manifest):
        fate = chance.random()
        swapped = fate > 0.05 and swap(shelf, version, manifest)
        if fate < 0.15:
            raise Outage("the connection broke")
        return swapped

    monkeypatch.setattr(VoltdbShelf, "swap", unreliable)
    window = windows.sliding("10s", "5s", time="ts", grace="1s", late="drop", idle_timeout="1d")
    logs, events = {name: LogSource(batch_size=5) for name in "abc"}, []

    def launch(name):
        options = {"contributors": list(logs), "emit": name != "c", "merge_size": 1024}
        return start(name, logs[name], window, kept, chance.random(), **options)

    jobs = {name: launch(name) for name in logs}
    for second in range(0, 40, 2):
        for log in logs.values():
            events += (new := [event(second, chance.randrange(100), f"key {chance.randrange(20)}") for _ in range(8)])
            log.append(new)
        for _ in range(chance.randrange(150)):
            if not chance.choice(list(jobs.values())).step():
                jobs["a"].clock.sleep(0.05)
        name = chance.choice(list(jobs))
        if chance.random() < 0.5 and jobs[name].status().report().restarts < 4:
            jobs[name].crash()
        else:
            jobs[name].kill()
            jobs[name] = launch(name)
    for log in logs.values():
        log.append([event(100)])
    pass_time(list(jobs.values()), 10)
    assert rows(once_each(kept.records)) == sliding_by_batch(events, 10_000, 5000)
    assert not contents(volt_store())[0].outbox


def test_copies_of_one_job_share_a_kafka_group_and_a_window(volt_store, kafka, group):
    topic, kept, events = kafka.create_topic(partitions=4), sinks.memory(), []
    window = windows.tumbling("10s", time="ts", grace="0s", late="drop", idle_timeout="1d")

    def send(*seconds):
        for partition in range(4):
            events.extend(new := [event(second, partition, f"key {second % 3}") for second in seconds])
            kafka.send(topic, new, partition=partition)

    def copy():
        options = {"group_id": group, "format": "json", "starting_offset": "earliest"}
        source = sources.kafka(topic, bootstrap_servers=kafka.address, **options)
        return Simulation(summing(source, volt_store(), window, sink=kept)[0], clock=Clock())

    def read_by(job):
        return job.status().total("records_in", "source")

    send(*range(15))
    with copy() as first:
        together([first], lambda: kept.records)
        with copy() as second:
            together([first, second], lambda: second.status().state == "running", 120)
            send(*range(15, 35))
            together([first, second], lambda: len(once_each(kept.records)) == 9)
            assert read_by(first) > 60 and read_by(second) > 0
            first.stop()
            expected = sliding_by_batch(events, 10_000, 10_000)
            send(100)
            together([second], lambda: len(once_each(kept.records)) == 12, 120)
    assert rows(once_each(kept.records)) == expected


def test_a_paused_database_holds_back_the_commit_and_loses_nothing(start, voltdb):
    log = log_of(event(1))
    job = start("a", log)
    pass_time([job], 2)
    log.append([event(2), event(15)])
    sleep, committed = job.clock.sleep, []

    def resume_after_some_tries(seconds):
        if not committed and job.status().total("retries") >= 3:
            committed.append(log.bookmarks["0"].position)
            voltdb.resume()
        sleep(seconds)

    job.clock.sleep = resume_after_some_tries
    voltdb.pause()
    try:
        together([job], lambda: job.kept.records)
    finally:
        voltdb.resume()
    assert (committed, rows(job.kept.records)) == ([1], [("a", 0, 10_000, 2, 2)])


def test_a_database_that_has_lost_the_window_stops_the_job(start, volt_store, voltdb):
    job = start("a", log_of(event(1)))
    pass_time([job], 1)
    voltdb.sql(f"DELETE FROM voltray_windows_1 WHERE name = '{volt_store().name}'")
    with pytest.raises(VoltrayError, match="has lost state that it had confirmed"):
        pass_time([job], 1)


def test_an_administrator_can_load_the_printed_ddl(volt_store, voltdb):
    def job(**options):
        pipeline, kept = summing(sources.collection([event(1)]), volt_store(**options))
        run(pipeline)
        return rows(kept.records)

    job()
    verbs = ("load", "create", "swap", "put", "get", "delete", "list")
    drops = "".join(f"DROP PROCEDURE voltray_{verb}_1;" for verb in verbs)
    voltdb.sql(f"{drops} DROP TABLE voltray_pages_1; DROP TABLE voltray_windows_1;")
    with pytest.raises(VoltrayError, match="Have an administrator load this") as refusal:
        job(create_tables=False)
    assert stores.voltdb.ddl() in str(refusal.value)
    voltdb.sql(stores.voltdb.ddl())
    assert job(create_tables=False) == [("a", 0, 10_000, 1, 1)]


def test_the_window_is_named_after_the_pipeline_unless_that_has_no_name(voltdb, group):
    store = stores.voltdb(resource=resources.voltdb(servers=voltdb.address))
    pipeline, kept = summing(sources.collection([event(1)]), store, name=group)
    run(pipeline)
    assert kept.records[0]["id"] == f'{group}/window:["a"]:0-10000000'
    with pytest.raises(ConfigError, match="name the pipeline, or the store"):
        run(summing(sources.collection([]), store, name="pipeline")[0])
