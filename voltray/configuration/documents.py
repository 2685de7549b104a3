"""Reads a YAML file into plain data, remembering the line of each key."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from voltray.core.errors import ConfigError

KeyPath = tuple[str | int, ...]
MOST_VALUES = 200_000
DEEPEST_NESTING = 64


@dataclass
class Document:
    data: dict[str, Any] = field(default_factory=dict)
    places: dict[KeyPath, str] = field(default_factory=dict)
    """`file:line` for each key and list item."""

    def place(self, path: KeyPath) -> str | None:
        """Where a path stands, or else the nearest block round it."""
        return next((self.places[path[:end]] for end in range(len(path), 0, -1) if path[:end] in self.places), None)


def read_document(file: str | Path) -> Document:
    try:
        loader = yaml.SafeLoader(Path(file).read_bytes())
        root = loader.get_single_node()
        if root is None:
            return Document()
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError(f'{file}:{root.start_mark.line + 1}: expected settings, each like "name: value"')
        places: dict[KeyPath, str] = {}
        _locate(root, (), str(file), places)
        return Document(loader.construct_document(root), places)
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{file}:{line}: {', '.join(filter(None, [error.context, error.problem]))}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{file} is not UTF-8 or UTF-16 text: {error.reason}") from None
    except RecursionError:
        raise ConfigError(f"{file} is nested more than {DEEPEST_NESTING} deep") from None


def _locate(node: yaml.Node, path: KeyPath, file: str, places: dict[KeyPath, str]) -> None:
    if len(path) > DEEPEST_NESTING:
        raise RecursionError
    children: list[tuple[str | int, yaml.Node, yaml.Node]] = []
    if isinstance(node, yaml.MappingNode):
        children = [(str(key.value), key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(number, item, item) for number, item in enumerate(node.value)]
    for name, marker, child in children:
        here = f"{file}:{marker.start_mark.line + 1}"
        if (*path, name) in places:
            raise ConfigError(f'{here}: "{name}" is given twice; it is also at {places[*path, name]}')
        if len(places) >= MOST_VALUES:
            raise ConfigError(f"{file} has more than {MOST_VALUES:,} values, with its aliases expanded")
        places[*path, name] = here
        _locate(child, (*path, name), file, places)
