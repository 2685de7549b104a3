import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import ray

from voltray import VoltrayError
from voltray.actors import runtime
from voltray.sandbox.server import free_port

SCRIPT = """
import logging, os, pathlib
from voltray import Pipeline, sinks, sources
from voltray.job import log_to_stderr

def dying_once(number, marker=pathlib.Path("died").absolute()):
    if not marker.exists():
        marker.touch()
        os._exit(1)
    return number

log_to_stderr(logging.DEBUG)
stream = Pipeline().consume_from_source(sources.generate(lambda n: n, max_event_count=3))
stream.process_with(dying_once).terminate_with_sink(sinks.stdout()).execute()
"""


def run(folder, **environment):
    command = [sys.executable, "-c", SCRIPT]
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)


def test_a_stale_cluster_note_is_ignored_and_rays_notices_stay_off_standard_output(tmp_path):
    with tempfile.TemporaryDirectory() as short:  # Ray's socket paths must be short.
        Path(short, "ray").mkdir()
        Path(short, "ray/ray_current_cluster").write_text(f"127.0.0.1:{free_port()}")
        done = run(tmp_path, RAY_TMPDIR=short)
    assert (done.returncode, done.stdout) == (0, "0\n1\n2\n"), done.stderr
    assert "Ray: A worker died" in done.stderr


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("127.0.0.1:{port}", r"cannot join the Ray cluster at 127.0.0.1:\d+: .*refused"),
        ("http://127.0.0.1:{port}", "use `ray job submit`"),
        ("127.0.0.1", "write the address as host:port"),
        ("auto", "this machine is in no Ray cluster"),
    ],
)
def test_an_address_that_leads_to_no_cluster_is_refused_at_once(address, message, tmp_path, monkeypatch):
    ray.shutdown()
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    with pytest.raises(VoltrayError, match=message):
        runtime.connect(address.format(port=free_port()))
