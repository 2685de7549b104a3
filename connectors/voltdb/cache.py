"""A processor that looks records up in VoltDB, and remembers the answers."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Annotated, Any, Literal, Self

import numpy as np
import polars as pl
from pydantic import AliasChoices, Field, model_validator

from voltray.connectors.voltdb.requests import CallsProcedure, in_order, selectors
from voltray.connectors.voltdb.resource import Retry
from voltray.core.batch import Batch, Rejection, Result
from voltray.core.chunk import Indices
from voltray.core.columns import as_mapping, to_rows
from voltray.core.context import Context
from voltray.core.errors import ConfigError
from voltray.core.expressions import Selection
from voltray.core.isolate import each
from voltray.core.stages import Processor, Stage
from voltray.core.values import AnyCase, Duration, seconds

_AD_HOC = "@AdHoc"
_MOST_CHUNKS = 32


class VoltdbCacheProcessor(CallsProcedure, Processor):
    """Add to each record the row that a procedure or a query finds for it. Each actor keeps a cache of its own.

    The keys that a batch misses are fetched together. That a key has no row is not remembered.
    """

    repeatable = False

    sql: str | None = Field(default=None, description="In place of a procedure, a query with a ? for each parameter.")
    missing: Annotated[Literal["null", "drop", "error"], AnyCase] = Field(
        default="null", description="A record whose key has no row gets nulls, is dropped, or is a bad record."
    )
    maximum_size: int = Field(default=100_000, ge=0, description="The most keys to keep; the oldest go first.")
    expire_after_write: Duration = Field(default="10m", description="How long an answer is used.")
    key: Callable[[Any], Any] | None = Field(
        default=None,
        validation_alias=AliasChoices("key", "keyMapper"),
        description="Gives a record's key in the cache; by default that is its parameters.",
    )
    response_mapper: Callable[[list[dict[str, Any]]], Any] | None = Field(
        default=None, description="Makes what is cached from all the rows found. Without it, two rows are an error."
    )
    compute_function: Callable[[Any, Any], Any] | None = Field(
        default=None, description="Makes the output from the record and what is cached (None if missing)."
    )
    retry: Retry | None = Field(default=None, description="Replaces the resource's.")

    @model_validator(mode="after")
    def _one_question(self) -> Self:
        if bool(self.sql) == (self.procedure not in (None, _AD_HOC)):
            raise ValueError("give either a procedure or sql")
        return self

    def check(self, context: Context) -> None:
        super().check(context)
        if self.sql:
            with self.client(context) as client:
                if problem := client.call_many("@Explain", [[self.sql]], wait=False).refused.get(0):
                    raise ConfigError(f"{context.stage}: {problem}")

    def open(self, context: Context) -> Stage:
        database = self.database().model_copy(update={"retry": self.retry} if self.retry else {})
        return _LookUp(self.model_copy(update={"resource": database}), context)


class _Cache:
    """Entries are numbered as they are written, so the oldest, which expire and are evicted first, are a prefix."""

    def __init__(self) -> None:
        self.numbers: dict[Any, int] = {}
        self.values: dict[Any, Any] = {}
        self.frame = pl.DataFrame()
        """A row for each entry, from number `first`."""
        self.first = 0
        self._keys: deque[Any] = deque()
        self._expiries: deque[tuple[float, int]] = deque()

    def add(self, keys: list[Any], values: list[Any], rows: pl.DataFrame, expires: float) -> None:
        end = self.first + len(self._keys)
        self.numbers.update(zip(keys, range(end, end + len(keys)), strict=True))
        self.values.update(zip(keys, values, strict=True))
        self._keys += keys
        if keys:
            self._expiries.append((expires, end + len(keys)))
        self.frame = pl.concat([self.frame, rows], how="diagonal_relaxed") if len(self.frame) else rows
        if self.frame.width and self.frame.n_chunks() > _MOST_CHUNKS:
            self.frame = self.frame.rechunk()

    def trim(self, now: float, size: int) -> None:
        keep_from = self.first + max(0, len(self._keys) - size)
        while self._expiries and (self._expiries[0][0] <= now or self._expiries[0][1] <= keep_from):
            keep_from = max(keep_from, self._expiries.popleft()[1])
        for _ in range(keep_from - self.first):
            key = self._keys.popleft()
            del self.numbers[key], self.values[key]
        self.frame, self.first = self.frame[keep_from - self.first :], keep_from


class _LookUp(Stage):
    def __init__(self, options: VoltdbCacheProcessor, context: Context) -> None:
        self._options = options
        self._context = context
        self._client = options.client(context)
        self._cache = _Cache()
        listed = selectors(options.parameters) or ()
        self._selection = Selection({str(place): one for place, one in enumerate(listed)}) if listed else None
        self._names = [name for name in listed if isinstance(name, str)]
        self._names *= len(self._names) == len(listed)
        self._lone = len(listed) == 1
        """A lone parameter is its own key, with no tuple around it."""
        self._plain = not (options.key or options.response_mapper or options.compute_function)

    def apply(self, batch: Batch) -> Result:
        self._cache.trim(self._context.clock.monotonic(), self._options.maximum_size)
        if batch.columnar and self._selection and self._plain:
            return self._apply_to_frame(batch.with_data(batch.frame()), self._selection)
        return self._apply_to_rows(batch)

    def _apply_to_frame(self, batch: Batch, selection: Selection) -> Result:
        wanted = selection.frame(batch)
        distinct = wanted.unique()
        keys = self._listed(distinct)
        cache = self._cache
        failures = self._fetch(keys, keys, len(batch))
        numbers = distinct.with_columns(
            number=pl.Series(list(map(cache.numbers.get, keys)), dtype=pl.Int64) - cache.first
        )
        found = wanted.join(numbers, wanted.columns, "left", nulls_equal=True, maintain_order="left")["number"]
        output = batch.with_data(batch.frame().with_columns(cache.frame.select(pl.all().gather(found))))
        absent = np.flatnonzero(found.is_null().to_numpy())
        return self._settled(batch, output, absent, self._listed(wanted[absent]) if len(absent) else [], failures)

    def _apply_to_rows(self, batch: Batch) -> Result:
        options, values, records = self._options, self._cache.values, batch.rows()
        parameters = self._parameters(batch, records)
        keys = list(map(options.key, records)) if options.key else parameters
        failures = self._fetch(keys, parameters, len(batch))
        absent = [] if values.keys() >= set(keys) else [row for row, key in enumerate(keys) if key not in values]
        if options.compute_function is None:
            mappings = records if set(map(type, records)) == {dict} else map(as_mapping, records)
            nulls = dict.fromkeys(self._cache.frame.columns)
            pairs = zip(mappings, map(values.get, keys, repeat(nulls)), strict=True)
            output = batch.with_data([{**record, **cached} for record, cached in pairs])
        else:
            output = batch.with_data(list(zip(records, map(values.get, keys), strict=True)))
        result = self._settled(batch, output, np.array(absent, np.int64), [keys[row] for row in absent], failures)
        return _computed(options.compute_function, result) if options.compute_function else result

    def _listed(self, keys: pl.DataFrame) -> list[Any]:
        return keys.to_series().to_list() if self._lone else keys.rows()

    def _parameters(self, batch: Batch, records: list[Any]) -> list[Any]:
        if self._names and set(map(type, records)) == {dict}:
            try:
                return list(map(itemgetter(*self._names), records))
            except KeyError:
                pass
        if self._selection:
            return self._listed(self._selection.frame(batch))
        function = self._options.parameters
        return [tuple(in_order(value)) for value in (map(function, records) if callable(function) else records)]

    def _fetch(self, keys: list[Any], parameters: list[Any], records: int) -> dict[Any, BaseException | str]:
        """Cache the answers for the keys that have none. Returns why some cannot be had."""
        options, cache = self._options, self._cache
        unknown = set(keys).difference(cache.values)
        self._context.count("cache_misses", len(unknown))
        self._context.count("cache_hits", records - len(unknown))
        if not unknown:
            return {}
        questions = {key: given for key, given in zip(keys, parameters, strict=True) if key in unknown}
        asked, head = list(questions), [options.sql] if options.sql else []
        calls: Sequence[Any] = [[*head, *([given] if self._lone else given)] for given in questions.values()]
        asked_at = self._context.clock.monotonic()
        replies = self._client.call_many(options.procedure or _AD_HOC, calls)
        failures: dict[Any, BaseException | str] = {asked[row]: reason for row, reason in replies.rejections}
        table, owners = replies.table()
        counts = np.bincount(owners, minlength=len(asked))
        if options.response_mapper:
            rows, ends, found = to_rows(table), np.cumsum(counts), np.flatnonzero(counts).tolist()
            values, errors = each(options.response_mapper, [rows[ends[n] - counts[n] : ends[n]] for n in found])
            failures |= {asked[found[row]]: error for row, error in errors}
            answered, table = [asked[n] for n in found if asked[n] not in failures], pl.DataFrame()
        else:
            for n in np.flatnonzero(counts > 1).tolist():
                failures[asked[n]] = f"VoltDB has {counts[n]} rows for {asked[n]!r}; give a response_mapper to take all"
            table = table.filter(counts[owners] == 1) if table.width else cache.frame.clear()
            answered, values = [asked[n] for n in np.flatnonzero(counts == 1).tolist()], to_rows(table)
        cache.add(answered, values, table, asked_at + seconds(options.expire_after_write))
        return failures

    def _settled(
        self, batch: Batch, output: Batch, absent: Indices, keys: list[Any], failures: dict[Any, BaseException | str]
    ) -> Result:
        """Apply the rule for missing keys to the rows that are `absent`, whose keys these are."""
        missing = self._options.missing
        rejections = [
            Rejection(row, failures.get(key) or f"VoltDB has no row for {key!r}")
            for row, key in zip(absent.tolist(), keys, strict=True)
            if missing == "error" or key in failures
        ]
        result = Result()
        removed = absent.tolist() if missing == "drop" else [rejection.row for rejection in rejections]
        result.add(Result([output.without(removed)], [(batch, rejections)]))
        return result

    def close(self) -> None:
        self._client.close()


def _computed(function: Callable[[Any, Any], Any], looked_up: Result) -> Result:
    result = Result(rejected=looked_up.rejected)
    for batch in looked_up.batches:
        values, rejections = each(lambda pair: function(*pair), batch.rows())
        output = batch.without([rejection.row for rejection in rejections]).with_data(values)
        dropped = [row for row, value in enumerate(values) if value is None]
        result.add(Result([output.without(dropped)], [(batch, rejections)]))
    return result
