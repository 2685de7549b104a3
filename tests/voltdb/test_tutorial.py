"""The tutorial, step by step, through the command alone: against `voltray sandbox`, on Ray."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from processes import running

from voltray.sandbox.server import free_port
from voltray.testing import eventually

TUTORIAL = Path(__file__).parents[2] / "examples" / "tutorial"


class Sandbox:
    def __init__(self, folder):
        self.folder = folder
        self.kafka_port, self.voltdb_port = free_port(), free_port()
        shutil.copytree(TUTORIAL, folder, dirs_exist_ok=True)
        for file in folder.glob("*.yaml"):
            text = file.read_text().replace(":9092", f":{self.kafka_port}")
            file.write_text(text.replace(":21212", f":{self.voltdb_port}"))

    def __call__(self, *arguments, stdin=None):
        ports = {"VOLTRAY_KAFKA_PORT": str(self.kafka_port), "VOLTRAY_VOLTDB_PORT": str(self.voltdb_port)}
        command = [sys.executable, "-m", "voltray", "sandbox", *arguments]
        done = subprocess.run(command, input=stdin, env=os.environ | ports, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    @contextmanager
    def pipeline(self, configuration):
        """Gives a function for the lines printed so far, and ends the pipeline with Ctrl-C."""
        output, errors = self.folder / "stdout", self.folder / "stderr"
        with output.open("w") as stdout, errors.open("w") as stderr:
            command = [sys.executable, "-m", "voltray", "-c", configuration]
            process = subprocess.Popen(command, cwd=self.folder, stdout=stdout, stderr=stderr)

        def lines():
            assert process.poll() is None, errors.read_text()
            return output.read_text().split("\n")[:-1]

        try:
            yield lines
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0, errors.read_text()
        finally:
            process.kill()


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    sandbox = Sandbox(tmp_path_factory.mktemp("tutorial"))
    ports = "--kafka-port", sandbox.kafka_port, "--voltdb-port", sandbox.voltdb_port
    topics = "--topic", "greetings", "--topic", "greetings-output"
    with running(sandbox.folder, "sandbox", "--ddl", "create_greetings.sql", *topics, *ports) as command:
        eventually(lambda: "is ready" in command.stderr() or command.process.poll() is not None, timeout=200)
        assert command.process.poll() is None, command.stderr()
        yield sandbox
        command.signal(signal.SIGINT)
        assert command.process.wait(30) == 0
        assert command.children and command.leaves_no_process()


@pytest.mark.parametrize(
    ("configuration", "pattern"),
    [
        ("configuration.yaml", r"HELLO, (ALICE|BOB|CHARLIE|DIANA|EVE)!"),
        ("configuration-enriched.yaml", r"HELLO, (ALICE|BOB|CHARLIE|DIANA)! \[\d{13}\]"),
    ],
)
def test_generated_greetings(sandbox, configuration, pattern):
    file = sandbox.folder / configuration
    file.write_text(file.read_text().replace("tps: 5", "tps: 500"))
    with sandbox.pipeline(configuration) as lines:
        eventually(lambda: len(lines()) >= 200, timeout=120)
        matches = [re.fullmatch(pattern, line) for line in lines()]
    assert all(matches)
    assert len({match[1] for match in matches}) == pattern.count("|") + 1


def test_kafka_to_the_console_then_to_kafka_then_to_voltdb(sandbox):
    """The three share a consumer group, so each goes on where the last stopped."""
    sandbox("send", "greetings", "Hello, World!", "Hi from Kafka!")
    with sandbox.pipeline("configuration-kafka.yaml") as lines:
        eventually(lambda: len(lines()) >= 2, timeout=120)
        assert lines() == ["HELLO, WORLD!", "HI FROM KAFKA!"]

    with sandbox.pipeline("configuration-kafka-to-kafka.yaml") as lines:
        sandbox("send", "greetings", stdin="hello world\r\ngrüße\n")
        eventually(lambda: lines() or len(sandbox("read", "greetings-output")) >= 2, timeout=120)
    assert sandbox("read", "greetings-output") == ["HELLO WORLD", "GRÜSSE"]

    sandbox("send", "greetings", "Alice|Bob|Hello from the stream!", "Charlie | Diana | a|b", "Eve")
    query = "SELECT sender, recipient, message FROM greetings WHERE greeting_time > '2025-01-01' ORDER BY sender"
    with sandbox.pipeline("configuration-volt.yaml") as lines:
        eventually(lambda: lines() or len(sandbox("sql", query)) >= 4, timeout=120)
    assert [re.split(r"\s{2,}", line.strip()) for line in sandbox("sql", query)] == [
        ["SENDER", "RECIPIENT", "MESSAGE"],
        ["Alice", "Bob", "Hello from the stream!"],
        ["Charlie", "Diana", "a|b"],
        ["Eve", "World", "Eve"],
    ]
