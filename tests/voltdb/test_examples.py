"""Each example gives the result of a batch computation, with nodes killed on the way where its guarantee allows."""

import json
import random
import re
import runpy
from pathlib import Path

import polars as pl
import pytest
import yaml

from voltray import Pipeline, col
from voltray.core.clock import Clock
from voltray.testing import Simulation

EXAMPLES = Path(__file__).parents[2] / "examples" / "voltdb"
PAYMENTS = pl.DataFrame(
    {"card": [n * n % 17 for n in range(900)], "amount": random.Random(1).sample(range(10**6), 900)}
)
TOTALS = {"payments": pl.len(), "total": col("amount").sum()}


@pytest.fixture
def example(voltdb, kafka):
    """Loads an example's DDL, and gives a function that runs it on the payments."""
    made = []

    def load(name):
        voltdb.sql(ddl := (EXAMPLES / f"{name}.sql").read_text())
        made.extend(re.findall(r"CREATE (PROCEDURE|VIEW|STREAM|TABLE) (\w+)", ddl))
        return lambda function="define", crashes=(): run(runpy.run_path(EXAMPLES / f"{name}.py")[function], crashes)

    def run(define, crashes):
        topic = kafka.create_topic(partitions=3)
        for partition, part in enumerate(PAYMENTS.iter_slices(300)):
            kafka.send(topic, part.to_dicts(), partition=partition)
        text = (EXAMPLES / "configuration.yaml").read_text()
        config = yaml.safe_load(
            text.replace("localhost:9092", kafka.address).replace("localhost:21212", voltdb.address)
        )
        config["source"]["kafka"] |= {"topicNames": topic, "bounded": True, "maxPollRecords": 20}
        pipeline = Pipeline(config=config)
        define(pipeline)
        with Simulation(pipeline, clock=Clock(), seed=5) as simulation:
            for number, stage in enumerate(crashes, start=1):
                simulation.run_until(lambda least=number * 5: simulation.status().total("voltdb_calls") >= least)
                assert not simulation.finished
                simulation.crash(stage)
                simulation.run_until(lambda after=number: simulation.status().report().restarts >= after)
            simulation.wait()
            return simulation.status()

    yield load
    # This edition allows only two streams at a time.
    voltdb.sql("".join(f"DROP {kind} {name};" for kind, name in reversed(made)))


def printed(capfd):
    return [json.loads(line) for line in capfd.readouterr().out.splitlines()]


@pytest.mark.parametrize("function", ["as_sink", "as_emitter"])
def test_global_maximum(example, client, capfd, function):
    example("global_maximum")(function, crashes=["source", "voltdb_procedure"])
    assert client.sql("SELECT * FROM maximum").rows() == [(PAYMENTS["amount"].max(),)]
    if function == "as_emitter":
        assert max(line["maximum"] for line in printed(capfd)) == PAYMENTS["amount"].max()


def test_a_view_on_a_stream_gives_running_totals(example, capfd):
    example("running_totals")()
    lines = pl.DataFrame(printed(capfd)).sort("card", "payments")
    assert lines["total"].to_list() == lines.select(col("amount").cum_sum().over("card"))["amount"].to_list()
    last = lines.group_by("card").agg(col("payments", "total").last())
    assert sorted(last.rows()) == sorted(PAYMENTS.group_by("card").agg(**TOTALS).rows())


def test_chained_procedures(example, client):
    run = example("chained_procedures")
    cards = pl.select(card=pl.int_range(17)).with_columns(account=pl.format("account {}", col("card") % 5))
    client.load("cards", cards)
    run(crashes=["voltdb_procedure", "source"])
    expected = PAYMENTS.join(cards, "card").group_by("account").agg(**TOTALS)
    assert sorted(client.sql("SELECT * FROM balances").rows()) == sorted(expected.rows())


def test_counting_exactly_once(example, client):
    status = example("count_once")(crashes=["voltdb_procedure", "source", "voltdb_procedure"])
    assert status.total("duplicates") > 0
    expected = PAYMENTS.group_by("card").agg(**TOTALS)
    assert sorted(client.sql("SELECT * FROM exact_totals").rows()) == sorted(expected.rows())
