import pytest

from voltray import sinks
from voltray.testing.conformance import SinkConformance, SinkSubject


@pytest.fixture
def table(create):
    return create("CREATE TABLE {t} (n BIGINT NOT NULL PRIMARY KEY, text VARCHAR); PARTITION TABLE {t} ON COLUMN n;")


def subject_of(sink, client, table):
    return SinkSubject(sink, lambda: client.sql(f"SELECT * FROM {table}").rename(str.lower).to_dicts(), ordered=False)


class TestProcedureSink(SinkConformance):
    @pytest.fixture
    def subject(self, client, database, table):
        sink = sinks.voltdb_procedure(f"{table}.upsert", resource=database, parameters=["n", "text"])
        return subject_of(sink, client, table)


class TestBulkSink(SinkConformance):
    @pytest.fixture
    def subject(self, client, database, table):
        return subject_of(sinks.voltdb_bulk_insert(table, resource=database, operation="upsert"), client, table)
