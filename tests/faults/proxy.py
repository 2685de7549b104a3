"""A TCP relay on loopback whose connections can be cut, or left half open."""

import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, target_port):
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._open = set()
        self._silenced = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            try:
                near, _ = self._listener.accept()
            except OSError:
                return
            try:
                far = socket.create_connection(self._target)
            except OSError:
                near.close()
                continue
            for ends in ((near, far), (far, near)):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._open.add(ends[0])
                threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if source not in self._silenced:
                    target.sendall(data)
        if source not in self._silenced:
            with suppress(OSError):
                target.shutdown(socket.SHUT_RDWR)
        self._open.discard(source)

    def cut(self):
        for connection in list(self._open):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def half_open(self):
        """Connections that are open now swallow everything from here on, and never say so."""
        self._silenced |= set(self._open)

    def close(self):
        self._listener.close()
        self.cut()
