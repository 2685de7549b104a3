"""Starts an embedded Ray that keeps to this machine, or joins a cluster."""

from __future__ import annotations

import logging
import os
import signal
import threading
from contextlib import ExitStack
from unittest import mock

import ray
from ray._private import node, ray_constants

from voltray.core.errors import VoltrayError

_OBJECT_STORE_BYTES = 1024 * 2**20
_lock = threading.Lock()


def connect(address: str | None) -> None:
    """Use the Ray that this process has; else join `address` or `RAY_ADDRESS`; else embed one until the process ends."""
    with _lock, ExitStack() as undo:
        if ray.is_initialized():
            return
        if threading.current_thread() is threading.main_thread():
            # Ray would turn SIGTERM into an exit without draining.
            undo.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        if address == "local":
            _embed()
            return
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except ConnectionError as error:
            raise VoltrayError(f"cannot join the Ray cluster at {address}: {error}") from None


def _embed() -> None:
    # Turns off clustering, for Linux too: Ray then listens on loopback alone.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    # The API server asks three cloud metadata addresses where it is, with no switch to stop it. We need neither
    # it, nor the autoscaler's monitor, nor the log monitor.
    unwanted = dict.fromkeys(["start_api_server", "start_monitor", "start_log_monitor"], lambda *args, **kwargs: None)
    with mock.patch.multiple(node.Node, **unwanted):
        ray.init(
            "local",
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            object_store_memory=_OBJECT_STORE_BYTES,
            # At Ray's default of 15, the pipeline would yield to every other program on the machine.
            _system_config={"worker_niceness": 0},
        )
