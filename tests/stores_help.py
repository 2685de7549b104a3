"""What the tests of the state stores share."""

from collections import defaultdict
from contextlib import closing

from voltray import Pipeline, agg, sinks, windows
from voltray.core.context import Context
from voltray.core.windows.stored_manifest import decode

TEN_SECONDS = windows.tumbling("10s", time="ts", grace="0s", late="drop")


def event(seconds, value=1, key="a"):
    return {"k": key, "ts": int(seconds * 1000), "v": value}


def summing(source, store, window=TEN_SECONDS, *, name="job", sink=None):
    kept = sink or sinks.memory()
    stream = Pipeline(name).consume_from_source(source).key_by("k").window(window)
    totals = stream.aggregate(n=agg.count(), total=agg.sum("v"), store=store)
    return totals.with_id().terminate_with_sink(kept), kept


def rows(results):
    """Each result as its key, bounds in milliseconds, count and total."""
    return sorted(
        (
            row["k"],
            *(round(row[end].timestamp() * 1000) for end in ("window_start", "window_end")),
            row["n"],
            row["total"],
        )
        for row in results
    )


def once_each(results):
    """The results without repeats, which must agree with what they repeat."""
    by_id = {}
    for row in results:
        assert by_id.setdefault(row["id"], row) == row
    return list(by_id.values())


def _totals(groups):
    return sorted((*place, len(values), sum(values)) for place, values in groups.items())


def sliding_by_batch(events, size, slide):
    groups = defaultdict(list)
    for each in events:
        for start in range(each["ts"] // slide * slide, each["ts"] - size, -slide):
            groups[each["k"], start, start + size].append(each["v"])
    return _totals(groups)


def sessions_by_batch(events, gap):
    sessions = []
    for each in sorted(events, key=lambda each: (each["k"], each["ts"])):
        if not sessions or sessions[-1][-1]["k"] != each["k"] or each["ts"] - sessions[-1][-1]["ts"] >= gap:
            sessions.append([])
        sessions[-1].append(each)
    return _totals({(own[0]["k"], own[0]["ts"], own[-1]["ts"] + gap): [each["v"] for each in own] for own in sessions})


def open_shelf(store, stage="window"):
    return closing(store.validated().open(Context(stage=stage)))


def contents(store, stage="window"):
    """The manifest, and the names of all pages."""
    with open_shelf(store, stage) as shelf:
        return decode(shelf.load()[1], "the store"), set(shelf.names())


def together(simulations, condition, seconds=60):
    """Lets several simulations, which share one clock, work until `condition` holds."""
    clock = simulations[0].clock
    deadline = clock.monotonic() + seconds
    while not condition():
        assert clock.monotonic() < deadline, [each.status().conditions("watermark") for each in simulations]
        if not sum(each.step() for each in simulations):
            clock.sleep(0.1)


def pass_time(simulations, seconds):
    until = simulations[0].clock.monotonic() + seconds
    together(simulations, lambda: simulations[0].clock.monotonic() >= until, seconds + 1)


def lose_mail(simulation, stage):
    """Nothing reaches this stage, as if it hung. Call it before the simulation's first step."""
    post = simulation._hosts.post
    simulation._hosts.post = lambda sender, address, message: address.stage == stage or post(sender, address, message)
