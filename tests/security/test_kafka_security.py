import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from certificates import PASSWORD
from confluent_kafka.admin import ScramCredentialInfo, ScramMechanism, UserScramCredentialUpsertion
from network_help import HOST, write

from voltray import Pipeline, VoltrayError, sinks, sources
from voltray.core.clock import Clock
from voltray.sandbox import KafkaServer
from voltray.sandbox.server import free_port
from voltray.testing import LogSource, Simulation, eventually, run

LISTENERS = {"TLS": "SSL", "MUTUAL": "SSL", "LOGIN": "SASL_SSL", "BARE": "SASL_PLAINTEXT"}
LOGIN = {"username": "alice", "password": "kafka-s3cret"}
MODULE = "org.apache.kafka.common.security"


def set_password(broker, user, password, mechanism=ScramMechanism.SCRAM_SHA_256):
    change = UserScramCredentialUpsertion(user, ScramCredentialInfo(mechanism, 4096), password.encode())
    broker.admin.alter_user_scram_credentials([change])[user].result()


@pytest.fixture(scope="module")
def broker(authority, server_identity):
    server = KafkaServer()
    server.at = {name: f"{HOST}:{free_port()}" for name in LISTENERS}
    server.properties["listeners"] += "".join(f",{name}://{address}" for name, address in server.at.items())
    server.properties["listener.security.protocol.map"] += "".join(f",{a}:{b}" for a, b in LISTENERS.items())
    server.properties |= {
        "ssl.keystore.type": "PKCS12",
        "ssl.keystore.location": server_identity.pkcs12,
        "ssl.keystore.password": PASSWORD,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": authority.pem,
        "listener.name.mutual.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
        "listener.name.bare.sasl.enabled.mechanisms": "SCRAM-SHA-256",
        "listener.name.bare.scram-sha-256.connections.max.reauth.ms": 1500,
        "listener.name.login.plain.sasl.jaas.config": (
            f'{MODULE}.plain.PlainLoginModule required user_alice="{LOGIN["password"]}";'
        ),
        **{
            f"listener.name.{listener}.scram-sha-{bits}.sasl.jaas.config": f"{MODULE}.scram.ScramLoginModule required;"
            for listener, bits in (("login", 256), ("login", 512), ("bare", 256))
        },
    }
    with server:
        for mechanism in (ScramMechanism.SCRAM_SHA_256, ScramMechanism.SCRAM_SHA_512):
            set_password(server, *LOGIN.values(), mechanism)
        yield server


@pytest.fixture
def trust(authority):
    return {"trust_store_file": authority.pem}


def copy(broker, **connection):
    """The sink is given nothing, so it must borrow the source's servers and security."""
    before, after = broker.create_topic(), broker.create_topic()
    broker.send(before, ["one"])
    stream = Pipeline().consume_from_source(sources.kafka(before, format="text", bounded=True, **connection))
    run(stream.terminate_with_sink(sinks.kafka(after)), clock=Clock())
    return [message.value() for message in broker.read(after)]


def test_tls(broker, trust):
    assert copy(broker, bootstrap_servers=broker.at["TLS"], ssl=trust) == [b"one"]


@pytest.mark.parametrize("kind", ["pem", "pkcs12", "jks"])
def test_mutual_tls(broker, authority, client_identity, kind):
    stores = {"trustStoreFile": getattr(authority, kind), "keyStoreFile": getattr(client_identity, kind)}
    ssl = stores | {"trustStorePassword": PASSWORD, "keyStorePassword": PASSWORD}
    assert copy(broker, bootstrap_servers=broker.at["MUTUAL"], ssl=ssl) == [b"one"]


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "scram-sha-512"])
def test_sasl(broker, trust, mechanism):
    assert copy(broker, bootstrap_servers=broker.at["LOGIN"], ssl=trust, auth=LOGIN, sasl_mechanism=mechanism) == [
        b"one"
    ]


def test_a_sink_with_servers_of_its_own_is_not_given_the_sources_credentials():
    source = sources.kafka("in", bootstrap_servers="here:1", bounded=True, ssl=True, auth=LOGIN)
    stream = Pipeline().consume_from_source(source).terminate_with_sink(sinks.kafka("out", bootstrap_servers="there:1"))
    (sink,) = stream.pipeline.plan().sinks.values()
    assert (sink.ssl, sink.auth) == (None, None)


def test_each_refusal_is_fatal_at_the_start_and_says_why(broker, trust, stranger, server_identity):
    topic, wrong = broker.create_topic(), LOGIN | {"password": "wrong-s3cret"}
    at = broker.at | {"BY_NAME": broker.at["TLS"].replace(HOST, "localhost")}
    cases = [
        ("LOGIN", {"ssl": trust, "auth": wrong}, "refused us.*Invalid username or password"),
        ("LOGIN", {"ssl": trust, "auth": wrong, "sasl_mechanism": "scram-sha-512"}, "refused us.*invalid credentials"),
        ("TLS", {"ssl": {"trust_store_file": stranger.pem}}, "certificate that is not trusted"),
        ("TLS", {"ssl": True}, "certificate that is not trusted"),
        ("BY_NAME", {"ssl": trust}, "certificate .*for another host name"),
        ("MUTUAL", {"ssl": trust}, "certificate that it trusts"),
        ("MUTUAL", {"ssl": trust | {"key_store_file": stranger.issue("client").pem}}, "certificate that it trusts"),
        ("TLS", {}, "it may want ssl"),
    ]

    def attempt(listener, options, complaint):
        with pytest.raises(VoltrayError, match=complaint) as refusal:
            write(["one"], sinks.kafka(topic, bootstrap_servers=at[listener], **options))
        assert "s3cret" not in str(refusal.value)

    with ThreadPoolExecutor(len(cases)) as threads:
        failures = [each.exception() for each in [threads.submit(attempt, *case) for case in cases]]
    assert not any(failures), "\n".join(map(str, failures))
    assert broker.read(topic) == []


def test_credentials_that_are_refused_for_a_while_lose_nothing(broker):
    topic, log, dead, pipeline = broker.create_topic(), LogSource(), sinks.memory(), Pipeline()
    set_password(broker, "bob", "right-s3cret")
    login = {"auth": {"username": "bob", "password": "right-s3cret"}, "sasl_mechanism": "scram-sha-256"}
    pipeline.on_error(dead_letter=dead)
    pipeline.consume_from_source(log).terminate_with_sink(
        sinks.kafka(topic, bootstrap_servers=broker.at["BARE"], **login)
    )
    committed_meanwhile = []

    def relent():
        try:
            eventually(lambda: "refused us" in "".join(job._hosts.seats["kafka", 0].meter.conditions.values()))
            committed_meanwhile.append(log.bookmarks["0"].position)
        finally:
            set_password(broker, "bob", "right-s3cret")

    with Simulation(pipeline, clock=Clock()) as job:
        log.append(["one"])
        job.run_until(lambda: "0" in log.bookmarks and log.bookmarks["0"].position == 1, "90s")
        set_password(broker, "bob", "other-s3cret")
        job.advance("3s")  # The broker has a session log in again after 1.5 s.
        threading.Thread(target=relent).start()
        log.append(["two", "three"])
        job.run_until(lambda: log.bookmarks["0"].position == 3, "120s")
    assert committed_meanwhile == [1]
    assert [message.value() for message in broker.read(topic)] == [b"one", b"two", b"three"]
    assert not dead.records
