"""A one-node Elasticsearch, in the small build that its makers publish for tests."""

from __future__ import annotations

import base64
import hashlib
import os
import shutil
import signal
import stat
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from voltray.sandbox import downloads
from voltray.sandbox.server import HOST, Server, free_port

_ARTIFACT = "org.elasticsearch.distribution.integ-test-zip:elasticsearch:{}:zip"
_HASH_ROUNDS = 10_000
# It refuses to run as root.
_STAND_IN_FOR_ROOT = "nobody"


class ElasticsearchServer(Server):
    """`settings` go into elasticsearch.yml, and those that are a `Path` are copied to where it may read them.

    With `users`, names and passwords, nobody else gets in.
    """

    name = "Elasticsearch"
    ready_line = "into cluster_state"

    def __init__(
        self,
        port: int | None = None,
        version: str = "8.15.0",
        settings: Mapping[str, Any] = {},
        users: Mapping[str, str] = {},
    ) -> None:
        super().__init__(port)
        self.version = version
        self._home = self.folder / f"elasticsearch-{version}"
        self._users = users
        self._settings = {
            "discovery.type": "single-node",
            "network.host": HOST,
            "http.port": self.port,
            "transport.port": free_port(),
            "cluster.routing.allocation.disk.threshold_enabled": False,
            "xpack.security.enabled": bool(users),
            **settings,
        }

    def output(self) -> str:
        output = super().output()
        # It recovers its indexes and opens its port in either order.
        return output if "] started" in output else output.replace(self.ready_line, "")

    def command(self) -> Sequence[str | Path]:
        if not self._home.exists():
            self._install()
        return ["bash", self._home / "bin" / "elasticsearch"]

    def _install(self) -> None:
        with zipfile.ZipFile(
            next(downloads.jars("elasticsearch", [_ARTIFACT.format(self.version)]).glob("*.zip"))
        ) as z:
            z.extractall(self.folder)
        for script in (self._home / "bin").iterdir():
            script.chmod(0o755)
        config = self._home / "config"
        settings = {
            name: str(shutil.copy(value, config / name)) if isinstance(value, Path) else value
            for name, value in self._settings.items()
        }
        (config / "elasticsearch.yml").write_text(yaml.safe_dump(settings))
        (config / "users").write_text("".join(f"{name}:{_hashed(word)}\n" for name, word in self._users.items()))
        (config / "users_roles").write_text(f"superuser:{','.join(self._users)}\n" if self._users else "")
        if self._users:
            shutil.copytree(
                downloads.cached(f"elasticsearch-plugin-{self.version}", self._build_plugin),
                self._home / "plugins" / "plain-analysis",
            )
        if os.geteuid() == 0:
            java = downloads.java_home()
            if not all(folder.stat().st_mode & stat.S_IXOTH for folder in java.parents):
                shutil.copytree(java, self.folder / "jdk", ignore_dangling_symlinks=True)
            for path in [self.folder, *self.folder.rglob("*")]:
                shutil.chown(path, _STAND_IN_FOR_ROOT)

    def _build_plugin(self, folder: Path) -> None:
        tools, source = downloads.java_home() / "bin", Path(__file__).with_name("PlainAnalysis.java")
        downloads.run(tools / "javac", "-proc:none", "-cp", f"{self._home}/lib/*", "-d", folder / "classes", source)
        Path(shutil.make_archive(str(folder / "plugin"), "zip", folder / "classes")).rename(folder / "plugin.jar")
        (folder / "plugin-descriptor.properties").write_text(
            "name=plain-analysis\ndescription=Lets API keys be stored\nversion=1\nclassname=PlainAnalysis\n"
            f"java.version=17\nelasticsearch.version={self.version}\n"
        )

    def process_options(self) -> dict[str, Any]:
        java = self.folder / "jdk" if (self.folder / "jdk").exists() else downloads.java_home()
        environment = {
            "PATH": os.environ["PATH"],
            "ES_JAVA_HOME": str(java),
            "ES_TMPDIR": str(self.folder),
            "ES_JAVA_OPTS": "-Xms512m -Xmx512m",
        }
        return {"env": environment, "user": _STAND_IN_FOR_ROOT if os.geteuid() == 0 else None}

    def kill(self) -> None:
        # Version 8 runs as the child of a launcher.
        if self.process and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        super().kill()


def _hashed(password: str) -> str:
    salt = os.urandom(32)
    key = hashlib.pbkdf2_hmac("sha512", password.encode(), salt, _HASH_ROUNDS, 32)
    return f"{{PBKDF2}}{_HASH_ROUNDS}${base64.b64encode(salt).decode()}${base64.b64encode(key).decode()}"
