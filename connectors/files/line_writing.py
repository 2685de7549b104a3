"""Turns records into delimited bytes, a whole batch at once wherever that is safe."""

from __future__ import annotations

from typing import Any

import numpy as np

from voltray.core.batch import Batch
from voltray.core.context import Context
from voltray.core.formats.contract import Format
from voltray.core.formats.json import JsonFormat, encode_json_lines
from voltray.core.formats.plain import TextFormat, as_list, encoder_for


class LineEncoder:
    """An item of its output holds one record, or the lines of its own record and of each `None` that follows it."""

    def __init__(self, format: Format | str | None, delimiter: str, context: Context) -> None:
        self._format = format
        self._delimiter = delimiter.encode()
        self._encode = encoder_for(format, context)

    def __call__(self, batch: Batch) -> Batch:
        batch = batch.values()
        text = self._all_at_once(batch) if self._delimiter == b"\n" and len(batch) > 1 else None
        if text and np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")) == len(batch):
            return batch.with_data([text] + [None] * (len(batch) - 1))
        end = self._delimiter
        return batch.with_data([line if line.endswith(end) else line + end for line in as_list(self._encode(batch))])

    def _all_at_once(self, batch: Batch) -> bytes | None:
        if isinstance(self._format, JsonFormat) or (self._format is None and batch.columnar):
            return encode_json_lines(batch)
        if not batch.columnar and (self._format is None or isinstance(self._format, TextFormat)):
            try:
                return "\n".join([*batch.rows(), ""]).encode()
            except TypeError:
                if self._format is None and set(map(type, batch.rows())) == {dict}:
                    return encode_json_lines(batch)
        return b"\n".join([*as_list(self._encode(batch)), b""])


class Lines:
    """Writes what a `LineEncoder` made."""

    def header(self) -> bytes:
        return b""

    def text(self, items: list[bytes | None]) -> bytes:
        return b"".join(filter(None, items))


def divisible(items: list[Any]) -> list[Any]:
    """A `LineEncoder`'s output, with each record in an item of its own."""
    lines: list[Any] = []
    for item, following in zip(items, [*items[1:], b""], strict=True):
        if item is not None:
            lines += [item] if following is not None else [line + b"\n" for line in item.split(b"\n")[:-1]]
    return lines
