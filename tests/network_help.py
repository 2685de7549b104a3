"""What the tests of the network connectors and of security share: pipelines, and the other end of each connector."""

import base64
import http.server
import json
import socket
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from typing import NamedTuple

from paho.mqtt import client as paho
from pydantic import PrivateAttr

from voltray import Pipeline, sinks, sources
from voltray.core.batch import Batch
from voltray.core.clock import Clock
from voltray.core.context import Context
from voltray.core.destinations import Sink, Writer
from voltray.core.errors import VoltrayError
from voltray.testing import Simulation, eventually, run

HOST = "127.0.0.1"
PATIENCE = "90s"


def unique(prefix="name"):
    return f"{prefix}-{uuid.uuid4().hex[:10]}"


def write(records, sink, name="pipeline"):
    """Runs the records into the sink, and returns the dead letters."""
    dead = sinks.memory()
    pipeline = Pipeline(name)
    pipeline.on_error(dead_letter=dead)
    pipeline.consume_from_source(sources.collection(records)).terminate_with_sink(sink)
    run(pipeline, clock=Clock())
    return dead.records


def writer_of(sink):
    """The sink's writer, and a function that encodes records as one batch for it."""
    sink, context = sink.validated(), Context(stage="sink", _succeeded=True)
    return sink.open(context), lambda records: sink.encoder(context)(Batch.of(records))


@contextmanager
def reading(source, sink=None, name="pipeline", parallelism=4, running=True):
    """A running simulation, with `records`, `dead` and `until`."""
    kept, dead = sink or sinks.memory(), sinks.memory()
    pipeline = Pipeline(name)
    pipeline.on_error(dead_letter=dead)
    pipeline.consume_from_source(source).terminate_with_sink(kept)
    with Simulation(pipeline, clock=Clock(), parallelism=parallelism) as simulation:
        simulation.kept, simulation.dead = kept, dead
        simulation.until = lambda condition: simulation.run_until(condition, PATIENCE)
        if running:
            simulation.until(lambda: simulation.status().state == "running")
            simulation.advance("100ms")
        yield simulation


class FailingSink(Sink):
    """Takes nothing."""

    _offered: list = PrivateAttr(default_factory=list)

    def open(self, context):
        return _Failing(self._offered)


class _Failing(Writer):
    def __init__(self, offered):
        self._offered = offered

    def write(self, batch):
        self._offered += batch.rows()
        raise VoltrayError("the sink has failed")


class TcpListener:
    """Keeps all that each connection sends."""

    def __init__(self, port=0, tls=None):
        self._socket = socket.create_server((HOST, port))
        self._tls = tls
        self._connections = []
        self.port = self._socket.getsockname()[1]
        self.address = f"{HOST}:{self.port}"
        self.data = bytearray()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._read, args=[self._socket.accept()[0]], daemon=True).start()

    def _read(self, connection):
        with suppress(OSError), self._tls.wrap_socket(connection, True) if self._tls else connection as connection:
            self._connections.append(connection)
            while data := connection.recv(2**16):
                self.data += data

    def lines(self):
        return bytes(self.data).split(b"\n")[:-1]

    def close(self):
        for each in (self._socket, *self._connections):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class UdpListener:
    def __init__(self):
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind((HOST, 0))
        self._socket.setblocking(False)
        self._datagrams = []
        self.address = f"{HOST}:{self._socket.getsockname()[1]}"

    def datagrams(self):
        with suppress(BlockingIOError):
            while True:
                self._datagrams.append(self._socket.recv(2**16))
        return self._datagrams

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._socket.close()


class Request(NamedTuple):
    method: str
    path: str
    headers: object
    body: bytes


class WebServer:
    """Keeps each request. `answer` gives its status, body and headers; or None, to drop the connection."""

    def __init__(self, answer=lambda request: (200,), tls=None):
        self.requests = []
        self.answer = answer
        owner = self

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def serve(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                owner.requests.append(request := Request(self.command, self.path, self.headers, body))
                if (answer := owner.answer(request)) is None:
                    self.close_connection = True
                    return
                status, body, headers = (*answer, *(b"", {})[len(answer) - 1 :])
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(body)}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_POST = do_PUT = do_DELETE = serve

            def log_message(self, *arguments):
                pass

        self._server = http.server.ThreadingHTTPServer((HOST, 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.address = f"{HOST}:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()


class TokenEndpoint(WebServer):
    """Gives the client a new token each time, and tells `on_token` first."""

    CLIENT, SECRET = "client-1", "client-s3cret"

    def __init__(self, life=3600, on_token=lambda token: None, tls=None):
        super().__init__(self._grant, tls)
        self.life, self.on_token, self.tokens = life, on_token, []

    def _grant(self, request):
        if request.headers["Authorization"] != "Basic " + base64.b64encode(b"client-1:client-s3cret").decode():
            return 401, json.dumps({"error": "invalid_client", "error_description": str(request.headers)}).encode()
        claims = base64.urlsafe_b64encode(json.dumps({"exp": time.time() + self.life}).encode()).decode().rstrip("=")
        token = f"e30.{claims}.{uuid.uuid4().hex}"
        self.on_token(token)
        self.tokens.append(token)
        return 200, json.dumps({"access_token": token, "token_type": "Bearer"}).encode()

    def oauth(self, **changes):
        return {"token-url": f"{self.url}/token", "client-id": self.CLIENT, "client-secret": self.SECRET, **changes}


class MqttPeer:
    """A plain paho client, which publishes and keeps what it has subscribed to."""

    def __init__(self, broker, topic=None, login=None, port=None):
        self.messages = []
        self._client = client = paho.Client(paho.CallbackAPIVersion.VERSION2, protocol=paho.MQTTv5)
        subscribed = []
        client.on_message = lambda _, __, message: self.messages.append(message)
        client.on_subscribe = lambda *_: subscribed.append(True)
        if login:
            client.username_pw_set(*login)
        client.connect(HOST, port or broker.port)
        client.loop_start()
        eventually(client.is_connected)
        if topic:
            client.subscribe(topic, qos=1)
            eventually(lambda: subscribed)

    def payloads(self):
        return [message.payload for message in self.messages]

    def publish(self, topic, payloads, **options):
        for info in [self._client.publish(topic, payload, **{"qos": 1, **options}) for payload in payloads]:
            info.wait_for_publish(60)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._client.disconnect()
        self._client.loop_stop()
