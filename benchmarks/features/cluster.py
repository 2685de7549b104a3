"""The text model against a bare ONNX Runtime loop, and what coordination costs as partitions grow.

The tabular model is measured against the peers by `python -m benchmarks`, as onnx-each and onnx-batched.
"""

from __future__ import annotations

import argparse
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import polars as pl
import psutil

from voltray import Pipeline, processors, sinks, sources
from voltray.core.batch import Batch
from voltray.core.context import Context
from voltray.sandbox import KafkaServer
from voltray.testing import eventually

_MODEL = "Xenova/all-MiniLM-L6-v2"
_TEXTS = 256
_BARE_BATCH = 32
_PAIRS = 3
_WORDS = "the card was declined parcel late refund my order never arrived password account charged twice please help"
_PARTITIONS = (4, 16, 64)
_SECONDS_WATCHED = 4
_BATCHES_A_SECOND = 5
_TRICKLE = """
import sys, time
from confluent_kafka import Producer
address, topic, partitions, rate = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
producer = Producer({"bootstrap.servers": address, "enable.metrics.push": False})
while True:
    for partition in range(partitions):
        producer.produce(topic, b"1", partition=partition)
    producer.flush()
    time.sleep(1 / rate)
"""


def _bare_loop(texts: list[str], by_length: bool) -> Callable[[], np.ndarray]:
    import onnxruntime
    import tokenizers
    from huggingface_hub import hf_hub_download

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(hf_hub_download(_MODEL, "onnx/model.onnx"), settings)
    editable = tokenizers.Tokenizer.from_file(hf_hub_download(_MODEL, "tokenizer.json"))
    editable.padding = tokenizers.Padding()
    tokenizer = editable.compile()

    def run() -> np.ndarray:
        order = np.argsort([len(text) for text in texts]) if by_length else np.arange(len(texts))
        vectors = np.empty((len(texts), 384), np.float32)
        for start in range(0, len(texts), _BARE_BATCH):
            rows = order[start : start + _BARE_BATCH]
            encodings = tokenizer.encode_batch([texts[row] for row in rows])
            ids = np.array([each.ids for each in encodings], np.int64)
            mask = np.array([each.attention_mask for each in encodings], np.int64)
            feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            vectors[rows] = (session.run(None, feed)[0] * mask[..., None]).sum(axis=1) / mask.sum(axis=1, keepdims=True)
        return vectors

    return run


def text_model(scale: float) -> None:
    """One thread each, by CPU time, from texts to mean-pooled vectors."""
    chance = random.Random(1)
    lengths = [min(100, int(chance.lognormvariate(2.5, 0.6)) + 1) for _ in range(max(8, int(_TEXTS * scale)))]
    texts = [" ".join(chance.choices(_WORDS.split(), k=length)) for length in lengths]
    options = {"text": "text", "outputs": {"last_hidden_state": "vector"}, "pooling": "mean", "reload_interval": None}
    stage = processors.onnx(f"hf://{_MODEL}", tokenizer=f"hf://{_MODEL}", **options).validated().open(Context())
    batch = Batch.of(pl.DataFrame({"text": texts}))
    runs = {
        "voltray's stage": lambda: stage.apply(batch).batches[0].frame()["vector"].list.to_array(384).to_numpy(),
        f"bare loop, batches of {_BARE_BATCH} as they come": _bare_loop(texts, by_length=False),
        f"bare loop, batches of {_BARE_BATCH} sorted by length": _bare_loop(texts, by_length=True),
    }
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(_PAIRS):
        results = []
        for name, run in runs.items():
            began = time.process_time()
            results.append(run())
            seconds[name].append(time.process_time() - began)
        for result in results[1:]:
            np.testing.assert_allclose(results[0], result, atol=1e-4)
    ours = statistics.median(next(iter(seconds.values())))
    print(f"| {_MODEL}, one core | Texts a second | voltray's ratio |\n|---|--:|--:|")
    for name, taken in seconds.items():
        print(f"| {name} | {len(texts) / statistics.median(taken):,.0f} | {statistics.median(taken) / ours:.2f}x |")


def _cpu_seconds() -> np.ndarray:
    """Of the driver, of Ray's own servers, and of the actors."""
    totals = np.array([time.process_time(), 0.0, 0.0])
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.name() in ("gcs_server", "raylet"):
                totals[1] += sum(process.cpu_times()[:2])
            elif process.name().startswith("ray::Node"):
                totals[2] += sum(process.cpu_times()[:2])
    return totals


def _percent_of_a_core(seconds: float) -> np.ndarray:
    before, began = _cpu_seconds(), time.monotonic()
    driver = time.process_time()
    time.sleep(seconds)
    driver = time.process_time() - driver  # Listing the processes is not the supervisor's work.
    used = _cpu_seconds() - before
    return np.array([driver / seconds, *used[1:] / (time.monotonic() - began)]) * 100


def _coordination(kafka: KafkaServer, partitions: int, seconds: float) -> str:
    topic = kafka.create_topic(partitions=partitions)
    for partition in range(partitions):
        kafka.send(topic, [b"1"], partition=partition)
    source = sources.kafka(topic, bootstrap_servers=kafka.address, group_id=topic)
    began = time.monotonic()
    with (
        Pipeline()
        .consume_from_source(source)
        .terminate_with_sink(sinks.blackhole())
        .start(parallelism=partitions, actor_timeout="2m") as job
    ):
        eventually(lambda: job.status().report().records_written == partitions, 600)
        started, actors = time.monotonic() - began, len(job.hosts.actors)
        idle = _percent_of_a_core(seconds)
        arguments = [kafka.address, topic, str(partitions), str(_BATCHES_A_SECOND)]
        with subprocess.Popen([sys.executable, "-c", _TRICKLE, *arguments]) as feeder:
            try:
                time.sleep(1)
                busy = _percent_of_a_core(seconds)
            finally:
                feeder.kill()
        began = time.monotonic()
        report = job.stop()
        stopped = time.monotonic() - began
    assert not report.restarts
    assert report.records_written == sum(kafka.committed(topic, topic).values()) > partitions
    cells = [f"{started:.1f} s", f"{idle[0]:.1f}%", f"{busy[0]:.1f}%", f"{busy[1]:.1f}%"]
    cells += [f"{idle[2] / actors:.2f}%", f"{busy[2] / actors:.2f}%", f"{stopped:.1f} s"]
    return f"| {partitions} | {actors} | {' | '.join(cells)} |"


def coordination(scale: float, counts: list[int]) -> None:
    """A source actor for each partition, which gets a few batches of one record a second, so all is coordination."""
    print(
        "| Partitions | Actors | Start | Driver, idle | Driver, flowing | Ray's servers, flowing "
        "| Each actor, idle | Each actor, flowing | Stop |\n|--:|--:|--:|--:|--:|--:|--:|--:|--:|"
    )
    with KafkaServer() as kafka:
        for partitions in counts:
            print(_coordination(kafka, partitions, _SECONDS_WATCHED * max(scale, 0.5)), flush=True)
    print("\nPercentages are of one core.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--partitions", type=int, nargs="*", default=_PARTITIONS)
    arguments = parser.parse_args()
    text_model(arguments.scale)
    if arguments.partitions:
        print()
        coordination(arguments.scale, arguments.partitions)


if __name__ == "__main__":
    main()
