import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from aiohttp import web
from network_help import HOST, FailingSink, MqttPeer, reading, unique, write, writer_of
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from voltray import ConfigError, Pipeline, VoltrayError, agg, col, sinks, sources, stores, windows
from voltray.connectors.mqtt import reader
from voltray.core.clock import Clock
from voltray.core.errors import Superseded
from voltray.sandbox.mosquitto import MosquittoServer
from voltray.sandbox.server import free_port
from voltray.testing import LogSource, Simulation, eventually
from voltray.testing.conformance import SinkConformance, SinkSubject, SourceConformance, SourceSubject


@pytest.fixture(scope="module")
def broker():
    with MosquittoServer() as server:
        yield server


@pytest.fixture
def topic():
    return unique("topic")


@pytest.fixture
def peer(broker, topic):
    with MqttPeer(broker, f"{topic}/#") as peer:
        yield peer


def numbers(count):
    return [str(number) for number in range(count)]


class TestSourceConforms(SourceConformance):
    @pytest.fixture(params=["5", "3.1.1"])
    def subject(self, request, broker, topic, peer):
        source = sources.mqtt(topic, address=broker.address, format="json", version=request.param)
        return SourceSubject(source, lambda records: peer.publish(topic, map(json.dumps, records)))


class TestSinkConforms(SinkConformance):
    @pytest.fixture(params=[{}, {"qos": 0}, {"qos": "EXACTLY_ONCE"}, {"version": "3.1.1"}], ids=str)
    def subject(self, request, broker, topic, peer):
        sink = sinks.mqtt(topic, address=broker.address, **request.param)
        return SinkSubject(sink, lambda: list(map(json.loads, peer.payloads())))


@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_what_the_sink_never_took_is_redelivered_to_the_next_run(broker, topic, peer, version):
    source = sources.mqtt(topic, address=broker.address, format="text", version=version, qos=2)
    with pytest.raises(VoltrayError, match="the sink has failed"), reading(source, FailingSink()) as job:
        peer.publish(topic, ["first"], qos=2)
        job.wait()
    assert job.kept._offered == ["first"]
    peer.publish(topic, ["while away"])
    with reading(source) as job:
        job.until(lambda: len(job.kept.records) == 2)
    assert job.kept.records == ["first", "while away"]


def test_a_window_with_a_store_takes_more_than_the_broker_sends_ahead(broker, topic, peer, tmp_path):
    kept = sinks.memory()
    source = sources.mqtt(topic, address=broker.address, format="json", max_unacknowledged=20)
    counts = Pipeline().consume_from_source(source).window(windows.tumbling("10s", time="ts", grace="0s", late="drop"))
    pipeline = counts.aggregate(n=agg.count(), store=stores.rocksdb(tmp_path / "store")).terminate_with_sink(kept)
    with Simulation(pipeline, clock=Clock()) as job:
        job.run_until(lambda: job.status().state == "running")
        job.advance("100ms")
        peer.publish(topic, [json.dumps({"ts": 1_700_000_000_000 + ms}) for ms in [*range(100), 60_000]])
        job.run_until(lambda: kept.records, "90s")
    assert kept.records[0]["n"] == 100


def test_the_source_subscribes_again_at_a_broker_that_has_forgotten_it(topic, caplog):
    with MosquittoServer() as broker, reading(sources.mqtt(topic, address=broker.address, format="text")) as job:
        broker.kill()
        job.until(lambda: "is not available" in "".join(job.status().problems()))
        broker.start()
        job.until(lambda: not job.status().problems())
        with MqttPeer(broker) as peer:
            peer.publish(topic, ["after"])
        job.until(lambda: job.kept.records == ["after"])
    assert "has lost our session" in caplog.text


def test_a_dead_network_thread_fails_the_job(broker, topic, peer, monkeypatch):
    died = threading.Event()

    def fail(*arguments):
        died.set()
        raise MemoryError("no room")

    monkeypatch.setattr(reader._Subscriber, "_on_message", fail)
    with reading(sources.mqtt(topic, address=broker.address)) as job:
        peer.publish(topic, ["one"])
        assert died.wait(60)
        with pytest.raises(VoltrayError, match=r"the thread that serves the MQTT broker .* has died: MemoryError"):
            job.wait()


def test_the_connection_outlives_a_busy_pipeline(broker, topic, peer):
    with reading(sources.mqtt(topic, address=broker.address, format="text", keep_alive="2s")) as job:
        peer.publish(topic, ["one"])
        job.clock.sleep(5)
        job.until(lambda: job.kept.records)
        job.advance("200ms")
        assert (job.kept.records, job.status().counters["retries", "source"]) == (["one"], 0)


@pytest.mark.parametrize("clients", [1, 3])
def test_parallel_readers_share_the_messages(broker, topic, peer, clients, caplog):
    with reading(sources.mqtt(topic, address=broker.address, format="text", clients=clients), parallelism=3) as job:
        peer.publish(topic, numbers(30))
        job.until(lambda: len(job.kept.records) >= 30)
        job.rescale(1)
        job.advance("500ms")
        peer.publish(topic, numbers(60)[30:])
        job.until(lambda: len(job.kept.records) >= 60)
        job.stop()
    assert sorted(job.kept.records, key=int) == numbers(60)
    assert "retrying" not in caplog.text


def test_a_second_copy_with_the_same_session_takes_over(broker, topic):
    source = sources.mqtt(topic, address=broker.address)
    with reading(source) as older, reading(source), pytest.raises(Superseded, match="their own identifier"):
        older.run_until(lambda: older.finished, "10s")


def test_a_record_has_its_topic_and_properties_and_a_large_one_is_bad(broker, topic, peer):
    properties = Properties(PacketTypes.PUBLISH)
    properties.UserProperty = ("trace", "t1")
    with reading(sources.mqtt(f"{topic}/+", address=broker.address, max_message_bytes=10)) as job:
        peer.publish(f"{topic}/a", [b"x" * 11, b"one"], properties=properties)
        job.until(lambda: job.kept.records and job.dead.records)
    assert [(r.topic, r.value, r.headers) for r in job.kept.records] == [(f"{topic}/a", b"one", [("trace", "t1")])]
    assert "larger than max_message_bytes" in job.dead.records[0].error


@pytest.mark.parametrize("qos", [1, 2])
def test_not_authorised_is_an_error_and_commits_nothing(tmp_path, qos):
    (tmp_path / "acl").write_text("topic readwrite allowed\n")
    log, dead = LogSource(), sinks.memory()
    log.append(["one"])
    with MosquittoServer(settings=[f"acl_file {tmp_path / 'acl'}"]) as broker:
        pipeline = Pipeline()
        pipeline.on_error(dead_letter=dead)
        pipeline.consume_from_source(log).terminate_with_sink(sinks.mqtt("denied", address=broker.address, qos=qos))
        with pytest.raises(VoltrayError, match='refused a message to "denied": Not authorized'):
            Simulation(pipeline, clock=Clock()).wait()
    assert not dead.records
    assert not any(bookmark.position for bookmark in log.bookmarks.values())


def test_more_records_than_message_ids_wait_for_a_broker_that_is_down(topic):
    with MosquittoServer() as broker, ThreadPoolExecutor(1) as thread:
        writer, encode = writer_of(sinks.mqtt(topic, address=broker.address, retain=True))
        writer.write(encode(["first"]))
        broker.kill()
        batch, context = encode(numbers(70_000)), writer._context
        writing = thread.submit(context.retrying, lambda: writer.write(batch))
        eventually(lambda: context.meter.counters["retries", "sink"] >= 3)
        broker.settings.append("sys_interval 1")
        broker.start()
        with closing(writer):
            assert writing.result(200) == []
        with MqttPeer(broker, topic) as last, MqttPeer(broker, "$SYS/broker/publish/messages/received") as count:
            eventually(lambda: last.payloads() == [b"69999"])
            eventually(lambda: count.payloads()[-1:] == [b"70000"])


def test_a_topic_may_depend_on_the_record_and_stays_a_topic(broker, topic, peer):
    records = [{"to": to} for to in ("a", "#", "b\x00", "c\uffff", "/" * 300, None, "d")]
    dead = write(records, sinks.mqtt(f"{topic}/" + col("to"), address=broker.address))
    assert [letter.position for letter in dead] == [1, 2, 3, 4, 5]
    (letter,) = write([{"topic": f"{topic}/e", "payload": "x", "qos": 0}, "bare"], sinks.mqtt(address=broker.address))
    assert 'a mapping with "topic" and "payload"' in letter.error
    eventually(lambda: [message.topic for message in peer.messages] == [f"{topic}/{to}" for to in "ade"])


@pytest.mark.parametrize("limit", ["max_packet_size 1000", "message_size_limit 1000"])
def test_a_message_past_the_brokers_limit_is_a_bad_record(topic, limit):
    with MosquittoServer(settings=[limit]) as broker, MqttPeer(broker, topic) as peer:
        (letter,) = write(["a", "x" * 2000, "b"], sinks.mqtt(topic, address=broker.address))
        assert letter.position == 1
        eventually(lambda: peer.payloads() == [b"a", b"b"])


@contextmanager
def websocket_gateway(broker):
    """This build of Mosquitto has no WebSockets, so a gateway stands before it."""

    async def relay(request):
        client = web.WebSocketResponse(protocols=["mqtt"])
        await client.prepare(request)
        incoming, outgoing = await asyncio.open_connection(HOST, broker.port)

        async def downwards():
            while data := await incoming.read(2**16):
                await client.send_bytes(data)

        task = asyncio.create_task(downwards())
        async for message in client:
            outgoing.write(message.data)
        task.cancel()
        outgoing.close()
        return client

    application, port, loop = web.Application(), free_port(), asyncio.new_event_loop()
    application.router.add_get("/gate", relay)
    runner = web.AppRunner(application)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, HOST, port).start())
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    yield f"{HOST}:{port}"
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def test_both_ends_work_through_a_websocket(broker, topic):
    with websocket_gateway(broker) as address:
        way = {"address": address, "websocket": {"subpath": "gate"}}
        with reading(sources.mqtt(topic, format="text", **way)) as job:
            assert write(numbers(50), sinks.mqtt(topic, **way)) == []
            job.until(lambda: job.kept.records == numbers(50))


def test_a_wrong_filter_is_named():
    with pytest.raises(ConfigError, match='"a/#/b" is no topic filter'), reading(sources.mqtt("a/#/b", address=HOST)):
        pass
