"""An application's settings."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, overload

from pydantic import ConfigDict, TypeAdapter, ValidationError

from voltray.configuration.documents import Document, KeyPath, read_document
from voltray.core.errors import ConfigError, suggestion

T = TypeVar("T")
_ABSENT: Any = object()


class Configuration:
    """Settings from a YAML file or a mapping, looked up by dotted path."""

    def __init__(self, settings: str | Path | Mapping[str, Any] | None = None) -> None:
        self.document = read_document(settings) if isinstance(settings, str | Path) else Document(dict(settings or {}))

    @overload
    def get(self, path: str) -> Any: ...
    @overload
    def get(self, path: str, fallback: T) -> T: ...
    def get(self, path: str, fallback: Any = None) -> Any:
        """The value at a path such as "source.kafka.groupId". A fallback's type is enforced."""
        keys, value = _find(self.document.data, path)
        if value is _ABSENT or value is None:
            return fallback
        if fallback is None:
            return value
        settings = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)
        try:
            if isinstance(value, bool) and not isinstance(fallback, bool):
                raise TypeError
            return TypeAdapter(type(fallback), config=settings).validate_python(value)
        except (ValidationError, TypeError):
            place = self.document.place(keys) or "the configuration"
            raise ConfigError(
                f'{place}: "{path}" must be of type {type(fallback).__name__}, like {fallback!r}'
            ) from None

    def __getitem__(self, path: str) -> Any:
        """The value at a path that must exist."""
        if (value := _find(self.document.data, path)[1]) is _ABSENT:
            known = [".".join(map(str, keys)) for keys in self.document.places] or list(self.document.data)
            raise ConfigError(f'the configuration has no "{path}"{suggestion(path, known)}')
        return value


def _find(data: Any, path: str) -> tuple[KeyPath, Any]:
    """Keys may themselves hold dots, as Kafka's properties do."""
    if isinstance(data, list):
        data = {str(number): item for number, item in enumerate(data)}
    for key, value in data.items() if isinstance(data, Mapping) else ():
        if path == str(key):
            return (key,), value
        if path.startswith(f"{key}."):
            keys, found = _find(value, path.removeprefix(f"{key}."))
            if found is not _ABSENT:
                return (key, *keys), found
    return (), _ABSENT
