"""Turns records into the lines of a bulk request."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import polars as pl

from voltray.connectors.network.picking import as_text, select_texts
from voltray.core.batch import Batch
from voltray.core.context import Context
from voltray.core.expressions import select_values
from voltray.core.formats.json import encode_json, encode_json_value
from voltray.core.records import Record

if TYPE_CHECKING:
    from voltray.connectors.elastic.sink import ElasticSink

_LONGEST_ID = 512
_LONGEST_INDEX = 255
# A name in angle brackets would be read as date arithmetic, and one with a leading dot can be the cluster's own.
_NOT_IN_INDEXES = re.compile(r'^[-_+.]|[\\/*?"<>|,#:\s\x00-\x1f]')


def checked_index(name: str) -> str:
    if not name or _NOT_IN_INDEXES.search(name) or name != name.lower() or len(name.encode()) > _LONGEST_INDEX:
        raise ValueError(
            f"{name[:80]!r} is no index name: one is in lower case, has at most {_LONGEST_INDEX} bytes, does not start "
            'with - _ + or a dot, and holds no space and none of \\ / * ? " < > | , # :'
        )
    return name


class Encoder:
    """Makes a frame of `target`, the index and id as JSON, and `document`, which is null for a deletion."""

    def __init__(self, sink: ElasticSink, context: Context) -> None:
        self._index = sink.index_name if isinstance(sink.index_name, str) else None
        self._indexes = None if self._index else select_texts(sink.index_name, "index")
        self._ids = None if sink.id is None else select_texts(sink.id, "id")
        self._deleting = None if sink.delete_when is None else select_values(sink.delete_when)
        self._deletes = sink.deletes()
        # Other pipelines, and other branches of this one, may write the same source record to the same index.
        self._prefix = f"{context.pipeline}:{context.stage}:"

    def __call__(self, batch: Batch) -> Batch:
        dead = np.zeros(0, bool) if batch.columnar else np.array([_is_tombstone(row) for row in batch.rows()])
        if not dead.any():
            return batch.with_data(self._living(batch))
        graves, living = np.flatnonzero(dead), np.flatnonzero(~dead)
        frames = [self._tombstones(batch.take(graves)), *([self._living(batch.take(living))] if len(living) else [])]
        return batch.with_data(pl.concat(frames)[np.argsort(np.concatenate([graves, living]))])

    def _living(self, batch: Batch) -> pl.DataFrame:
        ids = self._ids(batch) if self._ids else self._stable_ids(batch)
        frame = self._frame(self._indexes(batch) if self._indexes else None, ids, _documents(batch.values()))
        if self._deleting:
            doomed = pl.Series(self._deleting(batch), dtype=pl.Boolean, strict=True).fill_null(False)
            frame = frame.with_columns(pl.when(~doomed).then("document").alias("document"))
        return frame

    def _stable_ids(self, batch: Batch) -> list[str]:
        ids = list(map(self._prefix.__add__, batch.ids()))
        # Four bytes is the most that a character takes.
        if max(map(len, ids), default=0) * 4 <= _LONGEST_ID:
            return ids
        return [each if len(raw := each.encode()) <= _LONGEST_ID else hashlib.sha256(raw).hexdigest() for each in ids]

    def _tombstones(self, batch: Batch) -> pl.DataFrame:
        """A tombstone has only its key. That is the id, unless it has fields, from which the id is then picked."""
        if not self._deletes or not self._ids:
            raise ValueError("the record is a tombstone, which only a sink with id can apply, and not to a data stream")
        keys = [_fields_or_text(record.key) for record in batch.rows()]
        ids = [key if isinstance(key, str) else _pick(self._ids, key) for key in keys]
        if self._indexes and any(isinstance(key, str) for key in keys):
            raise ValueError("the index depends on the record, and this tombstone's key has no fields that tell it")
        indexes = [_pick(self._indexes, key) for key in keys] if self._indexes else None
        return self._frame(indexes, ids, pl.Series([None] * len(ids), dtype=pl.Binary))

    def _frame(self, indexes: list[str] | None, ids: list[str], documents: pl.Series) -> pl.DataFrame:
        """A fixed index is named in the request's path."""
        target = {"_id": pl.Series(ids, dtype=pl.String)}
        if (target["_id"].str.len_bytes() > _LONGEST_ID).any():
            raise ValueError(f"the id is longer than the {_LONGEST_ID} bytes that Elasticsearch allows")
        if indexes:
            for name in set(indexes):
                checked_index(name)
            target["_index"] = pl.Series(indexes, dtype=pl.String)
        encoded = pl.DataFrame(target).to_struct().struct.json_encode().cast(pl.Binary)
        return pl.DataFrame({"target": encoded, "document": documents})


def _is_tombstone(row: Any) -> bool:
    return type(row) is Record and row.value is None


def _fields_or_text(key: Any) -> Mapping[str, Any] | str:
    if isinstance(key, Mapping):
        return key
    text = as_text(key, "key")
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=dict[str, Any] | str)
    return text


def _pick(select: Callable[[Batch], list[str]], fields: Any) -> str:
    return select(Batch.of([fields]))[0]


def _documents(values: Batch) -> pl.Series:
    if values.columnar or set(map(type, values.rows())) == {dict}:
        return pl.Series(encode_json(values), dtype=pl.Binary)
    return pl.Series(list(map(_document, values.rows())), dtype=pl.Binary)


def _document(value: Any) -> bytes:
    """Text and bytes are taken to be JSON. Checked and put on one line, they cannot pass for further actions."""
    raw = value.encode() if isinstance(value, str) else value
    try:
        document = msgspec.json.format(raw, indent=-1) if isinstance(raw, bytes) else encode_json_value(raw)
    except msgspec.DecodeError:
        document = b""
    if not document.startswith(b"{"):
        raise ValueError(
            f"a document must have fields, or be the text of a JSON object; this {type(value).__name__} is not"
        )
    return document
