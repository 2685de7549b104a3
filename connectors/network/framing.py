"""Finds the messages in a stream of bytes, in bounded memory."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod

PREFIX_BYTES = 4
LONG_LINE = 256

Frames = list[list[bytes] | None]
"""Runs of whole messages, in order, with `None` in the place of each message that is too large."""


class Splitter(ABC):
    def __init__(self, largest: int) -> None:
        self._largest = largest
        self._buffer = bytearray()

    @abstractmethod
    def feed(self, data: bytes) -> Frames: ...

    @abstractmethod
    def finish(self) -> Frames:
        """The sender has ended the stream in good order. Afterwards `held` tells whether a message was cut short."""

    def held(self) -> int:
        """How many bytes of an unfinished message are waiting."""
        return len(self._buffer)


class Lines(Splitter):
    """Lines end in LF or CRLF, and the last one may lack its ending."""

    _skipping = False

    def feed(self, data: bytes) -> Frames:
        frames: Frames = []
        if self._skipping:
            _, newline, data = data.partition(b"\n")
            self._skipping = not newline
        if end := data.rfind(b"\n") + 1:
            frames = self._split(b"".join([self._buffer, memoryview(data)[:end]]))
            self._buffer.clear()
        self._buffer += data[end:]
        if len(self._buffer) > self._largest + len(b"\r"):
            self._buffer.clear()
            self._skipping = True
            frames.append(None)
        return frames

    def _split(self, text: bytes) -> Frames:
        text = text.replace(b"\r\n", b"\n") if b"\r" in text else text
        if text.index(b"\n") < LONG_LINE:
            lines = text.split(b"\n")
            lines.pop()
        else:
            # `split` looks at one byte at a time, which makes it several times slower than this on long lines.
            lines = [line[:-1] for line in io.BytesIO(text)]
        if len(text) <= self._largest or max(map(len, lines)) <= self._largest:
            return [lines]
        frames: Frames = []
        for line in lines:
            _append(frames, line if len(line) <= self._largest else None)
        return frames

    def finish(self) -> Frames:
        return self.feed(b"\n") if self._buffer else []


class LengthPrefixed(Splitter):
    """Each message follows its length, as four bytes with the highest first."""

    _to_skip = 0

    def feed(self, data: bytes) -> Frames:
        frames: Frames = []
        buffer = self._buffer
        buffer += data
        start = self._to_skip
        while start + PREFIX_BYTES <= len(buffer):
            size = int.from_bytes(buffer[start : start + PREFIX_BYTES])
            end = start + PREFIX_BYTES + size
            if size <= self._largest and end > len(buffer):
                break
            _append(frames, bytes(buffer[end - size : end]) if size <= self._largest else None)
            start = end
        self._to_skip = max(0, start - len(buffer))
        del buffer[:start]
        return frames

    def finish(self) -> Frames:
        return []


def _append(frames: Frames, message: bytes | None) -> None:
    if message is not None and frames and (run := frames[-1]) is not None:
        run.append(message)
    else:
        frames.append(None if message is None else [message])


SPLITTERS: dict[str, type[Splitter]] = {"lines": Lines, "length_prefix": LengthPrefixed}
