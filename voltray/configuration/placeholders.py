"""Replaces `${...}` by environment variables, properties, settings and secrets."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from voltray.configuration.aws import SecretsManager
from voltray.configuration.documents import DEEPEST_NESTING
from voltray.core.secrets import hide

LONGEST_VALUE = 2**22
MOST_LOOKUPS = 10_000

_BRACES = re.compile(r"[{}]")
_FIELDS_OF_AN_ARN = 7


class Verbatim(str):
    """Text whose placeholders have been replaced, so that a `${` left in it means nothing."""


class SecureText(str):
    """Text of the secure configuration: whatever its placeholders give is secret too."""


class Placeholders:
    """`setting` gives the configuration's value at a dotted path, or `None`."""

    def __init__(self, setting: Callable[[str], Any]) -> None:
        self._setting = setting
        self._aws = SecretsManager()
        self._resolving: list[str] = []
        self._lookups = 0

    def expand(self, value: Any) -> Any:
        """A plain copy of a value, with every text in it replaced. Raises a `ValueError` that names the placeholder."""
        if isinstance(value, Mapping):
            return {key: self.expand(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.expand(item) for item in value]
        if not isinstance(value, str) or isinstance(value, Verbatim) or "${" not in value:
            return value
        if not self._resolving:
            self._lookups = 0
        expanded = self._expand_text(value)
        if isinstance(value, SecureText):
            hide([as_text(expanded)])
        return expanded

    def _expand_text(self, text: str) -> Any:
        parts: list[str] = []
        done = length = 0
        while (start := text.find("${", done)) >= 0:
            end = _end_of_placeholder(text, start)
            if end is None:
                raise ValueError('a "${" is never closed; to keep it as text, write the value as ${{ text }}')
            inside, whole = text[start + 2 : end - 1], text[start:end] == text.strip()
            try:
                value = self._value(inside, whole)
            except ValueError:
                if whole or not isinstance(text, SecureText):
                    raise
                # What looks like a placeholder may be a piece of a password.
                raise ValueError("a ${...} in it has no value; to keep it as text, write ${{ text }}") from None
            if whole:
                return value
            parts += text[done:start], as_text(value)
            done, length = end, length + len(parts[-1])
            if length > LONGEST_VALUE:
                raise ValueError(f"its placeholders expand to more than {LONGEST_VALUE:,} characters")
        return "".join([*parts, text[done:]])

    def _value(self, inside: str, whole: bool) -> Any:
        if inside.startswith("{") and inside.endswith("}"):
            return inside[1:-1].strip()
        secret, rest = _prefix(inside.strip(), "secret")
        if secret and not whole:
            raise ValueError("a ${secret:...} must be the whole value")
        origin, rest = _prefix(rest, "env", "aws")
        fields = rest.split(":")
        name_length = _FIELDS_OF_AN_ARN if origin == "aws" and fields[0] == "arn" else 1
        name, default = ":".join(fields[:name_length]).strip(), fields[name_length:]
        self._lookups += 1
        if self._lookups > MOST_LOOKUPS or len(self._resolving) > DEEPEST_NESTING:
            raise ValueError("its placeholders refer to too many others")
        self._resolving.append(name)
        try:
            value = self._look_up(origin, name)
            if value is None and default:
                value = self.expand(":".join(default).strip())
        finally:
            self._resolving.pop()
        if value is None:
            raise ValueError(_unresolved(origin, name))
        if secret or origin == "aws":
            hide([as_text(value)])
        return value

    def _look_up(self, origin: str, name: str) -> Any:
        if origin == "aws":
            return self._aws.secret(name)
        # A setting such as `port: ${port:80}` does not mean itself.
        if not origin and name not in self._resolving[:-1] and (setting := self._setting(name)) is not None:
            return self.expand(setting)
        return os.environ.get(name, os.environ.get(_variable(name)))


def verbatim(value: Any) -> Any:
    """An expanded value, made safe to hand to code that may put it in an option."""
    if isinstance(value, dict):
        return {key: verbatim(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(verbatim, value))
    return Verbatim(value) if isinstance(value, str) and "${" in value else value


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(as_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _end_of_placeholder(text: str, start: int) -> int | None:
    depth = 0
    for brace in _BRACES.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth and (text[start + 2] != "{" or text[brace.start() - 1] == "}"):
            return brace.end()
    # The text of a literal need not pair its braces.
    closing = text.rfind("}}")
    return closing + 2 if text.startswith("${{", start) and closing > start else None


def _prefix(text: str, *prefixes: str) -> tuple[str, str]:
    head, colon, rest = text.partition(":")
    return (head.strip(), rest.strip()) if colon and head.strip() in prefixes else ("", text)


def _variable(name: str) -> str:
    return re.sub(r"\W", "_", name).upper()


def _unresolved(origin: str, name: str) -> str:
    if origin == "aws":
        return f'${{aws:{name}}} has no value: AWS Secrets Manager has no secret "{name}"'
    if origin == "env":
        return f"${{env:{name}}} has no value: set the environment variable, or write ${{env:{name}:default}}"
    return (
        f"${{{name}}} has no value: give --system-property {name}=..., a setting of that name, the environment "
        f"variable {_variable(name)}, or a default as in ${{{name}:default}}"
    )
