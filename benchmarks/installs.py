"""The peers, fetched once into voltray's cache folder."""

from __future__ import annotations

import hashlib
import sys
from pathlib import Path

from uv import find_uv_bin

from voltray.sandbox import downloads

_COMMON = ["msgspec", "numpy", "onnxruntime"]
PYTHON_PEERS = {
    "pathway": ["pathway==0.33.*", "opentelemetry-sdk==1.38.0", "opentelemetry-api==1.38.0", *_COMMON],
    "bytewax": ["bytewax[kafka]==0.21.*", *_COMMON],
    "quix": ["quixstreams==3.28.*", *_COMMON],
}
_FLINK_MODULES = "clients table-api-java-bridge table-planner-loader table-runtime json connector-base connector-files"
_FLINK = [
    *(f"org.apache.flink:flink-{module}:2.2.1" for module in _FLINK_MODULES.split()),
    "org.apache.flink:flink-sql-connector-kafka:5.0.0-2.2",
]


def _digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:8]


def python_of(peer: str) -> Path:
    """The interpreter of a virtual environment that holds this peer alone."""
    packages = PYTHON_PEERS[peer]

    def install(folder: Path) -> None:
        uv = find_uv_bin()
        downloads.run(uv, "venv", "--quiet", "--python", sys.executable, folder)
        downloads.run(uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", folder, *packages)

    return downloads.cached(f"{peer}-{_digest([packages, sys.version])}", install) / "bin" / "python"


def flink_classpath() -> str:
    """Flink's jars, and our compiled launcher."""
    jars = f"{downloads.jars('flink', _FLINK)}/*"
    source = Path(__file__).parent / "engines" / "RunSql.java"

    def compile_launcher(folder: Path) -> None:
        downloads.run(downloads.java_home() / "bin" / "javac", "-proc:none", "-cp", jars, "-d", folder, source)

    return f"{downloads.cached(f'flink-launcher-{_digest(source.read_text())}', compile_launcher)}:{jars}"
