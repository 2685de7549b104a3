import json
import re
from pathlib import Path

import pytest

from voltray.configuration.documents import read_document
from voltray.core.clock import Clock
from voltray.core.guarantees import guarantees
from voltray.definitions import load_definition
from voltray.testing import Simulation, run

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "yaml"


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_example_fits_the_schema(validator, path):
    validator.validate(read_document(path))


def test_each_definition_in_the_docs_loads_and_fits_the_schema(validator, load):
    pages = [(ROOT / "docs" / name).read_text() for name in ("yaml.md", "from-voltsp.md")]
    texts = [text for page in pages for text in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)]
    assert len(texts) >= 4
    for text in texts:
        source = "" if re.search("^source:", text, re.MULTILINE) else "source: {collection: {elements: []}}\n"
        sink = "" if re.search("^(sink|emitter|routes|branches):", text, re.MULTILINE) else "sink: stdout\n"
        load(source + text + sink).plan()
        validator.validate(read_document("p.yaml"))


@pytest.mark.parametrize(
    ("part", "fits"),
    [
        ({"source": {"kafka": {"startingOffset": "EARLIEST", "maxPollRecords": "5", "pollTimeout": "1s"}}}, True),
        ({"source": {"kafka": {"bounded": "${b}", "group_id": 1, "topics": ["a"], "format": {"json": None}}}}, True),
        ({"resources": [{"name": "v", "voltdb-client": {"servers": ["a"], "client": {"retry": {}}}}]}, True),
        ({"sink": {"mqtt": {"oauth": {"token-url": "http://localhost/t", "scopes": "a"}}}}, True),
        ({"source": {"kafka": {"groupID": "g"}}}, False),
        ({"source": {"kafka": {"maxPollRecords": "many"}}}, False),
        ({"source": {"kafka": {"ssl": {"trustStorFile": "a"}}}}, False),
        ({"source": {"kafka": {"onMissingOffsets": "guess"}}}, False),
        ({"source": {"kafka": {}, "stdin": {}}}, False),
        ({"processors": [{"filtr": "a"}]}, False),
        ({"sinc": "stdout"}, False),
    ],
)
def test_the_schema_knows_each_connectors_options(validator, part, fits):
    assert validator.is_valid({"source": "stdin", "sink": "stdout"} | part) == fits


def example(name, **config):
    return load_definition(EXAMPLES / f"{name}.yaml", config)


def on_kafka(name, kafka, group, topic, **config):
    return example(name, **{"bootstrap.servers": kafka.address}, group=group, topic=topic, **config)


def catch_up(name, kafka, group, lines, **config):
    topic = kafka.create_topic()
    kafka.send(topic, lines)
    run(on_kafka(name, kafka, group, topic, source={"kafka": {"bounded": True}}, **config), clock=Clock())


def test_greetings(capsys):
    with Simulation(example("greetings")) as simulation:
        simulation.advance("1900ms")
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 10
    assert all(re.fullmatch("HELLO, (ALICE|BOB|CHARLIE|DIANA|EVE)!", line) for line in lines)


def test_enriched_greetings(capsys):
    run(example("enriched-greetings", source={"generate": {"maxEventCount": 6}}))
    names = re.findall(r"^HELLO, (\w+)! \[\d{13}\]$", capsys.readouterr().out, re.MULTILINE)
    assert names == ["ALICE", "BOB", "CHARLIE", "DIANA", "ALICE"]


def test_kafka_greetings(kafka, group, capsys):
    catch_up("kafka-greetings", kafka, group, ["Hello, World!", "Hi from Kafka!"])
    assert capsys.readouterr().out == "HELLO, WORLD!\nHI FROM KAFKA!\n"


def test_kafka_to_kafka(kafka, group):
    output = kafka.create_topic()
    catch_up("kafka-to-kafka", kafka, group, ["hello world", "stream processing rocks"], outputTopic=output)
    assert [message.value() for message in kafka.read(output)] == [b"HELLO WORLD", b"STREAM PROCESSING ROCKS"]


def test_voltsps_serializers_and_extractors(kafka, group, load):
    source, output = kafka.create_topic(), kafka.create_topic()
    kafka.send(source, [(258).to_bytes(4)], key="k")
    text = f"""
        source:
          kafka:
            bootstrapServers: {kafka.address}
            topicNames: {source}
            bounded: true
            keyDeserializer: org.apache.kafka.common.serialization.StringDeserializer
            valueDeserializer: org.apache.kafka.common.serialization.IntegerDeserializer
        sink:
          kafka:
            topicName: {output}
            keySerializer: org.apache.kafka.common.serialization.StringSerializer
            valueSerializer: org.apache.kafka.common.serialization.LongSerializer
            keyExtractor: "function process(record) {{ return record.getKey() + '2' }}"
            valueExtractor: "lambda record: record.getValue() + 1"
        """
    run(load(text), clock=Clock())
    assert [(message.key(), message.value()) for message in kafka.read(output)] == [(b"k2", (259).to_bytes(8))]


@pytest.fixture
def database(voltdb):
    drops = [f"DROP PROCEDURE {name} IF EXISTS;" for name in ("InsertGreeting", "CardLimit")]
    drops += [f"DROP TABLE {name} IF EXISTS;" for name in ("greetings", "card_limits", "refused_payments")]
    voltdb.sql("\n".join(drops))
    voltdb.sql((EXAMPLES / "schema.sql").read_text())
    yield voltdb
    voltdb.sql("\n".join(drops))


def test_kafka_to_voltdb(kafka, group, database):
    lines = ["Alice|Bob|Hello from the stream!", "Charlie"]
    catch_up("kafka-to-voltdb", kafka, group, lines, **{"voltdb.servers": database.address})
    rows = database.sql("SELECT sender, recipient, message FROM greetings ORDER BY sender")
    assert [tuple(row.values()) for row in rows] == [
        ("Alice", "Bob", "Hello from the stream!"),
        ("Charlie", "World", "Charlie"),
    ]


def test_card_limits(database, capsys):
    database.sql("INSERT INTO card_limits VALUES (2, 1000)")
    run(example("card-limits", **{"voltdb.servers": database.address}), clock=Clock())
    assert [json.loads(line)["amount"] for line in capsys.readouterr().out.splitlines()] == [40, 900]
    assert database.sql("SELECT * FROM refused_payments") == [{"CARD": 1, "AMOUNT": 700}]


def test_bids_per_auction(kafka, group):
    bids, output, dead = (kafka.create_topic() for _ in range(3))
    prices = [(1, 10, 1000), (1, 30, 2000), (2, 0, 3000), (1, 7, 60_000), (1, 99, 4000)]
    kafka.send(bids, [*(dict(zip(("auction", "price", "ts"), each, strict=True)) for each in prices), "not JSON"])
    config = {"source": {"kafka": {"bounded": True}}, "outputTopic": output, "deadTopic": dead}
    pipeline = on_kafka("bids-per-auction", kafka, group, bids, **config)
    assert guarantees(pipeline.plan())["kafka"].startswith("exactly once")
    run(pipeline, clock=Clock())
    (message,) = kafka.read(output)
    totals = {name: value for name, value in json.loads(message.value()).items() if "window" not in name}
    assert (message.key(), totals) == (b"1", {"auction": 1, "bids": 2, "total": 40, "highest": 30, "average": 20.0})
    assert len(kafka.read(dead)) == 2
