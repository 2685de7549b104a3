"""Runs the `voltray` command as users do."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

from voltray.testing import eventually


class Command:
    def __init__(self, folder, *arguments):
        self._stderr = folder / f"stderr-{len(list(folder.glob('stderr-*')))}"
        with self._stderr.open("w") as stderr:
            command = [sys.executable, "-m", "voltray", *map(str, arguments)]
            self.process = subprocess.Popen(command, cwd=folder, stderr=stderr, start_new_session=True)
        self.children = []

    def stderr(self):
        return self._stderr.read_text()

    def signal(self, number):
        with suppress(psutil.NoSuchProcess):
            self.children += psutil.Process(self.process.pid).children(recursive=True)
        self.process.send_signal(number)

    def kill(self):
        """The whole process, and all that it started, at one blow."""
        self.signal(signal.SIGKILL)
        for child in self.children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self.process.wait()

    def leaves_no_process(self):
        return eventually(lambda: not any(map(is_alive, self.children)), timeout=30)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def running(folder, *arguments):
    command = Command(folder, *arguments)
    try:
        yield command
    finally:
        command.kill()


def actor_pid(job, stage, instance=0):
    import ray

    actor = eventually(lambda: job.hosts.actors.get((stage, instance)))
    return ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))
