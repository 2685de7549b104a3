import pytest

from voltray import ConfigError, Pipeline, col, emitters, sinks, sources
from voltray.core.destinations import Emitter, EmitterTask
from voltray.core.guarantees import drawing
from voltray.testing import LogSource, Simulation, run


def position(log):
    return log.bookmarks["0"].position if log.bookmarks else 0


def test_a_batching_emitter_holds_the_commit_until_its_list_is_delivered():
    log, kept = LogSource(batch_size=1), sinks.memory()
    batches = Pipeline().consume_from_source(log).terminate_with_emitter(emitters.batching(3, max_wait="10s"))
    simulation = Simulation(batches.emit("on_batch").terminate_with_sink(kept))
    log.append(range(4))
    simulation.advance("5s")
    assert (kept.records, position(log)) == ([[0, 1, 2]], 3)
    simulation.crash("batching")
    simulation.advance("12s")
    assert (kept.records, position(log)) == ([[0, 1, 2], [3]], 4)


def test_a_stop_request_flushes_emitters_after_emitters():
    log, kept = LogSource(), sinks.memory()
    stream = Pipeline().consume_from_source(log)
    for _ in range(2):
        stream = stream.terminate_with_emitter(emitters.batching(2, max_wait="1h")).emit("on_batch")
    simulation = Simulation(stream.terminate_with_sink(kept))
    log.append(range(5))
    simulation.advance()
    simulation.stop()
    assert (kept.records, position(log)) == ([[[0, 1], [2, 3]], [[4]]], 5)


def test_an_emitter_may_hold_more_than_its_credit():
    kept = sinks.memory()
    stream = Pipeline().consume_from_source(sources.collection([bytes(200_000)] * 200))
    lists = stream.terminate_with_emitter(emitters.batching(200, max_wait="1h")).emit("on_batch")
    run(lists.process_with(len).terminate_with_sink(kept))
    assert kept.records == [200]


class Heartbeat(Emitter):
    triggers = ("on_record", "on_silence")

    def open(self, context):
        return HeartbeatTask(context.clock)


class HeartbeatTask(EmitterTask):
    def __init__(self, clock):
        self.clock, self.due = clock, None

    def accept(self, batch, output):
        output.emit("on_record", batch)
        self.due = self.clock.monotonic() + 30

    def deadline(self):
        return self.due

    def on_timer(self, output):
        self.due = None
        output.emit("on_silence", ["silence"])


def test_a_users_emitter_has_timers_and_several_triggers():
    log, records, alarms = LogSource(), sinks.memory(), sinks.memory()
    pipeline = Pipeline()
    heartbeat = pipeline.consume_from_source(log).terminate_with_emitter(Heartbeat())
    heartbeat.emit("on_record").terminate_with_sink(records)
    heartbeat.emit("on_silence").terminate_with_sink(alarms)
    simulation = Simulation(pipeline)
    log.append(["a"])
    simulation.advance("29s")
    assert (records.records, alarms.records) == (["a"], [])
    simulation.advance("2s")
    assert alarms.records == ["silence"]
    with pytest.raises(ConfigError, match='did you mean "on_silence"'):
        heartbeat.emit("on_silent")


def test_shared_stages_run_once_and_branches_do_not_see_each_others_changes():
    calls, first, second = [], sinks.memory(), sinks.memory()
    pipeline = Pipeline()
    shared = pipeline.consume_from_source(sources.collection([1, 2])).process_with(
        lambda n: calls.append(n) or {"n": n}
    )
    shared.process_with(lambda row: row.update(n=0) or row).terminate_with_sink(first)
    shared.terminate_with_sink(second)
    run(pipeline)
    assert (calls, first.records, second.records) == ([1, 2], [{"n": 0}] * 2, [{"n": 1}, {"n": 2}])


def test_the_commit_waits_for_every_branch():
    log, quick = LogSource(), sinks.memory()
    pipeline = Pipeline()
    stream = pipeline.consume_from_source(log)
    stream.terminate_with_sink(quick)
    stream.terminate_with_emitter(emitters.batching(max_wait="1m")).emit("on_batch").terminate_with_sink(sinks.memory())
    simulation = Simulation(pipeline)
    log.append(["a"])
    simulation.advance("10s")
    assert (quick.records, position(log)) == (["a"], 0)
    simulation.advance("1m")
    assert position(log) == 1


def test_route_sends_each_record_down_the_first_matching_stream():
    pipeline, kept = Pipeline(), [sinks.memory() for _ in range(3)]
    stream = pipeline.consume_from_source(sources.collection([{"n": n} for n in (9, 4, None, 1)]))
    for branch, sink in zip(stream.route(col("n") > 5, lambda row: row["n"] == 4), kept, strict=True):
        branch.terminate_with_sink(sink)
    run(pipeline)
    assert [[row["n"] for row in sink.records] for sink in kept] == [[9], [4], [None, 1]]


def test_a_stream_that_goes_nowhere_is_refused():
    pipeline = Pipeline()
    pipeline.consume_from_source(LogSource()).process_with(str.upper)
    with pytest.raises(ConfigError, match="after upper goes nowhere"):
        pipeline.plan()


def test_the_drawing_states_each_sinks_guarantee():
    pipeline = Pipeline("copy").on_error(dead_letter=sinks.kafka("dead"))
    stream = pipeline.consume_from_source(sources.kafka("in", bootstrap_servers="localhost:1", group_id="g"))
    stream.terminate_with_sink(sinks.kafka("out", exactly_once=True))
    assert drawing(pipeline.plan()).splitlines()[2:] == [
        "└─ sink kafka: exactly once, for readers of committed records",
        "sink dead_letter: at least once",
    ]


def test_exactly_once_is_refused_where_it_could_not_hold():
    stream = Pipeline().consume_from_source(sources.kafka("in", bootstrap_servers="localhost:1", group_id="g"))
    lists = stream.terminate_with_emitter(emitters.batching()).emit("on_batch")
    with pytest.raises(ConfigError, match="cannot be exactly-once after batching"):
        lists.terminate_with_sink(sinks.kafka("out", exactly_once=True)).pipeline.plan()
