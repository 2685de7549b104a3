"""An MQTT broker."""

from __future__ import annotations

import getpass
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from voltray.sandbox import downloads
from voltray.sandbox.server import HOST, Server


class MosquittoServer(Server):
    """`settings` are further lines of mosquitto.conf. With `users`, names and passwords, nobody else gets in."""

    name = "Mosquitto"
    ready_line = " running"

    def __init__(self, port: int | None = None, settings: Sequence[str] = (), users: Mapping[str, str] = {}) -> None:
        super().__init__(port)
        self.settings = list(settings)
        self._passwords = self.folder / "passwords"
        if users:
            self.set_users(users)

    def set_users(self, users: Mapping[str, str]) -> None:
        """A running broker drops the clients whose passwords no longer hold."""
        draft = self.folder / "passwords.new"
        draft.write_text("".join(f"{name}:{password}\n" for name, password in users.items()))
        draft.chmod(0o600)
        subprocess.run([downloads.program("mosquitto_passwd", "mosquitto"), "-U", draft], check=True)
        draft.replace(self._passwords)
        self.reload()

    def reload(self) -> None:
        if self.process:
            self.process.send_signal(signal.SIGHUP)

    def command(self) -> Sequence[str | Path]:
        lines = [
            # Started as root, it would become a user who cannot read our files.
            f"user {getpass.getuser()}",
            f"password_file {self._passwords}" if self._passwords.exists() else "allow_anonymous true",
            # By default it drops what is beyond a thousand messages in a client's queue.
            "max_queued_messages 0",
            "set_tcp_nodelay true",
            f"listener {self.port} {HOST}",
            *self.settings,
        ]
        (self.folder / "mosquitto.conf").write_text("\n".join(lines) + "\n")
        return [downloads.program("mosquitto", "mosquitto"), "-c", self.folder / "mosquitto.conf"]
