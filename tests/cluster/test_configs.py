import base64
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from voltray.sandbox import downloads
from voltray.sandbox.server import free_port
from voltray.testing import eventually

CONFIGS = Path(__file__).parents[2] / "cluster-configs"


@pytest.mark.parametrize("name", ["own-machines", "aws", "gcp"])
def test_a_launcher_file_passes_rays_own_validation(name):
    launcher = prepare_config(yaml.safe_load((CONFIGS / f"{name}.yaml").read_text()))
    validate_config(launcher)
    if name != "own-machines":
        groups = launcher["available_node_types"]
        assert [groups[group]["resources"].get("GPU") for group in ("cpu", "gpu")] == [None, 1]


def rendered(values):
    helm = [downloads.program("helm", "kubernetes-helm"), "template", "orders", CONFIGS / "helm/voltray", "--values=-"]
    done = subprocess.run(helm, input=json.dumps(values), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {document["kind"]: document for document in yaml.safe_load_all(done.stdout)}


def test_secure_settings_are_only_in_a_secret_that_only_the_head_mounts():
    pipeline = {"className": "a.B", "configuration": {"tps": 5}, "configurationSecure": {"password": "hunter2"}}
    chart = rendered({"streaming": {"pipeline": pipeline}, "autoscaling": {"enabled": True}})
    assert base64.b64decode(chart["Secret"]["data"]["configurationSecure.yaml"]) == b"password: hunter2"
    assert "hunter2" not in json.dumps(chart)
    job = chart["RayJob"]["spec"]
    head, workers = job["rayClusterSpec"]["headGroupSpec"], job["rayClusterSpec"]["workerGroupSpecs"]
    assert head["template"]["spec"]["volumes"][1]["secret"] == {"secretName": chart["Secret"]["metadata"]["name"]}
    assert "secret" not in json.dumps(workers)
    assert [(group["groupName"], group["maxReplicas"]) for group in workers] == [("cpu", 10), ("gpu", 2)]
    assert job["backoffLimit"] > 0
    assert "--min-parallelism=1" in json.loads(chart["ConfigMap"]["data"]["voltray-driver.json"])["arguments"]


PIPELINE = """
from voltray import sinks, sources
from voltray.core.errors import Superseded

def define(pipeline):
    if pipeline.config.get("superseded", False):
        raise Superseded("a newer copy runs")
    text = f"{pipeline.config.get('greeting')} {pipeline.config.get('limits.most', 0)}"
    pipeline.consume_from_source(sources.generate(lambda: text, tps=5)).terminate_with_sink(sinks.stdout())
"""


def head_pod(folder, configuration):
    """Lays the rendered ConfigMap out as a pod would, and gives a way to start its commands."""
    streaming = {
        "pipeline": {"className": "orders.py", "configuration": configuration},
        "files": {"orders.py": PIPELINE},
        "javaProperties": {"greeting": "it's $(date); ok", "limits.most": 1_000_000},
    }
    for name, text in rendered({"streaming": streaming, "monitoring": {"port": free_port()}})["ConfigMap"][
        "data"
    ].items():
        (folder / name).write_text(text.replace("0.0.0.0", "127.0.0.1"))
    environment = os.environ | {"TMPDIR": str(folder), "RAY_TMPDIR": "/tmp"}
    return lambda command, **options: subprocess.Popen(
        [sys.executable, folder / "voltray-driver.py", command], env=environment, **options
    )


def test_the_charts_driver_runs_the_pipeline_and_an_eviction_drains_it_for_a_restart(tmp_path):
    start = head_pod(tmp_path, "tps: 5")
    assert start("alive").wait() == 0
    with (tmp_path / "out").open("w") as out, (tmp_path / "log").open("w") as log:
        job = start("run", stdout=out, stderr=log)
    try:
        eventually(lambda: job.poll() is not None or (tmp_path / "out").read_text(), 120)
        assert start("alive").wait() == 0
    finally:
        start("drain").wait()
    assert job.wait() == 1
    assert set((tmp_path / "out").read_text().splitlines()) == {"it's $(date); ok 1000000"}, (
        tmp_path / "log"
    ).read_text()
    assert "and wrote" in (tmp_path / "log").read_text()


def test_a_copy_that_was_superseded_is_not_restarted(tmp_path):
    job = head_pod(tmp_path, {"superseded": True})("run", stderr=subprocess.PIPE)
    assert b"a newer copy runs" in job.communicate()[1]
    assert job.returncode == 0
