"""Lets a command on the driver's machine see and rescale the same user's jobs, through a socket file each."""

from __future__ import annotations

import socket
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import platformdirs

from voltray.core.context import log
from voltray.core.errors import ConfigError

_SECONDS_TO_ANSWER = 10
_MOST_BYTES = 65536


class JobState(msgspec.Struct):
    name: str
    state: str
    sources: int
    partitions: int
    least: int
    most: int


class Request(msgspec.Struct):
    """With nothing set, it only asks for the state."""

    most: int | None = None
    least: int | None = None


def _folder() -> Path:
    return platformdirs.user_state_path("voltray") / "jobs"


class Control:
    def __init__(self, describe: Callable[[], JobState], rescale: Callable[[int, int | None], None]) -> None:
        self._describe = describe
        self._rescale = rescale
        self._path = _folder() / uuid.uuid4().hex[:8]
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._listener.bind(str(self._path))
            self._listener.listen()
        except OSError as error:
            log.info("`voltray rescale` will not find this job: %s: %s", self._path, error)
        else:
            threading.Thread(target=self._serve, name="control", daemon=True).start()

    def _serve(self) -> None:
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                with connection, suppress(OSError, msgspec.DecodeError, ConfigError):
                    connection.settimeout(_SECONDS_TO_ANSWER)
                    request = msgspec.json.decode(connection.recv(_MOST_BYTES), type=Request)
                    if request.most is not None:
                        self._rescale(request.most, request.least)
                    connection.sendall(msgspec.json.encode(self._describe()))

    def close(self) -> None:
        with suppress(OSError):
            self._path.unlink()
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def ask(job_id: str, request: Request) -> JobState | None:
    """The job's state after the request, or `None` if it does not answer."""
    path = _folder() / job_id
    with socket.socket(socket.AF_UNIX) as connection, suppress(OSError, msgspec.DecodeError):
        connection.settimeout(_SECONDS_TO_ANSWER)
        try:
            connection.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()  # Its job was killed.
            return None
        connection.sendall(msgspec.json.encode(request))
        return msgspec.json.decode(connection.recv(_MOST_BYTES), type=JobState)
    return None


def running_jobs() -> dict[str, JobState]:
    """By id."""
    return {path.name: state for path in sorted(_folder().glob("*")) if (state := ask(path.name, Request()))}
