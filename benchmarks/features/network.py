"""Each network connector beside the plain use of its client library, on small and large JSON records.

    python -m benchmarks.features.network [--scale 1] [--pairs 3] [--only tcp,mqtt]

A sink is timed from records to delivery, through its encoder and writer; a source from the wire to records, through its
reader and decoder. Both sides use msgspec for JSON where their library lets them. The other end is another process.
The UDP source is not timed: a sender that outruns it only makes it drop datagrams.
"""

import argparse
import asyncio
import logging.handlers
import multiprocessing
import socket
import statistics
import time
import uuid
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import aiohttp
import msgspec
from aiohttp import web
from elasticsearch import Elasticsearch, helpers
from paho.mqtt import client as paho
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from voltray import sinks, sources
from voltray.core.batch import Batch
from voltray.core.chunk import Chunk
from voltray.core.context import Context
from voltray.core.sources import Assignment
from voltray.sandbox.elasticsearch import ElasticsearchServer
from voltray.sandbox.mosquitto import MosquittoServer
from voltray.sandbox.server import HOST, free_port

BATCH_BYTES = 2**20
SENDERS = 32
encode, decode = msgspec.json.encode, msgspec.json.decode
processes = multiprocessing.get_context("fork")


def make_records(count, size):
    return [{"n": n, "price": n * 0.25, "text": "lorem ip " * (size // 9)} for n in range(count)]


@contextmanager
def apart(function, *arguments):
    process = processes.Process(target=function, args=arguments, daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def timed(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def write(sink, records):
    sink, context = sink.validated(), Context(stage="sink")
    encoder, step = sink.encoder(context), BATCH_BYTES // len(encode(records[0]))
    with closing(sink.open(context)) as writer:
        for start in range(0, len(records), step):
            part = records[start : start + step]
            assert not writer.write(encoder(Batch(part, Chunk("0", part, start + len(part)))))


@contextmanager
def reader_of(source):
    """Gives a function that reads and confirms a number of records."""
    source, context = source.validated(), Context(stage="source")
    decoder = source.decoder(context)

    def read(count):
        while count > 0:
            for chunk in reader.read(5000, 0.05):
                count -= sum(len(batch.rows()) for batch in decoder.decode(chunk).batches)
                reader.confirm(chunk.partition, chunk.end)
        assert count == 0

    with closing(source.open(Assignment({"0": 0}), context)) as reader:
        yield read


def into_tcp(send, records):
    def count_lines(listener, report):
        connection, lines = listener.accept()[0], 0
        while data := connection.recv(2**20):
            lines += data.count(b"\n")
        connection.close()
        report.send(lines)

    heard, report = processes.Pipe(duplex=False)
    with socket.create_server((HOST, 0)) as listener, apart(count_lines, listener, report):
        began = time.perf_counter()
        send(listener.getsockname(), records)
        assert heard.recv() == len(records)
        return time.perf_counter() - began


def plain_tcp_sink(address, records):
    with socket.create_connection(address) as connection, connection.makefile("wb", 2**16) as stream:
        for record in records:
            stream.write(encode(record) + b"\n")


def plain_syslog(address, records):
    with closing(logging.handlers.SysLogHandler(address, socktype=socket.SOCK_STREAM)) as handler:
        handler.append_nul = False
        for record in records:
            handler.emit(logging.makeLogRecord({"msg": encode(record).decode() + "\n", "levelname": "INFO"}))


def into_udp(send, records):
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind((HOST, 0))
        seconds = timed(send, listener.getsockname(), records)
        assert decode(listener.recv(2**16)) == records[0]
        return seconds


def plain_udp_sink(address, records):
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.connect(address)
        for record in records:
            sender.send(encode(record))


def from_tcp(ours, records):
    def send(port, data):
        with socket.create_connection((HOST, port)) as connection:
            connection.sendall(data)

    def plainly(listener, count):
        with listener.accept()[0] as connection, connection.makefile("rb", 2**16) as stream:
            while lines := stream.readlines(2**18):
                count -= len([decode(line) for line in lines])
        assert count == 0

    port, data = free_port(), b"".join(encode(record) + b"\n" for record in records)
    listener = reader_of(sources.network(port, format="json")) if ours else socket.create_server((HOST, port))
    with listener as end, apart(send, port, data):
        return timed(end if ours else partial(plainly, end), len(records))


def mqtt_client(broker, session=""):
    client = paho.Client(paho.CallbackAPIVersion.VERSION2, session, protocol=paho.MQTTv5)
    properties = Properties(PacketTypes.CONNECT)
    properties.SessionExpiryInterval, properties.ReceiveMaximum = 600 if session else 0, 10_000
    client.connect(HOST, broker.port, clean_start=not session, properties=properties)
    client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return client


def plain_mqtt_sink(broker, topic, records):
    client = mqtt_client(broker)
    client.loop_start()
    for start in range(0, len(records), 1000):
        sent = [client.publish(topic, encode(record), qos=1) for record in records[start : start + 1000]]
        sent[-1].wait_for_publish()
    client.disconnect()
    client.loop_stop()


def from_mqtt(broker, ours, records):
    """The messages wait in the session before the clock starts."""
    name = uuid.uuid4().hex
    source = sources.mqtt(name, address=broker.address, identifier=name, format="json")
    with reader_of(source):
        pass
    write(sinks.mqtt(name, address=broker.address), records)
    began = time.perf_counter()
    if ours:
        with reader_of(source) as read:
            read(len(records))
    else:
        client, found = mqtt_client(broker, name), []
        client.on_message = lambda _, __, message: found.append(decode(message.payload))
        while len(found) < len(records):
            client.loop()
        client.disconnect()
    return time.perf_counter() - began


async def post_all(url, records, senders):
    async def post_each():
        for record in remaining:
            async with session.post(url, data=encode(record), headers={"Content-Type": "application/json"}) as reply:
                assert reply.status == 200

    remaining = iter(records)
    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(post_each() for _ in range(senders)))


async def serve(listener, count):
    """Returns once it has taken `count` records."""

    async def take(request):
        found.append(decode(await request.read()))
        if len(found) == count:
            done.set()
        return web.Response()

    found, done, application = [], asyncio.Event(), web.Application()
    application.router.add_post("/", take)
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    await done.wait()
    await runner.cleanup()


def into_http(send, records):
    with socket.create_server((HOST, 0)) as listener, apart(lambda: asyncio.run(serve(listener, len(records) + 1))):
        return timed(send, f"http://{HOST}:{listener.getsockname()[1]}/", records)


def from_http(ours, records):
    def send():
        go.wait()
        asyncio.run(post_all(f"http://{HOST}:{port}/", records, SENDERS))

    # The sender is forked before our server's thread exists.
    port, go = free_port(), processes.Event()
    with (
        apart(send),
        reader_of(sources.http(port, format="json")) if ours else socket.create_server((HOST, port)) as end,
    ):
        go.set()
        return timed(end if ours else lambda count: asyncio.run(serve(end, count)), len(records))


def into_elastic(server, ours, records):
    index = uuid.uuid4().hex
    with Elasticsearch(f"http://{server.address}", request_timeout=120) as client:
        client.indices.create(index=index, mappings={"properties": {"price": {"type": "float"}}})
        if ours:
            seconds = timed(write, sinks.elastic(index, address=server.address, id="n"), records)
        else:
            seconds = timed(helpers.bulk, client, ({"_index": index, "_id": r["n"], "_source": r} for r in records))
        client.indices.refresh(index=index)
        assert client.count(index=index)["count"] == len(records)
        client.indices.delete(index=index)
    return seconds


def cases(kind, resources):
    """Each as its name, its baseline's, the number of small records, and the two timers."""

    def sink(into, make, plain):
        return partial(into, lambda place, records: write(make(place), records)), partial(into, plain)

    def both(timer, *arguments):
        return partial(timer, *arguments, True), partial(timer, *arguments, False)

    if kind == "tcp":
        yield "TCP sink", "buffered socket", 300_000, *sink(into_tcp, sinks.network, plain_tcp_sink)
        yield "TCP source", "buffered socket", 300_000, *both(from_tcp)
    elif kind == "udp":
        yield "UDP sink", "socket", 50_000, *sink(into_udp, partial(sinks.network, type="udp"), plain_udp_sink)
    elif kind == "syslog":
        yield "syslog sink", "SysLogHandler", 30_000, *sink(into_tcp, sinks.syslog, plain_syslog)
    elif kind == "mqtt":
        broker = resources.enter_context(MosquittoServer())
        ours = partial(timed, write, sinks.mqtt("out", address=broker.address))
        yield "MQTT sink", "paho-mqtt", 5000, ours, partial(timed, plain_mqtt_sink, broker, "out")
        yield "MQTT source", "paho-mqtt", 5000, *both(from_mqtt, broker)
    elif kind == "http":
        plain = lambda url, records: asyncio.run(post_all(url, records, 1))  # noqa: E731
        yield "HTTP sink", "aiohttp", 1500, *sink(into_http, sinks.http, plain)
        yield "HTTP source", "aiohttp", 3000, *both(from_http)
    elif kind == "elastic":
        server = resources.enter_context(ElasticsearchServer())
        into_elastic(server, False, make_records(5000, 40))  # Its compiler needs warming.
        yield "Elasticsearch sink", "helpers.bulk", 8000, *both(into_elastic, server)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--only", default="tcp,udp,syslog,mqtt,http,elastic")
    options = parser.parse_args()
    print(
        "| Connector | Baseline | Record | Ours, records/s | Baseline, records/s | Ratio |\n|---|---|---|--:|--:|--:|"
    )
    for kind in options.only.split(","):
        with ExitStack() as resources:
            for name, baseline, count, ours, plain in cases(kind, resources):
                for size, number in ((40, count), (7000, max(count // 20, 750))):
                    records = make_records(max(10, int(number * options.scale)), size)
                    pairs = [(ours(records), plain(records)) for _ in range(options.pairs)]
                    rates = [f"{len(records) / statistics.median(side):,.0f}" for side in zip(*pairs, strict=True)]
                    ratio = statistics.median(theirs / own for own, theirs in pairs)
                    row = name, baseline, f"{len(encode(records[-1])):,} B", *rates, f"{ratio:.2f}x"
                    print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
