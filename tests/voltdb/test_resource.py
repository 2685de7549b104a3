"""The resource against real servers: limits, schema changes, logins, TLS and a cluster that loses a node."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import polars as pl
import pytest
from certificates import PASSWORD, Authority

from voltray import Outage, Pipeline, resources, sinks, sources
from voltray.connectors.voltdb.client import CallFailed, Client
from voltray.core.clock import Clock
from voltray.core.context import Context
from voltray.core.errors import AccessRefused
from voltray.sandbox import VoltDBServer
from voltray.sandbox.server import free_port
from voltray.testing import Simulation, eventually, run


def test_the_rate_is_shared_among_a_stages_actors(voltdb, pairs):
    with Client(resources.voltdb(voltdb.address, max_transactions_per_second=400), Context(instances=2)) as client:
        began = time.monotonic()
        assert client.call_many(f"{pairs}.insert", [(key, "v") for key in range(120)]).rejections == []
        assert time.monotonic() - began > 0.5


def test_no_more_calls_are_outstanding_than_allowed_and_silence_ends(relay, pairs):
    held = []
    relay.rule = lambda message: "swallow" if b"held" in message and not held.append(message) else None
    resource = resources.voltdb(relay.address, max_outstanding_transactions=7, request_timeout="2s")
    with Client(resource) as client, pytest.raises(Outage, match="no answer for 2 s"):
        client.call_many(f"{pairs}.insert", [(key, "held") for key in range(50)], wait=False)
    assert len(held) == 7


def test_a_silent_server_is_named_and_holds_up_no_other(voltdb, pairs):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with Client(resources.voltdb(address, connect_timeout="200ms")) as client, pytest.raises(Outage, match=address):
            client.connect()
        with Client(resources.voltdb([address, voltdb.address], connect_timeout="1h")) as client:
            assert client.load(pairs, [(1, "a")]).rejections == []


def test_a_changed_schema_is_picked_up(voltdb, database, pairs):
    with Client(database) as client:
        client.call(f"{pairs}.insert", 1, "a")
        voltdb.sql(f"ALTER TABLE {pairs} ADD COLUMN n TINYINT DEFAULT 5")
        assert client.load(pairs, [{"k": 2, "v": "b"}]).rejections == []
        voltdb.sql(f"ALTER TABLE {pairs} ALTER COLUMN n BIGINT")
        assert client.call_many(f"{pairs}.insert", [(3, "c", 2**40)]).rejections == []
        voltdb.sql(f"ALTER TABLE {pairs} DROP COLUMN v")
        assert client.load(pairs, [{"k": 4, "n": 4}]).rejections == []
        voltdb.sql(f"CREATE PROCEDURE {pairs}New AS INSERT INTO {pairs} VALUES (?, 0)")
        assert client.call_many(f"{pairs}New", [[5]]).rejections == []
        assert client.sql(f"SELECT * FROM {pairs} ORDER BY k").rows() == [(1, 5), (2, 5), (3, 2**40), (4, 4), (5, 0)]


def test_single_calls_take_typed_parameters_and_raise_when_refused(client, pairs):
    client.sql(f"INSERT INTO {pairs} VALUES (?, ?)", 1, "'); DROP TABLE")
    assert client.sql(f"SELECT v, v FROM {pairs} WHERE k > ?", 0).rows() == [("'); DROP TABLE",) * 2]
    with pytest.raises(CallFailed, match="UNIQUE"):
        client.call(f"{pairs}.insert", 1, "again")


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A server with TLS for 127.0.0.1, an administrator, and a user with no rights."""
    authority = Authority(tmp_path_factory.mktemp("tls"))
    deployment = f"""<deployment><cluster sitesperhost="2"/><httpd enabled="false"/>
        <ssl enabled="true" external="true">
          <keystore path="{authority.issue("server", hosts=["127.0.0.1"]).jks}" password="{PASSWORD}"/>
          <truststore path="{authority.jks}" password="{PASSWORD}"/></ssl>
        <security enabled="true"/>
        <users><user name="ada" password="pässword" roles="administrator"/>
          <user name="guest" password="guest" roles="guests"/></users></deployment>"""
    with VoltDBServer(deployment=deployment) as server:
        settings = {"auth": {"username": "ada", "password": "pässword"}, "ssl": {"trust_store_file": authority.pem}}
        settings["connect_timeout"] = "60s"  # A cold server's first handshake is slow.
        with Client(resources.voltdb(server.address, **settings)) as client:
            client.sql("CREATE TABLE t (k BIGINT NOT NULL, v VARCHAR(99)); PARTITION TABLE t ON COLUMN k;")
            client.sql("CREATE ROLE guests")
        yield server, settings


def write_guarded(address, settings, count=1):
    # Calls of this size fill a TLS record up to just after a length prefix.
    frame = pl.select(k=pl.int_range(count), v=pl.lit("v" * 99))
    stream = Pipeline().on_error(skip=True).consume_from_source(sources.collection(frame))
    resource = resources.voltdb(address, client=settings)
    stream.terminate_with_sink(sinks.voltdb_procedure("t.insert", resource=resource))
    return run(stream.terminate_with_sink(sinks.voltdb_bulk_insert("t", resource=resource)), clock=Clock())


def test_records_flow_over_tls_with_a_login(guarded):
    server, settings = guarded
    write_guarded(server.address, settings, 20_000)
    with Client(resources.voltdb(server.address, **settings)) as client:
        assert len(client.sql("SELECT * FROM t")) == 40_000


@pytest.mark.parametrize(
    ("host", "change", "message"),
    [
        ("127.0.0.1", {"auth": {"username": "ada", "password": "wrong"}}, "Authentication failed"),
        ("127.0.0.1", {"auth": None}, "Authentication failed"),
        ("127.0.0.1", {"auth": {"username": "guest", "password": "guest"}}, "permission"),
        ("127.0.0.1", {"ssl": True}, "not trusted"),
        ("localhost", {}, "another host name"),
    ],
)
def test_refusals_stop_the_pipeline_and_are_named(guarded, host, change, message):
    server, settings = guarded
    with pytest.raises(AccessRefused, match=message):
        write_guarded(f"{host}:{server.port}", settings | change)


def test_a_server_that_wants_tls_is_named(guarded):
    with pytest.raises(Outage, match="ssl"):
        write_guarded(guarded[0].address, guarded[1] | {"ssl": None, "connect_timeout": "1s"})


def test_calls_go_to_leaders_and_a_killed_node_loses_nothing():
    deployment = '<deployment><cluster sitesperhost="2" kfactor="1"/><httpd enabled="false"/></deployment>'
    mesh = [free_port() for _ in range(3)]
    nodes = [VoltDBServer(deployment=deployment, mesh=mesh, place=place) for place in range(3)]
    with ExitStack() as stack:
        for node in nodes:
            stack.callback(node.close)
            node.launch()
        for node in nodes:
            node.wait_until_ready()
        nodes[1].sql(
            "".join(
                f"CREATE TABLE {name} (k BIGINT NOT NULL PRIMARY KEY, v BIGINT); PARTITION TABLE {name} ON COLUMN k;"
                for name in ("called", "loaded", "latest")
            )
        )
        servers = [node.address for node in nodes]

        with Client(resources.voltdb(servers), context := Context()) as client:
            eventually(lambda: client.connect() or context.meter.gauges["voltdb_connections", ""] == 3)
            client.call_many("called.select", [[key] for key in range(300)])
            leaders = client.call("@Statistics", "TOPO", 0)[0].select("Partition", "Leader").rows()
            host_of = {partition: int(leader.split(":")[0]) for partition, leader in leaders}
            expected = pl.Series([host_of[each] for each in client.partitions(pl.int_range(300, eager=True))])
            received = client.call("@Statistics", "INITIATOR", 0)[0].filter(PROCEDURE_NAME="CALLED.select")
            assert sorted(received.select("HOST_ID", "INVOCATIONS").rows()) == sorted(expected.value_counts().rows())

        count, resource = 12_000, resources.voltdb(servers, max_transactions_per_second=4000)
        stream = Pipeline().consume_from_source(sources.collection(pl.select(k=pl.int_range(count), v=0)))
        stream.terminate_with_sink(sinks.voltdb_procedure("called.insert", resource=resource))
        stream.terminate_with_sink(sinks.voltdb_bulk_insert("loaded", resource=resource, batch_size=10))
        latest = sinks.voltdb_procedure("latest.upsert", resource=resource, parameters=[pl.col("k") % 50, "k"])

        def stored(table):
            return nodes[1].sql(f"SELECT COUNT(*) AS n FROM {table}")[0]["N"]

        def kill_in_midstream():
            eventually(lambda: stored("called") > 1000)
            nodes[0].kill()

        with Simulation(stream.terminate_with_sink(latest), clock=Clock()) as simulation, ThreadPoolExecutor() as pool:
            killing = pool.submit(kill_in_midstream)
            simulation.wait()
            assert killing.done() and not killing.exception()
            assert simulation.status().total("retries") > 0
        assert stored("called") == stored("loaded") == count
        assert [row["V"] for row in nodes[1].sql("SELECT v FROM latest ORDER BY k")] == list(range(count - 50, count))
