import json

import pytest
from typer.testing import CliRunner

from voltray import ConfigError
from voltray.cli import app
from voltray.cli.loading import load_pipeline
from voltray.core.clock import Clock
from voltray.testing import run

ON_KAFKA = """
from pathlib import Path
from voltray import sinks, sources

def parse(text):
    return int(text.strip("!") if Path(__file__).with_name("mended").exists() else text)

def define(pipeline):
    pipeline.with_name("numbers").on_error(dead_letter=sinks.kafka("{dead}"))
    source = sources.kafka("{topic}", bootstrap_servers="{servers}", group_id="{group}", format="text", bounded=True)
    stream = pipeline.consume_from_source(source).flat_map(lambda text: [text, text])
    stream.process_with(parse).terminate_with_sink(sinks.kafka("{out}"))
"""
IN_FILES = """
from voltray import sinks, sources

def define(pipeline):
    pipeline.on_error(dead_letter=sinks.file("{folder}"))
    source = sources.collection(["1", "[red]x"])
    pipeline.consume_from_source(source).process_with(int).terminate_with_sink(sinks.memory())
"""


def command(*arguments):
    return CliRunner().invoke(app, ["dead-letters", *map(str, arguments)], catch_exceptions=False).stdout


def test_letters_are_listed_and_replayed_once(kafka, group, tmp_path):
    topic, dead, out = kafka.create_topic(partitions=2), kafka.create_topic(), kafka.create_topic()
    file = tmp_path / "on_kafka.py"
    file.write_text(ON_KAFKA.format(topic=topic, dead=dead, out=out, servers=kafka.address, group=group))
    assert command("list", file) == "0 dead letters\n"
    kafka.send(topic, ["1", "2!"], key="k", partition=1, headers={"h": "v"})
    kafka.send(topic, [b"\xff"], partition=0)
    run(load_pipeline(str(file), None), clock=Clock())
    kafka.send(dead, ["a stray message"])

    listing = command("list", file)
    assert f"{topic}/1:1#0" in listing and "invalid literal for int()" in listing
    assert "3 dead letters: 2 from parse, 1 from source" in listing
    assert command("replay", file, "--dry-run").startswith("would replay 2 records")
    assert len(kafka.read(topic)) == 3

    (tmp_path / "mended").touch()
    assert command("replay", file).startswith("replayed 2 records\npassed over 1 letter")
    assert command("replay", file) == "replayed 0 records\n"
    again = [message for message in kafka.read(topic) if message.value() == b"2!"][1]
    assert (again.key(), again.partition(), again.headers()) == (b"k", 1, [("h", b"v")])
    run(load_pipeline(str(file), None), clock=Clock())
    assert [message.value() for message in kafka.read(out)] == [b"1", b"1", b"2", b"2"]
    assert [json.loads(line)["id"] for line in command("list", file, "--json").splitlines()] == [f"{topic}/0:1"]
    assert "4 dead letters" in command("list", file, "--all")

    with pytest.raises(Exception, match="has no topic"):
        command("replay", file, "--to", "absent")
    assert "1 dead letter" in command("list", file)


def test_letters_in_files_are_listed(tmp_path):
    file = tmp_path / "in_files.py"
    file.write_text(IN_FILES.format(folder=tmp_path / "dead"))
    run(load_pipeline(str(file), None))
    assert "invalid literal for int() with base 10: '[red]x'" in command("list", file)
    assert json.loads(command("list", file, "--json"))["value"] == "[red]x"
    with pytest.raises(ConfigError, match="only dead letters in Kafka"):
        command("replay", file)
