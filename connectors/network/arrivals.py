"""Chunks of messages that senders push to us, and that cannot be read a second time."""

from __future__ import annotations

import uuid
from dataclasses import dataclass
from typing import Any

import numpy as np

from voltray.core.batch import Batch, Rejection, Result
from voltray.core.chunk import Chunk, Rows, pick
from voltray.core.context import Context
from voltray.core.formats.contract import MessageSource
from voltray.core.records import Headers
from voltray.core.sources import Decoder


@dataclass
class Arrived(Chunk):
    header_lists: list[Headers | None] | None = None
    topics: list[str] | None = None
    refusal: str | None = None
    """Why the chunk's one message is bad, whatever its format."""

    def headers(self, rows: Rows) -> list[Headers | None] | None:
        return self.header_lists and pick(self.header_lists, rows)

    def topics_and_partitions(self, rows: Rows, count: int) -> tuple[list[Any], list[Any]]:
        return pick(self.topics, rows) if self.topics else [None] * count, [None] * count


class Arrivals:
    """Numbers the messages of one partition."""

    def __init__(self, kind: str, partition: str, position: int) -> None:
        self.partition = partition
        self.position = position
        # A reader that replaces a dead one gives the same positions to other messages, so ids must differ by reader.
        self._identity = f"{kind}-{uuid.uuid4().hex[:16]}"

    def chunk(self, values: list[bytes], **parts: Any) -> Arrived:
        self.position += len(values)
        return Arrived(self.partition, values, self.position, self._identity, **parts)

    def refused(self, reason: str, **parts: Any) -> Arrived:
        """A bad record with no content: a part of a message could be mistaken for the whole."""
        return self.chunk([b""], refusal=reason, **parts)


class PushSource(MessageSource):
    """A source whose reader makes its chunks with `Arrivals`."""

    def decoder(self, context: Context) -> Decoder:
        return _Refusing(super().decoder(context))


class _Refusing(Decoder):
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def decode(self, chunk: Chunk) -> Result:
        if isinstance(chunk, Arrived) and chunk.refusal:
            return Result(rejected=[(Batch(chunk.values, chunk, np.arange(1)), [Rejection(0, chunk.refusal)])])
        return self._decoder.decode(chunk)


def too_large(limit: int) -> str:
    return f"the message is larger than max_message_bytes, which is {limit:,}"
