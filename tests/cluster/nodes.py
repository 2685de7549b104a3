"""Ray nodes on this machine's loopback, each with its own home, cache and working folder."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import ray

from voltray.sandbox.server import Server, free_port

# `ray start` refuses to add a node while clustering is off, which is the only setting that keeps Ray to loopback.
# So the command alone is told that it is on. Nothing here needs the dashboard, the autoscaler or the log monitor.
RAY_START = """
import sys, types
from ray._private import node, ray_constants, utils
from ray.scripts import scripts
scripts.ray_constants = types.SimpleNamespace(**vars(ray_constants) | {"ENABLE_RAY_CLUSTER": True})
utils.get_dashboard_dependency_error = utils.get_ray_client_dependency_error = ImportError
for name in ("start_api_server", "start_monitor", "start_log_monitor"):
    setattr(node.Node, name, lambda *args, **kwargs: None)
scripts.main()
"""


def kept_to_this_machine(home):
    """The environment for a Ray command. Without the launcher's file, a head would ask which cloud it is in."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "VOLTRAY_CACHE": str(home / "cache"),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{free_port()}",
        "RAY_worker_niceness": "0",
        "RAY_enable_pipe_based_agent_to_parent_health_check": "true",
        "PYTHONUNBUFFERED": "1",
    }


class Node(Server):
    name = "Ray"
    ready_line = "Ray runtime started"

    def __init__(self, head=None, cpus=1, gpus=0):
        super().__init__()
        self._role = [f"--address={head.address}"] if head else ["--head", f"--port={self.port}"]
        self._resources = [f"--num-cpus={cpus}", f"--num-gpus={gpus}", f"--labels=name={self.folder.name}x"]

    def command(self):
        sizes = [f"--object-store-memory={100 * 2**20}", f"--memory={8 * 2**30}"]
        ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        return [sys.executable, "-c", RAY_START, "start", "--block", *self._role, *self._resources, *sizes, *ports]

    def environment(self):
        token = {"RAY_AUTH_TOKEN_PATH": str(Path.home() / ".ray" / "auth_token")}
        # Ray never gives a silent node up, so whatever notices one is our own deadline.
        patience = {"RAY_health_check_failure_threshold": "1000", "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "300"}
        return os.environ | kept_to_this_machine(self.folder) | token | patience

    def process_options(self):
        return {"env": self.environment()}

    @property
    def id(self):
        return next(node["NodeID"] for node in ray.nodes() if node["Labels"].get("name") == f"{self.folder.name}x")

    def signal_all(self, number):
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self.process.pid)
            for process in [root, *root.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def kill(self):
        if self.process:
            self.signal_all(signal.SIGKILL)
        super().kill()
