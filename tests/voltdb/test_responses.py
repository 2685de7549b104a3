"""The procedure emitter and the cache, against the real server."""

from zipfile import ZipFile

import polars as pl
import pytest

from voltray import (
    ConfigError,
    Pipeline,
    ProcedureRequest,
    col,
    emitters,
    processors,
    resources,
    sinks,
    sources,
)
from voltray.core.batch import Batch
from voltray.core.clock import Clock
from voltray.core.context import Context
from voltray.sandbox import downloads
from voltray.sandbox.voltdb import class_path
from voltray.testing import ManualClock, Simulation, run


@pytest.fixture(scope="module")
def shop(create, client):
    """Item n has n % 3 tags."""
    name = create(
        """CREATE TABLE {t} (item BIGINT NOT NULL PRIMARY KEY, name VARCHAR(20)); PARTITION TABLE {t} ON COLUMN item;
        CREATE TABLE {t}_tags (item BIGINT NOT NULL, tag VARCHAR(20)); PARTITION TABLE {t}_tags ON COLUMN item;
        CREATE PROCEDURE {t}Name PARTITION ON TABLE {t} COLUMN item AS SELECT name FROM {t} WHERE item = ?;
        CREATE PROCEDURE {t}Tags PARTITION ON TABLE {t} COLUMN item AS
            SELECT tag FROM {t}_tags WHERE item = ? ORDER BY tag;
        CREATE PROCEDURE {t}Both PARTITION ON TABLE {t} COLUMN item AS BEGIN
            SELECT name FROM {t} WHERE item = ?; SELECT tag FROM {t}_tags WHERE item = ? ORDER BY tag; END;"""
    )
    client.load(name, [(item, f"item {item}") for item in range(500)])
    client.load(f"{name}_tags", [(item, tag) for item in range(500) for tag in tags(item)])
    return name


def tags(item):
    return ["é" * item.bit_length(), "ü"][: item % 3]


def through(records, step):
    """The outputs, and the dead letters' errors by position."""
    kept, dead = sinks.memory(), sinks.memory()
    stream = Pipeline().on_error(dead_letter=dead).consume_from_source(sources.collection(records))
    if step.role == "emitter":
        stream = stream.terminate_with_emitter(step).emit("on_each_response")
    else:
        stream = stream.process_with(step)
    run(stream.terminate_with_sink(kept), clock=Clock(), parallelism=1)
    return kept.records, {letter.position: letter.error for letter in dead.records}


both_shapes = pytest.mark.parametrize("shape", [list, pl.DataFrame])


@both_shapes
def test_each_response_has_its_record_and_its_tables_in_order(database, shop, shape):
    records = [{"item": item} for item in range(500)]
    emitter = emitters.voltdb_procedure(f"{shop}Both", resource=database, parameters=["item", "item"])
    responses, dead = through(shape(records), emitter)
    assert not dead
    assert [response.record for response in responses] == records
    assert [response.tables for response in responses] == [
        [[{"NAME": f"item {item}"}], [{"TAG": tag} for tag in tags(item)]] for item in range(500)
    ]
    assert responses[2].frame(1)["TAG"].to_list() == tags(2)


@both_shapes
def test_a_tables_rows_can_come_as_columns_beside_the_records(database, shop, shape):
    emitter = emitters.voltdb_procedure(f"{shop}Both", resource=database, parameters=["item", "item"], rows_of=1)
    rows, dead = through(shape([{"item": item} for item in range(50)]), emitter)
    assert (rows, dead) == ([{"item": item, "TAG": tag} for item in range(50) for tag in tags(item)], {})


def test_responses_of_several_procedures_and_bad_records_mix(database, shop):
    name, tagged = ProcedureRequest(f"{shop}Name", [1]), ProcedureRequest(f"{shop}Tags", [1])
    records = [name, "no request", tagged, ProcedureRequest(f"{shop}Name", ["one"]), name]
    responses, dead = through(records, emitters.voltdb_procedure(resource=database))
    assert [(each.record, list(each.tables[0][0])) for each in responses] == [
        (name, ["NAME"]),
        (tagged, ["TAG"]),
        (name, ["NAME"]),
    ]
    assert sorted(dead) == [1, 3]


def test_a_call_whose_reply_was_lost_still_gets_a_response(relay, pairs):
    relay.once(b"lost", "lose reply")
    emitter = emitters.voltdb_procedure(f"{pairs}.insert", resource=resources.voltdb(relay.address))
    (response,), dead = through([(1, "lost")], emitter)
    assert (response.duplicate, response.tables, dead) == (True, [], {})


def test_the_source_waits_for_the_responses_phase(kafka, group, database, shop):
    topic = kafka.create_topic()
    kafka.send(topic, [[1]])

    def start(sink, size):
        source = sources.kafka(topic, bootstrap_servers=kafka.address, group_id=group, format="json")
        calling = (
            Pipeline()
            .consume_from_source(source)
            .terminate_with_emitter(emitters.voltdb_procedure(f"{shop}Name", resource=database))
        )
        names = calling.emit("on_each_response").process_with(lambda response: response.tables[0][0]["NAME"])
        lists = names.terminate_with_emitter(emitters.batching(size, max_wait="1h")).emit("on_batch")
        return Simulation(lists.terminate_with_sink(sink), clock=Clock())

    with start(sinks.blackhole(), 2) as simulation:
        simulation.run_until(lambda: simulation.status().total("voltdb_calls"))
        simulation.advance("2s")
    assert kafka.committed(group, topic).get(0, 0) == 0
    with start(kept := sinks.memory(), 1) as simulation:
        simulation.run_until(lambda: kept.records)
        simulation.stop()
    assert (kept.records, kafka.committed(group, topic)) == ([["item 1"]], {0: 1})


@both_shapes
@pytest.mark.parametrize("by", ["procedure", "sql"])
@pytest.mark.parametrize("missing", ["null", "drop", "error"])
def test_the_cache_adds_columns_and_follows_its_rule_for_missing_keys(database, shop, shape, by, missing):
    question = {"procedure": f"{shop}Name", "sql": f"SELECT name FROM {shop} WHERE item = ?"}[by]
    cache = processors.voltdb_cache(resource=database, parameters=["item"], missing=missing, **{by: question})
    rows, dead = through(shape([{"item": item} for item in (2, 999, 1, None, 2)]), cache)
    names = ["item 2", None, "item 1", None, "item 2"]
    assert [row["NAME"] for row in rows] == (names if missing == "null" else list(filter(None, names)))
    assert dead == ({1: "VoltDB has no row for 999", 3: "VoltDB has no row for None"} if missing == "error" else {})


@both_shapes
def test_several_rows_for_a_key_need_a_mapper(database, shop, shape):
    records = shape([{"n": item} for item in (0, 1, 2)])
    options = {"resource": database, "parameters": [col("n") + 3]}
    rows, dead = through(records, processors.voltdb_cache(f"{shop}Tags", **options))
    assert rows == [{"n": 0, "TAG": None}, {"n": 1, "TAG": tags(4)[0]}]
    assert "has 2 rows for 5" in dead[2]
    cache = processors.voltdb_cache(
        f"{shop}Tags", response_mapper=len, compute_function=lambda row, count: count and (row["n"], count), **options
    )
    assert through(records, cache) == ([(1, 1), (2, 2)], {})


@both_shapes
def test_answers_are_kept_until_they_expire_or_are_the_oldest(client, database, pairs, shape):
    context = Context(stage="cache", clock=ManualClock())
    options = {"resource": database, "parameters": "k", "maximum_size": 3, "expire_after_write": "10s"}
    stage = processors.voltdb_cache(f"{pairs}.select", **options).validated().open(context)

    def look_up(version, *keys):
        client.load(pairs, [(key, version) for key in range(9)], upsert=True)
        (batch,) = stage.apply(Batch.of(shape([{"k": key} for key in keys]))).batches
        return "".join(row["V"] for row in batch.rows())

    assert look_up("a", 1, 1) == "aa"
    context.clock.sleep(6)
    assert look_up("b", 1, 2) == "ab"
    context.clock.sleep(6)
    assert look_up("c", 1, 2) == "cb"
    assert look_up("d", 3, 4) == "dd"
    assert look_up("e", 1, 2, 3, 4) == "cedd"
    assert context.meter.counters["voltdb_calls", "cache"] == 6
    stage.close()


def test_a_wrong_query_is_named_before_the_start(database):
    with pytest.raises(ConfigError, match="NOWHERE"):
        through([], processors.voltdb_cache(resource=database, sql="SELECT * FROM nowhere WHERE k = ?"))


JUDGE = """
import org.voltdb.*;
public class Judge extends VoltProcedure {
    public long run(int n, byte[] digits) {
        if (n == 1) throw new VoltAbortException("one is refused");
        if (n == 2) throw new IllegalStateException("two is a bug");
        setAppStatusCode((byte) n);
        if (n > 0) setAppStatusString("née " + n);
        return digits[0] + digits[1];
    }
}
"""


def test_a_java_procedures_statuses_and_exceptions_come_through(tmp_path, client, database):
    (tmp_path / "Judge.java").write_text(JUDGE, encoding="utf-8")
    compiler = downloads.java_home() / "bin" / "javac"
    downloads.run(compiler, "-encoding", "UTF-8", "--release", "8", "-cp", class_path(), tmp_path / "Judge.java")
    with ZipFile(tmp_path / "judge.jar", "w") as jar:
        jar.write(tmp_path / "Judge.class", "Judge.class")
    client.call("@UpdateClasses", (tmp_path / "judge.jar").read_bytes(), "")
    client.sql("CREATE PROCEDURE FROM CLASS Judge")
    records = [(0, b"\1\2"), (1, b"\1\2"), (2, b"\1\2"), (3, b"\xff\5")]
    responses, dead = through(records, emitters.voltdb_procedure("Judge", resource=database))
    assert [(each.app_status, each.app_status_string, each.frame().item()) for each in responses] == [
        (0, None, 3),
        (3, "née 3", 4),
    ]
    assert "one is refused" in dead[1]
    assert "two is a bug" in dead[2]
