"""Kafka to VoltDB on Ray: whatever is killed in mid-stream, every input arrives."""

import runpy

from processes import running

from voltray import Pipeline
from voltray.engine.messages import Address
from voltray.testing import eventually

PIPELINE = """
from voltray import resources, sinks, sources

def define(pipeline):
    source = sources.kafka(
        "{topic}", bootstrap_servers="{kafka}", group_id="{group}", format="json", max_poll_records=100,
        properties={{"session.timeout.ms": 6000, "heartbeat.interval.ms": 500}},
    )
    database = resources.voltdb("{voltdb}", max_transactions_per_second={rate})
    sink = sinks.voltdb_procedure("{table}.insert", resource=database)
    pipeline.consume_from_source(source).process_with(tuple).terminate_with_sink(sink)
"""


class Flow:
    """Input keeps coming in rounds, so that a kill finds records on their way."""

    def __init__(self, folder, kafka, voltdb, group, table):
        self._kafka, self._voltdb, self._table = kafka, voltdb, table
        self.topic = kafka.create_topic(partitions=2)
        self.sent = 0
        self.file = folder / "flow.py"
        names = {"kafka": kafka.address, "voltdb": voltdb.address, "group": group, "table": table}
        self.file.write_text(PIPELINE.format(topic=self.topic, rate=1000, **names))

    def stored(self):
        return self._voltdb.sql(f"SELECT COUNT(*) AS n FROM {self._table}")[0]["N"]

    def reach_midstream(self):
        earlier, self.sent = self.sent, self.sent + 2000
        for partition in (0, 1):
            keys = range(earlier + partition, self.sent, 2)
            self._kafka.send(self.topic, [[key, "v"] for key in keys], partition=partition)
        eventually(lambda: self.stored() > earlier, timeout=120)


def test_a_source_actor_and_a_sink_actor_are_killed(tmp_path, kafka, voltdb, group, pairs):
    import ray

    flow, pipeline = Flow(tmp_path, kafka, voltdb, group, pairs), Pipeline()
    runpy.run_path(flow.file)["define"](pipeline)
    with pipeline.start(parallelism=2) as job:
        for restarts, stage in enumerate(["source", "voltdb_procedure"], start=1):
            flow.reach_midstream()
            ray.kill(job.hosts.actors[Address(stage, 0)])
            eventually(lambda least=restarts: job.status().report().restarts >= least)
            eventually(lambda: job.done() or flow.stored() == flow.sent, timeout=120)
    job.wait()
    assert flow.stored() == flow.sent
    assert sum(kafka.committed(group, flow.topic).values()) == flow.sent


def test_the_whole_process_is_killed(tmp_path, kafka, voltdb, group, pairs):
    flow = Flow(tmp_path, kafka, voltdb, group, pairs)
    with running(tmp_path, "run", flow.file) as first:
        flow.reach_midstream()
        first.kill()
    assert 0 < flow.stored() < flow.sent
    with running(tmp_path, "run", flow.file) as second:
        eventually(lambda: second.process.poll() is not None or flow.stored() == flow.sent, timeout=150)
        assert flow.stored() == flow.sent, second.stderr()
