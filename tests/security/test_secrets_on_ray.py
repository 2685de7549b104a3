import http.client
from contextlib import closing, suppress
from pathlib import Path

import psutil
import ray
from certificates import PASSWORD
from network_help import HOST, MqttPeer
from ray._private import state

from voltray import Pipeline, sinks, sources
from voltray.sandbox.mosquitto import MosquittoServer
from voltray.sandbox.server import free_port
from voltray.testing import eventually

SECRET = "only-on-ray-s3cret"


def posted(port, body):
    with suppress(ConnectionError), closing(http.client.HTTPConnection(HOST, port, timeout=120)) as connection:
        connection.request("POST", "/", body, {"Authorization": f"Bearer {SECRET}"})
        return connection.getresponse().status == 200


def test_no_secret_or_key_shows_in_rays_files_tables_or_processes(authority, server_identity, client_identity):
    port, tls_port = free_port(), free_port()
    tls = [f"listener {tls_port} {HOST}", f"certfile {server_identity.certificate}", f"keyfile {server_identity.key}"]
    tls += [f"cafile {authority.pem}", "require_certificate true"]
    ssl = {"trust_store_file": authority.pem, "key_store_file": client_identity.pkcs12, "key_store_password": PASSWORD}
    sink = sinks.mqtt("out", address=f"{HOST}:{tls_port}", auth={"username": "alice", "password": SECRET}, ssl=ssl)
    pipeline = Pipeline().consume_from_source(sources.http(port, auth={"api_key": SECRET})).terminate_with_sink(sink)
    with (
        MosquittoServer(settings=tls, users={"alice": SECRET}) as broker,
        MqttPeer(broker, "out", login=("alice", SECRET)) as peer,
        pipeline.start(),
    ):
        eventually(lambda: posted(port, "one"), 180)
        eventually(lambda: peer.payloads() == [b"one"])
        seen = [repr([state.actors(), state.jobs(), ray.nodes()]).encode()]
        control = ray._private.worker.global_worker.gcs_client
        for space in (None, b"fun", b"cluster", b"session", b"job"):
            seen += [control.internal_kv_get(key, space) or b"" for key in control.internal_kv_keys(b"", space)]
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                seen.append(repr([process.cmdline(), process.environ()]).encode())
        folder = Path(ray._private.worker._global_node.get_session_dir_path())
        seen += [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    assert any(b"NodeActor" in each for each in seen)
    for secret in (SECRET, PASSWORD, client_identity.key.read_text().splitlines()[5]):
        assert not any(secret.encode() in each for each in seen)
