import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from voltray import ConfigError, processors
from voltray.core.batch import Batch
from voltray.core.context import Context
from voltray.testing import eventually

TIMES = "m (float[n] x) => (float[n] y) { y = Mul(x, factor) }"


def opened(uri, **options):
    context = Context(stage="onnx")
    stage = processors.onnx(uri, **{"reload_interval": "10ms"} | options).validated().open(context)
    return (lambda: stage.apply(Batch.of([{"x": 1}])).batches[0].rows()[0]["y"]), context.meter.counters


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setenv("VOLTRAY_CACHE", str(tmp_path / "cache"))

    class Files(BaseHTTPRequestHandler):
        def do_GET(self):
            file = tmp_path / self.path.partition("?")[0].lstrip("/")
            body = file.read_bytes() if file.exists() else b""
            tag = hashlib.sha256(body).hexdigest()
            status = server.forced or (404 if not body else 304 if self.headers["If-None-Match"] == tag else 200)
            server.statuses.append(status)
            self.send_response(status)
            self.send_header("ETag", tag)
            self.end_headers()
            self.wfile.write(body if status == 200 else b"")

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.statuses, server.forced, server.url = [], None, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("by_url", [False, True])
def test_a_new_model_takes_over_and_a_broken_one_does_not(export, web, by_url):
    path = export(TIMES, factor=np.float32(2))
    score, counters = opened(f"{web.url}/model.onnx" if by_url else path)
    assert score() == 2
    export("m (float[n] x) => (float[n] y) { y = Neg(x) }", "whole.onnx")
    path.write_bytes(path.with_name("whole.onnx").read_bytes()[:20])
    eventually(lambda: score() and counters["model_reload_failures", "onnx"])
    assert score() == 2
    export(TIMES, factor=np.float32(3))
    eventually(lambda: score() == 3)


def test_a_download_is_kept_and_serves_while_its_server_is_down(export, web):
    export(TIMES, factor=np.float32(2))
    for forced in (None, None, 503):
        web.forced = forced
        assert opened(f"{web.url}/model.onnx", reload_interval=None)[0]() == 2
    assert web.statuses == [200, 304, 503]


def test_weights_in_a_file_of_their_own_come_along(export, web):
    export(TIMES, external=True, factor=np.array([5], np.float32))
    assert opened(f"{web.url}/model.onnx", reload_interval=None)[0]() == 5
    assert web.statuses == [200, 200]


def test_a_missing_download_is_named_without_its_credentials(web):
    with pytest.raises(ConfigError) as refusal:
        opened(web.url.replace("//", "//me:hunter2@") + "/absent.onnx?signature=hunter2")
    assert str(refusal.value) == f"cannot fetch {web.url}/absent.onnx: the server answered 404"
