"""Starts an embedded Ray that keeps to this machine, or joins a cluster."""

from __future__ import annotations

import logging
import os
import signal
import socket
import threading
from contextlib import ExitStack
from unittest import mock
from urllib.parse import urlsplit

import ray
from ray._private import node, ray_constants, services, utils

from voltray.core.context import log
from voltray.core.errors import ConfigError, VoltrayError

_OBJECT_STORE_BYTES = 1024 * 2**20
_SECONDS_TO_CONNECT = 10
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
        if address == "local":
            _embed()
        else:
            _join(address)


def _cluster_of_this_machine() -> str | None:
    """`ray start` leaves a note of its address, which outlives a cluster that was not stopped in order."""
    noted = utils.read_ray_address()
    return noted if noted and noted in services.find_gcs_addresses() else None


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


def _embed() -> None:
    global _embedded_at
    # Turns off clustering, for Linux too: Ray then listens on loopback alone.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    # The API server asks three cloud metadata addresses where it is, with no switch to stop it. We need neither
    # it, nor the autoscaler's monitor, nor the log monitor.
    unwanted = dict.fromkeys(["start_api_server", "start_monitor", "start_log_monitor"], lambda *args, **kwargs: None)
    # Where ray[default] is installed, its full agent would take a second to start, and open ports.
    minimal = mock.patch.object(utils, "get_dashboard_dependency_error", ImportError)
    with mock.patch.multiple(node.Node, **unwanted), minimal:
        ray.init(
            "local",
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            object_store_memory=_OBJECT_STORE_BYTES,
            # At Ray's default of 15, the pipeline would yield to every other program on the machine.
            _system_config={"worker_niceness": 0, "enable_metrics_collection": False},
        )
    _embedded_at = ray.get_runtime_context().gcs_address
