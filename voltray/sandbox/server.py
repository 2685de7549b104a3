"""A server process that we start, watch and stop."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from voltray.core.errors import VoltrayError

HOST = "127.0.0.1"
_SECONDS_TO_START = 180


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


class Server(ABC):
    """Use it in a `with` block. Its files are temporary, and outlive `kill` and `start`."""

    name: str
    ready_line: str
    """What the server logs once it takes clients."""

    def __init__(self, port: int | None = None) -> None:
        self.port = port or free_port()
        self.address = f"{HOST}:{self.port}"
        self.folder = Path(tempfile.mkdtemp(prefix=f"voltray-{self.name.lower()}-"))
        self.process: subprocess.Popen[bytes] | None = None

    @abstractmethod
    def command(self) -> Sequence[str | Path]:
        """Prepare the folder, and give the command line."""

    def process_options(self) -> dict[str, Any]:
        """Further arguments for `subprocess.Popen`."""
        return {}

    def launch(self) -> None:
        """Start the process without waiting for it."""
        try:
            socket.create_server((HOST, self.port)).close()
        except OSError as error:
            raise VoltrayError(
                f"{self.name} cannot listen on {self.address}: {os.strerror(error.errno or 0)}"
            ) from None
        command = self.command()
        with (self.folder / "server.log").open("wb") as output:
            # In a session of its own, the server does not see a Ctrl-C that is meant for us.
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **self.process_options(),
            )
        # Reading ends when we do, however that happens, so that no server is left behind.
        script = 'read -r word || { kill -9 "-$0"; rm -rf "$1"; }'
        arguments = ["sh", "-c", script, str(self.process.pid), str(self.folder)]
        self._guard = subprocess.Popen(arguments, stdin=subprocess.PIPE, start_new_session=True)

    def output(self) -> str:
        return (self.folder / "server.log").read_text(errors="replace")

    def wait_until_ready(self) -> None:
        assert self.process
        deadline = time.monotonic() + _SECONDS_TO_START
        while self.ready_line not in (output := self.output()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise VoltrayError(f"{self.name} did not start:\n{output[-3000:]}")
            time.sleep(0.1)

    def start(self) -> Self:
        self.launch()
        self.wait_until_ready()
        return self

    def kill(self) -> None:
        if self.process:
            self._guard.communicate(b"dismissed\n")
            self.process.kill()
            self.process.wait()
            self.process = None

    def close(self) -> None:
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exception: object) -> None:
        self.close()
