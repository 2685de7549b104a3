"""A source that reads files."""

from __future__ import annotations

import glob
import gzip
import io
import os
import zlib
from collections import deque
from collections.abc import Collection, Generator, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field, WithJsonSchema

from voltray.connectors.files.lines import PIECE_BYTES, Block, Unreadable
from voltray.connectors.files.parquet import ParquetFormat
from voltray.connectors.files.positions import HEAD_BYTES, Listing, Snapshot, StoredListing, digest
from voltray.connectors.files.reading import Cursor, LineSource
from voltray.connectors.files.values import FullPath, full_path
from voltray.core.chunk import Chunk
from voltray.core.context import Context
from voltray.core.errors import VoltrayError, suggestion
from voltray.core.options import REQUIRED
from voltray.core.sources import Assignment, Coordinator, Reader, Traits

_CHANGED = "it was replaced or cut short after the run began; run again to read the new one"


def _as_paths(value: Any) -> Any:
    paths = [value] if isinstance(value, str | os.PathLike) else value
    return [full_path(path) for path in paths] if isinstance(paths, Collection | Iterator) else paths


_Paths = Annotated[
    Sequence[str | Path] | str | Path,
    BeforeValidator(_as_paths),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}),
]


class FileSource(LineSource):
    """Read the files that exist when the run begins, each in order, and then end. Gzip is unpacked.

    With `positions`, delivery is at least once across runs: each file goes on after its last delivered record, and one
    that has been replaced is read from its start. Without it, every run reads everything.
    """

    path: _Paths = Field(
        default=REQUIRED,
        kw_only=False,
        validation_alias=AliasChoices("path", "paths"),
        description='A file, a folder or a pattern such as "logs/**/*.gz"; or a list of them.',
    )
    positions: FullPath | None = Field(default=None, description="A file in which to keep how far each file has come.")

    def traits(self) -> Traits:
        return Traits(durable=self.positions is not None, finite=True, arrival_time=False)

    def coordinate(self, context: Context, parallelism: int, exclusive: bool) -> Coordinator:
        assert isinstance(self.path, list)
        found = [file for pattern in self.path for file in _files(Path(pattern), self.positions)]
        files = list(dict.fromkeys(found))
        if not files:
            raise VoltrayError("the file source has no path to read")
        return StoredListing(files, Path(self.positions)) if self.positions else Listing(files)

    def open(self, assignment: Assignment, context: Context) -> Reader:
        return _FileReader(self, assignment, context)


def _files(pattern: Path, positions: Path | str | None) -> list[str]:
    """A name that exists stands for itself, whatever characters it has. Hidden files match only if asked for."""
    if pattern.is_file():
        return [str(pattern)]
    root = next(each for each in (pattern, *pattern.parents) if each.exists())
    if root == pattern and not root.is_dir():
        raise VoltrayError(f"{pattern} is not a regular file; to read from a pipe, use the stdin source")
    wanted = "*" if root == pattern else str(pattern.relative_to(root))
    matches = sorted(root / name for name in glob.glob(wanted, root_dir=root, recursive=True))
    if files := [str(path) for path in matches if path.is_file() and path != positions]:
        return files
    if root == pattern:
        raise VoltrayError(f"the folder {pattern} has no files")
    hint = suggestion(pattern.name, glob.glob("*", root_dir=root)) if root == pattern.parent else ""
    raise VoltrayError(f"no file matches {pattern}{hint}")


def _pieces(file: io.BufferedReader, size: int) -> Iterator[bytes]:
    if file.peek(2).startswith(b"\x1f\x8b"):
        with gzip.open(file) as unpacked:
            yield from iter(lambda: unpacked.read(PIECE_BYTES), b"")
        return
    while size:
        if not (piece := file.read(min(size, PIECE_BYTES))):
            raise Unreadable(_CHANGED)
        size -= len(piece)
        yield piece


class _FileReader(Reader):
    """Reads one file after another, so only one is open."""

    def __init__(self, source: FileSource, assignment: Assignment, context: Context) -> None:
        self._source = source
        self._context = context
        self._snapshots: dict[str, Snapshot] = assignment.detail
        self._waiting = deque(assignment.starts.items())
        self._ended: set[str] = set()
        self._bytes_ended = 0
        self._bytes = sum(snapshot.size for snapshot in self._snapshots.values())
        self._next_file()

    def _next_file(self) -> None:
        if self._waiting:
            path, start = self._waiting[0]
            self._blocks = self._read_blocks(path, start)
            self._cursor = Cursor(path, f"{path}@{self._snapshots[path].tag}", self._blocks, start)

    def _read_blocks(self, path: str, start: int) -> Generator[Block, None, None]:
        size, head, _ = self._snapshots[path]
        format = self._source.format
        try:
            if digest(path, min(size, HEAD_BYTES)) != head:
                raise Unreadable(_CHANGED)
            if isinstance(format, ParquetFormat):
                yield from format.blocks(path, self._source.schema, start)
            else:
                with open(path, "rb") as file:
                    for block in self._source.blocks(_pieces(file, size)):
                        self._context.progress(self._bytes_ended + min(file.tell(), size), self._bytes)
                        yield block
            self._bytes_ended += size
            self._context.progress(self._bytes_ended, self._bytes)
        except FileNotFoundError:
            raise Unreadable("it is gone, or is not on this machine; on a cluster, use a shared folder") from None
        except (OSError, EOFError, zlib.error) as error:
            raise Unreadable(getattr(error, "strerror", None) or str(error)) from None

    def read(self, limit: int, timeout: float) -> Sequence[Chunk]:
        if not self._waiting:
            return []
        # An empty chunk tells the runtime that it need not wait before it asks again.
        empty = Chunk(self._waiting[0][0], [], self._cursor.position)
        chunks = self._cursor.read(limit)
        if self._cursor.ended:
            self._ended.add(self._waiting.popleft()[0])
            self._next_file()
        return chunks or [empty]

    def ended(self) -> Collection[str]:
        return self._ended

    def close(self) -> None:
        self._blocks.close()
