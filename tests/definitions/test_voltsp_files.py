"""Each option that VoltSP documents is honoured, is said to have no effect, or is refused with the reason."""

import sys
from pathlib import Path

import pytest

from voltray.cli.loading import load_pipeline
from voltray.configuration.documents import read_document
from voltray.core.clock import Clock
from voltray.testing import run

TUTORIAL = Path(__file__).parents[2] / "examples" / "tutorial"
RETRY = "{retries: 3, backoffDelay: PT0.2S, maxBackoffDelay: PT3S}"
SSL = "{trustStoreFile: t.jks, trustStorePassword: p, keyStoreFile: k.jks, keyStorePassword: p, keyPassword: p}"
AUTH = "{username: u, password: p}"
FUNCTION = "'function process(x) { return x }'"
RESOURCES = f"""
resources:
  - name: primary
    voltdb-client:
      servers: [a, "b:1"]
      client:
        retry: {RETRY}
        maxTransactionsPerSecond: 1000
        maxOutstandingTransactions: 10
        requestTimeout: 10s
        auth: {AUTH}
        ssl: {SSL}
  - name: web
    http-client:
      address: "a:80"
      minimalProtocol: HTTP_1_1
      connectTimeout: 1s
      requestTimeout: 1s
      shutdownGracePeriod: 1s
      ssl: {SSL}
      socketOptions: {{SO_KEEPALIVE: true}}
      maxContentSize: {{bytes: 1000}}
"""
AGGREGATES = "aggregateDefinition: {from: a.B, builder: [{type: count}, {type: min (a)}, {type: distinct (a)}]}"
TRIGGERS = "triggers: [{trigger: atEndOfWindow, sink: {stdout: {}}}]"
WINDOW = f"keyExtractor: {FUNCTION}, {AGGREGATES}, {TRIGGERS}"
MQTT = f"address: a, identifier: i, websocket: {{subpath: /m}}, connect: {{}}, reconnect: {{}}, auth: {AUTH}"

PARTS = {
    "source": [
        "stdin: {}",
        "file: {path: in.txt}",
        "collection: {elements: [a, b]}",
        f"generate: {{generator: {FUNCTION}, tps: 1.5, eventsPerBatch: 2, maxEventCount: '3'}}",
        "kafka: {bootstrapServers: 'a:1', topicNames: t, groupId: g, startingOffset: NONE, pollTimeout: 1s,"
        " maxPollRecords: 10000, maxCommitTimeout: 10s, maxCommitRetries: 3, schemaRegistryUrl: 'http://localhost:1',"
        f" valueDeserializer: io.confluent.kafka.serializers.KafkaAvroDeserializer, properties: {{a: b}}, ssl: {SSL}}}",
        "network: {type: UDP, address: '0.0.0.0:1', decoder: lines, socketOptions: {SO_RCVBUF: '65536'}}",
        "network: {type: tcp, address: {host: a, port: 1}, socketOptions: {TCP_NODELAY: true}}",
        f"mqtt: {{{MQTT}, topicFilter: 'a/#', groupName: g, qos: AT_LEAST_ONCE}}",
        "http: {address: 'a:1', decoder: lines, path: /a, expectedContentTypes: a/b, headers: h, readIdleTimeout: 1s}",
    ],
    "processors": [
        f"voltdb-cache: {{voltClientResource: primary, procedureName: '@AdHoc', sql: SELECT 1,"
        f" paramsMapper: {FUNCTION}, keyMapper: {FUNCTION}, responseMapper: {FUNCTION},"
        f" computeFunction: 'function process(a, b) {{}}',"
        f" maximumSize: 10, expireAfterWrite: 10m, retry: {RETRY}}}",
        "onnx: {modelUri: 'file:///m.onnx', inputTensorName: x, outputTensorNames: [y], sessionOptions: {},"
        " printDownloadProgress: false, cache: {directory: c}}",
        f"javascript: {{script: {FUNCTION}, timeoutMs: 5}}",
        f"tumbling-count-window: {{maxEventsPerWindow: 2, {AGGREGATES}}}",
    ],
    "sink": [
        "blackhole: {}",
        "file: {dirPath: out, delimiter: ','}",
        "singlefile: {path: out.txt}",
        f"kafka: {{bootstrapServers: [a], topicName: t, headerExtractor: {FUNCTION},"
        " schemaRegistryUrl: 'http://localhost:1',"
        " valueSerializer: io.confluent.kafka.serializers.KafkaAvroSerializer}",
        f"voltdb-procedure: {{voltClientResource: primary, requestMapper: {FUNCTION}}}",
        "voltdb-procedure: {voltClientResourceRef: primary, procedureName: P}",
        "voltdb-procedure: {voltClientResource: {servers: a, client: {requestTimeout: 1s}}}",
        "voltdb-procedure: {servers: a, client: {requestTimeout: 1s}, procedureName: P}",
        "voltdb-bulk-insert: {voltClientResource: primary, tableName: t, operationType: UPSERT, batchSize: 100000,"
        " flushInterval: 1s}",
        "elastic: {indexName: i, address: 'a:9200', cacheSizeBytes: 5242880, dataStream: false, requestHeaders: {a: b},"
        f" requestParameters: {{a: b}}, retry: {RETRY}, auth: {AUTH}, ssl: {SSL}}}",
        f"http: {{httpClient: web, retryConfiguration: {RETRY}}}",
        f"http: {{address: 'a:80', headers: {{a: b}}, connectTimeout: 1s, ssl: {SSL}}}",
        f"mqtt: {{{MQTT}, retry: {RETRY}}}",
        "network: {type: TCP, address: 'a:1'}",
        "syslog: {address: a, message: {facility: LOCAL0, severity: NOTICE, hostname: h, tag: t}}",
    ],
    "emitter": [
        f"tumbling-count-window: {{maxEventsPerWindow: 2, {WINDOW}}}",
        f"tumbling-time-window: {{windowSpan: 1m, eventTimeSupplier: {FUNCTION}, late: drop, {WINDOW}}}",
        f"sliding-window: {{windowSpan: 1m, slideBy: 1s, {WINDOW}, late: drop,"
        f" timeConfig: {{eventTimeExtractor: {FUNCTION}, delayWindowClose: 1s, idleTimeout: 1s}}}}",
        f"session-window: {{idleTimeout: 1m, maximumDuration: 1h, timeConfig: {{idleTimeout: 1s}}, {WINDOW}}}",
        "volt-tumbling-time-window: {voltClientResource: primary, windowSpan: 1m, batchSize: 1, flushInterval: 1s,"
        f" partitionKeyExtractor: {FUNCTION}, {AGGREGATES}, {TRIGGERS}}}",
        "volt-tumbling-count-window: {voltClientResource: primary, maxEventsPerWindow: 2,"
        f" partitionKeyExtractor: {FUNCTION}, {AGGREGATES}, {TRIGGERS}}}",
        "voltdb-bulk-procedure: {voltClientResource: primary, procedureName: P,"
        " triggers: [{trigger: onEachResponse, sink: {stdout: {}}}]}",
    ],
}


@pytest.mark.parametrize(
    ("section", "part"),
    [
        pytest.param(section, part, id=f"{section}-{part.partition(':')[0]}")
        for section in PARTS
        for part in PARTS[section]
    ],
)
def test_voltsps_options_load(load, validator, section, part):
    sections = {"source": "generate: {generator: builtins:int}"} | (
        {} if section == "emitter" else {"sink": "stdout: {}"}
    )
    text = "".join(f"{key}: {{{value}}}\n" for key, value in (sections | {section: part}).items())
    assert load(f"$schema: hint\nversion: 1\nname: test\n{RESOURCES}{text}").plan().name == "test"
    validator.validate(read_document("p.yaml"))


def test_what_cannot_be_honoured_is_said(load, problems, caplog):
    (sink,) = (
        load("source: stdin\nsink:\n  http: {address: a, ssl: true, retryConfiguration: {}}").plan().sinks.values()
    )
    assert sink.url == "https://a:443/"
    assert 'p.yaml:3: "retryConfiguration" has no effect: an outage is waited out' in caplog.text
    assert problems("source: stdin\nsink:\n  file: {dirPath: out, encoder: a.B::c}") == [
        'p.yaml:3: sink "file", option "encoder": make the function the last processor, or give a "format"'
    ]


@pytest.fixture
def tutorial(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda name, *properties: load_pipeline(None, TUTORIAL / name, None, properties)
    sys.modules.pop("hello", None)


def test_the_tutorials_configuration_files_give_their_settings(tutorial):
    plans = {path.name: tutorial(path.name).plan() for path in TUTORIAL.glob("configuration*.yaml")}
    assert len(plans) == 5
    assert plans["configuration.yaml"].source.tps == plans["configuration-enriched.yaml"].source.tps == 5
    source = plans["configuration-kafka.yaml"].source
    assert (source.bootstrap_servers, source.topic_names) == (["localhost:9092"], ["greetings"])
    assert (source.group_id, source.starting_offset) == ("voltsp-hello", "earliest")
    (sink,) = plans["configuration-volt.yaml"].sinks.values()
    assert list(map(str, sink.resource.servers)) == ["localhost:21212"]


def test_a_tutorial_file_runs_with_properties_laid_over_it(tutorial, kafka, group):
    source, output = kafka.create_topic(), kafka.create_topic()
    kafka.send(source, ["hello world"])
    properties = [f"{end}.kafka.bootstrapServers={kafka.address}" for end in ("source", "sink")]
    properties += [f"source.kafka.{each}" for each in (f"topicNames={source}", f"groupId={group}", "bounded=true")]
    run(tutorial("configuration-kafka-to-kafka.yaml", *properties, f"outputTopic={output}"), clock=Clock())
    assert [message.value() for message in kafka.read(output)] == [b"HELLO WORLD"]
