import pytest
from certificates import PASSWORD
from network_help import HOST, MqttPeer, TokenEndpoint, reading, unique, write, writer_of

from voltray import VoltrayError, sinks, sources
from voltray.sandbox.mosquitto import MosquittoServer
from voltray.sandbox.server import free_port
from voltray.testing import eventually

USERS = {"alice": "mqtt-s3cret"}
LOGIN = {"username": "alice", "password": "mqtt-s3cret"}


@pytest.fixture(scope="module")
def broker(authority, server_identity):
    ports = {"tls": free_port(), "mutual": free_port()}
    tls = [f"certfile {server_identity.certificate}", f"keyfile {server_identity.key}"]
    settings = [f"listener {ports['tls']} {HOST}", *tls]
    settings += [f"listener {ports['mutual']} {HOST}", *tls, f"cafile {authority.pem}", "require_certificate true"]
    with MosquittoServer(settings=settings, users=USERS) as server:
        server.at = {name: f"{HOST}:{port}" for name, port in ports.items()} | {"plain": server.address}
        server.at["by name"] = f"localhost:{ports['tls']}"
        yield server


def round_trip(**connection):
    topic = unique("topic")
    with reading(sources.mqtt(topic, format="text", **connection)) as job:
        assert write(["one"], sinks.mqtt(topic, **connection)) == []
        job.until(lambda: job.kept.records)
    return job.kept.records


def test_a_password(broker):
    assert round_trip(address=broker.address, auth=LOGIN) == ["one"]


def test_tls(broker, authority):
    assert round_trip(address=broker.at["tls"], auth=LOGIN, ssl={"trust_store_file": authority.pem}) == ["one"]


@pytest.mark.parametrize("kind", ["pem", "pkcs12", "jks"])
def test_mutual_tls(broker, authority, client_identity, kind):
    stores = {"trustStoreFile": getattr(authority, kind), "keyStoreFile": getattr(client_identity, kind)}
    ssl = stores | {"trustStorePassword": PASSWORD, "keyStorePassword": PASSWORD}
    assert round_trip(address=broker.at["mutual"], auth=LOGIN, ssl=ssl) == ["one"]


def test_each_refusal_is_fatal_at_the_start_and_says_why(broker, authority, stranger):
    trust, wrong = {"trust_store_file": authority.pem}, LOGIN | {"password": "wrong-s3cret"}
    for listener, options, complaint in [
        ("plain", {"auth": wrong}, "refused our login: Not authorized"),
        ("plain", {"auth": wrong, "version": "3.1.1"}, "refused our login: Not authorized"),
        ("plain", {"auth": None}, "refused our login: Not authorized"),
        ("tls", {"ssl": {"trust_store_file": stranger.pem}}, "certificate that is not trusted"),
        ("tls", {"ssl": True}, "certificate that is not trusted"),
        ("tls", {}, "it may want ssl"),
        ("by name", {"ssl": trust}, "certificate for another host name"),
        ("mutual", {"ssl": trust}, "certificate that it trusts"),
        ("mutual", {"ssl": trust | {"key_store_file": stranger.issue("client").pem}}, "certificate that it trusts"),
    ]:
        connection = {"address": broker.at[listener], "auth": LOGIN, **options}
        with pytest.raises(VoltrayError, match=complaint) as by_sink:
            write(["one"], sinks.mqtt("topic", **connection))
        with pytest.raises(VoltrayError, match=complaint) as by_source, reading(sources.mqtt("t", **connection)) as job:
            job.wait()
        assert "s3cret" not in f"{by_sink.value} {by_source.value}"


def accepting(broker, user):
    """Mosquitto has no OAuth of its own, so it is told each token as a password. The one before then stops working."""

    def accept(token):
        reloads = broker.output().count("Reloading config")
        broker.set_users(USERS | {user: token})
        eventually(lambda: broker.output().count("Reloading config") > reloads)

    return accept


def test_the_sink_renews_its_token(broker):
    topic = unique("topic")
    with (
        TokenEndpoint(life=2, on_token=accepting(broker, TokenEndpoint.CLIENT)) as endpoint,
        MqttPeer(broker, topic, login=tuple(LOGIN.values())) as peer,
    ):
        writer, encode = writer_of(sinks.mqtt(topic, address=broker.address, oauth=endpoint.oauth(scopes="a,b")))
        sent = []
        while len(endpoint.tokens) < 3:
            sent.append(b"%d" % len(sent))
            assert writer.write(encode(sent[-1:])) == []
            writer._context.clock.sleep(0.2)
        writer.close()
        eventually(lambda: peer.payloads() == sent)
    assert endpoint.requests[0].body == b"grant_type=client_credentials&scope=a+b"


def test_the_source_renews_its_token(broker):
    topic, sent = unique("topic"), []
    with (
        TokenEndpoint(life=2, on_token=accepting(broker, "device")) as endpoint,
        MqttPeer(broker, login=tuple(LOGIN.values())) as peer,
    ):
        login = {"oauth": endpoint.oauth(), "auth": {"username": "device"}}
        with reading(sources.mqtt(topic, address=broker.address, format="text", **login)) as job:
            while len(endpoint.tokens) < 4:
                sent.append(str(len(sent)))
                peer.publish(topic, sent[-1:])
                job.until(lambda: sent[-1] in job.kept.records)
                job.advance("200ms")
    assert list(dict.fromkeys(job.kept.records)) == sent


def test_a_wrong_client_secret_and_a_token_that_the_broker_refuses_are_fatal(broker):
    with TokenEndpoint() as endpoint:
        wrong = endpoint.oauth(**{"client-secret": "wrong-s3cret"})
        with pytest.raises(VoltrayError, match=r'refused the client "client-1": status 401, invalid_client$'):
            write(["one"], sinks.mqtt("topic", address=broker.address, oauth=wrong))
        with pytest.raises(VoltrayError, match=r"refused our login: Not authorized$"):
            write(["one"], sinks.mqtt("topic", address=broker.address, oauth=endpoint.oauth()))
