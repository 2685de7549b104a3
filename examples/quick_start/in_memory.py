"""Filters a table of trades in memory: python in_memory.py"""

import polars as pl

from voltray import Pipeline, col, sinks, sources

trades = pl.DataFrame(
    {
        "symbol": ["AAPL", "GOOG", "MSFT", "AAPL", "GOOG"],
        "price": [150.0, 280.0, 310.0, 155.0, 290.0],
        "quantity": [100, 50, 75, 200, 150],
    }
)
kept = sinks.memory()
report = (
    Pipeline("filter-example")
    .consume_from_source(sources.collection(trades))
    .filter(col("price") > 200)
    .terminate_with_sink(kept)
    .execute()
)
print(f"{report.records_written} rows, {report.epochs_committed} epochs")
for trade in kept.records:
    print("{symbol} @ ${price:g} x {quantity}".format(**trade))
