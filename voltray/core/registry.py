"""Finds connectors and formats, ours and users' alike, through entry points."""

from __future__ import annotations

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from voltray.core.errors import ConfigError, suggestion


@cache
def installed(role: str) -> dict[str, EntryPoint]:
    """The entry points of the group `voltray.<role>s`, by name."""
    return {point.name: point for point in entry_points(group=f"voltray.{role}s")}


def load(role: str, kind: str) -> Any:
    """The options class of a connector. Hyphens in `kind` stand for underscores."""
    point = installed(role).get(kind.replace("-", "_"))
    if point is None:
        raise ConfigError(f'there is no {role} "{kind}"{suggestion(kind, installed(role))}')
    try:
        return point.load()
    except ModuleNotFoundError as error:
        if not point.extras:
            raise
        package = point.dist.name if point.dist else "its package"
        raise ConfigError(
            f'The {kind} {role} needs {error.name}: install {package} with the "{point.extras[0]}" extra'
        ) from None


def attribute(role: str, name: str) -> Any:
    """Serves `sources.kafka` and its like, importing a connector only when it is used."""
    if name not in installed(role):
        raise AttributeError(f'there is no {role} "{name}"{suggestion(name, installed(role))}')
    return load(role, name)
