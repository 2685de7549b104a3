import json
import logging
import pickle
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from voltray import ConfigError, Pipeline, sinks, sources
from voltray.configuration import Configuration
from voltray.core.secrets import SECRETS, masked
from voltray.core.security import Auth, reveal
from voltray.testing import run

ARN = "arn:aws:secretsmanager:eu-west-1:123456789012:secret:db"


def value_of(text, **settings):
    return Configuration({"value": text, **settings}, properties={"given": "by-property"}).get("value")


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name, value in {
        "HOST": "h",
        "EMPTY": "",
        "BOOTSTRAP_SERVERS": "b:1,b:2",
        "my-var": "m",
        "PW": "hunter22",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${env:HOST}", "h"),
        ("${ env:HOST }:${ env:NO_PORT : 80 }", "h:80"),
        ("${env:NO_SUCH:localhost:9092}", "localhost:9092"),
        ("${env:EMPTY:default}", ""),
        ("${env:NO_SUCH:}", ""),
        ("${env:my-var}", "m"),
        ("${given}", "by-property"),
        ("${block.port}", 7),
        ("${block.names}", ["a", "h"]),
        ("<${block.names}>", "<a,h>"),
        ("${bootstrap.servers}", "b:1,b:2"),
        ("${absent:${env:HOST}}", "h"),
        ("${value:itself}", "itself"),
        ("${secret:env:PW}", "hunter22"),
        ("${secret:absent:fallback}", "fallback"),
        ("${{ ${env:HOST} }}", "${env:HOST}"),
        ("${{ a${b }}", "a${b"),
        ("${{a}} and ${{b}}", "a and b"),
        ("$5 {or} more", "$5 {or} more"),
    ],
)
def test_each_form(text, expected):
    assert value_of(text, block={"port": 7, "names": ["a", "${env:HOST}"]}) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("${env:NO_SUCH}", r"\$\{env:NO_SUCH\} has no value"),
        ("a ${no.such} b", r"\$\{no\.such\} has no value.*NO_SUCH"),
        ("${ping}", "has no value"),
        ("x${secret:env:PW}", "must be the whole value"),
        ("${env:HOST", "never closed"),
        ("${l30}", "too many"),
    ],
)
def test_a_faulty_placeholder_is_named(text, message):
    doubling = {f"l{n}": f"${{l{n - 1}}}" * 2 for n in range(1, 31)}
    with pytest.raises(ConfigError, match=message):
        value_of(text, ping="${pong}", pong="${ping}", l0="", **doubling)


def kafka_sink(config=None, **options):
    pipeline = Pipeline("test", config)
    pipeline.consume_from_source(sources.collection([])).terminate_with_sink(sinks.kafka("out", **options))
    return pipeline.plan().sinks["kafka"]


def test_strings_given_in_python_are_replaced():
    sink = kafka_sink(bootstrap_servers="${bootstrap.servers}", auth=Auth(username="u", password="${secret:env:PW}"))
    assert (sink.bootstrap_servers, reveal(sink.auth.password)) == (["b:1", "b:2"], "hunter22")
    with pytest.raises(ConfigError, match=r'test_placeholders\.py:\d+: sink "kafka", option "bootstrap_servers": \$\{'):
        kafka_sink(bootstrap_servers="${nowhere}")


def test_what_a_placeholder_gives_is_not_replaced_again(monkeypatch):
    monkeypatch.setenv("ODD", "a${env:HOST}")
    config = Configuration({"password": "${env:ODD}"})
    sink = kafka_sink(config, bootstrap_servers="b", auth={"username": "u", "password": config.get("password", "")})
    assert reveal(sink.auth.password) == "a${env:HOST}"


def test_records_are_never_replaced():
    kept = sinks.memory()
    run(Pipeline().consume_from_source(sources.collection(["${env:HOST}", {"a": "${b}"}])).terminate_with_sink(kept))
    assert kept.records == ["${env:HOST}", {"a": "${b}"}]


def test_secure_values_reach_no_log_and_no_error(write, caplog):
    secure = write(
        "s.yaml",
        """
        token: "tok\\\\en-value"
        pin: 4711
        indirect: ${env:PW}
        odd: half${ofit}more
        sink:
          kafka:
            bootstrapServers: first.internal:1, second.internal:2
            format: not-a-known-format
        """,
    )
    config = Configuration(secure=secure)
    logging.getLogger("users.own").warning("%r %d %s", config.get("token"), config.get("pin"), config.get("indirect"))
    logging.getLogger("voltray").warning("cannot reach second.internal:2")
    assert caplog.messages == ["'***' *** ***", "cannot reach ***"]
    with pytest.raises(ConfigError, match=r's\.yaml:8: .*there is no format "\*\*\*"'):
        kafka_sink(config)
    with pytest.raises(ConfigError, match=r"s\.yaml:4") as raised:
        config.get("odd")
    assert "ofit" not in str(raised.value)


def test_a_secret_is_masked_in_dead_letters_and_travels_with_the_plan():
    pipeline, dead = Pipeline("test", {"password": "${secret:env:PW}"}), sinks.memory()
    password = pipeline.config["password"]
    stream = pipeline.on_error(dead_letter=dead).consume_from_source(sources.collection([1]))
    run(stream.process_with(lambda _: int(password)).terminate_with_sink(sinks.blackhole()))
    assert dead.records[0].error == "ValueError: invalid literal for int() with base 10: '***'"
    shipped = pickle.dumps(pipeline.plan().secrets)
    SECRETS.__init__()
    assert masked(password) == password
    pickle.loads(shipped)
    assert masked(password) == "***"


@pytest.fixture
def secrets_manager(monkeypatch, tmp_path):
    """A stand-in on loopback that speaks the one call we make. Gives the names that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["SecretId"])
            status, answer = {
                "prod/db": (200, {"SecretString": "from-the-vault"}),
                ARN: (200, {"SecretString": "found-by-arn"}),
                "forbidden": (400, {"__type": "AccessDeniedException", "message": "not for you"}),
            }.get(asked[-1], (400, {"__type": "ResourceNotFoundException"}))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        for name in ("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_SESSION_TOKEN", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {
            "AWS_ENDPOINT_URL_SECRETS_MANAGER": f"http://127.0.0.1:{server.server_port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "eu-west-1",
            "AWS_CONFIG_FILE": str(tmp_path / "none"),
            "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
            "no_proxy": "127.0.0.1",
        }.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield asked
        server.shutdown()


def test_aws_secrets_are_fetched_once_and_hidden(secrets_manager, caplog):
    caplog.set_level(logging.DEBUG)
    texts = ["${aws:prod/db}", "${secret:aws:prod/db:}", f"${{aws:{ARN}:unused}}", "${aws:absent:default}"]
    config = Configuration({"values": texts, "refused": "${aws:forbidden:default}", "absent": "${aws:absent}"})
    assert config.get("values") == ["from-the-vault", "from-the-vault", "found-by-arn", "default"]
    assert secrets_manager == ["prod/db", ARN, "absent"]
    assert "from-the-vault" not in caplog.text
    assert masked("it is from-the-vault") == "it is ***"
    with pytest.raises(ConfigError, match=r"\$\{aws:forbidden\} cannot be read.*AccessDenied"):
        config.get("refused")
    with pytest.raises(ConfigError, match='has no secret "absent"'):
        config.get("absent")
