"""Starts engines, accounts for all of their processes, and ends them."""

from __future__ import annotations

import dataclasses
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks import installs
from benchmarks.engines import flink_sql
from benchmarks.engines.job import WORKERS, Job
from voltray.sandbox import downloads
from voltray.sandbox.server import free_port

ROOT = Path(__file__).parents[1]
_SECONDS_TO_CANCEL = 10


class RunFailed(Exception):
    """An engine died, stalled or gave a wrong result."""


class Processes:
    """Some programs, and everything that they start."""

    def __init__(self, commands: Sequence[Sequence[object]], log: Path, environment: Mapping[str, str] = {}) -> None:
        self.launched = time.time()
        self._log = log
        self._cpu: dict[psutil.Process, float] = {}
        self._members: list[psutil.Process] = []
        self._listed = 0.0
        environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
        with log.open("ab") as output:
            streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
            self._roots = [
                psutil.Popen(list(map(str, command)), cwd=log.parent, env=environment, text=True, **streams)
                for command in commands
            ]

    def _list(self) -> list[psutil.Process]:
        self._listed, self._members = time.monotonic(), []
        for root in self._roots:
            with suppress(psutil.Error):
                self._members += [root, *root.children(recursive=True)]
        return self._members

    def cpu_seconds(self) -> float:
        """Those that have ended count as last seen."""
        for member in self._list() if time.monotonic() > self._listed + 0.5 else self._members:
            with suppress(psutil.Error):
                self._cpu[member] = sum(member.cpu_times()[:2])
        return sum(self._cpu.values())

    def megabytes(self) -> float:
        """Proportional set sizes, so that a shared page counts once."""
        kilobytes = 0
        for member in self._list():
            with suppress(OSError, IndexError):
                kilobytes += int(Path(f"/proc/{member.pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
        return kilobytes / 1024

    def tell(self, line: str) -> None:
        with suppress(BrokenPipeError):
            print(line, file=self._roots[0].stdin, flush=True)

    def ended(self) -> bool:
        """Whether all have ended well. Raises `RunFailed` if any has ended badly."""
        statuses = [root.poll() for root in self._roots]
        if any(statuses):
            raise self.failure(f"exited with {statuses}")
        return None not in statuses

    def failure(self, reason: str) -> RunFailed:
        return RunFailed(f"{reason}\n{self._log.read_text(errors='replace')[-2500:]}".strip())

    def kill(self) -> None:
        members = {*self._list(), *self._cpu}
        for member in members:
            with suppress(psutil.Error):
                member.kill()
        for root in self._roots:
            root.wait()
        psutil.wait_procs(members - set(self._roots), timeout=5)


class Engines:
    """Starts jobs. Flink's all run in one JVM, as on a cluster, so that its compiler's work is kept."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.jvm: Processes | None = None
        self.jvm_has_run: set[str] = set()

    @contextmanager
    def running(self, engine: str, job: Job, threads: int = WORKERS) -> Iterator[Processes]:
        """`threads` is for Pathway."""
        if engine == "flink":
            yield from self._flink(job)
            return
        name = engine.partition("-")[0]
        python = installs.python_of(name) if name in installs.PYTHON_PEERS else sys.executable
        ports = tuple(free_port() for _ in range(WORKERS if job.tuned and name in ("bare", "bytewax", "quix") else 1))
        jobs = [dataclasses.replace(job, worker=worker, ports=ports) for worker in range(len(ports))]
        commands = [
            [python, "-m", f"benchmarks.engines.{name}_job", json.dumps(dataclasses.asdict(each))] for each in jobs
        ]
        environment = {
            "bare": {"POLARS_MAX_THREADS": "1"},
            "pathway": {"PATHWAY_THREADS": str(threads if job.tuned else 1)},
        }
        processes = Processes(commands, Path(job.folder, "log"), environment.get(name, {}))
        try:
            yield processes
        finally:
            processes.kill()

    def _flink(self, job: Job) -> Iterator[Processes]:
        flink_sql.write_files(job)
        if not self.jvm:
            java = [downloads.java_home() / "bin" / "java", "-XX:+UseParallelGC", "-Xmx3g"]
            java += [f"-Djava.io.tmpdir={self._folder}", "-cp", installs.flink_classpath(), "RunSql"]
            self.jvm = Processes([java], self._folder / "flink.log")
        jvm, stopped = self.jvm, Path(job.folder, "stopped")
        jvm.tell(job.folder)
        try:
            yield jvm
        finally:
            jvm.tell("stop")
            deadline = time.monotonic() + _SECONDS_TO_CANCEL
            with suppress(RunFailed):
                while not stopped.exists() and not jvm.ended() and time.monotonic() < deadline:
                    time.sleep(0.05)
            if not stopped.exists():
                self.close()

    def close(self) -> None:
        if self.jvm:
            self.jvm.kill()
            self.jvm = None
            self.jvm_has_run.clear()
