"""Window state in RocksDB, on the disk of one machine."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import rocksdict
from pydantic import AfterValidator, Field

from voltray.core.context import Context
from voltray.core.errors import Outage, VoltrayError
from voltray.core.options import REQUIRED
from voltray.core.windows.stored import ShelfStore
from voltray.core.windows.stores import Shelf

_MANIFEST = b"manifest"
_PAGE = b"page/"
_VERSION_BYTES = 8
_WRITE_BUFFER_BYTES = 32 * 2**20


def _absolute(path: Path | str) -> Path:
    if not path:
        raise ValueError("give a folder")
    return Path(path).expanduser().absolute()


class RocksdbStore(ShelfStore):
    """Keep open windows on this machine's disk. Records are acknowledged once they are synced to it."""

    local = True

    path: Annotated[Path | str, AfterValidator(_absolute)] = Field(
        default=REQUIRED, kw_only=False, description="A folder, which is made if need be. Give each job its own."
    )

    def _folder(self, stage: str) -> Path:
        return Path(self.path, quote(stage, safe="").replace(".", "%2E"))

    def where(self, context: Context) -> str:
        return f"the RocksDB store in {self._folder(context.stage)}"

    def check(self, context: Context) -> None:
        try:
            self._folder(context.stage).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise VoltrayError(f"cannot make {self.where(context)}: {error.strerror}") from None

    def open(self, context: Context) -> Shelf:
        return RocksdbShelf(self._folder(context.stage), self.where(context))


def _options() -> rocksdict.Options:
    options = rocksdict.Options(raw_mode=True)
    options.create_if_missing(True)
    options.set_write_buffer_size(_WRITE_BUFFER_BYTES)
    options.set_keep_log_file_num(2)
    # Pages are large and compressed already. In blob files, RocksDB's own compaction need not copy them.
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_enable_blob_files(True)
    options.set_min_blob_size(4096)
    options.set_enable_blob_gc(True)
    return options


class RocksdbShelf(Shelf):
    """RocksDB's lock keeps every other writer out, so the manifest's version cannot change under us."""

    def __init__(self, folder: Path, where: str) -> None:
        self._where = where
        try:
            self._database: Any = rocksdict.Rdict(str(folder), _options())
        except Exception as error:
            if f"{folder / 'LOCK'}: " in str(error) and "Permission denied" not in str(error):
                raise Outage(f"{where} is in use by another job, or by an actor that is still ending") from None
            raise VoltrayError(f"cannot open {where}: {error}") from None

    def _write(self, batch: rocksdict.WriteBatch, sync: bool = False) -> None:
        options = rocksdict.WriteOptions()
        options.sync = sync
        try:
            self._database.write(batch, options)
        except Exception as error:
            raise VoltrayError(f"cannot write to {self._where}: {error}") from None

    def _put(self, key: bytes, value: bytes, sync: bool) -> None:
        batch = rocksdict.WriteBatch(raw_mode=True)
        batch.put(key, value)
        self._write(batch, sync)

    def _get(self, key: bytes) -> bytes | None:
        try:
            value: bytes | None = self._database.get(key)
        except Exception as error:
            raise VoltrayError(f"cannot read {self._where}: {error}") from None
        return value

    def load(self) -> tuple[int, bytes]:
        value = self._get(_MANIFEST) or b""
        return int.from_bytes(value[:_VERSION_BYTES]), value[_VERSION_BYTES:]

    def swap(self, version: int, manifest: bytes) -> bool:
        if self.load()[0] != version:
            return False
        # Syncing the log also syncs the pages that were written to it before.
        self._put(_MANIFEST, (version + 1).to_bytes(_VERSION_BYTES) + manifest, sync=True)
        return True

    def put(self, name: str, page: bytes) -> None:
        self._put(_PAGE + name.encode(), page, sync=False)

    def get(self, name: str) -> bytes | None:
        return self._get(_PAGE + name.encode())

    def delete(self, names: Sequence[str]) -> None:
        batch = rocksdict.WriteBatch(raw_mode=True)
        for name in names:
            batch.delete(_PAGE + name.encode())
        self._write(batch)

    def names(self) -> Sequence[str]:
        return [key.removeprefix(_PAGE).decode() for key in self._database.keys(from_key=_PAGE)]

    def close(self) -> None:
        self._database.close()
