"""Installed outside the checkout, the main job runs."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
JOB = """
import sys
import voltray
from voltray import Pipeline, resources, sinks, sources

brokers, topic, database, table = sys.argv[1:]
source = sources.kafka(topic, bootstrap_servers=brokers, format="json", bounded=True)
sink = sinks.voltdb_bulk_insert(table, resource=resources.voltdb(servers=database))
Pipeline().consume_from_source(source).terminate_with_sink(sink).execute()
print(voltray.__file__)
"""


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_kafka_to_voltdb_runs_from_an_installed_copy(origin, kafka, voltdb, tmp_path):
    copy, python = tmp_path / "copy", tmp_path / "environment/bin/python"
    for folder in ("voltray", "actors", "connectors"):
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, copy)
    if origin == "wheel":
        call(sys.executable, "-m", "build", cwd=copy)
        (package,) = map(str, copy.glob("dist/*.whl"))
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-m", "t"],
        ):
            call("git", *words, cwd=copy)
        package = f"git+{copy.as_uri()}"
    call(sys.executable, "-m", "venv", tmp_path / "environment", cwd=tmp_path)
    call(python, "-m", "pip", "install", "--no-deps", package, cwd=tmp_path)
    # Borrowing the dependencies saves a minute. Their folder's path files, such as the checkout's, are not read.
    (packages,) = tmp_path.glob("environment/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(copy)

    topic, table = kafka.create_topic(), f"installed_{origin}"
    kafka.send(topic, [{"id": number} for number in range(10)])
    voltdb.sql(f"CREATE TABLE {table} (id BIGINT NOT NULL PRIMARY KEY)")
    (tmp_path / "job.py").write_text(JOB)
    assert call(python, "job.py", kafka.address, topic, voltdb.address, table, cwd=tmp_path).startswith(str(packages))
    assert voltdb.sql(f"SELECT SUM(id) AS total FROM {table}") == [{"TOTAL": 45}]
