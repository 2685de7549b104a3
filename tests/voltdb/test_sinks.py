"""The procedure and bulk sinks, against the real server."""

import threading
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import polars as pl
import pytest

from voltray import BadRecord, ConfigError, Pipeline, ProcedureRequest, VoltrayError, col, resources, sinks, sources
from voltray.core.clock import Clock
from voltray.sandbox.server import free_port
from voltray.testing import Simulation, run


def write(records, sink, config=None):
    """Returns the dead letters."""
    dead = sinks.memory()
    pipeline = Pipeline(config=config).on_error(dead_letter=dead)
    run(pipeline.consume_from_source(sources.collection(records)).terminate_with_sink(sink), clock=Clock())
    return dead.records


def stored(client, table):
    return client.sql(f"SELECT * FROM {table} ORDER BY 1").rows()


@pytest.fixture(params=["procedure", "bulk"])
def sink_for(request):
    def sink_for(table, resource, operation="insert", **options):
        if request.param == "procedure":
            return sinks.voltdb_procedure(f"{table}.{operation}", resource=resource, **options)
        return sinks.voltdb_bulk_insert(table, resource=resource, operation=operation, batch_size=2, **options)

    return sink_for


@dataclass
class Pair:
    k: int
    v: str


@pytest.mark.parametrize(
    "records",
    [[(1, "a"), [2, "b"]], [Pair(1, "a"), Pair(2, "b")], pl.DataFrame({"k": [1, 2], "v": ["a", "b"]})],
    ids=["tuples", "dataclasses", "frame"],
)
def test_records_of_any_shape_become_rows(client, database, pairs, sink_for, records):
    assert write(records, sink_for(pairs, database)) == []
    assert stored(client, pairs) == [(1, "a"), (2, "b")]


@pytest.mark.parametrize("parameters", [["k", "v"], "k, v", [col("k"), "v"], lambda row: (row["k"], row["v"])])
def test_dicts_give_the_parameters_that_are_named(client, database, pairs, parameters):
    sink = sinks.voltdb_procedure(f"{pairs}.insert", resource=database, parameters=parameters)
    assert write([{"v": "a", "k": 1, "other": 0}], sink) == []
    assert stored(client, pairs) == [(1, "a")]


def test_dicts_without_named_parameters_are_told_so(database, pairs):
    (letter,) = write([{"v": "a", "k": 1}], sinks.voltdb_procedure(f"{pairs}.insert", resource=database))
    assert "parameters=[" in letter.error


def test_calls_of_several_procedures_keep_their_order(client, database, pairs):
    requests = []
    for key in range(20):
        requests += [
            ProcedureRequest(f"{pairs}.insert", [key, "first"]),
            ProcedureRequest("@AdHoc", [f"DELETE FROM {pairs} WHERE k >= ?", key]),
            {"procedureName": f"{pairs}.insert", "parameters": [key, "second"]},
        ]
    (letter,) = write([*requests, ProcedureRequest(f"{pairs}.insret", [])], sinks.voltdb_procedure(resource=database))
    assert f'did you mean "{pairs}.insert"' in letter.error
    assert stored(client, pairs) == [(key, "second") for key in range(20)]


def test_bad_records_are_rejected_alone_with_their_reasons(client, database, pairs, sink_for):
    records = [(1, "a"), (2**63, "b"), (3, "c" * 21), (1, "again"), (None, "e"), (6,), (7, "\\N"), (8, "h")]
    dead = {letter.position: letter.error for letter in write(records, sink_for(pairs, database))}
    assert sorted(dead) == [1, 2, 3, 4, 5, 6]
    for position, words in {1: "does not fit", 2: "exceeds", 3: "UNIQUE", 4: "null", 5: "takes 2", 6: "NULL"}.items():
        assert words.lower() in dead[position].lower()
    assert stored(client, pairs) == [(1, "a"), (8, "h")]


def test_a_refused_record_stops_a_pipeline_that_has_no_place_for_it(database, pairs, sink_for):
    stream = Pipeline().consume_from_source(sources.collection([(1, "a"), (1, "b")]))
    with pytest.raises(BadRecord, match="UNIQUE"):
        run(stream.terminate_with_sink(sink_for(pairs, database)), clock=Clock())


def test_duplicates_can_be_skipped(client, database, pairs, sink_for):
    records = [(1, "a"), (1, "b"), (2, "c"), (3, "CONSTRAINT VIOLATION Constraint Type UNIQUE")]
    (letter,) = write(records, sink_for(pairs, database, duplicates="skip"))
    assert "exceeds" in letter.error
    assert stored(client, pairs) == [(1, "a"), (2, "c")]


def test_absent_columns_get_their_defaults_and_unknown_fields_are_named(client, database, create):
    table = create(
        "CREATE TABLE {t} (k INTEGER, n INTEGER DEFAULT -7, s VARCHAR(9) DEFAULT 'it''s', d DECIMAL DEFAULT 1.5, "
        "b VARBINARY(2) DEFAULT '00ff', f FLOAT DEFAULT 2.5, old TIMESTAMP DEFAULT '2020-01-02 03:04:05', "
        "loaded TIMESTAMP DEFAULT NOW);"
    )
    client.sql(f"INSERT INTO {table} (k) VALUES (0)")
    sink = sinks.voltdb_bulk_insert(table, resource=database)
    (letter,) = write([{"k": 1}, {"K": 2, "n": None}, {"k": 3, "olde": None}], sink)
    assert 'no column "olde"; did you mean "OLD"' in letter.error
    ignoring = sinks.voltdb_bulk_insert(table, resource=database, extra_fields="ignore")
    assert write(pl.DataFrame({"k": [4], "other": [0]}), ignoring) == []
    by_server, *rows = stored(client, table)
    assert by_server[1:4] == (-7, "it's", Decimal("1.5"))
    assert [row[:-1] for row in rows] == [(1, *by_server[1:-1]), (2, None, *by_server[2:-1]), (4, *by_server[1:-1])]
    assert all(abs(row[-1] - datetime.now(UTC)) < timedelta(minutes=5) for row in rows)


def test_a_large_load_keeps_each_keys_last_row(client, database, create):
    table = create("CREATE TABLE {t} (k VARCHAR(40) NOT NULL PRIMARY KEY, v BIGINT); PARTITION TABLE {t} ON COLUMN k;")
    frame = pl.select(v=pl.int_range(60_000)).with_columns(k=pl.format("a key of some length {}", col("v") % 1000))
    assert write(frame, sinks.voltdb_bulk_insert(table, resource=database, operation="upsert", batch_size=900)) == []
    assert client.sql(f"SELECT COUNT(*), MIN(v) FROM {table}").row(0) == (1000, 59_000)


def test_a_pause_holds_the_commit_and_loses_nothing(voltdb, kafka, group, client, database, pairs, sink_for):
    topic = kafka.create_topic()

    def start():
        source = sources.kafka(topic, bootstrap_servers=kafka.address, group_id=group, format="json")
        stream = Pipeline().consume_from_source(source).process_with(tuple)
        return Simulation(stream.terminate_with_sink(sink_for(pairs, database)), clock=Clock())

    during = []

    def resume():
        time.sleep(1)
        during.append((kafka.committed(group, topic).get(0, 0), voltdb.sql(f"SELECT * FROM {pairs}")))
        voltdb.resume()

    with start() as simulation:
        voltdb.pause()
        kafka.send(topic, [[key, "v"] for key in range(10)])
        resuming = threading.Thread(target=resume)
        resuming.start()
        simulation.run_until(lambda: during and simulation.status().report().records_written == 10)
        resuming.join()
    # That run was killed, perhaps before its commit; the next may replay all ten.
    with start() as simulation:
        kafka.send(topic, [[10, "v"]])
        simulation.run_until(lambda: len(stored(client, pairs)) == 11)
        simulation.stop()
    assert during == [(0, [])]
    assert kafka.committed(group, topic) == {0: 11}


def test_a_replay_is_forgiven_but_a_new_duplicate_is_not(kafka, group, client, database, pairs, sink_for):
    topic, dead = kafka.create_topic(), sinks.memory()
    client.load(pairs, [(1, "a")])
    kafka.send(topic, [[1, "a"], [2, "b"]])
    source = sources.kafka(topic, bootstrap_servers=kafka.address, group_id=group, format="json")
    stream = Pipeline().on_error(dead_letter=dead).consume_from_source(source).process_with(tuple)
    with Simulation(stream.terminate_with_sink(sink_for(pairs, database)), clock=Clock()) as simulation:
        simulation.run_until(lambda: len(stored(client, pairs)) == 2)
        simulation.advance("1500ms")
        kafka.send(topic, [[2, "new"]])
        simulation.run_until(lambda: dead.records, "60s")
        assert [letter.position for letter in dead.records] == [2]
        assert simulation.status().total("duplicates") == 1


def test_a_lost_reply_is_retried_and_its_unique_violation_stops_nothing(client, relay, pairs, sink_for):
    waiting = relay.once(b"v4", "lose reply")
    records = [(key, f"v{key}") for key in range(10)]
    stream = Pipeline().consume_from_source(sources.collection(records))
    sink = sink_for(pairs, resources.voltdb(relay.address))
    with Simulation(stream.terminate_with_sink(sink), clock=Clock()) as simulation:
        assert simulation.wait().records_written == 10
        assert simulation.status().total("duplicates") >= 1
    assert not waiting
    assert stored(client, pairs) == records


@pytest.mark.parametrize("verdict", ["refuse", "lose reply"])
def test_a_retry_never_lets_the_older_write_win(client, relay, pairs, sink_for, verdict):
    waiting = relay.once(b"older", verdict)
    sink = sink_for(pairs, resources.voltdb(relay.address), "upsert")
    assert write([(1, "older"), (1, "between"), (1, "newer")], sink) == []
    assert not waiting
    assert stored(client, pairs) == [(1, "newer")]


def test_mistakes_are_named_before_the_start(database, pairs, create):
    nowhere = f"127.0.0.1:{free_port()}"
    keyless = create("CREATE TABLE {t} (k INTEGER);")
    for sink, message in [
        (sinks.voltdb_procedure(resource=resources.voltdb(nowhere)), f"VoltDB at {nowhere} is not available"),
        (sinks.voltdb_procedure(f"{pairs}.inert", resource=database), f'did you mean "{pairs}.insert"'),
        (sinks.voltdb_procedure(f"{pairs}.insert", resource=database, parameters=["k"]), "takes 2 parameters"),
        (sinks.voltdb_bulk_insert(f"{pairs}s", resource=database), f'did you mean "{pairs}"'),
        (sinks.voltdb_bulk_insert(keyless, resource=database, operation="UPSERT"), "needs a primary key"),
    ]:
        with pytest.raises(VoltrayError, match=message):
            Simulation(Pipeline().consume_from_source(sources.collection([])).terminate_with_sink(sink))


def test_voltsps_spellings_are_accepted(voltdb, client, pairs):
    settings = {"retry": {"retries": 2, "backoffDelay": "PT0.2S"}, "maxOutstandingTransactions": 1}
    config = {
        "resources": [{"name": "main", "voltdb-client": {"servers": [voltdb.address], "client": settings}}],
        "sink": {
            "voltdb-procedure": {"voltClientResource": "main", "procedureName": f"{pairs}.insert"},
            "voltdb-bulk-insert": {"servers": voltdb.address, "operationType": "UPSERT", "flushInterval": "1s"},
        },
    }
    assert write([(1, "a"), (2, "b")], sinks.voltdb_procedure(), config) == []
    assert write([(2, "c")], sinks.voltdb_bulk_insert(pairs), config) == []
    assert stored(client, pairs) == [(1, "a"), (2, "c")]
    settings["requestTimout"] = "1s"
    with pytest.raises(ConfigError, match='did you mean "requestTimeout"'):
        write([], sinks.voltdb_procedure(), config)
