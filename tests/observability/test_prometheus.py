"""A real Prometheus and an OTLP receiver watch a run on two Ray nodes."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlencode

import psutil
import pytest
import yaml
from observability.watching import ancestry, get
from processes import running

from voltray.sandbox import downloads
from voltray.sandbox.server import HOST, Server, free_port
from voltray.testing import eventually

MONITORING = Path(__file__).parents[2] / "cluster-configs" / "monitoring"
PIPELINE = """
import os, sys
from pathlib import Path
from voltray import agg, metrics, sinks, sources, windows

seen = metrics.counter("seen")

def check(row):
    import ray

    if row.get("crash") and not Path("{folder}/crashed").exists():
        Path("{folder}/crashed").touch()
        os._exit(1)
    seen.add(node=ray.get_runtime_context().get_node_id(), traced_here="opentelemetry.sdk.trace" in sys.modules)
    return {{"ts": row["ts"]}}

def define(pipeline):
    pipeline.with_name("orders").on_error(skip=True)
    source = sources.kafka("{topic}", bootstrap_servers="{servers}", group_id="{group}", format="json")
    rows = pipeline.consume_from_source(source).process_with(check)
    rows.terminate_with_sink(sinks.kafka("{out}"))
    rows.window(windows.tumbling("10s", time="ts")).aggregate(n=agg.count()).terminate_with_sink(sinks.blackhole())
"""
TWO_NODES = """
import pathlib, sys
from ray.cluster_utils import Cluster

cluster = Cluster(enable_token_auth=False)
cluster.add_node(include_dashboard=False, no_monitor=True, include_log_monitor=False, dashboard_agent_listen_port=0)
cluster.add_node(include_log_monitor=False, dashboard_agent_listen_port=0)
pathlib.Path(sys.argv[1]).write_text(cluster.address)
sys.stdin.read()
"""


class Prometheus(Server):
    name = "Prometheus"
    ready_line = "Server is ready to receive web requests"

    def __init__(self, target):
        super().__init__()
        self._target = target

    def command(self):
        settings = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(MONITORING / "alerts.yaml")],
            "scrape_configs": [{"job_name": "voltray", "static_configs": [{"targets": [self._target]}]}],
        }
        (self.folder / "prometheus.yml").write_text(yaml.safe_dump(settings))
        return [downloads.program("prometheus", "prometheus"), f"--web.listen-address={self.address}"]

    def ask(self, path, **parameters):
        status, text = get(f"http://{self.address}/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, (parameters, text)
        return json.loads(text)["data"]

    def values(self, query):
        return [float(each["value"][1]) for each in self.ask("query", query=query)["result"]]


def end(process):
    with suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.communicate()


@pytest.fixture
def two_nodes(monkeypatch):
    with ExitStack() as resources:
        home = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)))
        # With this file at hand, a head does not ask the clouds' metadata services where it is.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", f"http://{HOST}:{free_port()}")
        environment = os.environ | {"HOME": str(home), "RAY_TMPDIR": str(home), "RAY_worker_niceness": "0"}
        address = home / "address"
        cluster = psutil.Popen([sys.executable, "-c", TWO_NODES, address], env=environment, stdin=subprocess.PIPE)
        resources.callback(end, cluster)
        yield eventually(lambda: address.exists() and address.read_text(), 180)


def test_a_run_on_two_nodes(two_nodes, kafka, group, otlp, tmp_path):
    topic, out, port = kafka.create_topic(partitions=2), kafka.create_topic(), free_port()
    script = PIPELINE.format(folder=tmp_path, topic=topic, out=out, servers=kafka.address, group=group)
    (tmp_path / "orders.py").write_text(script)
    with (
        running(tmp_path, "run", "orders.py", "--address", two_nodes, "--metrics-port", port, "-p", 2) as command,
        Prometheus(f"{HOST}:{port}") as prometheus,
    ):
        values = prometheus.values
        eventually(lambda: values("voltray_ready") == [1] or command.process.poll(), 120)
        assert command.process.poll() is None, command.stderr()
        for partition in (0, 1):
            kafka.send(topic, [*({"ts": 10 * n} for n in range(5000)), {}], partition=partition)
        eventually(lambda: values('voltray_records_written_total{stage="kafka"}') == [10_000])
        eventually(lambda: values('voltray_records_written_total{stage="blackhole"}') == [4])
        eventually(lambda: values("sum(voltray_errors_total)") == [2] and values("voltray_read_lag") == [0])
        assert len(kafka.read(out)) == 10_000
        assert values('voltray_records_in_total{stage="source"}') == [10_002]
        assert values("messaging_client_consumed_messages_total") == [10_002]
        assert values('seen_total{traced_here="False"}') == [5001, 5001], "one actor on each node"

        dashboard = json.loads((MONITORING / "dashboard.json").read_text())
        for query in (target["expr"] for panel in dashboard["panels"] for target in panel["targets"]):
            query = query.replace("$pipeline", "orders").replace("$__rate_interval", "1m").replace("$__range", "5m")
            # This pipeline has no database, no model and no bottleneck.
            may_be_empty = any(word in query for word in ("voltdb", "model", "bottleneck"))
            eventually(lambda query=query, may_be_empty=may_be_empty: values(query) or may_be_empty)

        eventually(lambda: values('ALERTS{alertname="VoltrayBadRecords", alertstate="firing", stage="check"}'))
        (rules,) = (group["rules"] for group in prometheus.ask("rules")["groups"])
        assert [rule["health"] for rule in rules] == ["ok"] * 8
        assert [rule["name"] for rule in rules if rule["state"] == "firing"] == ["VoltrayBadRecords"]
        named = {name for rule in rules for name in re.findall(r"voltray_\w+", rule["query"])}
        assert named <= set(prometheus.ask("label/__name__/values"))

        kafka.send(topic, [{"ts": 50_000, "crash": True}], partition=0)
        eventually(lambda: values("voltray_restarts_total") == [1])
        eventually(lambda: values('voltray_records_written_total{stage="kafka"}') == [10_001], 120)
        assert values('sum(resets({__name__="voltray_records_in_total"}[5m]))') == [0]
        assert values("sum(resets(voltray_end_to_end_duration_seconds_count[5m])) + sum(resets(seen_total[5m]))") == [0]

        command.signal(signal.SIGTERM)
        assert command.process.wait(60) == 0, command.stderr()

    paths = [[each.name for each in ancestry(otlp.spans, span)] for span in otlp.spans]
    trunk = [f"process {topic}", "decode source", "process check"]
    assert [*trunk, f"create {out}", f"send {out}"] in paths
    assert [*trunk, "route window", "process window", "create blackhole", "send blackhole"] in paths
    assert "voltray.records.in" in otlp.metrics
