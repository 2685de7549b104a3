"""What watching costs: a Kafka-to-Kafka pipeline with metrics and sampled traces on, against the same with them off.

"On" is scraped every second, exports metrics by OTLP every second, and traces at the default rate.
"""

from __future__ import annotations

import argparse
import os
import statistics
import threading
import time
import urllib.request
from collections import Counter
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from unittest import mock

import polars as pl
from confluent_kafka import TopicPartition
from confluent_kafka.admin import OffsetSpec

from voltray import Pipeline, col, sinks, sources
from voltray.sandbox import KafkaServer

_RECORDS = 1_200_000
_PARTITIONS = 2
_POSTS: Counter[str] = Counter()


class _Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        _POSTS[self.path] += 1
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args: object) -> None:
        pass


def _records_per_second(kafka: KafkaServer, topic: str, records: int, endpoint: str | None) -> float:
    """Timed from the first record that is read, since starting actors costs both sides the same."""
    out = kafka.create_topic()
    schema = {"auction": pl.Int64, "price": pl.Int64}
    source = sources.kafka(topic, bootstrap_servers=kafka.address, format="json", schema=schema, bounded=True)
    stream = Pipeline("bids").consume_from_source(source).filter(col("price") % 2 == 0)
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_METRIC_EXPORT_INTERVAL": "1000"}
    _POSTS.clear()
    with mock.patch.dict(os.environ, variables if endpoint else {"OTEL_SDK_DISABLED": "true"}):
        job = stream.terminate_with_sink(sinks.kafka(out, format="json")).start(metrics_port=0 if endpoint else None)
    with job:
        while not job.done() and not job.status().total("records_in"):
            time.sleep(0.01)
        began = scrape_due = time.perf_counter()
        while (
            not job.done() and job.status().total("records_written") < records // 2 and job.status().state == "running"
        ):
            if job.url and time.perf_counter() >= scrape_due:
                scrape_due += 1
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{job.url}/metrics") as answer:
                    assert b"voltray_records_in_total" in answer.read()
            time.sleep(0.01)
        seconds = time.perf_counter() - began
        job.wait()
    (end,) = kafka.admin.list_offsets({TopicPartition(out, 0): OffsetSpec.latest()}).values()
    assert end.result().offset == records // 2, f"{end.result().offset} records arrived"
    assert set(_POSTS) == ({"/v1/metrics", "/v1/traces"} if endpoint else set()), _POSTS
    return records / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--pairs", type=int, default=5)
    arguments = parser.parse_args()
    each = max(2, int(_RECORDS * arguments.scale) // (2 * _PARTITIONS) * 2)
    records = each * _PARTITIONS
    with KafkaServer() as kafka, ThreadingTCPServer(("127.0.0.1", 0), _Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{receiver.server_address[1]}"
        topic = kafka.create_topic(partitions=_PARTITIONS)
        for partition in range(_PARTITIONS):
            kafka.send(topic, (b'{"auction":%d,"price":%d}' % (n % 1000, n) for n in range(each)), partition=partition)
        _records_per_second(kafka, topic, records, endpoint)  # Warms up the broker and Ray.
        rates: dict[str | None, list[float]] = {None: [], endpoint: []}
        for pair in range(arguments.pairs):
            for side in (None, endpoint) if pair % 2 else (endpoint, None):
                rates[side].append(_records_per_second(kafka, topic, records, side))
        receiver.shutdown()
    ratios = [on / off for on, off in zip(rates[endpoint], rates[None], strict=True)]
    off, on = statistics.median(rates[None]), statistics.median(rates[endpoint])
    print("| Records | Off, records/s | On, records/s | On / off, median | Range |\n|---:|---:|---:|---:|---:|")
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"| {records:,} | {off:,.0f} | {on:,.0f} | {statistics.median(ratios):.2f}x | {spread} |")


if __name__ == "__main__":
    main()
