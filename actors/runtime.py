"""Starts an embedded Ray that keeps to this machine, or joins a cluster."""

from __future__ import annotations

import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import ray
from ray._private import node, ray_constants, services, utils, worker

from voltray.core.context import log
from voltray.core.errors import ConfigError, VoltrayError

_raylet: Any = import_module("ray._raylet")  # Its stub lacks most of it.
_OBJECT_STORE_BYTES = 1024 * 2**20
_SECONDS_TO_CONNECT = 10
_ABSENT_SERVICES = (
    _raylet.METRICS_AGENT_PORT_NAME,
    _raylet.METRICS_EXPORT_PORT_NAME,
    _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
)
_lock = threading.Lock()
_embedded_at: str | None = None


def embedded() -> bool:
    """Whether the Ray in use is the one that `connect` started, on this machine alone."""
    return ray.is_initialized() and ray.get_runtime_context().gcs_address == _embedded_at


def connect(address: str | None) -> None:
    """Use the Ray that this process has; else `address`, `RAY_ADDRESS`, or the cluster that this machine is part of.

    With none of those, or with the address "local", embed one until the process ends.
    """
    with _lock, ExitStack() as undo:
        if ray.is_initialized():
            return
        if threading.current_thread() is threading.main_thread():
            # Ray would turn SIGTERM into an exit without draining.
            undo.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        address = address or os.environ.get("RAY_ADDRESS") or _cluster_of_this_machine() or "local"
        # Even with log_to_driver off, Ray would print its notices on standard output, among the records.
        worker.print_to_stdstream = _log_notice
        if address == "local":
            _embed()
        else:
            _join(address)


def _log_notice(data: Any, ignore_prefix: bool) -> None:
    log.debug("Ray: %s", "\n".join(data["lines"]))


def _cluster_of_this_machine() -> str | None:
    """`ray start` leaves a note of its address, which outlives a cluster that was not stopped in order."""
    noted = utils.read_ray_address()
    return noted if noted and noted in services.find_gcs_addresses() else None  # type: ignore[no-untyped-call]


def _join(address: str) -> None:
    if "://" in address:
        raise ConfigError(
            f"{address} is not the head's own address, such as 10.0.0.1:6379. "
            "From outside the cluster, use `ray job submit` or `ray submit`"
        )
    if address == "auto":
        # Left to itself, Ray could pick the embedded Ray of some other program.
        address = os.environ.get("RAY_ADDRESS", "auto")
        address = (_cluster_of_this_machine() or "") if address == "auto" else address
        if not address:
            raise VoltrayError("this machine is in no Ray cluster: run `ray start`, or give the head's host:port")
    try:
        # Ray would go on trying for minutes.
        head = urlsplit(f"//{address}")
        if not (head.hostname and head.port):
            raise ValueError('write the address as host:port, "auto" or "local"')
        socket.create_connection((head.hostname, head.port), _SECONDS_TO_CONNECT).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise VoltrayError(f"cannot join the Ray cluster at {address}: {error}") from None
    log.info("joined the Ray cluster at %s", address)
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and "RAY_JOB_STOP_WAIT_TIME_S" not in os.environ:
        log.warning(
            "`ray job stop` allows 3 s for draining, and what is then in flight will be read again; "
            "set RAY_JOB_STOP_WAIT_TIME_S=45 in the job's env_vars, or where Ray is started"
        )


@cache
def _unanswered() -> socket.socket:
    held = socket.socket()
    held.bind(("127.0.0.1", 0))
    return held


def _without_agents(start: Callable[..., Any], command: list[str], kind: str, **options: Any) -> Any:
    """The raylet's two agents serve dashboards and runtime environments, and would outlive a killed driver.

    It insists on commands for them, so it gets `cat`, which ends with the raylet's pipe; `sh` takes its added flags.
    """
    if kind == ray_constants.PROCESS_TYPE_RAYLET:
        flags = dict(word.partition("=")[::2] for word in command)
        note_port = partial(_raylet.persist_port, flags["--session_dir"], flags["--node_id"])
        for name in _ABSENT_SERVICES:
            note_port(name, -1)
        # This one must be a real port, so it is one that we hold and never listen on.
        note_port(_raylet.RUNTIME_ENV_AGENT_PORT_NAME, _unanswered().getsockname()[1])
        command = [re.sub(r"^(--\w+_agent_command=).*", r"\1sh -c cat", word, flags=re.DOTALL) for word in command]
    return start(command, kind, **options)


def _embed() -> None:
    global _embedded_at
    # Turns off clustering, for Linux too: Ray then listens on loopback alone.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    # The API server asks three cloud metadata addresses where it is, with no switch to stop it. We need neither
    # it, nor the autoscaler's monitor, nor the log monitor.
    unwanted: dict[str, Any] = dict.fromkeys(
        ["start_api_server", "start_monitor", "start_log_monitor"], lambda *args, **kwargs: None
    )
    # Spares the import of the dashboard's packages, where ray[default] is installed.
    minimal = mock.patch.object(utils, "get_dashboard_dependency_error", ImportError)
    no_agents = mock.patch.object(services, "start_ray_process", partial(_without_agents, services.start_ray_process))
    with mock.patch.multiple(node.Node, **unwanted), minimal, no_agents:
        ray.init(
            "local",
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            object_store_memory=_OBJECT_STORE_BYTES,
            _system_config={
                # At Ray's default of 15, the pipeline would yield to every other program on the machine.
                "worker_niceness": 0,
                "enable_metrics_collection": False,
                "enable_pipe_based_agent_to_parent_health_check": True,
            },
        )
    _embedded_at = ray.get_runtime_context().gcs_address
