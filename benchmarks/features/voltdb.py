"""Into VoltDB and back, through pipelines on Ray, against the vendor's Python and Java clients.

Five-column rows go from memory to a two-site server on this machine. The look-up reads Kafka, and is set against the
same pipeline without it. A pipeline is timed from its first batch to its last, so starting actors is left out.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import polars as pl
from voltclient import VoltBulkLoader, VoltClient, VoltType

from voltray import Pipeline, col, emitters, processors, resources, sinks, sources
from voltray.connectors.voltdb.client import Client
from voltray.core.destinations import Sink, Writer
from voltray.core.stages import Processor, Stage
from voltray.sandbox import KafkaServer, VoltDBServer, downloads
from voltray.sandbox.voltdb import class_path

DDL = """
CREATE TABLE bids (auction BIGINT NOT NULL, bidder BIGINT, price BIGINT, channel VARCHAR(15), ts BIGINT);
PARTITION TABLE bids ON COLUMN auction;
CREATE TABLE auctions (auction BIGINT NOT NULL PRIMARY KEY, seller VARCHAR(15), reserve BIGINT);
PARTITION TABLE auctions ON COLUMN auction;
"""
TYPES = [VoltType.BIGINT, VoltType.BIGINT, VoltType.BIGINT, VoltType.STRING, VoltType.BIGINT]
AUCTIONS = 1000


def bids(count: int) -> pl.DataFrame:
    n = pl.int_range(count)
    channel = pl.format("channel-{}", n % 4)
    return pl.select(auction=n % AUCTIONS, bidder=n, price=n * 7 % 10_000, channel=channel, ts=n + 1_700_000_000_000)


def note_time(log: str, records: int = 0) -> None:
    with open(log, "a") as file:
        print(time.time(), records, file=file)


class Stamp(Processor):
    """Notes when each batch passes. The last has `counts`; the first waits until the last actor is up."""

    log: str
    counts: bool = False

    def open(self, context):
        stamp = self
        if self.counts:
            Path(f"{self.log}.ready").touch()

        class Stamping(Stage):
            def apply(self, batch):
                while not Path(f"{stamp.log}.ready").exists():
                    context.clock.sleep(0.01)
                note_time(stamp.log, len(batch) * stamp.counts)
                return batch

        return Stamping()


class Stamped(Sink):
    """Another sink, noting when each batch has been written."""

    log: str
    sink: Sink

    def feeder(self, context, targets):
        return self.sink.feeder(context, targets)

    def open(self, context):
        log, writer = self.log, self.sink.open(context)
        Path(f"{log}.ready").touch()

        class Stamping(Writer):
            def write(self, batch):
                rejections = writer.write(batch)
                note_time(log, len(batch))
                return rejections

        return Stamping()


class Bench:
    """Each method writes or reads `count` records, checks them, and returns the seconds taken."""

    def __init__(self, voltdb: VoltDBServer, kafka: KafkaServer, folder: str) -> None:
        self.voltdb, self.kafka = voltdb, kafka
        self.log = str(Path(folder) / "times")
        self.topics: set[str] = set()
        self.resource = resources.voltdb(voltdb.address)
        self.client = Client(self.resource)
        self.client.sql(DDL)
        self.client.load("auctions", [(n, f"seller-{n}", n) for n in range(AUCTIONS)])

    def filled(self, count: int, write: Callable[[], float]) -> float:
        self.client.sql("TRUNCATE TABLE bids")
        seconds = write()
        found = self.client.sql("SELECT COUNT(*), SUM(bidder) FROM bids").row(0)
        assert found == (count, count * (count - 1) // 2), found
        return seconds

    def timed(self, count: int, source, rest: Callable) -> float:
        Path(self.log).write_text("")
        Path(f"{self.log}.ready").unlink(missing_ok=True)
        rest(Pipeline("bids").consume_from_source(source).process_with(Stamp(log=self.log))).execute(parallelism=1)
        stamps = pl.read_csv(self.log, has_header=False, separator=" ", new_columns=["time", "records"])
        assert stamps["records"].sum() == count, stamps["records"].sum()
        return stamps["time"].max() - stamps["time"].min()

    def counted(self, stream):
        return stream.process_with(Stamp(log=self.log, counts=True)).terminate_with_sink(sinks.blackhole())

    def our_writes(self, count: int, bulk: bool, frames: bool) -> float:
        source = sources.collection(bids(count) if frames else bids(count).rows())
        make, name = (sinks.voltdb_bulk_insert, "bids") if bulk else (sinks.voltdb_procedure, "bids.insert")
        sink = Stamped(log=self.log, sink=make(name, resource=self.resource))
        return self.filled(count, lambda: self.timed(count, source, lambda stream: stream.terminate_with_sink(sink)))

    def python_writes(self, count: int, bulk: bool) -> float:
        rows = bids(count).rows()

        def write() -> float:
            with VoltClient(hosts=["127.0.0.1"], port=self.voltdb.port) as client:
                began = time.perf_counter()
                if bulk:
                    with VoltBulkLoader(client, "bids") as loader:
                        loader.insert_rows(rows)
                        loader.drain()
                else:
                    for future in [client.call_async("BIDS.insert", TYPES, row) for row in rows]:
                        future.result()
                return time.perf_counter() - began

        return self.filled(count, write)

    def java_writes(self, count: int, bulk: bool) -> float:
        program = Path(__file__).with_name("VoltdbJavaClient.java")
        opened = [
            f"--add-opens=java.base/{name}=ALL-UNNAMED" for name in ("sun.nio.ch", "java.nio", "jdk.internal.ref")
        ]
        java = [downloads.java_home() / "bin" / "java", *opened, "-cp", class_path(), program, self.voltdb.address]
        command = [*java, "bulk" if bulk else "calls", str(count)]
        return self.filled(
            count, lambda: float(subprocess.check_output(command, stderr=subprocess.DEVNULL).split()[-1])
        )

    def our_responses(self, count: int) -> float:
        emitter = emitters.voltdb_procedure("auctions.select", resource=self.resource, parameters=["auction"])

        def rest(stream):
            responses = stream.terminate_with_emitter(emitter).emit("on_each_response")
            return self.counted(responses.filter(lambda each: each.tables[0][0]["RESERVE"] == each.record["auction"]))

        return self.timed(count, sources.collection(bids(count)), rest)

    def python_responses(self, count: int) -> float:
        keys = bids(count)["auction"].to_list()
        with VoltClient(hosts=["127.0.0.1"], port=self.voltdb.port) as client:
            began = time.perf_counter()
            futures = [client.call_async("AUCTIONS.select", TYPES[:1], [key]) for key in keys]
            assert [future.result().tables[0].tuples[0][2] for future in futures] == keys
            return time.perf_counter() - began

    def look_ups(self, count: int, frames: bool, cached: bool) -> float:
        topic = self.kafka.create_topic(f"bids-{count}")
        if topic not in self.topics:
            self.topics.add(topic)
            self.kafka.send(topic, bids(count).write_ndjson().encode().splitlines())
        schema = dict(bids(1).schema) if frames else None
        source = sources.kafka(topic, bootstrap_servers=self.kafka.address, format="json", schema=schema, bounded=True)
        cache = processors.voltdb_cache("auctions.select", resource=self.resource, parameters=["auction"])
        same = "RESERVE" if cached else "auction"
        test = col(same) == col("auction") if frames else lambda row: row[same] == row["auction"]
        return self.timed(
            count, source, lambda stream: self.counted((stream.process_with(cache) if cached else stream).filter(test))
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=1, help="How many times to run everything; medians are shown.")
    arguments = parser.parse_args()
    with VoltDBServer() as voltdb, KafkaServer() as kafka, tempfile.TemporaryDirectory() as folder:
        bench = Bench(voltdb, kafka, folder)
        runs = {
            "Java client": (300_000, bench.java_writes, False),
            "Procedure calls, from frames": (400_000, bench.our_writes, False, True),
            "`call_async`": (20_000, bench.python_writes, False),
            "Procedure calls, from tuples": (400_000, bench.our_writes, False, False),
            "Java bulk loader": (1_000_000, bench.java_writes, True),
            "Bulk rows, from frames": (1_500_000, bench.our_writes, True, True),
            "`VoltBulkLoader`": (100_000, bench.python_writes, True),
            "Bulk rows, from tuples": (1_000_000, bench.our_writes, True, False),
            "Responses": (300_000, bench.our_responses),
            "`call_async`, reading responses": (20_000, bench.python_responses),
            "Cache hits, on frames": (1_000_000, bench.look_ups, True, True),
            "no look-up, on frames": (1_000_000, bench.look_ups, True, False),
            "Cache hits, on dicts": (1_000_000, bench.look_ups, False, True),
            "no look-up, on dicts": (1_000_000, bench.look_ups, False, False),
        }
        # The server's compiler needs warming up too.
        warm_up = bids(int(200_000 * arguments.scale))
        bench.client.call_many("bids.insert", warm_up)
        bench.client.call_many("auctions.select", warm_up.select("auction"))
        bench.client.load("bids", warm_up)
        rates = defaultdict(list)
        for _ in range(arguments.rounds):
            for name, (size, run, *settings) in runs.items():
                count = max(1000, int(size * arguments.scale))
                rates[name].append(count / run(count, *settings))
    print("| Workload | voltray, records/s | Against | Records/s | Ratio |\n|---|---:|---|---:|---:|")
    baselines = {
        "Procedure calls": ["`call_async`", "Java client"],
        "Bulk rows": ["`VoltBulkLoader`", "Java bulk loader"],
        "Responses": ["`call_async`, reading responses"],
        "Cache hits, on frames": ["no look-up, on frames"],
        "Cache hits, on dicts": ["no look-up, on dicts"],
    }
    for name in runs:
        for other in (other for start, others in baselines.items() if name.startswith(start) for other in others):
            ours, theirs = statistics.median(rates[name]), statistics.median(rates[other])
            print(f"| {name} | {ours:,.0f} | {other} | {theirs:,.0f} | {ours / theirs:.2f}x |")


if __name__ == "__main__":
    main()
