"""Serves the page, the metrics and the health checks. Nothing here changes anything."""

from __future__ import annotations

import ipaddress
import json
import socket
import socketserver
import sys
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit

from voltray.core.context import log
from voltray.core.errors import ConfigError
from voltray.observability import page
from voltray.observability.monitor import Monitor

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
}
_FILES = {"/page.css": "text/css", "/page.js": "text/javascript"}


class Server(socketserver.ThreadingTCPServer):
    """Not an `HTTPServer`, which asks the name service for its own name."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int, monitor: Monitor, scrape: Callable[[], bytes]) -> None:
        self.monitor = monitor
        self.scrape = scrape
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except (OSError, OverflowError, TypeError) as error:
            raise ConfigError(f"cannot serve metrics on {host}:{port}: {getattr(error, 'strerror', error)}") from None
        self.private = ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback
        self.names = {"localhost", host.lower()}
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.1], name="metrics server", daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):
            log.exception("cannot answer a request on the metrics port")

    def stop(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 10

    def do_GET(self) -> None:
        status, kind, body = self._answer(self.path.partition("?")[0])
        body = body.encode(errors="replace") if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": len(body), **_HEADERS}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _answer(self, path: str) -> tuple[HTTPStatus, str, str | bytes]:
        monitor = self.server.monitor
        if self.server.private and not self._addressed_to_us():
            return HTTPStatus.FORBIDDEN, "text/plain", "This port answers to localhost only; see --metrics-host.\n"
        if path == "/metrics":
            return HTTPStatus.OK, "text/plain; version=0.0.4", self.server.scrape()
        if path in ("/healthz", "/readyz"):
            verdict = monitor.reading.verdict
            passed = verdict.alive if path == "/healthz" else verdict.ready
            body = {name: getattr(verdict, name) for name in ("status", "stage", "cause", "ready", "alive")}
            status = HTTPStatus.OK if passed else HTTPStatus.SERVICE_UNAVAILABLE
            return status, "application/json", json.dumps(body) + "\n"
        if path == "/":
            return HTTPStatus.OK, "text/html", page.render(monitor.stages, monitor.reading)
        if path in _FILES:
            return HTTPStatus.OK, _FILES[path], (files(__package__) / path[1:]).read_bytes()
        return HTTPStatus.NOT_FOUND, "text/plain", "There is /, /metrics, /healthz and /readyz.\n"

    def _addressed_to_us(self) -> bool:
        """A site that points its own name at 127.0.0.1 must not read this through the user's browser."""
        try:
            name = urlsplit(f"//{self.headers.get('Host', 'localhost')}").hostname or ""
            return name in self.server.names or bool(ipaddress.ip_address(name))
        except ValueError:
            return False

    def log_message(self, format: str, *args: Any) -> None:
        pass
