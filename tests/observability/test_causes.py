"""The command on a terminal, with real actors and a real broker."""

import fcntl
import json
import os
import re
import signal
import struct
import subprocess
import sys
import termios
import threading
from contextlib import contextmanager, suppress

from observability.watching import health
from playwright.sync_api import expect
from processes import Command, running

from voltray.sandbox import KafkaServer
from voltray.testing import eventually

PIPELINE = """
import time
from pathlib import Path
from voltray import sources
from voltray.core.destinations import Sink, Writer

def dawdle(name, records):
    if Path("{folder}", name).exists():
        time.sleep(0.02 * records)

def enrich(record):
    dawdle("slow-processor", 1)
    return record

class ArchiveSink(Sink):
    def open(self, context):
        return Archiver()

class Archiver(Writer):
    def write(self, batch):
        dawdle("slow-sink", len(batch))

def define(pipeline):
    source = sources.kafka("{topic}", bootstrap_servers="{servers}", group_id="g", max_poll_records=20)
    pipeline.consume_from_source(source).process_with(enrich).terminate_with_sink(ArchiveSink())
"""


class OnTerminal(Command):
    def __init__(self, folder, *arguments):
        ours, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 40, 160, 0, 0))
        environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "TTY_COMPATIBLE")}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "voltray", *arguments],
            cwd=folder,
            env=environment | {"TERM": "xterm-256color"},
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            start_new_session=True,
        )
        os.close(theirs)
        self.children, self.output = [], b""
        threading.Thread(target=self._read, args=[ours], daemon=True).start()

    def _read(self, terminal):
        with suppress(OSError), open(terminal, "rb", buffering=0) as stream:
            while data := stream.read(65536):
                self.output += data

    def screen(self):
        """What has been drawn since the table was last wiped."""
        return re.sub(r"\x1b\[[0-9;?]*\w", "", self.output.decode(errors="replace").rpartition("\x1b[2K")[2])


@contextmanager
def on_terminal(folder, *arguments):
    command = OnTerminal(folder, *arguments)
    try:
        yield command
    finally:
        command.kill()


def test_terminal_page_and_health_name_each_cause_in_turn(page, tmp_path):
    with KafkaServer() as kafka:
        topic = kafka.create_topic()
        (tmp_path / "orders.py").write_text(PIPELINE.format(folder=tmp_path, topic=topic, servers=kafka.address))
        with on_terminal(tmp_path, "run", "orders.py", "--metrics-port", "0") as command:
            url = eventually(lambda: re.search(rb"http://127.0.0.1:\d+", command.output))[0].decode()
            page.goto(url)

            def all_say(words, stage, code):
                eventually(
                    lambda: (
                        words in "{status} {cause}".format(**(answer := health(f"{url}/readyz")))
                        and (answer["stage"], answer["code"]) == (stage, code)
                    ),
                    timeout=90,
                )
                eventually(lambda: words in command.screen())
                expect(page.locator(".verdict")).to_contain_text(words, ignore_case=True, timeout=60_000)
                if stage:
                    expect(page.locator(".stage.blamed")).to_have_attribute("data-stage", stage, timeout=60_000)
                    eventually(lambda: re.search(rf"^ *{stage} .*◀", command.screen(), re.MULTILINE))

            all_say("keeping up", None, 200)
            (tmp_path / "slow-processor").touch()
            kafka.send(topic, range(10_000))
            all_say("The bottleneck is the processor enrich", "enrich", 200)
            assert page.locator(".stream.pressed").count() == 0
            eventually(lambda: re.search(r"lag [\d.]+k", command.screen()))

            (tmp_path / "slow-processor").rename(tmp_path / "slow-sink")
            all_say("The bottleneck is the sink archive", "archive", 200)
            expect(page.locator(".stream.pressed")).to_have_count(1, timeout=60_000)

            (tmp_path / "slow-sink").unlink()
            all_say("keeping up", None, 200)
            kafka.kill()
            all_say(f"Kafka at {kafka.address} is not available", "source", 503)
            assert health(f"{url}/healthz")["code"] == 200

            kafka.start()
            all_say("keeping up", None, 200)
            command.signal(signal.SIGTERM)
            assert command.process.wait(60) == 0
            eventually(
                lambda: re.search(r"finished.*read 10,000 records and wrote 10,000", command.screen(), re.DOTALL)
            )
            assert command.output.rfind(b"\x1b[?25h") > command.output.rfind(b"\x1b[?25l"), "the cursor is hidden"


def test_json_logs_elsewhere(tmp_path):
    (tmp_path / "slow.py").write_text(
        "from voltray import sinks, sources\n"
        "def define(pipeline):\n"
        "    source = sources.generate(lambda n: 1 / (50 - n), tps=10, max_event_count=60)\n"
        "    pipeline.consume_from_source(source).terminate_with_sink(sinks.blackhole())\n"
    )
    with running(tmp_path, "run", "slow.py", "--log-format", "json") as command:
        assert command.process.wait(120) == 1
        lines = list(map(json.loads, command.stderr().splitlines()))
    assert any(0 < (line.get("progress") or 0) < 1 and line["read_per_second"] > 0 for line in lines)
    assert lines[-2]["records_read"] > 50
    assert lines[-1]["level"] == "error" and "ZeroDivisionError" in lines[-1]["message"]
