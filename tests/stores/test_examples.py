import json
import random
import runpy
import subprocess
import sys
from collections import Counter
from datetime import datetime
from pathlib import Path

import yaml
from stores_help import once_each, together

from voltray import Pipeline
from voltray.core.clock import Clock
from voltray.testing import Simulation

EXAMPLES = Path(__file__).parents[2] / "examples" / "stores"


def test_the_quick_start():
    printed = subprocess.run([sys.executable, EXAMPLES / "quick_start.py"], capture_output=True, text=True, check=True)
    results = map(json.loads, printed.stdout.splitlines())
    sums = sorted((row["window_start"][11:16], row["user_id"], row["sum_amount"]) for row in results)
    assert sums == [("12:00", "ann", 350), ("12:00", "bob", 500), ("12:05", "ann", 120)]


def test_two_jobs_feed_one_window_while_their_nodes_crash(kafka, voltdb, capfd):
    chance, noon, expected = random.Random(3), 1_767_614_400_000, Counter()
    for topic, field, factor in (("shop-payments", "cents", 1), ("web-payments", "euros", 100)):
        kafka.create_topic(topic, partitions=2)
        for partition in range(2):
            payments = [{"card": chance.randrange(9), field: n, "ts": noon + n * 1000} for n in range(300)]
            kafka.send(topic, [*payments, {"card": 0, field: 0, "ts": noon + 3_600_000}], partition=partition)
            for each in payments:
                expected[each["card"], each["ts"] // 60_000] += each[field] * factor
    text = (EXAMPLES / "configuration.yaml").read_text()
    config = yaml.safe_load(text.replace("localhost:9092", kafka.address).replace("localhost:21212", voltdb.address))
    config["source"]["kafka"]["maxPollRecords"] = 10

    def job(name):
        runpy.run_path(EXAMPLES / "two_jobs.py")[name](pipeline := Pipeline(config=config))
        return Simulation(pipeline, clock=Clock(), seed=1)

    results = []

    def all_printed():
        results.extend(map(json.loads, capfd.readouterr().out.splitlines()))
        return len(once_each(results)) == len(expected)

    with job("shops") as shops, job("web") as web:
        for victim, stage in ((web, "window"), (shops, "source"), (shops, "window")):
            writes = victim.status().total("store_writes") + 3
            together([shops, web], lambda job=victim, least=writes: job.status().total("store_writes") >= least, 120)
            victim.crash(stage)
        together([shops, web], all_printed, 120)
        assert web.status().total("records_out", "window") == 0
    minute = {row["id"]: datetime.fromisoformat(row["window_start"]).timestamp() // 60 for row in results}
    assert {(row["card"], minute[row["id"]]): row["cents"] for row in results} == expected
