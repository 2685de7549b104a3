"""One member's use of a shelf. A change counts once the manifest that names its pages has been swapped in."""

from __future__ import annotations

import io
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import polars as pl

from voltray.core.errors import Rewind, Superseded, VoltrayError
from voltray.core.windows.stored_manifest import Manifest, Member, decode, encode
from voltray.core.windows.stored_members import Applicant
from voltray.core.windows.stores import Shelf

T = TypeVar("T")
_BEATS_PER_TIMEOUT = 5


class Overtaken(Exception):
    """Another member has merged or closed the pages that we were working on."""


def to_bytes(frame: pl.DataFrame) -> bytes:
    buffer = io.BytesIO()
    frame.rechunk().write_ipc_stream(buffer, compression="lz4", compat_level=pl.CompatLevel.oldest())
    return buffer.getvalue()


def from_bytes(data: bytes) -> pl.DataFrame:
    return pl.read_ipc_stream(data)


class Session:
    """It waits outages out, while `patient`. Read `manifest`, and change it only through `update`."""

    manifest: Manifest

    def __init__(self, shelf: Shelf, applicant: Applicant, where: str, cache_bytes: int) -> None:
        self.name = uuid.uuid4().hex[:12]
        self.patient = True
        self._shelf = shelf
        self._context = applicant.context
        self._where = where
        self._pages_put = 0
        self._cache: dict[str, tuple[pl.DataFrame, float]] = {}
        self._cache_room: float = cache_bytes
        self._written_at = self._context.clock.monotonic()
        self._join(applicant)

    @property
    def member(self) -> Member:
        return self.manifest.members[self.name]

    def _call(self, operation: Callable[[], T]) -> T:
        return self._context.retrying(operation) if self.patient else operation()

    def _join(self, applicant: Applicant) -> None:
        while True:
            self._version, self._data = self._call(self._shelf.load)
            found = decode(self._data, self._where) if self._version else None
            if found and self.name in found.members:
                self.manifest = found
                return
            if self._swap(applicant.admitted(found, self.name, self._where)):
                return

    def _swap(self, manifest: Manifest) -> bool:
        data = encode(manifest)
        if swapped := self._call(partial(self._shelf.swap, self._version, data)):
            self._version, self._data, self.manifest = self._version + 1, data, manifest
            self._written_at = self._context.clock.monotonic()
            self._context.count("store_writes")
        return swapped

    def reload(self) -> None:
        """Learn what other members have done."""
        version, data = self._call(self._shelf.load)
        if version < self._version:
            raise VoltrayError(
                f"{self._where} has lost state that it had confirmed, so its open windows are incomplete"
            )
        if data == self._data:
            return
        manifest = decode(data, self._where)
        if manifest.id != self.manifest.id:
            raise Superseded(f"a newer run of this job has started {self._where} afresh")
        if self.name not in manifest.members or (manifest.members[self.name].stopped and not self.member.stopped):
            raise Rewind(
                f"this job was taken out of {self._where}: it was silent for too long, or a job of the same name "
                "now reads its partitions"
            )
        self._version, self._data, self.manifest = version, data, manifest

    def update(self, change: Callable[[Manifest], None]) -> None:
        """Apply `change` exactly once. It is called again on a fresh manifest if another member got in first."""
        beat = self.member.beat + 1
        # After a lost reply the swap is repeated and fails; our own beat then tells whether the first one worked.
        while self.member.beat < beat:
            manifest = decode(self._data, self._where)
            change(manifest)
            quiet = self._context.clock.monotonic() - self._written_at
            if manifest == self.manifest and not 0 < self.member.timeout < quiet * _BEATS_PER_TIMEOUT:
                return
            manifest.members[self.name].beat = beat
            if not self._swap(manifest):
                self.reload()

    def put(self, frame: pl.DataFrame) -> str:
        self._pages_put += 1
        name, data = f"{self.name}-{self._pages_put}", to_bytes(frame)
        self._call(partial(self._shelf.put, name, data))
        self._context.count("store_bytes_written", len(data))
        self._cache[name] = frame, frame.estimated_size()
        self._cache_room -= self._cache[name][1]
        while self._cache_room < 0:
            self._forget(next(iter(self._cache)))
        return name

    def get(self, name: str) -> pl.DataFrame:
        if name in self._cache:
            return self._cache[name][0]
        if (data := self._call(partial(self._shelf.get, name))) is not None:
            return from_bytes(data)
        self.reload()
        if name in self._listed():
            raise VoltrayError(f"{self._where} is damaged: its page {name} is missing")
        raise Overtaken

    def _forget(self, name: str) -> None:
        if name in self._cache:
            self._cache_room += self._cache.pop(name)[1]

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            self._forget(name)
        if names:
            self._call(partial(self._shelf.delete, names))

    def _listed(self) -> set[str]:
        return {page.name for page in self.manifest.pages} | {page.name for page in self.manifest.outbox}

    def sweep(self) -> None:
        """Delete the pages that crashes have left behind. Those that another member may yet list are left to it."""
        names = self._call(self._shelf.names)
        self.reload()
        writing = {name for name, member in self.manifest.members.items() if name != self.name and not member.stopped}
        listed = self._listed()
        self.delete([name for name in names if name not in listed and name.partition("-")[0] not in writing])
