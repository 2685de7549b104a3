"""Two jobs feed one window in VoltDB: each card's spending per minute, in shops and on the web together.

    voltray run -c configuration.yaml two_jobs.py:shops
    voltray run -c configuration.yaml two_jobs.py:web

Only `shops` prints results. The tables are made on first use.
"""

from typing import Any

from voltray import Pipeline, agg, col, sinks, sources, stores, windows
from voltray.builder.streams import Stream


def spending_per_minute(payments: Stream[Any], emit: bool) -> None:
    store = stores.voltdb("spending", contributors=["shops", "web"], emit=emit)
    (
        payments.key_by("card")
        .window(windows.tumbling("1m", time="ts", late="drop"))
        .aggregate(payments=agg.count(), cents=agg.sum("cents"), store=store)
        .with_id()
        .terminate_with_sink(sinks.stdout())
    )


def shops(pipeline: Pipeline) -> None:
    """Reads records such as {"card": 7, "cents": 250, "ts": 1767614400000}."""
    source = sources.kafka("shop-payments", group_id="shops", format="json")
    spending_per_minute(pipeline.with_name("shops").consume_from_source(source), emit=True)


def web(pipeline: Pipeline) -> None:
    """Reads records such as {"card": 7, "euros": 3, "ts": 1767614400000}."""
    source = sources.kafka("web-payments", group_id="web", format="json")
    payments = pipeline.with_name("web").consume_from_source(source).with_columns(cents=col("euros") * 100)
    spending_per_minute(payments, emit=False)
