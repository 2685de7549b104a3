"""Writes sample_1.json: stores with open windows and undelivered results. In tests/, run `python -m stores.sample`.

Once a format is released, its sample must never be written again.
"""

import base64
import json
import tempfile
from pathlib import Path

from stores_help import lose_mail, open_shelf

from voltray import Pipeline, agg, sinks, stores, windows
from voltray.testing import LogSource, Simulation

PATH = Path(__file__).with_name("sample_1.json")
WINDOWS = {
    "sliding": windows.sliding("20s", "10s", time="ts", late="drop"),
    "session": windows.session("8s", time="ts", late="drop"),
    "count": windows.count(5, max_wait="1d"),
}
EVENTS = [{"k": f"key {number % 6}", "ts": number * 500, "v": number * 7 % 23} for number in range(60)]
STORED = 40


def define(log, window, store, sink):
    keyed = Pipeline("sample").consume_from_source(log).key_by("k").window(window)
    values = agg.count(), agg.sum("v"), agg.mean("v"), agg.min("v"), agg.last("v"), agg.distinct_count("v")
    others = {"std": agg.std("v"), "all": agg.collect("v"), "top": agg.top_k("v", 2)}
    return keyed.aggregate(*values, **others, store=store).terminate_with_sink(sink)


def _written(window):
    log, kept = LogSource(), sinks.memory()
    log.append(EVENTS[:STORED])
    with tempfile.TemporaryDirectory() as folder:
        with Simulation(define(log, window, stores.rocksdb(folder, merge_size=1024), kept)) as simulation:
            # With a sink that never hears anything, every result stays in the outbox.
            lose_mail(simulation, "memory")
            simulation.advance("1s")
        with open_shelf(stores.rocksdb(folder)) as shelf:
            pages = {name: base64.b64encode(shelf.get(name)).decode() for name in shelf.names()}
            return {"manifest": json.loads(shelf.load()[1]), "pages": pages}


if __name__ == "__main__":
    PATH.write_text(json.dumps({name: _written(window) for name, window in WINDOWS.items()}, indent=1) + "\n")
