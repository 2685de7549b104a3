"""TLS and credentials on both ends of HTTP and TCP, and at the token endpoint."""

import json
import threading
from concurrent.futures import Future

import pytest
from network_help import HOST, TcpListener, TokenEndpoint, WebServer, reading, write, writer_of

from voltray import Outage, VoltrayError, sinks, sources
from voltray.core.security import OAuth, Ssl
from voltray.core.tokens import Tokens
from voltray.sandbox.server import free_port
from voltray.testing import ManualClock, eventually


@pytest.fixture
def server_ssl(authority, server_identity):
    return {"trust_store_file": authority.pem, "key_store_file": server_identity.pem}


@pytest.fixture
def client_ssl(authority, client_identity):
    return {
        "trust_store_file": authority.pem,
        "key_store_file": client_identity.certificate,
        "key_file": client_identity.key,
    }


def beside(job, sink):
    """Writes one record while the job runs."""
    writing = Future()

    def work():
        try:
            writing.set_result(write(["one"], sink))
        except VoltrayError as error:
            writing.set_exception(error)

    # A daemon, so that a sink that retries for ever fails the test and does not hang it.
    threading.Thread(target=work, daemon=True).start()
    job.until(writing.done)
    return writing.result()


@pytest.mark.parametrize("kind", ["http", "network"])
def test_a_listener_takes_only_trusted_senders(kind, server_ssl, client_ssl, stranger):
    port = free_port()

    def sink(host=HOST, **changes):
        return getattr(sinks, kind)(f"{'https://' * (kind == 'http')}{host}:{port}", ssl=client_ssl | changes)

    with reading(getattr(sources, kind)(port, ssl=server_ssl)) as job:
        for wrong, complaint in [
            (sink(trust_store_file=stranger.pem), "certificate that is not trusted"),
            (sink("localhost"), "certificate for another host name"),
            (sink(key_store_file=None, key_file=None), "certificate that it trusts"),
            (sink(key_store_file=stranger.issue("client").pem, key_file=None), "certificate that it trusts"),
        ]:
            with pytest.raises(VoltrayError, match=complaint):
                beside(job, wrong)
        assert beside(job, sink()) == []
        job.until(lambda: job.kept.records)
    assert job.kept.records == ["one"]


def test_syslog_over_tls(server_ssl, client_ssl):
    with TcpListener(tls=Ssl(**server_ssl).server_context()) as listener:
        write(["one"], sinks.syslog(listener.address, ssl=client_ssl))
        assert eventually(listener.lines)[0].endswith(b"voltray: one")


@pytest.mark.parametrize("auth", [{"username": "alice", "password": "s3cret"}, {"api_key": "s3cret"}], ids=len)
def test_the_http_source_wants_its_credentials(auth):
    port = free_port()
    with reading(sources.http(port, auth=auth)) as job:
        for wrong in (None, {name: f"{value}x" for name, value in auth.items()}):
            with pytest.raises(VoltrayError, match="refused us: it answered 401"):
                beside(job, sinks.http(f"http://{HOST}:{port}", auth=wrong))
        assert beside(job, sinks.http(f"http://{HOST}:{port}", auth=auth)) == []
    assert job.kept.records == ["one"]


def test_a_server_that_repeats_our_secrets_puts_none_in_a_dead_letter():
    with WebServer(lambda request: (400, f"{request.path[6:]} {request.headers}".encode())) as server:
        options = {"auth": {"api_key": "key-s3cret"}, "headers": {"X-Key": "header-s3cret"}}
        (letter,) = write(["one"], sinks.http(f"{server.url}/hook?token=query-s3cret", **options))
    assert "***" in letter.error
    assert "s3cret" not in letter.error


def test_the_http_sink_fetches_a_new_token_when_its_own_is_refused():
    with TokenEndpoint() as endpoint, WebServer(lambda r: (401 if len(endpoint.tokens) < 2 else 200,)) as server:
        writer, encode = writer_of(sinks.http(server.url, oauth=endpoint.oauth()))
        batch = encode(["one"])
        writer._context.retrying(lambda: writer.write(batch))
        writer.close()
    assert [each.headers["Authorization"] for each in server.requests] == [f"Bearer {t}" for t in endpoint.tokens]


def test_a_token_is_renewed_early_and_outlasts_a_failing_endpoint():
    clock, names = ManualClock(), iter("abc")
    with WebServer(
        lambda _: (200, json.dumps({"access_token": next(names), "expires_in": "100"}).encode())
    ) as endpoint:
        tokens = Tokens(OAuth(token_url=endpoint.url, client_id="c", client_secret="s3cret").validated(), clock)

        def after(seconds):
            clock.sleep(seconds)
            return tokens.current()

        assert [after(0), after(79), after(2)] == ["a", "a", "b"]
        endpoint.answer = lambda _: (503,)
        assert [after(81), after(18)] == ["b", "b"]
        with pytest.raises(Outage, match="is not available: status 503"):
            after(2)


def test_the_token_endpoints_certificate_is_checked(authority, server_identity, stranger):
    with TokenEndpoint(tls=Ssl(key_store_file=server_identity.pem).server_context()) as endpoint:

        def fetch(trusted, host=HOST):
            changes = {"ssl": {"trust_store_file": trusted.pem}, "token-url": endpoint.url.replace(HOST, host)}
            return Tokens(OAuth.model_validate(endpoint.oauth(**changes)), ManualClock()).current()

        with pytest.raises(VoltrayError, match="not trusted"):
            fetch(stranger)
        with pytest.raises(VoltrayError, match="another host name"):
            fetch(authority, "localhost")
        assert not endpoint.requests
        assert [fetch(authority)] == endpoint.tokens
