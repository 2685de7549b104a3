"""Certificate authorities for tests, and stores of every kind made from them.

    authority = Authority(tmp_path)
    server = authority.issue("server", hosts=["127.0.0.1"])
    server.certificate, server.key, server.pem, server.pkcs12, server.jks     # paths; stores open with PASSWORD
    authority.pem, authority.pkcs12, authority.jks                            # trust stores

Java's own keytool writes the JKS files, on first use.
"""

import ipaddress
import uuid
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, pkcs12

from voltray.sandbox import downloads

PASSWORD = "store-s3cret"
_LOCKED = serialization.BestAvailableEncryption(PASSWORD.encode())


def keytool(*arguments):
    downloads.run(downloads.java_home() / "bin" / "keytool", "-J-XX:TieredStopAtLevel=1", "-noprompt", *arguments)


def _write(path, data):
    path.write_bytes(data)
    return path


def _name(text):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _host(text):
    try:
        return x509.IPAddress(ipaddress.ip_address(text))
    except ValueError:
        return x509.DNSName(text)


def _certificate(name, key, issuer, issuer_key, extensions, days=2):
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        _name(issuer),
        _name(name),
        key.public_key(),
        x509.random_serial_number(),
        now - timedelta(days=2),
        now + timedelta(days=days),
    )
    builder = builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
    builder = builder.add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), False)
    for extension in extensions:
        builder = builder.add_extension(extension, not isinstance(extension, x509.SubjectAlternativeName))
    return builder.sign(issuer_key, hashes.SHA256())


class Authority:
    def __init__(self, folder):
        self.name = f"authority-{uuid.uuid4().hex[:8]}"
        self.folder = Path(folder) / self.name
        self.folder.mkdir(parents=True)
        self.key = rsa.generate_private_key(65537, 2048)
        signs = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        self.x509 = _certificate(self.name, self.key, self.name, self.key, [x509.BasicConstraints(True, None), signs])
        self.pem = _write(self.folder / "trust.pem", self.x509.public_bytes(Encoding.PEM))

    def issue(self, name, hosts=("127.0.0.1",), days=2):
        """A certificate for a server or a client. With negative `days` it has expired."""
        return Identity(self, name, hosts, days)

    @cached_property
    def pkcs12(self):
        entry = pkcs12.PKCS12Certificate(self.x509, b"authority")
        return _write(self.folder / "trust.p12", pkcs12.serialize_java_truststore([entry], _LOCKED))

    @cached_property
    def jks(self):
        path = self.folder / "trust.jks"
        keytool("-importcert", "-file", self.pem, "-keystore", path, "-storetype", "jks", "-storepass", PASSWORD)
        return path


class Identity:
    def __init__(self, authority, name, hosts, days):
        self.authority = authority
        self.stem = authority.folder / name
        self.private = rsa.generate_private_key(65537, 2048)
        names = x509.SubjectAlternativeName([_host(host) for host in hosts])
        self.x509 = _certificate(name, self.private, authority.name, authority.key, [names], days)
        key = self.private.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())
        self.key = _write(self.stem.with_suffix(".key"), key)
        self.certificate = _write(self.stem.with_suffix(".crt"), self.x509.public_bytes(Encoding.PEM))
        self.pem = _write(self.stem.with_suffix(".pem"), key + self.certificate.read_bytes())

    @cached_property
    def pkcs12(self):
        data = pkcs12.serialize_key_and_certificates(b"own", self.private, self.x509, [self.authority.x509], _LOCKED)
        return _write(self.stem.with_suffix(".p12"), data)

    @cached_property
    def jks(self):
        return self.jks_with(PASSWORD)

    def jks_with(self, key_password):
        path = self.stem.with_suffix(f".{uuid.uuid4().hex[:4]}.jks")
        keytool(
            *("-importkeystore", "-srckeystore", self.pkcs12, "-srcstorepass", PASSWORD, "-srcalias", "own"),
            *("-destkeystore", path, "-deststoretype", "jks", "-deststorepass", PASSWORD, "-destkeypass", key_password),
        )
        return path
