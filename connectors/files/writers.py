"""Decides which file each record goes to, and syncs it."""

from __future__ import annotations

import errno
import gzip
import re
import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from voltray.connectors.files.csv import CsvFormat
from voltray.connectors.files.csv_writing import ESCAPED_FORMULA, RowEncoder
from voltray.connectors.files.dialect import Dialect
from voltray.connectors.files.disk import make_folder
from voltray.connectors.files.line_writing import Lines, divisible
from voltray.connectors.files.outputs import SPOOL_SUFFIX, Encoded, Misfit, Output, ParquetOutput, TextOutput, spool_of
from voltray.connectors.files.parquet import ParquetFormat
from voltray.core.batch import Batch, Rejection
from voltray.core.context import Context, log
from voltray.core.destinations import Writer
from voltray.core.errors import Outage, VoltrayError
from voltray.core.formats.contract import chosen
from voltray.core.values import seconds

if TYPE_CHECKING:
    from voltray.connectors.files.sink import FileOptions, FileSink, SingleFileSink

_PASSING_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENFILE)
_PARQUET_INTERVAL = "5m"
_LONGEST_PREFIX_BYTES = 100
_HEADER_BYTES = 2**20


class _FileWriter(Writer):
    def __init__(self, sink: FileOptions, place: Path) -> None:
        self._options = sink
        self._place = place
        self._rows = RowEncoder(sink.format) if isinstance(sink.format, CsvFormat) else None
        self._output: Output | None = None
        self._lock = threading.RLock()

    @abstractmethod
    def _put(self, records: Encoded) -> list[Rejection]: ...

    def _open(self, path: Path, keep_rows: bool = False) -> Output:
        sink = self._options
        make_folder(path.parent)
        if isinstance(sink.format, ParquetFormat):
            return ParquetOutput(path, sink.format.compression, keep_rows)
        delimiter = sink.delimiter.encode()
        return TextOutput(path, self._rows or Lines(), sink.compression == "gzip", delimiter)

    @contextmanager
    def _on_disk(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except OSError as error:
                if self._output:
                    self._output.abandon()
                    self._output = None
                kind = Outage if error.errno in _PASSING_ERRORS else VoltrayError
                raise kind(f"cannot write to {self._place}: {error.strerror or error}") from None

    def write(self, batch: Batch) -> Sequence[Rejection]:
        records: Encoded = batch.frame() if batch.columnar else batch.rows()
        records, strays = self._rows.aligned(batch.frame(), batch.note) if self._rows else (records, [])
        with self._on_disk():
            misfits = self._put(records) if len(records) else []
            if self._output:
                self._output.sync()
        return strays or misfits  # Only CSV has the first, and only Parquet the second.

    def _in_halves(self, records: Encoded) -> list[Rejection]:
        half = len(records) // 2
        first = self._put(records[:half])
        return first + [Rejection(row + half, error) for row, error in self._put(records[half:])]

    def _finish(self) -> None:
        if self._output:
            self._output.finish()
            self._output = None

    def close(self) -> None:
        with self._on_disk():
            self._finish()


class FolderWriter(_FileWriter):
    def __init__(self, sink: FileSink, context: Context) -> None:
        super().__init__(sink, Path(sink.dir_path))
        self._clock = context.clock
        self._limit = int(sink.roll_size)
        self._parquet = isinstance(sink.format, ParquetFormat)
        interval = sink.roll_interval or (_PARQUET_INTERVAL if self._parquet else None)
        self._interval = seconds(interval) if interval else None
        self._due = 0.0
        self._timer: threading.Timer | None = None
        self._count = 0
        words = re.sub(r"[^\w-]+", "_", sink.prefix or context.pipeline).lstrip("-")
        self._prefix = words.encode()[:_LONGEST_PREFIX_BYTES].decode(errors="ignore") or "_"
        self._writer = f"{context.run_id}-{context.attempt}-{context.instance}"
        self._extension = chosen(sink.format).extension if sink.format else ".txt"
        self._extension += ".gz" if sink.compression == "gzip" else ""
        with self._on_disk():
            make_folder(self._place)
            self._finish_orphans()

    def _finish_orphans(self) -> None:
        """Make the Parquet files of writers that died, or met a full disk."""
        for spool in self._place.glob(f".*{SPOOL_SUFFIX}") if self._parquet else ():
            # An empty one may be a moment old, and not yet locked.
            with suppress(BlockingIOError, FileNotFoundError):
                if spool.stat().st_size:
                    self._open(spool.with_name(spool.name[1:].removesuffix(SPOOL_SUFFIX))).finish()

    def _start(self) -> Output:
        self._finish()
        while True:
            self._count += 1
            stamp = f"{datetime.fromtimestamp(self._clock.now(), UTC):%Y%m%dT%H%M%S.%f}"[:-3]
            path = self._place / f"{self._prefix}-{stamp}Z-{self._writer}-{self._count:05}{self._extension}"
            # Two sinks of one pipeline may share a folder.
            with suppress(FileExistsError):
                if not path.exists():
                    make_folder(self._place)
                    (spool_of(path) if self._parquet else path).touch(exist_ok=False)
                    break
        output = self._output = self._open(path)
        if self._interval:
            self._due = self._clock.monotonic() + self._interval
            if self._parquet:  # Its rows cannot be seen until it is finished, so it does not wait for another write.
                self._timer = threading.Timer(self._interval, self._expire, [output])
                self._timer.daemon = True
                self._timer.start()
        return output

    def _expire(self, output: Output) -> None:
        try:
            with self._on_disk():
                if self._output is output:
                    self._finish()
        except VoltrayError as error:
            log.warning("%s; its rows stay in their spool for now", error)

    def _put(self, records: Encoded) -> list[Rejection]:
        output = self._output
        if not output or (self._interval and self._clock.monotonic() >= self._due):
            output = self._start()
        try:
            if output.append(records, self._limit - output.size if output.size or len(records) > 1 else None):
                return []
            if len(records) > 1:
                return self._in_halves(divisible(records) if isinstance(records, list) else records)
        except Misfit:
            log.info("the types of the records have changed, so a new file is begun in %s", self._place)
        self._start()
        return self._put(records)

    def _finish(self) -> None:
        if self._timer:
            self._timer.cancel()
        super()._finish()

    def close(self) -> None:
        with self._on_disk():
            self._finish()
            self._finish_orphans()


class SingleFileWriter(_FileWriter):
    def __init__(self, sink: SingleFileSink, context: Context) -> None:
        super().__init__(sink, Path(sink.path))
        if self._place.exists() and not self._place.is_file():
            raise VoltrayError(f"{self._place} is not a regular file; for a folder use the file sink, or else stdout")
        with self._on_disk():
            if sink.overwrite and context.attempt == 1:
                self._place.unlink(missing_ok=True)
                spool_of(self._place).unlink(missing_ok=True)
            self._output = self._reopen()
            if isinstance(sink.format, CsvFormat) and sink.format.header is not False and self._output.size:
                self._adopt_header(sink.format)

    def _reopen(self) -> Output:
        try:
            return self._open(self._place, keep_rows=True)
        except BlockingIOError:
            raise Outage(f"another writer has {self._place}") from None

    def _adopt_header(self, format: CsvFormat) -> None:
        """New rows go under the columns that the file already has."""
        assert self._rows
        with gzip.open(self._place) if self._options.compression == "gzip" else self._place.open("rb") as file:
            lines = file.read(_HEADER_BYTES).decode("utf-8-sig", "replace").encode().splitlines()
        table = Dialect(format.separator or ",", format.quote).table(lines[:100])
        names = [re.sub(ESCAPED_FORMULA, r"\1", name) for name in table[0][1]] if table else []
        if not names or len(set(names)) < len(names) or not set(format.columns or ()) <= set(names):
            self.close()
            raise VoltrayError(f"cannot add to {self._place}, whose header is {names}; move it, or give overwrite=True")
        self._rows.columns = names

    def _put(self, records: Encoded) -> list[Rejection]:
        self._output = self._output or self._reopen()
        try:
            self._output.append(records, None)
        except Misfit as misfit:
            return self._in_halves(records) if len(records) > 1 else [Rejection(0, str(misfit))]
        return []
