import polars as pl
import pytest
from sinks_for_tests import CallbackSink, refusing

from voltray import BadRecord, ConfigError, Outage, Pipeline, SendTo, VoltrayError, col, sinks, sources
from voltray.core.errors import AccessRefused
from voltray.testing import LogSource, Simulation, run


def reciprocal(number):
    return 1 / number


def log_of(*records):
    log = LogSource()
    log.append(records)
    return log


def test_a_bad_record_stops_the_pipeline_with_its_position_and_the_users_traceback():
    log = log_of(1, 2, 4, 0)
    with pytest.raises(BadRecord) as raised:
        run(Pipeline().consume_from_source(log).process_with(reciprocal).terminate_with_sink(sinks.blackhole()))
    assert "reciprocal refused record 0:3: ZeroDivisionError" in str(raised.value)
    assert "return 1 / number" in str(raised.value)
    assert "engine" + "/phase.py" not in str(raised.value)
    assert log.bookmarks.get("0", (0,))[0] <= 3


def test_dead_letters_carry_the_original_and_the_rest_goes_on():
    kept, dead = [], sinks.memory()
    pipeline = Pipeline().on_error(dead_letter=dead)
    stream = pipeline.consume_from_source(log_of(*["1", "x", "2", "4"] * 3)).process_with(int).process_with(reciprocal)
    stream.terminate_with_sink(refusing(lambda row: row == 0.5, kept), name="picky")
    simulation = Simulation(pipeline)
    simulation.advance()
    assert kept == [1, 0.25] * 3
    assert sorted((letter.position, letter.stage, letter.value) for letter in dead.records) == [
        (start + place, *rest) for start in (0, 4, 8) for place, *rest in [(1, "int", "x"), (2, "picky", "2")]
    ]
    assert simulation.stop().dead_letters == 6


def test_a_failing_expression_loses_only_its_bad_rows():
    kept = sinks.memory()
    frame = pl.DataFrame({"text": [str(number) if number % 10 else "x" for number in range(100)]})
    stream = Pipeline().on_error(skip=True).consume_from_source(sources.collection(frame))
    report = run(stream.select(col("text").cast(pl.Int64)).terminate_with_sink(kept))
    assert [row["text"] for row in kept.records] == [number for number in range(100) if number % 10]
    assert report.records_skipped == 10


def test_processors_and_the_handler_write_to_named_sinks():
    side, kept = sinks.memory(), sinks.memory()
    pipeline = Pipeline().add_named_sink("side", side).on_error(handler=lambda letter: SendTo("side", letter.error))
    stream = pipeline.consume_from_source(sources.collection([1, -1, 0]))
    run(stream.process_with(lambda n: SendTo("side", n) if n < 0 else 1 // n).terminate_with_sink(kept))
    assert kept.records == [1]
    assert sorted(map(str, side.records)) == ["-1", "ZeroDivisionError: integer division or modulo by zero"]


def test_an_unknown_named_sink_is_an_error():
    stream = Pipeline().add_named_sink("side", sinks.memory()).consume_from_source(sources.collection([1]))
    with pytest.raises(ConfigError, match='did you mean "side"'):
        run(stream.process_with(lambda n: SendTo("sid", n)).terminate_with_sink(sinks.blackhole()))


def test_a_dead_letter_that_is_refused_stops_the_pipeline():
    pipeline = Pipeline().on_error(dead_letter=refusing(lambda letter: True, []))
    log = log_of(0)
    with pytest.raises(BadRecord, match="dead_letter refused"):
        run(pipeline.consume_from_source(log).process_with(reciprocal).terminate_with_sink(sinks.blackhole()))
    assert not log.bookmarks


def test_credentials_refused_in_mid_stream_are_an_outage_and_at_the_start_are_fatal():
    kept, dead, refusals = [], sinks.memory(), [False, True, True]

    def write(rows):
        if refusals and refusals.pop(0):
            raise AccessRefused("wrong password")
        kept.extend(rows)

    log = LogSource(batch_size=1)
    pipeline = Pipeline().on_error(dead_letter=dead)
    pipeline.consume_from_source(log).terminate_with_sink(CallbackSink(write=write))
    simulation = Simulation(pipeline)
    for record in "abc":
        log.append(record)
        simulation.advance()
    simulation.stop()
    assert (kept, dead.records, log.bookmarks["0"].position) == (["a", "b", "c"], [], 3)
    log.append("d")
    refusals.append(True)
    with pytest.raises(VoltrayError, match="wrong password"):
        run(pipeline)


def test_an_outage_keeps_the_order():
    kept, calls = [], []

    def write(rows):
        calls.append(rows)
        if len(calls) % 2:
            raise Outage("down")
        kept.extend(rows)

    run(Pipeline().consume_from_source(sources.collection(range(50))).terminate_with_sink(CallbackSink(write=write)))
    assert kept == list(range(50))


def test_a_source_that_cannot_replay_resends_after_another_actor_dies():
    for steps in range(5, 40):
        kept = sinks.memory()
        source = sources.collection(iter(range(30)))
        simulation = Simulation(Pipeline().consume_from_source(source).terminate_with_sink(kept), seed=steps)
        for _ in range(steps):
            simulation.step()
        simulation.crash("memory")
        simulation.wait()
        assert set(kept.records) == set(range(30))


def test_restarts_that_get_no_further_end_the_job():
    simulation = Simulation(Pipeline().consume_from_source(log_of()).terminate_with_sink(sinks.blackhole()))
    with pytest.raises(VoltrayError, match="Giving up"):
        for _ in range(10):
            simulation.advance("1s")
            simulation.crash()


@pytest.mark.parametrize(
    ("fixed", "each", "fewest", "most"), [(0.8, 0, 5000, 80_000), (4, 0, 5000, 80_000), (0, 0.1, 1, 50)]
)
def test_batches_grow_for_a_distant_sink_and_stay_small_for_a_slow_one(fixed, each, fewest, most):
    sizes = []

    def write(rows):
        sizes.append(len(rows))
        simulation.clock.sleep(fixed + each * len(rows))

    stream = Pipeline().consume_from_source(sources.generate(int))
    simulation = Simulation(stream.terminate_with_sink(CallbackSink(write=write)))
    simulation.run_until(lambda: len(sizes) > 20 or max(sizes, default=0) >= 5000)
    assert fewest <= max(sizes) <= most
