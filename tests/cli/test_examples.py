import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from processes import running

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout.splitlines()


def test_the_demo_prints_nine_windows_and_nothing_else():
    lines = output_of("-m", "voltray", "run", EXAMPLES / "demo.py")
    assert [line[:8] for line in lines] == ["12:00:20"] * 3 + ["12:00:40"] * 3 + ["12:01:00"] * 3


def test_the_in_memory_quick_start():
    report, *trades = output_of(EXAMPLES / "quick_start/in_memory.py")
    assert report.startswith("3 rows, ")
    assert trades == ["GOOG @ $280 x 50", "MSFT @ $310 x 75", "GOOG @ $290 x 150"]


def test_the_windowed_quick_start():
    rows = map(json.loads, output_of(EXAMPLES / "quick_start/windowed.py"))
    assert [(row["window_end"], row["sum_amount"]) for row in rows] == [
        ("2026-01-01T12:05:00Z", 370),
        ("2026-01-01T12:10:00Z", 900),
    ]


@pytest.mark.parametrize(("name", "promise"), [("kafka.yaml", "at least once"), ("exactly_once.yaml", "exactly once")])
def test_the_kafka_quick_starts(kafka, group, tmp_path, name, promise):
    topic, out = kafka.create_topic(config={"retention.ms": "-1"}), kafka.create_topic()
    settings = (EXAMPLES / "quick_start" / name).read_text()
    for theirs, ours in {"localhost:9092": kafka.address, "events": topic, "output": out, "my-group": group}.items():
        settings = settings.replace(theirs, ours)
    (tmp_path / name).write_text(settings)
    kafka.send(topic, [{"user_id": "ada", "amount": amount} for amount in (1.5, -1, 2)], timestamp=1000)
    kafka.send(topic, [{"user_id": "bo", "amount": 1}], timestamp=70_000)
    with running(tmp_path, "-c", name, EXAMPLES / "quick_start/kafka_sums.py") as command:
        first = kafka.read(out, at_least=1, timeout=120)[0]
        command.signal(signal.SIGINT)
        assert command.process.wait(60) == 0
    assert (first.key(), json.loads(first.value())["sum_amount"]) == (b"ada", 3.5)
    assert f"kafka: {promise}" in command.stderr()
