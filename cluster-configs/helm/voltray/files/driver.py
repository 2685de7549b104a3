"""What the head pod runs: `run` is the job's entry point, `alive` the liveness probe, and `drain` the preStop hook."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

HERE = Path(__file__).parent
SETTINGS = json.loads((HERE / "voltray-driver.json").read_text())
PID = Path(tempfile.gettempdir(), "voltray.pid")
EVICTED = Path(tempfile.gettempdir(), "voltray.evicted")
SUPERSEDED = 3


def run():
    # `ray job stop` signals the pipeline too, and we stay to pass on its exit status.
    signal.signal(signal.SIGTERM, lambda *_: None)
    pipeline = subprocess.Popen([sys.executable, "-m", "voltray", "run", *SETTINGS["arguments"]], cwd=HERE)
    PID.write_text(str(pipeline.pid))
    status = pipeline.wait()
    PID.unlink()
    if status == SUPERSEDED:
        return 0  # KubeRay restarts whatever fails, and the two copies would then take turns.
    return status or int(EVICTED.exists())  # Draining for an eviction is not the end of the job.


def alive():
    try:
        urllib.request.urlopen(f"http://127.0.0.1:{SETTINGS['port']}/healthz", timeout=10)
    except urllib.error.HTTPError:
        return 1
    except urllib.error.URLError as error:
        # The pod is up before the job is submitted, and after it has ended.
        return int(not isinstance(error.reason, ConnectionRefusedError))
    return 0


def drain():
    EVICTED.touch()
    if PID.exists():
        os.kill(int(PID.read_text()), signal.SIGTERM)
    while PID.exists():
        time.sleep(0.2)
    return 0


sys.exit({"run": run, "alive": alive, "drain": drain}[sys.argv[1]]())
