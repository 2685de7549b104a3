"""Most tests share one Elasticsearch 8 that wants a client certificate and a login. A relay before it makes faults."""

import http.client
import json
from contextlib import closing

import pytest
from certificates import PASSWORD, Authority
from network_help import HOST, WebServer, reading, unique, write, writer_of

from voltray import ConfigError, Pipeline, Record, VoltrayError, col, sinks, sources
from voltray.core.clock import Clock
from voltray.core.security import Auth, Ssl
from voltray.sandbox.elasticsearch import ElasticsearchServer
from voltray.testing import LogSource, Simulation
from voltray.testing.conformance import SinkConformance, SinkSubject

LOGIN = {"username": "admin", "password": "elastic-s3cret"}


class Cluster:
    def __init__(self, server, ssl):
        self.server, self.ssl = server, ssl

    def send(self, method, path, body=None, content_type="application/json"):
        headers = {"Authorization": Auth(**LOGIN).authorization(), "Content-Type": content_type}
        tls = Ssl(**self.ssl).client_context()
        with closing(http.client.HTTPSConnection(HOST, self.server.port, context=tls)) as connection:
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            return reply.status, reply.read()

    def call(self, method, path, body=None):
        status, reply = self.send(method, path, body and json.dumps(body))
        assert status < 300, reply
        return json.loads(reply)

    def documents(self, index):
        self.call("POST", f"/{index}*/_refresh")
        return {hit["_id"]: hit["_source"] for hit in self.call("GET", f"/{index}*/_search?size=1000")["hits"]["hits"]}

    def sink(self, index, **options):
        return sinks.elastic(index, **{"address": self.server.address, "ssl": self.ssl, "auth": LOGIN, **options})

    def forward(self, request, body=None):
        return self.send(request.method, request.path, body or request.body or None, "application/x-ndjson")


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("elastic"))


def secured(authority, version, **settings):
    own = authority.issue(f"server-{version[0]}")
    tls = {"enabled": True, "key": own.key, "certificate": own.certificate, "certificate_authorities": authority.pem}
    settings = {f"xpack.security.http.ssl.{name}": value for name, value in (tls | settings).items()}
    settings["http.max_content_length"] = "200kb"
    return ElasticsearchServer(version=version, settings=settings, users={LOGIN["username"]: LOGIN["password"]})


@pytest.fixture(scope="module")
def elastic(authority):
    with secured(authority, "8.15.0", client_authentication="required") as server:
        cluster = Cluster(server, {"trust_store_file": authority.pem, "key_store_file": authority.issue("client").pem})
        cluster.call("PUT", "/_index_template/streams", {"index_patterns": ["stream-*"], "data_stream": {}})
        yield cluster


@pytest.fixture
def index():
    return unique("index")


class TestSinkConforms(SinkConformance):
    @pytest.fixture
    def subject(self, elastic, index):
        return SinkSubject(elastic.sink(index), lambda: elastic.documents(index).values(), ordered=False)


def test_a_change_feed_is_mirrored(elastic, index, kafka):
    topic = kafka.create_topic()
    for key, value in [
        *((str(n), {"id": n, "v": "old", "op": "c"}) for n in range(1, 6)),
        ("1", {"id": 1, "v": "new", "op": "u"}),
        ("2", None),
        ('{"id": 3}', None),
        ("4", {"id": 4, "op": "d"}),
        ("5", None),
        ("5", {"id": 5, "v": "back", "op": "c"}),
        ("99", None),
    ]:
        kafka.send(topic, [value], key=key)
    source = sources.kafka(topic, bootstrap_servers=kafka.address, format="json", bounded=True)
    with reading(source, elastic.sink(index, id="id", delete_when=col("op") == "d"), running=False) as job:
        job.wait()
    assert {name: document["v"] for name, document in elastic.documents(index).items()} == {"1": "new", "5": "back"}
    assert not job.dead.records


@pytest.mark.parametrize("later", [{"id": "b", "n": 3}, Record(None, key="b")], ids=["update", "delete"])
def test_a_throttled_item_is_resent_without_undoing_a_later_write(elastic, index, later):
    elastic.call("PUT", f"/{index}", {"mappings": {"properties": {"n": {"type": "long"}}}})
    bodies = []

    def throttle_the_second(request):
        bodies.append(request.body)
        if len(bodies) > 1:
            return elastic.forward(request)
        lines = request.body.splitlines(keepends=True)
        reply = json.loads(elastic.forward(request, b"".join(lines[:2] + lines[4:]))[1])
        reply["items"].insert(1, {"index": {"status": 429, "error": {"type": "es_rejected_execution_exception"}}})
        return 200, json.dumps(reply).encode()

    with WebServer(throttle_the_second) as relay:
        writer, encode = writer_of(sinks.elastic(index, address=relay.address, id="id"))
        batch = encode([{"id": "a", "n": 1}, {"id": "b", "n": 2}, {"id": "c", "n": "many"}, later])
        with closing(writer):
            ((row, reason),) = writer._context.retrying(lambda: writer.write(batch))
    assert row == 2
    assert "failed to parse field [n]" in reason
    assert b'"a"' not in bodies[1]
    assert elastic.documents(index) == {"a": {"id": "a", "n": 1}, **({"b": later} if type(later) is dict else {})}


def test_the_commit_waits_for_the_resent_item_and_the_dead_letter(elastic, index):
    elastic.call("PUT", f"/{index}", {"mappings": {"properties": {"n": {"type": "long"}}}})
    log, seen = LogSource(), []
    log.append([{"n": 1}, {"n": 2}, {"n": "many"}])

    def throttle_twice(request):
        if b'{"n":2}' in request.body and len(seen) < 2:
            seen.append(max((bookmark.position for bookmark in log.bookmarks.values()), default=0))
            return 429, b'{"error": {"type": "circuit_breaking_exception"}}'
        return elastic.forward(request)

    with WebServer(throttle_twice) as relay, reading(log, sinks.elastic(index, address=relay.address)) as job:
        job.until(lambda: "0" in log.bookmarks and log.bookmarks["0"].position == 3)
        assert [letter.value for letter in job.dead.records] == [{"n": "many"}]
    assert max(seen) <= 1
    assert sorted(document["n"] for document in elastic.documents(index).values()) == [1, 2]


def test_a_request_that_is_too_large_is_split(elastic, index):
    writer, encode = writer_of(elastic.sink(index, id="n"))
    batch = encode([{"n": n, "text": "x " * (150_000 if n == 7 else 15_000)} for n in range(20)])
    with closing(writer):
        ((row, reason),) = writer.write(batch)
    assert (row, "takes no document of 300," in reason) == (7, True)
    assert sorted(map(int, elastic.documents(index))) == [n for n in range(20) if n != 7]


@pytest.mark.parametrize("kind", ["index", "stream"])
def test_a_lost_reply_and_a_replay_make_no_duplicates(elastic, kind):
    name, dropped = unique(kind), []

    def drop_the_first_reply(request):
        reply = elastic.forward(request)
        return dropped.append(True) if request.body and not dropped else reply

    with WebServer(drop_the_first_reply) as relay:
        for _ in range(2):
            log, pipeline = LogSource(), Pipeline()
            log.append(range(5))
            pairs = pipeline.consume_from_source(log).flat_map(lambda n: [{"n": n, "@timestamp": 1}] * 2)
            pairs.terminate_with_sink(sinks.elastic(name, address=relay.address, data_stream=kind == "stream"))
            with Simulation(pipeline, clock=Clock()) as job:
                job.run_until(lambda: job.status().report().records_written == 10, "90s")
    assert dropped
    assert sorted(document["n"] for document in elastic.documents(name).values()) == sorted([*range(5)] * 2)


def test_a_data_stream_needs_its_option(elastic):
    with pytest.raises(ConfigError, match="needs data_stream=True"):
        write([{"@timestamp": 1}], elastic.sink(unique("stream")))


def test_a_blocked_index_is_an_outage_and_no_bad_record(elastic, index):
    elastic.call("PUT", f"/{index}", {"settings": {"index.blocks.write": True}})
    writer, encode = writer_of(elastic.sink(index))
    batch = encode([{"n": 1}])
    with closing(writer):
        with pytest.raises(VoltrayError, match="cluster_block_exception"):
            writer.write(batch)
        elastic.call("PUT", f"/{index}/_settings", {"index.blocks.write": False})
        assert writer.write(batch) == []


def test_a_records_text_stays_text(elastic, index):
    victim = 'x"}}\n{"delete":{"_id":"a'
    records = [{"to": index, "id": "a"}, {"to": index, "id": victim}, {"to": index, "id": "x" * 513}]
    records += [{"to": name, "id": "a"} for name in (f"<{index}-{{now/d}}>", ".security", f"{index},other", None)]
    assert [letter.position for letter in write(records, elastic.sink(col("to"), id="id"))] == [2, 3, 4, 5, 6]
    texts = ['{\n"pretty": 1}', '{}\n{"delete":{"_id":"a"}}', "", "[1]", "plain"]
    assert [letter.position for letter in write(texts, elastic.sink(index))] == [1, 2, 3, 4]
    assert len(found := elastic.documents(index)) == 3
    assert {"a", victim} <= found.keys()


def test_a_node_that_is_down_is_passed_over(elastic, index):
    with WebServer() as gone:
        pass
    assert write([{"n": 1}], elastic.sink(index, address=[gone.address, elastic.server.address])) == []
    assert len(elastic.documents(index)) == 1


def test_an_api_key_and_a_jks_store_let_us_in(elastic, index, authority):
    rights = {"writer": {"indices": [{"names": [index], "privileges": ["write", "create_index"]}]}}
    key = elastic.call("POST", "/_security/api_key", {"name": "key", "role_descriptors": rights})["encoded"]
    ssl = {"trustStoreFile": authority.jks, "keyStoreFile": authority.issue("java").jks, "keyStorePassword": PASSWORD}
    assert write([{"n": 1}], elastic.sink(index, auth={"apiKey": key}, ssl=ssl)) == []
    assert len(elastic.documents(index)) == 1
    with pytest.raises(VoltrayError, match=r"refused us: .*unauthorized for API key") as refusal:
        write([{"n": 1}], elastic.sink("forbidden", auth={"apiKey": key}))
    assert key not in str(refusal.value)


def refusals(cluster, stranger):
    return [
        ({"auth": LOGIN | {"password": "wrong-s3cret"}}, r"refused us: 401 .*unable to authenticate user \[admin\]"),
        ({"auth": {"api_key": "d3Jvbmc6czNjcmV0"}}, "refused us: 401"),
        ({"auth": None}, "refused us: 401 .*missing authentication"),
        ({"ssl": cluster.ssl | {"trust_store_file": stranger.pem}}, "certificate that is not trusted"),
        ({"ssl": True}, "certificate that is not trusted"),
        ({"address": f"localhost:{cluster.server.port}"}, "certificate for another host name"),
        ({"ssl": None}, "it may want ssl"),
    ]


def assert_refused(cluster, cases, caplog):
    caplog.set_level("DEBUG")
    for options, complaint in cases:
        with pytest.raises(VoltrayError, match=complaint) as refusal:
            write([{"n": 1}], cluster.sink("never", **options))
        assert "s3cret" not in str(refusal.value) + caplog.text
    assert Auth(**LOGIN).authorization()[6:] not in caplog.text


def test_wrong_credentials_and_certificates_are_refused(elastic, authority, tmp_path, caplog):
    stranger = Authority(tmp_path)
    ours = [
        ({"ssl": {"trust_store_file": authority.pem}}, "certificate that it trusts"),
        ({"ssl": elastic.ssl | {"key_store_file": stranger.issue("client").pem}}, "certificate that it trusts"),
    ]
    assert_refused(elastic, refusals(elastic, stranger) + ours, caplog)


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_checks_are_dropped_only_on_request(elastic, index):
    address = f"localhost:{elastic.server.port}"
    for lax in ({"hostname_verifier": "NONE"}, {"insecure": True, "trust_store_file": None}):
        assert write([{"n": 1}], elastic.sink(index, address=address, ssl=elastic.ssl | lax)) == []


def test_version_7_with_tls_and_a_password(authority, index, tmp_path, caplog):
    with secured(authority, "7.17.10") as server:
        seven = Cluster(server, {"trust_store_file": authority.pkcs12, "trust_store_password": PASSWORD})
        records = [{"id": 1, "n": 1}, {"id": 2, "n": 2}, {"id": 1, "n": 3}, Record(None, key=2), {"id": 3, "n": "x"}]
        (letter,) = write(records, seven.sink(index, id="id"))
        assert "failed to parse field [n]" in letter.error
        assert seven.documents(index) == {"1": {"id": 1, "n": 3}}
        assert_refused(seven, refusals(seven, Authority(tmp_path)), caplog)
