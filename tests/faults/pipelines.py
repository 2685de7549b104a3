"""The pipelines under test. The configuration names the servers and topics."""

from voltray import agg, resources, sinks, sources, stores, windows

KINDS = ("plain", "windowed", "exactly_once", "volt_window")


def events(pipeline):
    pipeline.configure_resource("voltdb", resources.voltdb(servers=pipeline.config["voltdb"]))
    return pipeline.consume_from_source(sources.kafka(format="json", schema={"id": int, "k": int, "ts": int}))


def plain(pipeline):
    stream = events(pipeline)
    stream.terminate_with_sink(sinks.kafka())
    stream.terminate_with_sink(sinks.file("out"))
    stream.terminate_with_sink(sinks.voltdb_bulk_insert(pipeline.config["table"], resource="voltdb"))


def sums(pipeline, **options):
    window = windows.sliding("4s", "2s", time="ts", grace="1s", idle_timeout="1h", late="drop")
    return events(pipeline).key_by("k").window(window).aggregate(n=agg.count(), total=agg.sum("id"), **options)


def windowed(pipeline):
    sums(pipeline).terminate_with_sink(sinks.kafka())


def exactly_once(pipeline):
    sums(pipeline).terminate_with_sink(sinks.kafka(exactly_once=True))


def volt_window(pipeline):
    store = stores.voltdb(pipeline.config["table"] + "_window", resource="voltdb")
    sums(pipeline, store=store).terminate_with_sink(sinks.kafka())
