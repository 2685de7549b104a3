"""Which files a run reads, and the file in which their positions are kept."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import msgspec

from voltray.connectors.files.disk import make_folder, replace_file
from voltray.connectors.files.lines import PIECE_BYTES
from voltray.connectors.files.reading import FIRST_LINE
from voltray.core.context import log
from voltray.core.errors import Outage, VoltrayError
from voltray.core.sources import Bookmark, Coordinator

FORMAT_VERSION = 1
HEAD_BYTES = 64 * 2**10
_TAG_LENGTH = 12


class Snapshot(NamedTuple):
    """A file as it was when the run began. What is added later is left for the next run."""

    size: int
    head: str
    """The digest of its first bytes, by which a reader knows that it has the same file."""
    tag: str
    """Tells, in stable ids, this file from others that have had its name."""


def digest(path: str, size: int) -> str:
    """The SHA-256 of a file's first `size` bytes."""
    state = hashlib.sha256()
    with open(path, "rb") as file:
        while piece := file.read(min(size, PIECE_BYTES)):
            state.update(piece)
            size -= len(piece)
    return state.hexdigest()


def _snapshot(path: str) -> Snapshot:
    status = os.stat(path)
    head = digest(path, min(status.st_size, HEAD_BYTES))
    tag = hashlib.sha256(f"{head} {status.st_size} {status.st_mtime_ns}".encode()).hexdigest()
    return Snapshot(status.st_size, head, tag[:_TAG_LENGTH])


def unreadable(path: str | Path, error: OSError) -> VoltrayError:
    return VoltrayError(f"cannot read {error.filename or path}: {error.strerror or error}")


class Listing(Coordinator):
    """Each file is a partition. This one stores nothing."""

    def __init__(self, paths: Sequence[str]) -> None:
        super().__init__(paths)
        try:
            self._snapshots = {path: _snapshot(path) for path in paths}
        except OSError as error:
            raise unreadable(paths[0], error) from None

    def load(self, partitions: Sequence[str]) -> Mapping[str, Bookmark]:
        return dict.fromkeys(partitions, Bookmark(FIRST_LINE))

    def for_reader(self, partitions: Sequence[str]) -> dict[str, Snapshot]:
        return {path: self._snapshots[path] for path in partitions}


class _Entry(msgspec.Struct):
    position: int
    metadata: str
    size: int
    sha256: str
    tag: str


class _Versioned(msgspec.Struct):
    voltray_positions: int


class _Stored(_Versioned):
    """docs/files.md describes the format."""

    files: dict[str, _Entry]


class StoredListing(Listing):
    """A file goes on from its position only if every byte that it had then is unchanged."""

    def __init__(self, paths: Sequence[str], place: Path) -> None:
        super().__init__(paths)
        self._place = place
        self._lock = filelock.FileLock(place.with_name(f".{place.name}.lock"), thread_local=False)
        try:
            make_folder(place.parent)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise VoltrayError(f"another running pipeline keeps its positions in {place}") from None
        except OSError as error:
            raise VoltrayError(f"cannot keep positions in {place}: {error.strerror}") from None
        try:
            self._entries = self._read()
            for path in paths:
                self._entries[path] = entry = self._carried_over(path)
                self._snapshots[path] = self._snapshots[path]._replace(tag=entry.tag)
            # Stored now, so that a replay has the same ids even if nothing gets committed and the files grow.
            self.commit({})
        except BaseException as error:
            self.close()
            raise unreadable(place, error) if isinstance(error, OSError) else error from None

    def _read(self) -> dict[str, _Entry]:
        if not self._place.exists() or not (text := self._place.read_bytes()):
            return {}
        try:
            if (version := msgspec.json.decode(text, type=_Versioned).voltray_positions) > FORMAT_VERSION:
                raise VoltrayError(f"{self._place} was written by a newer voltray, in format {version}; upgrade")
            return msgspec.json.decode(text, type=_Stored).files
        except ValueError as error:
            raise VoltrayError(f"{self._place} is not a file of positions: {error}") from None

    def _carried_over(self, path: str) -> _Entry:
        size, old = self._snapshots[path].size, self._entries.get(path)
        whole = digest(path, size)
        if old and old.sha256 == whole:
            return old
        if old and old.size < size and old.sha256 == digest(path, old.size):
            position = max(FIRST_LINE, old.position - _cut_in_mid_line(path, old.size))
            return _Entry(position, old.metadata, size, whole, old.tag)
        if old:
            log.warning("%s has been replaced, so it is read from its start", path)
        return _Entry(FIRST_LINE, "", size, whole, whole[:_TAG_LENGTH])

    def load(self, partitions: Sequence[str]) -> Mapping[str, Bookmark]:
        return {path: Bookmark(self._entries[path].position, self._entries[path].metadata) for path in partitions}

    def commit(self, bookmarks: Mapping[str, Bookmark]) -> None:
        for path, bookmark in bookmarks.items():
            self._entries[path].position, self._entries[path].metadata = bookmark
        text = msgspec.json.format(msgspec.json.encode(_Stored(FORMAT_VERSION, self._entries)))
        try:
            replace_file(self._place, lambda draft: draft.write_bytes(text + b"\n"))
        except OSError as error:
            raise Outage(f"cannot store positions in {self._place}: {error.strerror}") from None

    def close(self) -> None:
        self._lock.release()


def _cut_in_mid_line(path: str, size: int) -> bool:
    """Whether the file's last line was still being written when it had `size` bytes, and so must be read again."""
    with open(path, "rb") as file:
        if not size or file.read(2) == b"\x1f\x8b":
            return False
        file.seek(size - 1)
        return not set(file.read(2)) & set(b"\r\n")
