"""The real `ray up`, `ray submit` and `ray job`, against an SSH server and a head of our own."""

import getpass
import os
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml
from cluster.nodes import kept_to_this_machine

from voltray.sandbox import downloads
from voltray.sandbox.server import free_port
from voltray.testing import eventually

pytestmark = pytest.mark.timeout(600)
LAUNCHER_FILE = Path(__file__).parents[2] / "cluster-configs/own-machines.yaml"
PIPELINE = """
import os, sys, time
from voltray import Pipeline, resources, sinks, sources

kafka, topic, voltdb, table, ending = sys.argv[1:]

def row(number):
    import ray
    if ending == "never":
        time.sleep(0.05)
    return {"n": 0 // 0 if ending == "badly" else number, "head": ray.get_runtime_context().gcs_address}

source = sources.kafka(topic, bootstrap_servers=kafka, group_id=topic, format="json", bounded=ending != "never")
sink = sinks.voltdb_bulk_insert(table, resource=resources.voltdb(servers=voltdb))
report = Pipeline().consume_from_source(source).process_with(row).terminate_with_sink(sink).execute()
print("wrote", report.records_written)
"""


class Launched:
    def __init__(self, home):
        self.home, self.address, self.jobs = home, f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        ssh = downloads.conda_prefix("openssh") / "bin"
        path = os.pathsep.join(map(str, [Path(sys.executable).parent, ssh, downloads.program("rsync", "rsync").parent]))
        own = kept_to_this_machine(home) | {"PATH": f"{path}:/usr/bin:/bin"}
        self._environment = os.environ | own
        for key in ("host_key", "user_key"):
            subprocess.run([ssh / "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / key], check=True)
        (home / ".bashrc").write_text(f"export PATH={own['PATH']}\n")
        (home / "sshd_config").write_text(
            f"HostKey {home}/host_key\nAuthorizedKeysFile {home}/user_key.pub\nStrictModes no\n"
            f"SetEnv {' '.join(f'{name}={value}' for name, value in own.items())}\n"
        )
        server = f"exec {ssh}/sshd -i -f {home}/sshd_config"
        if os.getuid() == 0:
            # As root it needs a user and an empty folder of its own. Private mounts leave the machine as it is.
            (home / "passwd").write_text(Path("/etc/passwd").read_text() + "sshd:x:65534:65534::/:/bin/false\n")
            mounts = f"mount --bind {home}/passwd /etc/passwd && mount -t tmpfs none /var && mkdir -m 755 /var/empty"
            server = f"exec unshare --mount sh -c '{mounts} && {server}'"
        (home / "sshd.sh").write_text(server)
        launcher = yaml.safe_load(LAUNCHER_FILE.read_text())
        # `ray stop` would end every Ray on this machine.
        (start,) = [command for command in launcher["head_start_ray_commands"] if command != "ray stop"]
        ports = f"--port={self.address.split(':')[1]} --dashboard-port={self.jobs.rpartition(':')[2]}"
        ports += f" --ray-client-server-port={free_port()} --dashboard-agent-listen-port={free_port()}"
        ports += " --min-worker-port=0 --max-worker-port=0"
        launcher |= {
            "cluster_name": home.name.replace("_", "-"),
            "provider": {"type": "local", "head_ip": "127.0.0.1", "worker_ips": []},
            # The server speaks on its standard input and output, so it listens on no port.
            "auth": {
                "ssh_user": getpass.getuser(),
                "ssh_private_key": str(home / "user_key"),
                "ssh_proxy_command": f"sh {home}/sshd.sh",
            },
            "file_mounts": {},
            "setup_commands": [],
            "head_start_ray_commands": [start.replace("--port=6379", f"{ports} --object-store-memory={100 * 2**20}")],
            "worker_start_ray_commands": [],
        }
        (home / "laptop").mkdir()
        (home / "laptop/cluster.yaml").write_text(yaml.safe_dump(launcher))
        (home / "laptop/pipeline.py").write_text(PIPELINE)

    def ray(self, *arguments):
        done = subprocess.run(
            [Path(sys.executable).with_name("ray"), *arguments],
            cwd=self.home / "laptop",
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=(output := tempfile.TemporaryFile("w+")),  # noqa: SIM115  SSH's shared connection would hold a pipe open.
            stderr=subprocess.STDOUT,
        )
        with output:
            output.seek(0)
            return done.returncode, output.read()

    def close(self):
        """`ray start` leaves daemons, which we know by the home that we gave them."""
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("HOME") == str(self.home) or str(self.home) in " ".join(process.cmdline()):
                    for each in [*process.children(recursive=True), process]:
                        with suppress(psutil.Error):
                            each.kill()


@pytest.fixture(scope="module")
def head():
    with tempfile.TemporaryDirectory(prefix="voltray-", ignore_cleanup_errors=True) as home:
        launched = Launched(Path(home))
        try:
            status, output = launched.ray("up", "--yes", "--no-config-cache", "cluster.yaml")
            assert status == 0, output
            yield launched
        finally:
            launched.close()


@pytest.fixture
def numbers(kafka, voltdb):
    """A topic of 0 to 99, and a table for them: the first arguments of the pipeline."""
    topic, table = kafka.create_topic(partitions=2), f"T{uuid.uuid4().hex[:8]}"
    for partition in range(2):
        kafka.send(topic, range(partition, 100, 2), partition=partition)
    voltdb.sql(f"CREATE TABLE {table} (n BIGINT, head VARCHAR(30));")
    return kafka.address, topic, voltdb.address, table


def stored(voltdb, table):
    return [(row["N"], row["HEAD"]) for row in voltdb.sql(f"SELECT * FROM {table} ORDER BY n")]


def test_ray_submit_runs_a_script_on_the_launched_cluster(head, numbers, voltdb):
    status, output = head.ray("submit", "cluster.yaml", "pipeline.py", *numbers, "badly")
    assert status != 0
    assert "ZeroDivisionError" in output

    status, output = head.ray("submit", "cluster.yaml", "pipeline.py", *numbers, "well")
    assert status == 0, output
    assert stored(voltdb, numbers[-1]) == [(n, head.address) for n in range(100)]


def test_ray_job_submit_runs_the_same_script_and_ray_job_stop_drains_it(head, numbers, kafka, voltdb):
    _, topic, _, table = numbers
    submit = "job", "submit", "--address", head.jobs, "--working-dir", "."
    status, output = head.ray(*submit, "--", "python", "pipeline.py", *numbers, "well")
    assert status == 0, output
    assert stored(voltdb, table) == [(n, head.address) for n in range(100)]

    kafka.send(topic, range(100, 20_000), partition=0)
    status, output = head.ray(
        *submit, "--no-wait", "--submission-id=long", "--", "python", "pipeline.py", *numbers, "never"
    )
    assert status == 0, output
    eventually(lambda: len(stored(voltdb, table)) > 120, 180)
    status, output = head.ray("job", "stop", "--address", head.jobs, "long")
    assert status == 0, output

    rows = stored(voltdb, table)
    assert rows == [(n, head.address) for n in range(sum(kafka.committed(topic, topic).values()))]
    assert len(rows) < 20_000
    assert f"wrote {len(rows) - 100}\n" in head.ray("job", "logs", "--address", head.jobs, "long")[1]
