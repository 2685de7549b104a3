import ssl
import tempfile
from pathlib import Path

import pytest
from certificates import PASSWORD
from cryptography.hazmat.primitives import serialization
from hypothesis import given, settings
from hypothesis import strategies as st
from network_help import write

from voltray import ConfigError, sinks
from voltray.core.addresses import Address, address
from voltray.core.security import Auth, OAuth, Ssl


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        (" db.example:21212 ", ("db.example", 21212)),
        ("db", ("db", 7)),
        ("[::1]:80", ("::1", 80)),
        ("::1", ("::1", 7)),
        (8080, ("here", 8080)),
        ("8080", ("here", 8080)),
        (":8080", ("here", 8080)),
        (("db", 1), ("db", 1)),
        ({"host": "::1", "port": "9", "hasBracketlessColons": True}, ("::1", 9)),
        ({"port": 9}, ("here", 9)),
    ],
)
def test_spellings_of_an_address(spelling, expected):
    assert address(spelling, 7, "here") == expected
    assert address(str(Address(*expected))) == expected


@pytest.mark.parametrize(
    "wrong", ["", "db", "db:0", "db:65536", "db:x", "a b:1", "tcp://u:s3cret@db:1", {"hots": "db"}]
)
def test_a_wrong_address_is_refused(wrong):
    with pytest.raises(ValueError, match=r"address|port") as refusal:
        address(wrong)
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize("kind", ["pem", "pkcs12", "jks"])
def test_every_kind_of_store_gives_the_same_whatever_its_name(kind, authority, client_identity, tmp_path):
    (trust := tmp_path / "trust.jks").write_bytes(getattr(authority, kind).read_bytes())
    passwords = {"trust_store_password": PASSWORD, "key_store_password": PASSWORD}
    pem = Ssl(trust_store_file=trust, key_store_file=getattr(client_identity, kind), **passwords).validated().pem()
    assert pem.trusted == authority.pem.read_text()
    assert pem.certificates.startswith(client_identity.certificate.read_text())
    assert pem.key.get_secret_value() == client_identity.key.read_text()
    assert "PRIVATE" not in repr(pem)


def test_a_pem_file_as_windows_saves_it_and_a_der_certificate(authority, tmp_path):
    edited = b"\xef\xbb\xbfBag Attributes\r\n" + authority.pem.read_bytes().replace(b"\n", b"\r\n")
    for content in (edited, authority.x509.public_bytes(serialization.Encoding.DER)):
        (tmp_path / "trust").write_bytes(content)
        assert Ssl(trust_store_file=tmp_path / "trust").pem().trusted == authority.pem.read_text()


def test_a_key_may_have_a_password_of_its_own(client_identity, tmp_path):
    locked = serialization.BestAvailableEncryption(b"key-s3cret")
    key = client_identity.private.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked)
    (tmp_path / "locked.pem").write_bytes(client_identity.certificate.read_bytes() + key)
    for store in (client_identity.jks_with("key-s3cret"), tmp_path / "locked.pem"):
        options = {"key_store_file": store, "key_store_password": PASSWORD}
        assert Ssl(**options, key_password="key-s3cret").pem().key.get_secret_value() == client_identity.key.read_text()
        with pytest.raises(ConfigError, match="the key's password is missing or wrong"):
            Ssl(**options).pem()


def test_what_is_wrong_with_a_store_is_named(authority, client_identity, server_identity):
    for options, complaint in [
        ({"key_store_file": client_identity.jks, "key_store_password": "x"}, "the store's password is wrong"),
        ({"key_store_file": client_identity.pkcs12}, "the store's password is missing or wrong"),
        ({"key_store_file": authority.pem}, "holds no private key"),
        ({"key_store_file": client_identity.certificate, "key_file": server_identity.key}, "no certificate for the"),
        ({"trust_store_file": client_identity.key}, "holds no certificate"),
        ({"trust_store_file": authority.folder / "absent"}, "absent: No such file"),
    ]:
        with pytest.raises(ConfigError, match=complaint):
            Ssl(**options).client_context()


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from(["pem", "pkcs12", "jks"]), st.integers(0, 4000), st.binary(max_size=4), st.booleans())
def test_a_damaged_store_gives_a_message_and_no_traceback(client_identity, kind, place, patch, cut):
    data = getattr(client_identity, kind).read_bytes()
    place %= len(data)
    damaged = client_identity.stem.with_suffix(".damaged")
    damaged.write_bytes(data[:place] + patch + (b"" if cut else data[place + len(patch) :]))
    try:
        Ssl(key_store_file=damaged, key_password=PASSWORD).client_context()
    except ConfigError as error:
        assert str(damaged) in str(error)


def test_a_trust_store_replaces_the_machines_authorities(authority):
    assert len(Ssl(trust_store_file=authority.pem).client_context().get_ca_certs()) == 1


def test_no_usable_key_ever_touches_the_disk(client_identity, tmp_path, monkeypatch):
    written, load = [], ssl.SSLContext.load_cert_chain
    store = client_identity.pkcs12
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(
        ssl.SSLContext,
        "load_cert_chain",
        lambda self, path, password: written.append(Path(path).read_bytes()) or load(self, path, password=password),
    )
    Ssl(key_store_file=store, key_store_password=PASSWORD).client_context()
    assert not list(tmp_path.iterdir())
    for guess in (None, PASSWORD.encode()):
        with pytest.raises((TypeError, ValueError), match=r"(?i)password|decrypt|deserialize"):
            serialization.load_pem_private_key(written[0], guess)


def test_options_do_not_show_their_secrets():
    auth, tls = Auth(username="u", password="s3cret"), Ssl(key_password="s3cret", trust_store_password="s3cret")
    oauth = OAuth(token_url="https://localhost/", client_id="c", client_secret="s3cret")
    for options in (
        sinks.mqtt("t", address="localhost", auth=auth, ssl=tls),
        sinks.mqtt(
            "t", address="localhost", auth={"username": "u", "password": "s3cret"}, ssl={"keyPassword": "s3cret"}
        ),
        sinks.http("https://localhost/s3cret", oauth=oauth, headers={"X-Key": "s3cret"}),
        sinks.kafka("t", bootstrap_servers="localhost:1", auth={"username": "u", "password": "s3cret"}),
    ):
        assert "s3cret" not in f"{options!r} {options} {options.validated()!r}"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"auth": {"password": "s3cret"}}, "give a username"),
        ({"auth": {"api_key": "s3cret"}}, "not an api_key"),
        ({"auth": {"username": "u", "pasword": "s3cret"}}, 'did you mean "password"'),
        ({"ssl": {"keyFile": "key.pem"}}, "needs its certificate"),
        ({"oauth": {"client-id": "c", "client-secret": "s3cret"}}, "oauth.token_url"),
    ],
)
def test_wrong_blocks_are_named_without_their_secrets(options, complaint):
    with pytest.raises(ConfigError, match=complaint) as refusal:
        write([], sinks.mqtt("t", address="localhost", **options))
    assert "s3cret" not in str(refusal.value)
