"""Checks that a header's name and value stay one header."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator

_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_OF_THE_CONNECTION = {"connection", "content-length", "host", "transfer-encoding", "upgrade"}


def checked_headers(headers: Mapping[Any, Any]) -> dict[str, str]:
    """Lower-case names with their values as text. No message quotes a value, which may be a secret."""
    checked = {}
    for name, value in headers.items():
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError("a header's name may hold only letters, digits and marks such as a hyphen")
        if name.lower() in _OF_THE_CONNECTION:
            raise ValueError(f'the header "{name}" belongs to the connection, and cannot be set')
        text = value.decode() if isinstance(value, bytes) else str(value)
        if _CONTROL.search(text):
            raise ValueError(f'the header "{name}" holds a line break or another control character')
        if value is not None:
            checked[name.lower()] = text.encode().decode()  # Refuses a lone surrogate now, and not when sending.
    return checked


FixedHeaders = Annotated[Mapping[str, str | int], AfterValidator(checked_headers)]
