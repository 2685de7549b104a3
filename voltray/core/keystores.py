"""Reads certificates and private keys from PEM, PKCS#12 and JKS files, into memory alone."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, pkcs12

from voltray.core.errors import ConfigError

LARGEST_STORE = 16 * 2**20

_JKS_MAGIC = bytes.fromhex("feedfeed")
_JCEKS_MAGIC = bytes.fromhex("cececece")
_JKS_KEY_ENTRY = 1
_JKS_DIGEST_SALT = b"Mighty Aphrodite"
_SHA1_BYTES = 20


@dataclass
class Store:
    certificates: list[x509.Certificate] = field(default_factory=list)
    """With a key, its own certificate comes first."""
    key: PrivateKeyTypes | None = field(default=None, repr=False)

    def certificates_pem(self) -> str:
        return "".join(each.public_bytes(Encoding.PEM).decode() for each in self.certificates)

    def key_pem(self, password: bytes | None = None) -> str:
        assert self.key
        encryption = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
        return self.key.private_bytes(Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption).decode()


def read_trust(path: Path, password: str | None) -> Store:
    """The certificates in a file."""
    store = _read(path, password, None, with_key=False)
    if not store.certificates:
        raise ConfigError(f"the trust store {path} holds no certificate")
    return store


def read_identity(path: Path, key_file: Path | None, password: str | None, key_password: str | None) -> Store:
    """A private key with its chain of certificates. The key's password is by default the store's."""
    store = _read(path, password, key_password or password, with_key=key_file is None)
    key = _read(key_file, password, key_password or password, with_key=True).key if key_file else store.key
    if key is None:
        raise ConfigError(f"{key_file or path} holds no private key; a key in a file of its own goes in key_file")
    own = [each for each in store.certificates if each.public_key() == key.public_key()]
    if not own:
        raise ConfigError(f"the key store {path} holds no certificate for the private key")
    return Store([own[0], *(each for each in store.certificates if each not in own)], key)


def _read(path: Path, password: str | None, key_password: str | None, with_key: bool) -> Store:
    """The kind of store is told by its content: Java's tools write PKCS#12 under the name .jks."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(LARGEST_STORE + 1)
        if len(data) > LARGEST_STORE:
            raise ValueError(f"it is larger than {LARGEST_STORE:,} bytes")
        if data.startswith(_JCEKS_MAGIC):
            raise ValueError("it is a JCEKS store; convert it with keytool -importkeystore -deststoretype pkcs12")
        if data.startswith(_JKS_MAGIC):
            return _read_jks(data, password, key_password, with_key)
        if b"-----BEGIN " in data:
            return _read_pem(data, key_password, with_key)
        return _read_der(data, password)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"cannot read {path}: {error}") from None


def _read_pem(data: bytes, key_password: str | None, with_key: bool) -> Store:
    store = Store()
    try:
        if b"-----BEGIN CERTIFICATE" in data:
            store.certificates = x509.load_pem_x509_certificates(data)
    except ValueError:
        raise ValueError("a certificate in it is damaged") from None
    if with_key and b"PRIVATE KEY-----" in data:
        secret = key_password.encode() if key_password and b"ENCRYPTED" in data else None
        try:
            store.key = serialization.load_pem_private_key(data, secret)
        except (TypeError, ValueError):
            raise ValueError("the key's password is missing or wrong, or the key is damaged") from None
    return store


def _read_der(data: bytes, password: str | None) -> Store:
    try:
        return Store([x509.load_der_x509_certificate(data)])
    except ValueError:
        pass
    try:
        key, own, others = pkcs12.load_key_and_certificates(data, password.encode() if password else None)
    except ValueError:
        raise ValueError("the store's password is missing or wrong, or it is no PEM, PKCS#12 or JKS file") from None
    return Store([own, *others] if own else others, key)


def _read_jks(data: bytes, password: str | None, key_password: str | None, with_key: bool) -> Store:
    body, digest = data[:-_SHA1_BYTES], data[-_SHA1_BYTES:]
    # As in Java, a store that is opened without a password goes unchecked.
    if password and hashlib.sha1(password.encode("utf-16-be") + _JKS_DIGEST_SALT + body).digest() != digest:
        raise ValueError("the store's password is wrong, or the file is damaged")
    entries = list(_jks_entries(body))
    keyed = [(protected, chain) for protected, chain in entries if protected]
    if not with_key or not keyed:
        return Store([chain[0] for _, chain in entries if chain])
    if len(keyed) > 1:
        raise ValueError(f"it holds {len(keyed)} private keys; give a store with only the one to use")
    protected, chain = keyed[0]
    return Store(chain, _open_jks_key(protected, key_password or ""))


def _jks_entries(body: bytes) -> Iterator[tuple[bytes | None, list[x509.Certificate]]]:
    """Each entry's protected key, if it has one, and its certificates."""
    stream = io.BytesIO(body)

    def take(size: int) -> bytes:
        if len(part := stream.read(size)) < size:
            raise ValueError("the file is cut short")
        return part

    def number(size: int = 4) -> int:
        return int.from_bytes(take(size))

    def certificate() -> x509.Certificate:
        if version > 1:
            take(number(2))  # Its type, which is always X.509.
        return x509.load_der_x509_certificate(take(number()))

    _, version, count = number(), number(), number()
    for _ in range(count):
        kind, _alias, _date = number(), take(number(2)), number(8)
        if kind == _JKS_KEY_ENTRY:
            yield take(number()), [certificate() for _ in range(number())]
        else:
            yield None, [certificate()]


def _open_jks_key(protected: bytes, password: str) -> PrivateKeyTypes:
    """Undo JKS's own cipher: a salt, the key masked by a chain of SHA-1 digests, and a checksum."""
    sequence, _ = _der_element(protected)
    _algorithm, rest = _der_element(sequence)
    sealed, _ = _der_element(rest)
    block, masked, checksum = sealed[:_SHA1_BYTES], sealed[_SHA1_BYTES:-_SHA1_BYTES], sealed[-_SHA1_BYTES:]
    secret = password.encode("utf-16-be")
    mask = bytearray()
    while len(mask) < len(masked):
        block = hashlib.sha1(secret + block).digest()
        mask += block
    key = bytes(one ^ other for one, other in zip(masked, mask, strict=False))
    if hashlib.sha1(secret + key).digest() != checksum:
        raise ValueError("the key's password is missing or wrong")
    return serialization.load_der_private_key(key, None)


def _der_element(data: bytes) -> tuple[bytes, bytes]:
    """The content of the first element, and what follows it."""
    first = int.from_bytes(data[1:2])
    start = 2 + (first & 0x7F if first & 0x80 else 0)
    end = start + (int.from_bytes(data[2:start]) if first & 0x80 else first)
    return data[start:end], data[end:]
