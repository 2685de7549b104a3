"""Network addresses, in every spelling that options accept."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic_core import CoreSchema, core_schema

LOOPBACK = "127.0.0.1"

_HOST = re.compile(r"[\w.%:-]+")
_HOST_AND_PORT = re.compile(r"(?:\[(?P<bracketed>.+)\]|(?P<host>[^:]*))(?::(?P<port>.*))?")
# VoltSP's mappings may carry the last of these, which only describes the host.
_MAPPING_KEYS = {"host", "port", "hasBracketlessColons"}


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def address(value: object, default_port: int | None = None, default_host: str | None = None) -> Address:
    """Read "host:port", "[::1]:port", a host or a port alone, a pair, or a mapping of `host` and `port`."""
    host, port = _host_and_port(value)
    host = host or default_host
    port = default_port if port in (None, "") else port
    if not isinstance(host, str) or not _HOST.fullmatch(host):
        raise ValueError('an address needs a host name or an IP address; write it like "localhost:9000"')
    if port is None:
        raise ValueError(f'"{host}" needs a port; write it like "{Address(host, 9000)}"')
    if not str(port).isdecimal() or not 0 < int(port) < 2**16:
        raise ValueError(f'the port of "{host}" must be a number from 1 to 65535')
    return Address(host, int(port))


def _host_and_port(value: object) -> tuple[Any, Any]:
    if isinstance(value, tuple) and len(value) == 2:
        return value
    if isinstance(value, Mapping) and value.keys() <= _MAPPING_KEYS:
        return str(value.get("host") or "").strip("[]"), value.get("port")
    if not isinstance(value, str | int):
        raise ValueError('an address is "host:port", or a mapping of "host" and "port"')
    text = str(value).strip()
    if "/" in text or "@" in text:
        # Not quoted, since a URL can hold a password.
        raise ValueError('an address is "host:port", not a URL; TLS goes in "ssl" and credentials in "auth"')
    if text.isdecimal():
        return None, text
    if parts := _HOST_AND_PORT.fullmatch(text) if text.count(":") < 2 or text.startswith("[") else None:
        return parts["bracketed"] or parts["host"], parts["port"]
    return text, None


@dataclass(frozen=True)
class AddressRule:
    """Annotates an option as an address, with the parts that may be left out. Read the option with `address`.

    As in `Annotated[Address | str, AddressRule(port=1883)]`. With `many`, the option is a list of at least one, which
    users may also give as one text with commas.
    """

    port: int | None = None
    host: str | None = None
    many: bool = False

    def _read(self, value: Any) -> Address | list[Address]:
        if not self.many:
            return address(value, self.port, self.host)
        if isinstance(value, str):
            value = value.split(",")
        if isinstance(value, Address) or not isinstance(value, list | tuple):
            value = [value]
        if not value:
            raise ValueError("give at least one address")
        return [address(each, self.port, self.host) for each in value]

    def __get_pydantic_core_schema__(self, *_: object) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(self._read)

    def __get_pydantic_json_schema__(self, *_: object) -> dict[str, Any]:
        return {"type": ["string", "object", *["integer"] * bool(self.host), *["array"] * self.many]}
