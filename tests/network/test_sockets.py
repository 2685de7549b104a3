import json
import socket
import struct
from contextlib import closing
from datetime import datetime

import psutil
import pytest
import syslogmp
from hypothesis import given, settings
from hypothesis import strategies as st
from network_help import HOST, TcpListener, UdpListener, reading, write, writer_of

from voltray import ConfigError, Outage, VoltrayError, sinks, sources
from voltray.connectors.network.framing import LengthPrefixed, Lines
from voltray.sandbox.server import free_port
from voltray.testing import eventually
from voltray.testing.conformance import SinkConformance, SinkSubject, SourceConformance, SourceSubject


def send_tcp(port, data):
    with socket.create_connection((HOST, port)) as connection:
        connection.sendall(data)


def send_udp(port, datagrams):
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        for datagram in datagrams:
            sender.sendto(datagram, (HOST, port))


def as_lines(records):
    return [json.dumps(record).encode() + b"\n" for record in records]


class TestSourceConforms(SourceConformance):
    @pytest.fixture(params=["tcp", "udp"])
    def subject(self, request):
        port = free_port()
        send = {"tcp": lambda lines: send_tcp(port, b"".join(lines)), "udp": lambda lines: send_udp(port, lines)}
        source = sources.network(port, type=request.param, format="json")
        return SourceSubject(source, lambda records: send[request.param](as_lines(records)))


class TestSinksConform(SinkConformance):
    @pytest.fixture(params=["tcp", "udp", "syslog"])
    def subject(self, request):
        with TcpListener() as tcp, UdpListener() as udp:
            sink, messages = {
                "tcp": (sinks.network(tcp.address), tcp.lines),
                "udp": (sinks.network(udp.address, type="udp"), udp.datagrams),
                "syslog": (sinks.syslog(tcp.address), lambda: [line.split(b"voltray: ")[1] for line in tcp.lines()]),
            }[request.param]
            yield SinkSubject(sink, lambda: list(map(json.loads, messages())))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.binary(max_size=12).map(lambda b: b.translate(None, b"\r\n"))), st.integers(1, 20), st.booleans())
def test_messages_are_found_however_the_stream_is_cut(messages, piece, crlf):
    ending = b"\r\n" if crlf else b"\n"
    for splitter, stream in (
        (Lines(8), b"".join(message + ending for message in messages)),
        (LengthPrefixed(8), b"".join(len(message).to_bytes(4) + message for message in messages)),
    ):
        found = []
        for start in range(0, len(stream), piece):
            found += [each for run in splitter.feed(stream[start : start + piece]) for each in run or [None]]
            assert splitter.held() <= 12
        assert found == [message if len(message) <= 8 else None for message in messages]
        assert not splitter.held()


def test_long_lines_are_split_as_short_ones_are():
    lines = [b"a" * 1000, b"", b"b\rc", b"d" * 300]
    assert Lines(2000).feed(b"\r\n".join(lines) + b"\nrest") == [lines]


@pytest.mark.parametrize("transport", ["tcp", "udp"])
def test_an_overlong_message_is_rejected_whole_and_its_neighbours_arrive(transport):
    port = free_port()
    messages = [b"before\n", b"x" * 50_000 + b"\n", b"after\n"]
    with reading(sources.network(port, type=transport.upper(), max_message_bytes=1000)) as job:
        send_tcp(port, b"".join(messages)) if transport == "tcp" else send_udp(port, messages)
        job.until(lambda: len(job.kept.records) == 2 and job.dead.records)
    assert job.kept.records == ["before", "after"]
    ((letter),) = job.dead.records
    assert (letter.value, letter.position) == (b"", 1)
    assert "larger than max_message_bytes, which is 1,000" in letter.error


def test_a_last_line_needs_no_newline_unless_the_connection_broke():
    port = free_port()
    with reading(sources.network(port)) as job:
        send_tcp(port, b"one\r\ntwo")
        job.until(lambda: len(job.kept.records) == 2)
        with socket.create_connection((HOST, port)) as broken:
            broken.sendall(b"three\nhal")
            job.until(lambda: len(job.kept.records) == 3)
            broken.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        job.until(lambda: job.dead.records)
    assert job.kept.records == ["one", "two", "three"]
    assert "ended in the middle" in job.dead.records[0].error


def test_senders_do_not_mix_and_those_past_the_limit_wait():
    port = free_port()
    with reading(sources.network(port, max_connections=2, format="json")) as job:
        first, second, third = (socket.create_connection((HOST, port)) for _ in range(3))
        first.sendall(b"[1,")
        third.sendall(b"[3]\n")
        second.sendall(b"\n[2]\n")
        job.until(lambda: job.kept.records)
        first.sendall(b"1]\n")
        job.until(lambda: len(job.kept.records) == 2)
        first.close()
        job.until(lambda: len(job.kept.records) == 3)
        second.close(), third.close()
    assert (job.kept.records, job.dead.records) == ([[2], [1, 1], [3]], [])


def test_a_listener_keeps_to_loopback_and_a_taken_port_is_named():
    port = free_port()
    with reading(sources.network(f":{port}")):
        assert [each.laddr.ip for each in psutil.Process().net_connections() if each.laddr.port == port] == [HOST]
        with pytest.raises(VoltrayError, match=f"cannot listen on {HOST}:{port}"), reading(sources.network(port)):
            pass


@pytest.mark.parametrize("options", [{"framing": "length_prefix"}, {"type": "udp"}])
def test_binary_messages_pass_unchanged(options):
    port, messages = free_port(), [b"\n", b"a\r\n", bytes(range(256)), b""]
    with reading(sources.network(port, format="bytes", **options)) as job:
        assert write(messages, sinks.network(f"{HOST}:{port}", **options)) == []
        job.until(lambda: len(job.kept.records) == 4)
    assert job.kept.records == messages


def test_a_listener_that_closes_and_comes_back_gets_the_next_records_whole():
    with TcpListener() as first:
        writer, encode = writer_of(sinks.network(first.address))
        writer.write(encode(["A"]))
        eventually(lambda: first.lines() == [b"A"])
    with TcpListener(first.port) as second, closing(writer):
        writer.write(encode(["B"]))
        writer.write(encode(["C"]))
        eventually(lambda: second.lines() == [b"B", b"C"])


@pytest.mark.parametrize("transport", ["tcp", "udp"])
def test_no_listener_is_an_outage(transport):
    with TcpListener() if transport == "tcp" else UdpListener() as gone:
        writer, encode = writer_of(sinks.network(gone.address, type=transport))
    with pytest.raises(Outage, match=f"{gone.address} is not available: Connection refused"), closing(writer):
        writer.write(encode(["A"]))


def test_what_would_not_arrive_as_one_message_is_a_bad_record():
    with TcpListener() as tcp, UdpListener() as udp:
        (letter,) = write(["a\n", "b\nc", "d"], sinks.network(tcp.address))
        assert "several lines" in letter.error
        eventually(lambda: tcp.lines() == [b"a", b"d"])
        (letter,) = write(["a", "x" * 70_000], sinks.network(udp.address, type="udp"))
        assert "a datagram holds 65,507" in letter.error


@pytest.mark.parametrize("transport", ["tcp", "udp"])
def test_syslog_gets_one_event_for_each_record(transport):
    forged = "first\n<0>Jan  1 00:00:00 other root: forged\x00\n"
    message = {"facility": "LOCAL3", "severity": "warn", "hostname": "web-1", "tag": "orders"}
    with TcpListener() as tcp, UdpListener() as udp:
        address, received = (tcp.address, tcp.lines) if transport == "tcp" else (udp.address, udp.datagrams)
        (letter,) = write([forged, "x" * 9000, "Grüße"], sinks.syslog(address, type=transport, message=message))
        eventually(lambda: len(received()) >= 2)
        events = list(map(syslogmp.parse, received()))
    assert [event.message.decode() for event in events] == [
        "orders: first#012<0>Jan  1 00:00:00 other root: forged#000",
        "orders: Grüße",
    ]
    assert {(e.facility.name, e.severity.name, e.hostname) for e in events} == {("local3", "warning", "web-1")}
    assert abs((datetime.now() - events[0].timestamp).total_seconds()) < 120
    assert "max_message_bytes is 8,096" in letter.error


def test_a_syslog_record_may_have_its_own_severity():
    with TcpListener() as tcp:
        records = [{"level": level} for level in ("ERROR", None, "loud", "7")]
        (letter,) = write(records, sinks.syslog(tcp.address, severity_from="level"))
        eventually(lambda: len(tcp.lines()) == 3)
    assert [syslogmp.parse(line).severity.name for line in tcp.lines()] == ["error", "informational", "debug"]
    assert '"loud"' in letter.error


@pytest.mark.parametrize(
    ("sink", "complaint"),
    [
        (sinks.syslog("localhost", message={"tag": "a b\n"}), "message.tag"),
        (sinks.syslog("localhost", message={"facility": "deamon"}), 'did you mean "daemon"'),
        (sinks.network("localhost"), "needs a port"),
        (sinks.network("localhost:1", format="parquet"), "may hold a line break"),
        (sinks.network("localhost:1", type="udp", ssl=True), 'ssl needs type="tcp"'),
        (sinks.network("localhost:1", socket_options={"SO_SNDBUFF": 1}), 'did you mean "SO_SNDBUF"'),
    ],
)
def test_wrong_options_are_named(sink, complaint):
    with pytest.raises(ConfigError, match=complaint):
        write([], sink)
