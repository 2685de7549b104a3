"""The files that sinks write. What has been appended and synced outlasts any crash."""

from __future__ import annotations

import fcntl
import gzip
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import polars as pl
import pyarrow as pa

from voltray.connectors.files.disk import replace_file, sync
from voltray.core.errors import VoltrayError

SPOOL_SUFFIX = ".spool-1"
"""The number is the version of the format: Arrow IPC streams, one after another."""
_ROW_GROUP_BYTES = 32 * 2**20
Encoded = pl.DataFrame | list[Any]
"""What a sink's encoder made: a frame for CSV and Parquet, and a list for lines."""


class Misfit(Exception):
    """These rows cannot join the ones that the file has."""


class Output(ABC):
    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b", buffering=0)
        sync(path.parent)
        self.size = self._synced = os.fstat(self._file.fileno()).st_size

    @abstractmethod
    def append(self, records: Encoded, room: int | None) -> bool:
        """Add the rows, unless they would take more than `room` bytes. May raise `Misfit`."""

    def _append(self, data: bytes | pa.Buffer, room: int | None) -> bool:
        rest = memoryview(data)
        if room is not None and len(rest) > room:
            return False
        while rest:
            written = self._file.write(rest)
            self.size += written
            rest = rest[written:]
        return True

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced = self.size

    def abandon(self) -> None:
        """After a failed write, leave no half of it."""
        with self._file, suppress(OSError):
            self._file.truncate(self._synced)

    def finish(self) -> None:
        self.sync()
        self._file.close()


class Text(Protocol):
    """Says how rows become the bytes of a text file."""

    def header(self) -> bytes: ...

    def text(self, records: Any, /) -> bytes: ...


class TextOutput(Output):
    def __init__(self, path: Path, text: Text, gzipped: bool, delimiter: bytes) -> None:
        super().__init__(path)
        self._text = text
        self._gzipped = gzipped
        # The last line of an older file may lack its end, and the first new record must not run into it.
        ending = os.pread(self._file.fileno(), len(delimiter), max(0, self.size - len(delimiter)))
        self._gap = delimiter if self.size and not gzipped and ending != delimiter else b""

    def append(self, records: Encoded, room: int | None) -> bool:
        data = self._text.text(records)
        if before := self._gap if self.size else self._text.header():
            data = before + data
        # Each write is a gzip member of its own, so the file is whole after every one.
        if appended := self._append(gzip.compress(data, 1) if self._gzipped else data, room):
            self._gap = b""
        return appended


def spool_of(path: Path) -> Path:
    return path.with_name(f".{path.name}{SPOOL_SUFFIX}")


def _stream(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _tables(file: BinaryIO) -> Iterator[pa.Table]:
    """Stops at a stream that a crash has cut short, which was never acknowledged."""
    size = os.fstat(file.fileno()).st_size
    while file.tell() < size:
        try:
            table = pa.ipc.open_stream(file).read_all()
        except (pa.ArrowInvalid, OSError) as error:
            if getattr(error, "errno", None):
                raise
            return
        file.seek(-8, os.SEEK_CUR)
        if file.read(8) != b"\xff\xff\xff\xff\0\0\0\0":
            return
        yield table


def _conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    if table.schema == schema:
        return table
    have = set(table.column_names)
    columns = [
        table[each.name].cast(each.type) if each.name in have else pa.nulls(len(table), each.type) for each in schema
    ]
    return pa.table(columns, schema=schema)


class ParquetOutput(Output):
    """A Parquet file is whole only with its footer, so rows wait in a hidden spool until `finish`.

    Raises:
        BlockingIOError: a living writer has the spool.
    """

    def __init__(self, path: Path, compression: str, keep_rows: bool = False) -> None:
        self._path = path
        self._spool = spool_of(path)
        self._compression = compression
        if keep_rows and path.exists() and path.stat().st_size and not self._spool.exists():
            replace_file(self._spool, self._copy_rows)
        super().__init__(self._spool)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise
        self._schema: pa.Schema | None = None
        self.size = 0
        with self._spool.open("rb") as file:
            for table in _tables(file):
                self._schema = self._widened(table.schema)
                self.size = file.tell()
        self._file.truncate(self.size)
        self._synced = self.size

    def _copy_rows(self, draft: Path) -> None:
        import pyarrow.parquet as pq

        try:
            with pq.ParquetFile(self._path) as old, draft.open("wb") as file:
                for batch in old.iter_batches():
                    file.write(_stream(pl.DataFrame(batch).to_arrow()))
        except pa.ArrowInvalid as error:
            raise VoltrayError(f"cannot add to {self._path}: {error}") from None

    def _widened(self, schema: pa.Schema) -> pa.Schema:
        return (
            schema if self._schema is None else pa.unify_schemas([self._schema, schema], promote_options="permissive")
        )

    def append(self, records: Encoded, room: int | None) -> bool:
        assert isinstance(records, pl.DataFrame)
        table, schema = records.to_arrow(), self._schema
        if schema is None or table.schema != schema:
            try:
                schema = self._widened(table.schema)
                table = _conformed(table, schema)
                if self._schema is not None and any(schema.field(old.name) != old for old in self._schema):
                    with self._spool.open("rb") as file:
                        for earlier in _tables(file):
                            _conformed(earlier, schema)
            except pa.ArrowException as error:
                raise Misfit(f"the record does not fit the columns of {self._path.name}: {error}") from None
        if appended := self._append(_stream(table), room):
            self._schema = schema
        return appended

    def finish(self) -> None:
        # A crash between these steps leaves the spool, from which the same file is made again.
        if self.size:
            self.sync()
            replace_file(self._path, self._write_parquet)
        self._spool.unlink(missing_ok=True)
        self._file.close()

    def _write_parquet(self, draft: Path) -> None:
        import pyarrow.parquet as pq

        group: list[pa.Table] = []
        size = 0
        with (
            self._spool.open("rb") as file,
            pq.ParquetWriter(draft, self._schema, compression=self._compression) as out,
        ):
            for table in _tables(file):
                group.append(_conformed(table, self._schema))
                if file.tell() - size >= _ROW_GROUP_BYTES or file.tell() == self.size:
                    out.write_table(pa.concat_tables(group))
                    group, size = [], file.tell()
