"""Against real Apicurio and Kafka, with Confluent's own serializers on the other side where they can be."""

import json
import signal
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import BytesIO
from uuid import uuid4

import fastavro
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext
from formats.registry_server import RegistryServer
from google.protobuf import message_factory

from voltray import ConfigError, Outage, Pipeline, VoltrayError, col, sinks, sources
from voltray.connectors.schema_registry import client, protobuf
from voltray.connectors.schema_registry.avro import AvroFormat
from voltray.connectors.schema_registry.json_schema import JsonSchemaFormat
from voltray.core import registry as formats
from voltray.core.batch import Batch
from voltray.core.clock import Clock
from voltray.core.context import Context
from voltray.core.errors import AccessRefused
from voltray.testing import run


def avro(*fields, name="Bid"):
    return json.dumps({"type": "record", "name": name, "fields": list(fields)})


PRICE, NOTE = {"name": "price", "type": "int"}, {"name": "note", "type": "string", "default": "none"}
OBJECT = {"type": "object", "additionalProperties": False, "required": ["price"]}
VERSIONS = {
    "avro": [avro(PRICE), avro(PRICE, NOTE)],
    "protobuf": [f'syntax = "proto3"; message Bid {{ int32 price = 1; {more} }}' for more in ("", "string note = 2;")],
    "json_schema": [
        OBJECT | {"properties": {"price": {"type": "integer", "maximum": 2**31}} | more}
        for more in ({}, {"note": {"type": "string"}})
    ],
}


@pytest.fixture(scope="module")
def registry():
    with RegistryServer() as server:
        yield server


@pytest.fixture
def subject():
    return f"subject-{uuid4().hex[:8]}"


def header(number):
    return b"\0" + number.to_bytes(4)


def finish(pipeline, stream, sink):
    dead = sinks.memory()
    pipeline.on_error(dead_letter=dead)
    stream.terminate_with_sink(sink)
    run(pipeline, clock=Clock())
    return dead.records


def produce(kafka, registry, topic, records, format, **options):
    pipeline = Pipeline("produce")
    sink = sinks.kafka(
        topic, bootstrap_servers=kafka.address, format=format, schema_registry_url=registry.url, **options
    )
    return finish(pipeline, pipeline.consume_from_source(sources.collection(records)), sink)


def consume(kafka, registry, topic, format, stages=lambda stream: stream, **options):
    pipeline, kept = Pipeline("consume"), sinks.memory()
    source = sources.kafka(
        topic, bootstrap_servers=kafka.address, bounded=True, format=format, schema_registry_url=registry.url, **options
    )
    dead = finish(pipeline, stages(pipeline.consume_from_source(source)), kept)
    return kept.records, dead


@pytest.mark.parametrize("name", VERSIONS)
def test_schemas_evolve_in_mid_stream(kafka, registry, name):
    topic = kafka.create_topic()
    old, new = ({name: {"definition": each}} for each in VERSIONS[name])
    misfits = [{"price": "2"}, {"price": 1.5}, {"price": 2**40}, {"price": 2, "note": "early"}]
    dead = produce(kafka, registry, topic, [{"price": 1}, *misfits], old)
    assert [letter.value for letter in dead] == misfits
    produce(kafka, registry, topic, [{"price": 2, "note": "new"}], new)
    produce(kafka, registry, topic, [{"price": 3, "note": "latest"}], name)
    garbage = [b"{}", header(2**30) + b"\0", b"\0\xff\xff\xff\xff", kafka.read(topic)[1].value()[:-2]]
    kafka.send(topic, garbage)
    produce(kafka, registry, topic, [{"price": 4}], old)

    records, dead = consume(kafka, registry, topic, name)
    assert records == [{"price": 1}, {"price": 2, "note": "new"}, {"price": 3, "note": "latest"}, {"price": 4}]
    assert [(letter.position, letter.value) for letter in dead] == list(enumerate(garbage, 3))
    assert "no schema with the id" in dead[1].error
    schema = {"price": int, "note": str}
    records, _ = consume(kafka, registry, topic, name, lambda bids: bids.filter(col("price") > 2), schema=schema)
    assert records == [{"price": 3, "note": "latest"}, {"price": 4, "note": None}]


def test_avro_keys_and_a_readers_schema(kafka, registry):
    topic = kafka.create_topic()
    keys = {"avro": {"definition": '{"type": "long"}'}}
    produce(kafka, registry, topic, [{"price": 7}], {"avro": {"definition": avro(PRICE)}}, key="price", key_format=keys)
    (message,) = kafka.read(topic)
    assert message.key() == header(registry.register(f"{topic}-key", '{"type": "long"}', "AVRO")) + b"\x0e"
    assert fastavro.schemaless_reader(BytesIO(message.value()[5:]), json.loads(avro(PRICE))) == {"price": 7}
    reading = {"avro": {"definition": avro(PRICE, NOTE)}}
    (record,), _ = consume(kafka, registry, topic, reading, envelope=True, key_format="avro")
    assert (record.key, record.value) == (7, {"price": 7, "note": "none"})


def test_a_registry_that_is_down_is_waited_for(kafka, registry, monkeypatch):
    topic = kafka.create_topic()
    produce(kafka, registry, topic, [{"price": 1}, {"price": 2}], {"avro": {"definition": avro(PRICE)}})
    outages = []

    def note_outage(self, outage):
        outages.append(str(outage))
        if "schema registry" in outages[-1]:
            registry.process.send_signal(signal.SIGCONT)

    monkeypatch.setattr(client, "_REQUEST_SECONDS", 0.5)
    monkeypatch.setattr(Context, "note_outage", note_outage)
    registry.process.send_signal(signal.SIGSTOP)
    try:
        assert consume(kafka, registry, topic, "avro") == ([{"price": 1}, {"price": 2}], [])
    finally:
        registry.process.send_signal(signal.SIGCONT)
    assert any(f"the schema registry at {registry.url} is not available" in text for text in outages)


def test_a_wrong_path_makes_no_bad_records(registry):
    decode = AvroFormat(f"http://{registry.address}/apis/wrong").validated().decoder(None, Context())
    with pytest.raises(Outage):
        decode([header(1) + b"\0"])


def test_credentials_are_sent_and_never_repeated():
    seen = []

    class Gate(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            self.send_error(401, explain=seen[-1])

    with HTTPServer(("127.0.0.1", 0), Gate) as gate:
        threading.Thread(target=gate.handle_request).start()
        format = AvroFormat(f"http://127.0.0.1:{gate.server_port}", auth={"username": "u", "password": "hunter22"})
        with pytest.raises(AccessRefused, match=r"refused our credentials; see the format's auth$"):
            format.validated().decoder(None, Context())([header(1)])
    assert seen == ["Basic dTpodW50ZXIyMg=="]


@pytest.mark.parametrize("name", VERSIONS)
def test_a_sink_that_has_no_usable_schema_says_so(registry, subject, name):
    kind = formats.load("format", name)
    with pytest.raises(ConfigError, match="has no subject"):
        kind(registry.url, subject=subject).validated().encoder(Context())
    with pytest.raises(ConfigError, match="not usable"):
        kind(registry.url, subject=subject, definition="nonsense").validated().encoder(Context())


def test_an_incompatible_schema_stops_the_pipeline(registry, subject):
    registry.register(subject, avro(PRICE), "AVRO")
    SchemaRegistryClient({"url": registry.url}).set_compatibility(subject, "BACKWARD")
    with pytest.raises(VoltrayError, match="refused the schema"):
        AvroFormat(registry.url, subject=subject, definition=avro(PRICE | {"type": "boolean"})).validated().encoder(
            Context()
        )


def test_an_avro_record_that_is_nested_too_deep_is_a_bad_record(registry, subject):
    start = header(registry.register(subject, avro({"name": "next", "type": ["null", "Link"]}, name="Link"), "AVRO"))
    decode = AvroFormat(registry.url).validated().decoder(None, Context())
    records, rejections = decode([start + b"\2" * depth + b"\0" for depth in (1, 100, 500_000)])
    assert (records, len(rejections)) == ([{"next": {"next": None}}], 2)


def test_protobuf_agrees_with_confluents_deserializer(registry, subject):
    text = """syntax = "proto3"; import "google/protobuf/timestamp.proto";
        message Other { int32 a = 1; }
        message Outer { message Bid {
            enum Side { BUY = 0; SELL = 1; }
            int64 price = 1; Side side = 2; optional string note = 3; repeated Other others = 4;
            map<string, int32> counts = 5; google.protobuf.Timestamp at = 6; bytes raw = 7; Bid previous = 8; } }"""
    record = {
        "price": 2**60,
        "side": "SELL",
        "note": None,
        "others": [{"a": 1}],
        "counts": {"x": 2},
        "at": datetime(2024, 1, 2, tzinfo=UTC),
        "raw": b"\xff",
        "previous": None,
    }
    format = protobuf.ProtobufFormat(registry.url, subject=f"{subject}-value", definition=text, message="Bid")
    (ours,) = format.validated().encoder(Context())(Batch.of([record]))
    generated = message_factory.GetMessageClass(protobuf._compiled(text, ()).pool.FindMessageTypeByName("Outer.Bid"))
    where = SerializationContext(subject, MessageField.VALUE)
    parsed = ProtobufDeserializer(generated, {"subject.name.strategy.type": "TOPIC"})(ours, where)
    assert (parsed.price, parsed.side, parsed.counts["x"]) == (2**60, 1, 2)
    theirs = ours[:5] + b"\x04\x02\x00" + parsed.SerializeToString()
    assert format.validated().decoder(None, Context())([theirs]) == ([record], [])


def test_references_are_followed_in_the_registry_and_nowhere_else(registry, subject):
    def decode(kind, inner, outer, name, payloads):
        registry.register(f"{subject}-{name}", inner, kind.schema_type)
        references = [{"name": name, "subject": f"{subject}-{name}", "version": 1}]
        number = registry.register(f"{subject}-{name}-outer", outer, kind.schema_type, references)
        return kind(registry.url).validated().decoder(None, Context())([header(number) + each for each in payloads])

    expected = [{"bid": {"price": 1}}]
    outer = avro({"name": "bid", "type": "Bid"}, name="Outer")
    assert decode(AvroFormat, avro(PRICE), outer, "Bid", [b"\2"]) == (expected, [])
    outer = 'syntax = "proto3"; import "bid.proto"; message Outer { Bid bid = 1; }'
    assert decode(protobuf.ProtobufFormat, VERSIONS["protobuf"][0], outer, "bid.proto", [b"\0\n\2\b\1"]) == (
        expected,
        [],
    )
    inner, outer = json.dumps(VERSIONS["json_schema"][0]), '{"properties": {"bid": {"$ref": "bid.json"}}}'
    records, rejections = decode(JsonSchemaFormat, inner, outer, "bid.json", [b'{"bid":{"price":1}}', b'{"bid":{}}'])
    assert (records, [row for row, _ in rejections]) == (expected, [1])
    elsewhere = JsonSchemaFormat(registry.url, subject=subject, definition={"$ref": f"{registry.url}/subjects"})
    with pytest.raises(ConfigError, match="not among the schema's references"):
        elsewhere.validated().encoder(Context())
