"""Programs and jars, fetched once into the user's cache folder."""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import platformdirs
from filelock import FileLock

from voltray.core.context import log
from voltray.core.errors import VoltrayError


def cached(name: str, fill: Callable[[Path], None]) -> Path:
    """A folder that `fill` has filled, now or in an earlier run."""
    root = Path(os.environ.get("VOLTRAY_CACHE") or platformdirs.user_cache_dir("voltray"))
    root.mkdir(parents=True, exist_ok=True)
    folder = root / name
    with FileLock(root / f"{name}.lock"):
        if not (folder / ".complete").exists():
            log.info("fetching %s into %s", name, root)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            (folder / ".complete").touch()
    return folder


def conda_prefix(*packages: str) -> Path:
    """A folder in which these conda-forge packages are installed."""

    async def install(folder: Path) -> None:
        import rattler

        records = await rattler.solve(["conda-forge"], list(packages), virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, folder, show_progress=False)

    return cached(re.sub(r"\W+", "-", "-".join(packages)), lambda folder: asyncio.run(install(folder)))


def program(name: str, package: str) -> Path:
    """A program from the PATH, or else from conda-forge."""
    if found := shutil.which(name):
        return Path(found)
    prefix = conda_prefix(package)
    return next(path for path in (prefix / "bin" / name, prefix / "sbin" / name) if path.exists())


@cache
def java_home() -> Path:
    """A JDK 17: Kafka needs no less, and this VoltDB runs on no more."""
    if compiler := shutil.which("javac"):
        version = subprocess.run([compiler, "-version"], capture_output=True, text=True).stdout
        if version.startswith("javac 17"):
            return Path(compiler).resolve().parents[1]
    return (conda_prefix("openjdk=17") / "bin" / "javac").resolve().parents[1]


def run(*command: str | Path) -> None:
    """Run a set-up command, showing the end of its output only if it fails."""
    environment = os.environ | {"JAVA_HOME": str(java_home())}
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise VoltrayError(f"{Path(command[0]).name} failed:\n{result.stdout[-3000:]}")


def jars(name: str, coordinates: Sequence[str]) -> Path:
    """A folder with these Maven artifacts, each `group:artifact:version[:type[:classifier]]`, and all they need."""

    def fetch(folder: Path) -> None:
        tags = ("groupId", "artifactId", "version", "type", "classifier")
        dependencies = "".join(
            "<dependency>"
            + "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, each.split(":"), strict=False))
            + "</dependency>"
            for each in coordinates
        )
        pom = folder / "pom.xml"
        pom.write_text(
            "<project><modelVersion>4.0.0</modelVersion><groupId>voltray</groupId><artifactId>sandbox</artifactId>"
            f"<version>1</version><dependencies>{dependencies}</dependencies></project>"
        )
        maven = program("mvn", "maven")
        run(maven, "-q", "-B", "-f", pom, "dependency:copy-dependencies", f"-DoutputDirectory={folder}")

    return cached(f"{name}-{hashlib.sha256(repr(list(coordinates)).encode()).hexdigest()[:8]}", fetch)
