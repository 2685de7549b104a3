"""Runs a windowed and a plain branch under steady load, to see if memory, descriptors and Ray's store stay flat.

python -m benchmarks.soak --minutes 30
"""

import argparse
import statistics
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
from confluent_kafka import Producer

from voltray import Pipeline, agg, col, sinks, sources, windows
from voltray.sandbox import KafkaServer

BURSTS_PER_SECOND = 10
SHORT_LIVED = {"retention.ms": "60000", "segment.ms": "30000"}


def pipeline(kafka, topic):
    schema = {"key": int, "price": int, "ts": int}
    source = sources.kafka(topic, bootstrap_servers=kafka.address, group_id="soak", format="json", schema=schema)
    stream = Pipeline("soak").consume_from_source(source)
    stream.with_columns(col("price") * 2).terminate_with_sink(sinks.kafka(kafka.create_topic(config=SHORT_LIVED)))
    sums = stream.key_by("key").window(windows.sliding("10s", "2s", time="ts", late="drop")).aggregate(agg.sum("price"))
    return sums.terminate_with_sink(sinks.kafka(kafka.create_topic(config=SHORT_LIVED)))


def sample(readings, broker):
    driver = psutil.Process()
    for process in (driver, *driver.children(recursive=True)):
        with suppress(psutil.Error):
            if process.pid != broker and process.name() != "sh":
                name = f"{'driver' if process is driver else process.name()} {process.pid}"
                # Ray's store is shared memory, whose pages count once they have been touched.
                status = dict(
                    line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines()
                )
                private, shared = (int(status[field].split()[0]) / 1024 for field in ("RssAnon", "RssShmem"))
                readings[name].append((private, shared, process.num_fds()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rate", type=int, default=30_000, help="records a second")
    options = parser.parse_args()
    readings = defaultdict(list)
    with KafkaServer() as kafka:
        topic = kafka.create_topic(partitions=2, config=SHORT_LIVED)
        producer = Producer({"bootstrap.servers": kafka.address, "linger.ms": 50})
        with pipeline(kafka, topic).start() as job:
            began = time.monotonic()
            for burst in range(int(options.minutes * 60 * BURSTS_PER_SECOND)):
                time.sleep(max(0, began + burst / BURSTS_PER_SECOND - time.monotonic()))
                now = time.time() * 1000
                for number in range(options.rate // BURSTS_PER_SECOND):
                    producer.produce(
                        topic, b'{"key":%d,"price":%d,"ts":%d}' % (number, burst, now), partition=number % 2
                    )
                producer.flush()
                if burst % (5 * BURSTS_PER_SECOND) == 0:
                    sample(readings, kafka.process.pid)
        print(job.wait())
    print("| Process | Private MB | Store MB | Descriptors |\n|---|---|---|---|")
    for name, rows in readings.items():
        sixth = max(1, len(rows) // 6)
        # The first sixth is warm-up; the second is compared with the last.
        early, late = (
            [statistics.median(column) for column in zip(*part, strict=True)]
            for part in (rows[sixth : 2 * sixth] or rows, rows[-sixth:])
        )
        print(f"| {name} | " + " | ".join(f"{a:.0f} → {b:.0f}" for a, b in zip(early, late, strict=True)) + " |")


if __name__ == "__main__":
    main()
