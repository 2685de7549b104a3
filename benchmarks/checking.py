"""Compares what an engine wrote with the batch result."""

from __future__ import annotations

import polars as pl
from polars import col

from benchmarks.engines.job import GRACE_MS
from benchmarks.processes import RunFailed
from benchmarks.workloads import Workload


class Expectation:
    def __init__(self, workload: Workload, frame: pl.DataFrame) -> None:
        self._workload = workload
        self._rows = workload.expected(frame)
        self._schema = self._rows.drop("lane", "at").schema
        self._weight = col("n") if "n" in self._schema else pl.lit(1, pl.Int64)
        self.records_per_weight = len(frame) / self._rows.with_columns(weight=self._weight)["weight"].sum()
        """A result accounts for its count `n`, or else for an equal share of the input."""
        self._closable_at = frame["ts"].max() - (GRACE_MS + 1000 if workload.keys and not workload.by_arrival else 0)
        self._rows = self._rows.with_columns(hash=self._hash(), weight=self._weight)
        # Equal rows are told apart by a number. They are few, and numbering the others would be slow.
        equal = self._rows.with_row_index().filter(col("hash").is_duplicated())
        copies = equal.select(pl.int_range(pl.len()).over("hash")).to_series()
        self._rows = self._rows.with_columns(
            copy=pl.zeros(len(self._rows), pl.Int64, eager=True).scatter(equal["index"], copies)
        )
        self.closable = self._rows.select((col("at") <= self._closable_at).sum()).item()
        """How many results an engine must have written once it has read everything."""

    def _hash(self) -> pl.Expr:
        comparable = [
            (col(name) * 1000).round().cast(pl.Int64) if kind.is_float() else col(name)
            for name, kind in self._schema.items()
        ]
        return pl.struct(comparable).hash()

    def parse(self, lines: bytes) -> pl.DataFrame:
        """Adds `diff`, which is -1 where Pathway takes a result back, and each row's `weight`."""
        schema = {**self._schema, "diff": pl.Int64}
        dated = "window_start" in schema and b'"window_start":"' in lines[:500].replace(b" ", b"")
        schema |= {"window_start": pl.String} if dated else {}
        frame = pl.read_ndjson(lines, schema=schema) if lines else pl.DataFrame(schema=schema)
        if dated:
            start = col("window_start").str.strip_suffix("Z").str.strip_suffix("+00:00").str.replace(" ", "T")
            frame = frame.with_columns(start.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f").dt.epoch("ms"))
        return frame.with_columns(col("diff").fill_null(1)).with_columns(weight=self._weight * col("diff"))

    def check(self, output: pl.DataFrame, complete: bool, provisional: bool) -> int:
        """Returns how many results were found right, and raises `RunFailed` for a wrong, repeated or missing one.

        Args:
            complete: the engine read all of the input. Otherwise the end of its output may have gaps.
            provisional: its latest windows may hold only part of their records.
        """
        if self._workload.by_arrival:
            output = output.group_by(self._workload.keys).agg(n=col("weight").sum())
            output = output.with_columns(diff=1, weight="n")
        output = output.with_columns(hash=self._hash())
        written = output.group_by("hash").agg(times=col("diff").sum()).filter(col("times") != 0)
        found = self._rows.select("hash", "copy", "lane", "at").join(written, on="hash")
        found = found.filter(col("copy") < col("times"))
        if len(found) != written["times"].abs().sum():
            surplus = written.join(found.group_by("hash").len(), on="hash", how="left")
            surplus = surplus.filter(col("times") != col("len").fill_null(0))
            self._judge_surplus(output.join(surplus, on="hash").unique("hash"), provisional)
        if complete:
            is_due = col("at") <= self._closable_at
        else:
            # Rows were in flight at the end, so only the earlier part of each lane must be whole.
            limits = found.group_by("lane").agg(col("at").quantile(0.5 if provisional else 0.8, "lower"))
            is_due = col("at") < col("lane").replace_strict(limits["lane"], limits["at"], default=0)
        due, arrived = (rows.select(is_due.sum()).item() for rows in (self._rows, found))
        if arrived < due:
            missing = self._rows.filter(is_due).join(found, on=["hash", "copy"], how="anti").sort("at")
            examples = _show(missing.select(*self._schema))
            raise RunFailed(f"{due - arrived:,} of {due:,} results are missing, such as {examples}")
        if not len(found):
            raise RunFailed("no result could be checked")
        return len(found)

    def _judge_surplus(self, surplus: pl.DataFrame, provisional: bool) -> None:
        if provisional and self._workload.keys:
            final = surplus.join(self._rows, on=self._workload.keys, how="left", suffix="_final")
            too_many = col("weight_final").is_null() | (col("weight") > col("weight_final"))
            surplus = final.filter(too_many | (col("times") > 1))
        if len(surplus):
            examples = surplus.select(*self._schema, "times")
            raise RunFailed(f"{len(surplus):,} results are wrong or repeated, such as {_show(examples)}")


def _show(rows: pl.DataFrame) -> str:
    return str(rows.head(3).to_dicts())[:800]
