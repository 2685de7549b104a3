import gzip
import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from network_help import HOST, FailingSink, WebServer, reading, write, writer_of

from voltray import ConfigError, Pipeline, VoltrayError, resources, sinks, sources
from voltray.core.clock import Clock
from voltray.sandbox.server import free_port
from voltray.testing import eventually, run
from voltray.testing.conformance import SinkConformance, SinkSubject, SourceConformance, SourceSubject

NDJSON = {"Content-Type": "application/x-ndjson"}


def post(port, body, headers={}, path="/", method="POST"):  # noqa: B006
    with closing(http.client.HTTPConnection(HOST, port, timeout=60)) as connection:
        connection.request(method, path, body, headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def ask(threads, port):
    def ask(job, *arguments, **options):
        answer = threads.submit(post, port, *arguments, **options)
        job.until(answer.done)
        return answer.result()

    return ask


class TestSourceConforms(SourceConformance):
    @pytest.fixture
    def subject(self, port):
        def send(records):
            for start in range(0, len(records), 6):
                assert post(port, "\n".join(map(json.dumps, records[start : start + 6])), NDJSON)[0] == 200

        return SourceSubject(sources.http(port, format="json"), send)


class TestSinkConforms(SinkConformance):
    @pytest.fixture(params=[{}, {"batch_size": 7}, {"concurrency": 4}], ids=str)
    def subject(self, request):
        with WebServer() as server:
            yield SinkSubject(
                sinks.http(server.url, **request.param),
                lambda: [json.loads(line) for each in server.requests for line in each.body.splitlines()],
                ordered="concurrency" not in request.param,
            )


def test_the_answer_waits_for_the_delivery(threads, port):
    with reading(sources.http(port)) as job:
        answer = threads.submit(post, port, "one")
        with pytest.raises(TimeoutError):
            answer.result(0.5)
        job.until(lambda: job.kept.records)
        job.until(answer.done)
    assert (answer.result()[0], job.kept.records) == (200, ["one"])


def test_a_record_that_was_not_delivered_is_never_answered_200(threads, port):
    with pytest.raises(VoltrayError, match="the sink has failed"), reading(sources.http(port), FailingSink()) as job:
        answer = threads.submit(post, port, "one")
        job.wait()
    assert answer.result()[0] == 503


def test_wrong_requests_are_refused_and_leave_no_record(ask, port):
    types = ["application/json", "application/x-ndjson"]
    source = sources.http(port, format="json", path="/in", expected_content_types=types, max_request_bytes=10_000)
    as_json = {"Content-Type": "application/json; charset=utf-8"}
    zipped = as_json | {"Content-Encoding": "gzip"}
    with reading(source) as job:
        assert ask(job, "{}", as_json, path="/other")[0] == 404
        assert ask(job, None, path="/in", method="GET")[0] == 405
        assert ask(job, "{}", {"Content-Type": "text/plain"}, path="/in")[0] == 415
        assert ask(job, " " * 10_001, as_json, path="/in") == (413, "the body is larger than 10,000 bytes\n")
        assert ask(job, iter([b" " * 6000] * 2), as_json, path="/in")[0] == 413
        assert ask(job, gzip.compress(b" " * 5_000_000), zipped, path="/in")[0] == 413
        assert ask(job, b"not gzip at all", zipped, path="/in")[0] == 400
        assert ask(job, "[" * 9000, as_json, path="/in")[0] == 400
        status, text = ask(job, '{"n": 1}\n{"n": ', NDJSON, path="/in")
        assert (status, text[:24]) == (400, "record 2 cannot be read:")
        assert ask(job, gzip.compress(b'{"n": 2}'), zipped, path="/in")[0] == 200
    assert (job.kept.records, job.dead.records) == ([{"n": 2}], [])


def test_a_busy_pipeline_refuses_quickly(threads, port):
    with reading(sources.http(port, max_waiting_bytes=1000)) as job:
        answers = [threads.submit(post, port, "x" * 2000) for _ in range(2)]
        refused = eventually(lambda: [answer.result()[0] for answer in answers if answer.done()])
        assert refused[0] == 503
        job.until(lambda: all(answer.done() for answer in answers))
        assert sorted(answer.result()[0] for answer in answers) == [200, 503]


def test_a_body_that_stalls_or_is_cut_short_is_no_record(ask, port):
    start = b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 10\r\n%b\r\nhalf"
    with reading(sources.http(port, read_idle_timeout="200ms")) as job:
        with socket.create_connection((HOST, port)) as cut:
            cut.sendall(start % b"")
        with socket.create_connection((HOST, port), timeout=60) as stalled, stalled.makefile("rb") as replies:
            stalled.sendall(start % b"Expect: 100-continue\r\n")
            assert [replies.readline()[9:12] for _ in range(3)] == [b"100", b"", b"408"]
        assert ask(job, "whole")[0] == 200
    assert job.kept.records == ["whole"]


def test_only_the_listed_headers_travel(ask, port):
    with reading(sources.http(port, headers="X-Trace", envelope=True)) as job:
        ask(job, "one", {"x-trace": "t1", "Authorization": "Bearer hidden"})
    assert [(record.value, record.headers) for record in job.kept.records] == [("one", [("X-Trace", b"t1")])]


def test_an_outage_is_waited_out_in_order_and_a_refused_record_is_bad():
    script = iter([(200,), (503,), None, (429, b"", {"Retry-After": "0"}), (200,), (422, b"no\nsuch thing"), (201,)])
    with WebServer(lambda request: next(script)) as server:
        writer, encode = writer_of(sinks.http(server.url))
        batch = encode(["a", "b", "c", "d"])
        with closing(writer):
            rejections = writer._context.retrying(lambda: writer.write(batch))
    assert [request.body for request in server.requests] == [b"a", b"b", b"b", b"b", b"b", b"c", b"d"]
    assert len({request.headers["Idempotency-Key"] for request in server.requests}) == 4
    assert rejections == [(2, f"the HTTP server at {server.url} answered 422 no such thing")]


def test_a_refused_request_of_many_records_is_split_until_the_bad_one_stands_alone():
    with WebServer(lambda request: (400 if b"bad" in request.body else 200,)) as server:
        writer, encode = writer_of(sinks.http(server.url, batch_size=100))
        with closing(writer):
            assert [row for row, _ in writer.write(encode(["a", "b", "bad", "c", "d"]))] == [2]
    assert b"".join(each.body for each in server.requests if b"bad" not in each.body) == b"a\nb\nc\nd\n"


def test_a_records_text_stays_text_in_paths_and_headers():
    pairs = [("a/../b?c#d", "fine"), ("..", "fine"), ("e", "x\r\nInjected: 1"), (None, "fine")]
    with WebServer() as server:
        sink = sinks.http(
            f"{server.url}/items?v=1", method="PUT", path_from="id", headers_from=lambda row: {"X-Note": row["note"]}
        )
        dead = write([{"id": name, "note": note} for name, note in pairs], sink)
    ((method, path, headers, _),) = server.requests
    assert (method, path) == ("PUT", "/items/a%2F..%2Fb%3Fc%23d?v=1")
    assert (headers["X-Note"], headers["Content-Type"]) == ("fine", "application/json")
    assert [letter.position for letter in dead] == [1, 2, 3]


def test_a_redirect_is_not_followed_and_a_wrong_path_is_fatal():
    with WebServer() as other, WebServer(lambda request: (307, b"", {"Location": other.url})) as server:
        with pytest.raises(VoltrayError, match="redirects are not followed"):
            write(["a"], sinks.http(server.url))
        server.answer = lambda request: (404,)
        with pytest.raises(VoltrayError, match="refused us: it answered 404"):
            write(["a"], sinks.http(server.url))
    assert not other.requests


def test_a_resource_gives_the_server():
    with WebServer() as server:
        pipeline = Pipeline()
        pipeline.configure_resource("api", resources.http_client(server.address, headers={"X-A": 1}))
        sink = sinks.http("/in", http_client="api", headers={"X-B": "2"})
        pipeline.consume_from_source(sources.collection(["a"])).terminate_with_sink(sink)
        run(pipeline, clock=Clock())
    assert [(each.path, each.headers["X-A"], each.headers["X-B"]) for each in server.requests] == [("/in", "1", "2")]


@pytest.mark.parametrize(
    ("sink", "complaint"),
    [
        (sinks.http("localhost:80"), "write a URL like"),
        (sinks.http("http://user:hunter22@localhost/"), "cannot hold credentials"),
        (sinks.http("http://localhost/", ssl=True), "starts with https"),
        (sinks.http("http://localhost/", headers={"X": "hunter22\n"}), "line break"),
    ],
)
def test_wrong_options_are_named(sink, complaint):
    with pytest.raises(ConfigError, match=complaint) as refusal:
        write([], sink)
    assert "hunter22" not in str(refusal.value)
