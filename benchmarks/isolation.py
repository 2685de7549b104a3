"""Runs the benchmarks where only loopback exists, and where no process can outlive them."""

from __future__ import annotations

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile

_MARK = "VOLTRAY_BENCHMARKS_ISOLATED"
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def is_inside() -> bool:
    return _MARK in os.environ


def run_again_inside() -> int:
    """Repeat this command in new network and process namespaces. The kernel ends all in them when it ends."""
    unshare = ["setpriv", "--pdeathsig", "KILL", "unshare", "--net", "--pid", "--kill-child", "--mount-proc"]
    unshare += ["--map-root-user"] if os.geteuid() else []
    # Ray's sockets are under this folder, and their paths may be no longer than 107 bytes.
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as folder:
        environment = os.environ | {_MARK: "1", "TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0"}
        environment.pop("RAY_ADDRESS", None)
        inside = subprocess.Popen([*unshare, sys.executable, "-m", "benchmarks", *sys.argv[1:]], env=environment)
        try:
            return inside.wait()
        except KeyboardInterrupt:
            return inside.wait(20)  # It has had the Ctrl-C too, and prints what it has.
        finally:
            inside.kill()
            inside.wait()


def start_loopback() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
