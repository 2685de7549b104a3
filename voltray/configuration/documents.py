"""Reads a YAML file into plain data that remembers where each value stands."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import yaml

from voltray.core.errors import ConfigError

LARGEST_FILE_BYTES = 4 * 2**20
MOST_VALUES = 200_000
DEEPEST_NESTING = 64

_TAG = "tag:yaml.org,2002:"
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
_NO_BREAK_SPACES = "there are no-break spaces here, as in text copied from a web page; use plain ones"
_STRAY_SPACE = re.compile(f"(?:^|^-|:){_NO_BREAK_SPACE}|{_NO_BREAK_SPACE}$")
_QUOTED_TEXT = re.compile(r" '[^'<][^']{2,}'")


class Place(NamedTuple):
    """Where a value was given."""

    file: str
    line: int = 0
    value_line: int = 0
    """Where the value's own text begins, which for a script is below its key."""
    text: str | None = None
    """A number or a truth value as it was typed, for an option that wants text."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


NOWHERE = Place("the configuration")


class Block(dict[Any, Any]):
    """A mapping, with its own place and that of each key."""

    def __init__(self, place: Place = NOWHERE) -> None:
        self.place = place
        self.places: dict[Any, Place] = {}

    def put(self, key: Any, value: Any, place: Place) -> None:
        self[key], self.places[key] = value, place

    def without(self, *keys: str) -> Block:
        rest = Block(self.place)
        for key in self:
            if key not in keys:
                rest.put(key, self[key], self.places[key])
        return rest


class Items(list[Any]):
    """A list, with the place of each item."""

    def __init__(self) -> None:
        self.places: list[Place] = []

    def put(self, value: Any, place: Place) -> None:
        self.append(value)
        self.places.append(place)


def located(value: Any, place: Place = NOWHERE) -> Any:
    """Python's mappings and lists as if they had been read at one place."""
    if isinstance(value, Mapping) and not isinstance(value, Block):
        block = Block(place)
        for key, item in value.items():
            block.put(key, located(item, place), place)
        return block
    if type(value) is list:
        items = Items()
        for item in value:
            items.put(located(item, place), place)
        return items
    return value


def each_item(value: Any, place: Place) -> list[tuple[Any, Place]]:
    """A list's items with their places. Anything else stands for a list of one, and null for an empty one."""
    if isinstance(value, Items):
        return list(zip(value, value.places, strict=True))
    return [] if value is None else [(value, place)]


class _Loader(yaml.SafeLoader):
    """Reads as YAML 1.2 does. In 1.1, `NO` and the key `on` are truth values, `0123` is 83, and `1:30` is 90."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


for _kind, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"0|-?[1-9][0-9]{0,99}",
    "float": r"-?(?:(?:0|[1-9][0-9]*)?\.[0-9]+|(?:0|[1-9][0-9]*)(?=[eE]))(?:[eE][-+]?[0-9]+)?|-?\.inf|\.nan",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(f"(?:{_pattern})$"), None)


def scalar(text: str) -> Any:
    """Text from a command line as the number or truth value that it would be in a file, or else as it is."""
    loader = _Loader("")
    tag = loader.resolve(yaml.ScalarNode, text, (True, False))
    typed = tag.removeprefix(_TAG) in ("bool", "int", "float")
    return loader.construct_object(yaml.ScalarNode(tag, text)) if typed else text


def read_document(file: str | Path) -> Block:
    """The settings of a file; none if it is empty. Errors never quote a value, which could be a password."""
    try:
        with open(file, "rb") as stream:
            content = stream.read(LARGEST_FILE_BYTES + 1)
        if len(content) > LARGEST_FILE_BYTES:
            raise ConfigError(f"{file} is larger than {LARGEST_FILE_BYTES // 2**20} MB")
        roots = [root for root in yaml.compose_all(content, _Loader) if root.tag != _TAG + "null"]
        if len(roots) > 1:
            raise ConfigError(f"{file}:{roots[1].start_mark.line + 1}: a second document begins; a file holds one")
        whole = Place(str(file), roots[0].start_mark.line + 1 if roots else 0)
        if roots and not isinstance(roots[0], yaml.MappingNode):
            raise ConfigError(f'{whole}: expected settings, each like "name: value"')
        settings: Block = _Builder(str(file)).build(roots[0], whole, 0) if roots else Block(whole)
        return settings
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_syntax_problem(str(file), error)) from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{file} is not UTF-8 or UTF-16 text ({error.reason}); save it as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{file} is nested more than {DEEPEST_NESTING} deep") from None


def _syntax_problem(file: str, error: yaml.MarkedYAMLError) -> str:
    problem = _QUOTED_TEXT.sub("", ", ".join(filter(None, [error.context, error.problem])))
    mark = error.problem_mark
    lines = (mark.buffer or "").splitlines()[max(0, mark.line - 1) : mark.line + 1] if mark else []
    if any(_NO_BREAK_SPACE in line for line in lines):
        problem = _NO_BREAK_SPACES
    elif "'`'" in problem:
        problem = "YAML allows no backtick here; take out Markdown's fences, or put the text in quotes"
    elif "'\\t'" in problem:
        problem = "YAML allows no tab here; use spaces"
    elif "but got '{'" in problem:
        problem += "; inside {...} or [...], put a value that has a ${placeholder} in quotes"
    elif "escape" in problem:
        problem += "; put text with backslashes, such as a Windows path, in single quotes"
    elif "end of stream" in problem or "<stream end>" in problem or "simple key" in problem:
        mark = error.context_mark or mark
    elif any(sign in problem for sign in ("alias", "anchor", "tag", "any token", "mapping values")):
        problem += "; check the indentation, and put text that holds YAML's own signs in quotes"
    return f"{file}:{mark.line + 1 if mark else 1}: {problem}"


class _Builder:
    """Makes only mappings, lists, text, numbers and truth values, whatever tags a file has."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._values = 0
        self._loader = _Loader("")

    def build(self, node: yaml.Node, place: Place, depth: int) -> Any:
        self._values += 1
        if self._values > MOST_VALUES:
            raise ConfigError(f"{self._file} has more than {MOST_VALUES:,} values, with its aliases expanded")
        if depth > DEEPEST_NESTING:
            raise RecursionError
        if isinstance(node, yaml.ScalarNode) and not node.style and _STRAY_SPACE.search(node.value):
            raise ConfigError(f"{self._place(node, node)}: {_NO_BREAK_SPACES}")
        kind = node.tag.removeprefix(_TAG)
        if isinstance(node, yaml.MappingNode) and kind == "map":
            return self._block(node, place, depth + 1)
        if isinstance(node, yaml.SequenceNode) and kind == "seq":
            items = Items()
            for child in node.value:
                here = self._place(child, child)
                items.put(self.build(child, here, depth + 1), here)
            return items
        if isinstance(node, yaml.ScalarNode) and kind in ("str", "null", "bool", "int", "float", "binary"):
            try:
                return self._loader.construct_object(node)
            except (ValueError, LookupError):
                raise ConfigError(f"{place}: the value is not of the type that its tag names") from None
        raise ConfigError(f'{place}: YAML tags are not read; put text that begins with "!" in quotes')

    def _place(self, key: yaml.Node, value: yaml.Node) -> Place:
        below = isinstance(value, yaml.ScalarNode) and value.style in ("|", ">")
        text = value.value if value.tag.removeprefix(_TAG) in ("bool", "int", "float") else None
        return Place(self._file, key.start_mark.line + 1, value.start_mark.line + 1 + below, text)

    def _block(self, node: yaml.MappingNode, place: Place, depth: int) -> Block:
        block, merged = Block(place), []
        for key_node, value_node in node.value:
            here = self._place(key_node, value_node)
            value = self.build(value_node, here, depth)
            if key_node.tag == _TAG + "merge":
                merged += each_item(value, here)
                continue
            key = self.build(key_node, here, depth)
            if isinstance(key, Block | Items):
                raise ConfigError(f'{here}: a key must be a name; put text that begins with "{{" or "[" in quotes')
            if key in block:
                raise ConfigError(f'{here}: "{key}" is given twice; it is also at {block.places[key]}')
            block.put(key, value, here)
        for other, here in merged:
            if not isinstance(other, Block):
                raise ConfigError(f'{here}: "<<" takes settings, or a list of them')
            for key in other:
                if key not in block:
                    block.put(key, other[key], other.places[key])
        return block
