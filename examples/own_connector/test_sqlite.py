"""Install this folder, and run pytest in it."""

import sqlite3
from contextlib import closing

import pytest

from voltray import sinks, sources
from voltray.testing.conformance import SinkConformance, SinkSubject, SourceConformance, SourceSubject


@pytest.fixture
def database(tmp_path):
    with closing(sqlite3.connect(tmp_path / "test.db", isolation_level=None)) as connection:
        connection.execute("CREATE TABLE notes (n INTEGER PRIMARY KEY, text TEXT)")
        connection.row_factory = sqlite3.Row
        yield connection


class TestSource(SourceConformance):
    @pytest.fixture
    def subject(self, database, tmp_path):
        return SourceSubject(
            sources.sqlite(tmp_path / "test.db", "notes"),
            send=lambda records: database.executemany("INSERT INTO notes VALUES (:n, :text)", records),
        )


class TestSink(SinkConformance):
    @pytest.fixture
    def subject(self, database, tmp_path):
        return SinkSubject(
            sinks.sqlite(tmp_path / "test.db", "notes"),
            received=lambda: map(dict, database.execute("SELECT * FROM notes")),
        )
