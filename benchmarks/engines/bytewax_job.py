"""The workloads in Bytewax, with recovery off and msgspec for JSON."""

from __future__ import annotations

import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import bytewax.operators as op
import msgspec
from bytewax.connectors.files import DirSink, DirSource
from bytewax.connectors.kafka import KafkaSink, KafkaSinkMessage, KafkaSource
from bytewax.dataflow import Dataflow
from bytewax.inputs import StatefulSourcePartition
from bytewax.operators import windowing
from bytewax.run import cli_main

from benchmarks.engines import job as shared
from benchmarks.engines.job import Job

_decode, _encode = msgspec.json.Decoder().decode, msgspec.json.Encoder().encode
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MS = timedelta(milliseconds=1)
_TUNED_BATCH = 5000
_SIDE_INPUT = {key: str(key) for key in range(shared.SIDE_INPUT_ROWS)}


class _TimedPartition(StatefulSourcePartition):
    """Ends after a while. Each key has its own watermark, so one that goes quiet closes its windows only then."""

    def __init__(self, partition, job):
        self._partition, self._job, self._deadline = partition, job, None

    def next_batch(self):
        if self._deadline and time.monotonic() > self._deadline:
            raise StopIteration
        batch = self._partition.next_batch()
        if batch and not self._deadline:
            self._job.note("reading")
            self._deadline = time.monotonic() + self._job.read_seconds
        return batch

    def snapshot(self):
        return None


def _kafka_source(job):
    class Timed(KafkaSource):
        def build_part(self, *arguments):
            return _TimedPartition(super().build_part(*arguments), job)

    tuning = {"add_config": shared.TUNED_CONSUMER, "batch_size": _TUNED_BATCH} if job.tuned else {}
    return (Timed if job.read_seconds else KafkaSource)([job.broker], [job.input], **tuning)


def _q0(bid, ts):
    return {"auction": bid["auction"], "bidder": bid["bidder"], "price": bid["price"], "ts": ts, "extra": bid["extra"]}


def _q1(bid, ts):
    price = bid["price"] * 0.908
    return {"auction": bid["auction"], "bidder": bid["bidder"], "price": price, "ts": ts, "extra": bid["extra"]}


def _q2(bid, ts):
    return {"auction": bid["auction"], "price": bid["price"]} if bid["auction"] % 123 == 0 else None


def _q13(bid, ts):
    value = _SIDE_INPUT[bid["auction"] % shared.SIDE_INPUT_ROWS]
    return {"auction": bid["auction"], "bidder": bid["bidder"], "price": bid["price"], "ts": ts, "value": value}


def _q14(bid, ts):
    if not 1_000_000 < bid["price"] * 0.908 < 50_000_000:
        return None
    hour = ts // 3_600_000 % 24
    time_of_day = "dayTime" if 8 <= hour <= 18 else "otherTime" if hour in (7, 19) else "nightTime"
    return _q1(bid, ts) | {"time_of_day": time_of_day, "c_count": bid["extra"].count("c")}


def _per_record(job):
    """A function from a record to its result, or to `None`."""
    if query := {"q0": _q0, "q1": _q1, "q2": _q2, "q13": _q13, "q14": _q14}.get(job.query):
        return lambda event: query(event["bid"], event["ts"]) if event["event_type"] == shared.BID else None
    model = job.model
    return {
        "transform": shared.transform,
        "filter": lambda bid: bid if bid["bidder"] % 100 == 0 else None,
        "onnx_each": lambda bid: shared.with_scores(model, [bid])[0],
    }.get(job.query)


def _windowed(messages, job):
    nexmark = job.query in shared.NEXMARK_FIELDS

    def keyed(batch):
        records = [_decode(message.value) for message in batch]
        if nexmark:
            return [(str(e["bid"]["bidder"]), (e["ts"], 0)) for e in records if e["event_type"] == shared.BID]
        return [(str(bid["auction"]), (bid["ts"], bid["price"])) for bid in records]

    def message(item):
        key, (_, (n, total, first)) = item
        if nexmark:
            return KafkaSinkMessage(None, _encode({"bidder": int(key), "window_start": first, "n": n}))
        step = {"tumbling": shared.WINDOW_MS, "sliding": shared.SLIDE_MS}.get(job.query)
        start = item[1][0] * step if step else first
        return KafkaSinkMessage(None, _encode({"auction": int(key), "window_start": start, "n": n, "total": total}))

    windower = {
        "tumbling": windowing.TumblingWindower(shared.WINDOW_MS * _MS, _EPOCH),
        "sliding": windowing.SlidingWindower(shared.WINDOW_MS * _MS, shared.SLIDE_MS * _MS, _EPOCH),
        "sessions": windowing.SessionWindower(shared.SESSION_GAP_MS * _MS),
        "q11": windowing.SessionWindower(shared.WINDOW_MS * _MS),
        "q12": windowing.TumblingWindower(shared.Q12_WINDOW_MS * _MS, _EPOCH),
    }[job.query]
    # Each key's records are in order, so its watermark needs neither a wait nor the wall clock, and this is fastest.
    clock = windowing.EventClock(lambda bid: _EPOCH + bid[0] * _MS, timedelta(0), lambda: _EPOCH, lambda time: None)
    windows = windowing.fold_window(
        "window",
        op.flat_map_batch("decode", messages, keyed),
        windowing.SystemClock() if job.query == "q12" else clock,
        windower,
        lambda: (0, 0, None),
        lambda state, bid: (state[0] + 1, state[1] + bid[1], state[2] or bid[0]),
        lambda one, other: (one[0] + other[0], one[1] + other[1], min(one[2], other[2])),
        ordered=False,
    )
    return op.map("encode", windows.down, message)


def _between_topics(flow, job):
    messages, function = op.input("read", flow, _kafka_source(job)), _per_record(job)

    def each(batch):
        return [
            KafkaSinkMessage(message.key, _encode(result))
            for message in batch
            if (result := function(_decode(message.value)))
        ]

    def scored(batch):
        results = shared.with_scores(job.model, [_decode(message.value) for message in batch]) if batch else []
        return [KafkaSinkMessage(message.key, _encode(result)) for message, result in zip(batch, results, strict=True)]

    if function or job.query == "onnx_batched":
        results = op.flat_map_batch("process", messages, each if function else scored)
    else:
        results = _windowed(messages, job)
    op.output("write", results, KafkaSink([job.broker], job.output))


def _between_folders(flow, job):
    key = str(job.worker)

    def process(lines):
        return [(key, _encode(shared.transform(_decode(line))).decode()) for line in lines]

    source = DirSource(Path(job.input), batch_size=_TUNED_BATCH, get_fs_id=lambda path: "shared")
    results = op.flat_map_batch("process", op.input("read", flow, source), process)
    op.output("write", results, DirSink(Path(job.output), shared.WORKERS, assign_file=int))


def main(job: Job) -> None:
    flow = Dataflow("benchmark")
    (_between_folders if job.query == "files" else _between_topics)(flow, job)
    if len(job.ports) > 1:
        cli_main(flow, process_id=job.worker, addresses=[f"127.0.0.1:{port}" for port in job.ports])
    else:
        cli_main(flow)


if __name__ == "__main__":
    main(Job.given())
