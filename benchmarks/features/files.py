"""The file connectors and every format, each beside the plain use of its library.

Pipelines run the whole engine in this process, without Ray, and both sides get one thread. Times are CPU time, and
each ratio is the median of interleaved pairs. The comparison with other engines is the suite's `files` workload.
"""

from __future__ import annotations

import os

os.environ["POLARS_MAX_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import gc
import gzip
import random
import shutil
import statistics
import sys
import tempfile
import time
from functools import partial
from io import BytesIO
from pathlib import Path
from unittest.mock import patch

import fastavro
import jsonschema_rs
import msgspec
import polars as pl
import pyarrow.csv
import pyarrow.parquet as pq
from fastavro.validation import validate_many
from google.protobuf import message_factory

from voltray import Pipeline, col, sinks, sources
from voltray.connectors.schema_registry import protobuf
from voltray.core import registry
from voltray.core.batch import Batch
from voltray.core.context import Context
from voltray.testing import run

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from formats.registry_server import RegistryServer

SCHEMA = {"auction": pl.Int64, "bidder": pl.Int64, "price": pl.Int64, "channel": pl.String, "ts": pl.Int64}
DOUBLED = col("price") * 2
SIZES = {"small": (8, 500_000), "large": (5_000, 8_000)}
"""The length of each record's text, and how many records there are."""
BLOCK_BYTES = 2 * 2**20
PAIRS = 5


def make_bids(length, count):
    chance = random.Random(1)
    texts = pl.Series(["".join(chance.choices("abcdefgh ", k=length)) for _ in range(min(count, 500))])
    n = pl.int_range(count, eager=True)
    columns = [n * 7919 % 1000, n * 104_729 % 100_000, n * 31 % 10_000, texts.gather(n % len(texts)), n + 17 * 10**11]
    return pl.DataFrame(dict(zip(SCHEMA, columns, strict=True)))


def double(bid):
    bid["price"] *= 2
    return bid


def plain_lines(open_input, convert):
    def copy(output):
        with open_input() as lines, (output / "out").open("wb") as file:
            while block := lines.readlines(BLOCK_BYTES):
                file.write(convert(block))
                file.flush()
                os.fsync(file.fileno())

    return copy


def upper_text(block):
    return "".join(map(str.upper, block)).encode()


def doubled_dicts(block):
    return msgspec.json.Encoder().encode_lines(list(map(double, map(msgspec.json.decode, block))))


def doubled_frame(block):
    return pl.read_ndjson(b"".join(block), schema=SCHEMA).with_columns(DOUBLED).write_ndjson().encode()


def plain_csv(path):
    def copy(output):
        with (output / "out").open("wb") as file:
            options = pyarrow.csv.ReadOptions(use_threads=False, block_size=BLOCK_BYTES)
            for batch in pyarrow.csv.open_csv(path, options):
                pl.DataFrame(batch).with_columns(DOUBLED).write_csv(file, include_header=not file.tell())
                os.fsync(file.fileno())

    return copy


def plain_parquet(path):
    def copy(output):
        batches = pq.ParquetFile(path).iter_batches(20_000, use_threads=False)
        with (output / "out").open("wb") as file:
            with pq.ParquetWriter(file, pl.DataFrame(schema=SCHEMA).to_arrow().schema) as writer:
                for batch in batches:
                    writer.write_table(pl.DataFrame(batch).with_columns(DOUBLED).to_arrow())
            file.flush()
            os.fsync(file.fileno())

    return copy


def ours(source, stage, sink):
    def copy(output):
        stream = Pipeline("copy").consume_from_source(source)
        stream = stream.process_with(stage) if callable(stage) else stream.with_columns(stage)
        run(stream.terminate_with_sink(sink(output)), parallelism=1)

    return copy


def through_stdin(path, copy):
    def redirected(output):
        with path.open() as file, patch.object(sys, "stdin", file):
            copy(output)

    return redirected


def file_cases(bids, folder):
    """Each has a name, our copy, the plain one, how to read their output, and what that must give."""
    lines, packed, table, columns = (folder / name for name in ("in.jsonl", "in.gz", "in.csv", "in.parquet"))
    bids.write_ndjson(lines)
    bids.write_csv(table)
    bids.write_parquet(columns, compression="snappy")
    packed.write_bytes(gzip.compress(lines.read_bytes(), 1))
    upper, doubled = lines.read_bytes().upper(), bids.with_columns(DOUBLED)

    def text(path):
        return path.read_bytes() == upper

    def frame(read):
        return lambda path: read(path).equals(doubled)

    def into(format):
        return lambda output: sinks.file(output, format=format, roll_size="1TB")

    plain_text = plain_lines(lines.open, upper_text)
    yield "lines", ours(sources.file(lines), str.upper, into("lines")), plain_text, text
    yield (
        "lines from gzip",
        ours(sources.file(packed), str.upper, into("lines")),
        plain_lines(partial(gzip.open, packed, "rt"), upper_text),
        text,
    )
    to_one = ours(sources.stdin(), str.upper, lambda output: sinks.single_file(output / "out"))
    yield "lines, stdin to single file", through_stdin(lines, to_one), plain_text, text
    yield (
        "JSON Lines as dicts (msgspec)",
        ours(sources.file(lines, format="json"), double, into("json")),
        plain_lines(lambda: lines.open("rb"), doubled_dicts),
        frame(pl.read_ndjson),
    )
    yield (
        "JSON Lines as columns (Polars)",
        ours(sources.file(lines, format="json", schema=SCHEMA), DOUBLED, into("json")),
        plain_lines(lambda: lines.open("rb"), doubled_frame),
        frame(pl.read_ndjson),
    )
    from_table, from_columns = sources.file(table, format="csv"), sources.file(columns, format="parquet")
    yield "CSV (Arrow, Polars)", ours(from_table, DOUBLED, into("csv")), plain_csv(table), frame(pl.read_csv)
    yield (
        "Parquet (Arrow)",
        ours(from_columns, DOUBLED, into("parquet")),
        plain_parquet(columns),
        frame(pl.read_parquet),
    )


def plain_codecs():
    """For each format, its schema and a plain round trip, which validates wherever ours does."""
    texts = {name: dtype == pl.String for name, dtype in SCHEMA.items()}
    fields = [{"name": name, "type": "string" if text else "long"} for name, text in texts.items()]
    record = {"type": "record", "name": "Bid", "fields": fields}
    parsed = fastavro.parse_schema(record)

    def avro(rows):
        validate_many(rows, parsed)
        streams = [BytesIO() for _ in rows]
        for stream, row in zip(streams, rows, strict=True):
            fastavro.schemaless_writer(stream, parsed, row)
        return [fastavro.schemaless_reader(BytesIO(stream.getvalue()), parsed) for stream in streams]

    yield "avro", "Avro (fastavro)", record, avro

    lines = [f"{'string' if text else 'sint64'} {name} = {n};" for n, (name, text) in enumerate(texts.items(), 1)]
    proto = f'syntax = "proto3"; message Bid {{ {" ".join(lines)} }}'
    bid = message_factory.GetMessageClass(protobuf._compiled(proto, ()).message_types_by_name["Bid"])

    def messages(rows):
        decoded = map(bid.FromString, [bid(**row).SerializeToString() for row in rows])
        return [{name: getattr(each, name) for name in SCHEMA} for each in decoded]

    yield "protobuf", "Protobuf (protobuf)", proto, messages

    properties = {name: {"type": "string" if text else "integer"} for name, text in texts.items()}
    shape = {"type": "object", "properties": properties}
    is_valid = jsonschema_rs.validator_for(shape).is_valid

    def checked_json(rows):
        return list(filter(is_valid, map(msgspec.json.decode, map(msgspec.json.encode, filter(is_valid, rows)))))

    yield "json_schema", "JSON Schema (msgspec, jsonschema-rs)", shape, checked_json


def timed(function, *arguments):
    gc.collect()
    began = time.process_time()
    result = function(*arguments)
    return time.process_time() - began, result


def report(name, size, count, pairs):
    speeds = " | ".join(f"{count / statistics.median(side) / 1000:,.0f}" for side in zip(*pairs, strict=True))
    print(f"| {name} | {size} | {speeds} | {statistics.median(plain / own for own, plain in pairs):.2f} |", flush=True)


def time_copy(copy, is_right, output):
    output.mkdir()
    seconds, _ = timed(copy, output)
    (written,) = output.iterdir()
    assert is_right(written), "the output is wrong"
    shutil.rmtree(output)
    return seconds


def time_codec(round_trip, rows):
    seconds, back = timed(round_trip, rows)
    assert back == rows, "the output is wrong"
    return seconds


def our_codec(format):
    encode, decode = format.encoder(Context()), format.decoder(None, Context())
    return lambda rows: decode(encode(Batch.of(rows)))[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of records")
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    options = parser.parse_args()
    gc.set_threshold(100_000)  # As in an actor, and for both sides.
    print("| Case | Records | voltray, thousands a second | Plain | Ratio |\n|---|---|---|---|---|")
    inputs = {size: make_bids(length, max(10, int(count * options.scale))) for size, (length, count) in SIZES.items()}
    for size, bids in inputs.items():
        with tempfile.TemporaryDirectory() as folder:
            for name, *copies, is_right in file_cases(bids, Path(folder)):
                if options.only in name:
                    output = Path(folder) / "output"
                    pairs = [[time_copy(copy, is_right, output) for copy in copies] for _ in range(PAIRS)]
                    report(name, size, len(bids), pairs)
    if codecs := [codec for codec in plain_codecs() if options.only in codec[1]]:
        with RegistryServer() as server:
            for kind, name, definition, plain in codecs:
                format = registry.load("format", kind)(server.url, subject=kind, definition=definition).validated()
                sides = our_codec(format), plain
                for size, bids in inputs.items():
                    rows = bids.head(len(bids) // 20 if size == "small" else len(bids)).to_dicts()
                    sides[0](rows[:1])
                    pairs = [[time_codec(side, rows) for side in sides] for _ in range(PAIRS)]
                    report(f"{name}, written and read", size, len(rows), pairs)


if __name__ == "__main__":
    main()
