"""Cuts a stream of bytes into numbered lines, a block at a time."""

from __future__ import annotations

import codecs
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any

import numpy as np
import polars as pl

from voltray.core.chunk import Indices, pick
from voltray.core.formats.contract import Decode

PIECE_BYTES = 2 * 2**20
NOT_UTF8 = 'the text is not UTF-8; name its encoding, as in encoding="cp1252"'
_KEPT_OF_A_LONG_LINE = 1024


class Unreadable(Exception):
    """The input as a whole cannot be read. Whoever catches this knows its name."""


@dataclass(slots=True)
class Block:
    """Records in the order of the input. An empty block says that a live input has nothing for now."""

    values: Any = field(default_factory=list)
    """A list of undecoded lines, or a frame."""
    numbers: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    """The line or row on which each record begins, counting from 1."""
    problem: str | None = None
    """Why these records are bad."""
    decode: Decode | None = None
    """Set where the file itself says how its lines are to be read."""

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> Block:
        return replace(self, values=self.values[rows], numbers=self.numbers[rows])

    def starting_at(self, number: int) -> Block:
        return self[int(np.searchsorted(self.numbers, number)) :] if len(self) and self.numbers[0] < number else self

    def without_blanks(self, filler: bytes | None = None) -> Block:
        """Leave out the lines that hold only white space, or only the bytes of `filler`."""
        if all(map(bytes.strip, self.values, repeat(filler))):
            return self
        return self.where([bool(line.strip(filler)) for line in self.values])

    def where(self, wanted: list[bool] | pl.Series) -> Block:
        rows = np.flatnonzero(wanted)
        return replace(self, values=pick(self.values, rows), numbers=self.numbers[rows])


def as_utf8(pieces: Iterable[bytes], encoding: str | None) -> Iterator[bytes]:
    """The same text in UTF-8, with no byte-order mark. With no `encoding`, it is one of Unicode's."""
    decoder = None
    first = True
    try:
        for piece in pieces:
            if piece and first:
                name = codecs.lookup(encoding or json.detect_encoding(piece)).name
                decoder = None if name.startswith("utf-8") else codecs.getincrementaldecoder(name)()
            if decoder:
                piece = decoder.decode(piece).encode()
            if piece and first:
                piece, first = piece.removeprefix(codecs.BOM_UTF8), False
            yield piece
        if decoder:
            yield decoder.decode(b"", final=True).encode()
    except UnicodeError as error:
        raise Unreadable(f"{error}; name the right encoding with encoding=") from None


def too_long(longest: int) -> str:
    return f"the line is longer than max_line_size, {longest:,} bytes; only its start is kept"


def refused(line: bytes, number: int, problem: str) -> Block:
    return Block([line], np.array([number]), problem)


def split_lines(pieces: Iterable[bytes], longest: int) -> Iterator[Block]:
    """Lines end in LF, CRLF or CR. One longer than `longest` is refused as soon as that shows, and is never held."""
    number = 1
    unfinished = b""
    skipping = after_cr = False
    for piece in pieces:
        if not piece:
            yield Block()
            continue
        if after_cr:
            piece = piece.removeprefix(b"\n")
        after_cr = piece.endswith(b"\r")
        if b"\r" in piece:
            piece = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = piece.split(b"\n")
        size = len(unfinished) + len(piece)
        if skipping:
            del lines[0]
            if not lines:
                continue
            skipping = False
        lines[0] = unfinished + lines[0]
        unfinished = lines.pop()
        if len(unfinished) > longest:
            lines.append(unfinished)
            unfinished, skipping = b"", True
        block = Block(lines, np.arange(number, number + len(lines)))
        start = 0
        for row in [row for row, line in enumerate(lines) if len(line) > longest] if size > longest else ():
            if row > start:
                yield block[start:row]
            yield refused(lines[row][:_KEPT_OF_A_LONG_LINE], number + row, too_long(longest))
            start = row + 1
        number += len(lines)
        if start < len(lines):
            yield block[start:] if start else block
    if unfinished:
        yield Block([unfinished], np.array([number]))
