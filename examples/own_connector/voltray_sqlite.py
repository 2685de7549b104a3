"""A source and a sink for SQLite, as an example of a connector package. docs/own-connectors.md explains it."""

import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from pydantic import Field

from voltray import Outage, VoltrayError
from voltray.core.batch import Batch, Rejection
from voltray.core.chunk import Chunk, DerivedChunk
from voltray.core.columns import as_mapping
from voltray.core.context import Context
from voltray.core.destinations import Sink, Writer
from voltray.core.options import REQUIRED, Options
from voltray.core.sources import Assignment, Reader, Source, Traits


class Table(Options):
    database: Path = Field(default=REQUIRED, kw_only=False, description="The database file.")
    table: str = Field(default=REQUIRED, kw_only=False, description="The table, which must exist.")


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@contextmanager
def telling_failures(options: Table) -> Iterator[None]:
    """A locked database will come back. Anything else that is wrong with it stops the pipeline."""
    try:
        yield
    except sqlite3.OperationalError as error:
        kind = Outage if error.sqlite_errorname == "SQLITE_BUSY" else VoltrayError
        raise kind(f"{options.database}: {error}") from None


class SqliteSink(Table, Sink):
    """Insert each record as a row, at least once. A replay overwrites the row that has the same primary key."""

    def actors(self, suggested: int) -> int:
        return 1  # SQLite takes one writer at a time.

    def open(self, context: Context) -> Writer:
        return SqliteWriter(self)


class SqliteWriter(Writer):
    def __init__(self, options: Table) -> None:
        self.options = options
        self.connection = sqlite3.connect(options.database)

    def write(self, batch: Batch) -> list[Rejection]:
        rejections = []
        with telling_failures(self.options), self.connection:
            for row, record in enumerate(map(as_mapping, batch.rows())):
                columns, marks = ", ".join(map(quoted, record)), ", ".join("?" * len(record))
                statement = f"INSERT OR REPLACE INTO {quoted(self.options.table)} ({columns}) VALUES ({marks})"
                try:
                    self.connection.execute(statement, list(record.values()))
                except (sqlite3.IntegrityError, sqlite3.ProgrammingError, OverflowError) as error:
                    rejections.append(Rejection(row, error))
        return rejections

    def close(self) -> None:
        self.connection.close()


class SqliteSource(Table, Source):
    """Read a table in the order of its row ids, from id 0. At least once within a run; every run reads it all."""

    def traits(self) -> Traits:
        return Traits(finite=True, arrival_time=False)

    def open(self, assignment: Assignment, context: Context) -> Reader:
        return SqliteReader(self, assignment)


class SqliteReader(Reader):
    def __init__(self, options: Table, assignment: Assignment) -> None:
        self.options = options
        self.connection = sqlite3.connect(options.database)
        ((self.partition, self.position),) = assignment.starts.items()
        self.at_end = False

    def read(self, limit: int, timeout: float) -> Sequence[Chunk]:
        query = f"SELECT rowid, * FROM {quoted(self.options.table)} WHERE rowid >= ? ORDER BY rowid LIMIT ?"
        with telling_failures(self.options):
            cursor = self.connection.execute(query, [self.position, limit])
            rows = cursor.fetchall()
        self.at_end = len(rows) < limit
        if not rows:
            return []
        names = [column[0] for column in cursor.description[1:]]
        records = [dict(zip(names, row[1:], strict=True)) for row in rows]
        self.position = rows[-1][0] + 1
        identity = f"{self.options.database}/{self.options.table}"
        # Row ids may have gaps, so each record is given its own position.
        return [
            DerivedChunk(self.partition, records, self.position, identity, places=np.array([row[0] for row in rows]))
        ]

    def ended(self) -> Collection[str]:
        return [self.partition] if self.at_end else []

    def close(self) -> None:
        self.connection.close()
