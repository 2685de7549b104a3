"""An application's settings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, overload

from pydantic import ConfigDict, TypeAdapter, ValidationError

from voltray.configuration.documents import NOWHERE, Block, Items, Place, each_item, located, read_document, scalar
from voltray.configuration.placeholders import Placeholders, SecureText, as_text, verbatim
from voltray.core.errors import ConfigError, suggestion
from voltray.core.secrets import hide

T = TypeVar("T")
Settings = str | Path | Mapping[str, Any] | None


class Configuration:
    """Settings from a YAML file, Helm values or a mapping, looked up by dotted path.

    Args:
        secure: further settings, whose values never appear in a log or an error.
        properties: values by dotted path, which win over both.
    """

    def __init__(
        self, settings: Settings = None, *, secure: Settings = None, properties: Mapping[str, str] = {}
    ) -> None:
        self.data = Block()
        """The settings as they were written, placeholders and all."""
        self.placeholders = Placeholders(lambda path: (_find(self.data, path) or [None])[0])
        self.update(settings)
        self.update(secure, secure=True)
        for path, text in properties.items():
            _override(self.data, path, scalar(text), Place(f"the property {path}", text=text))

    def update(self, settings: Configuration | Settings, *, secure: bool = False) -> None:
        """Lay further settings over these."""
        if isinstance(settings, Configuration):
            settings = settings.data
        block = read_document(settings) if isinstance(settings, str | Path) else located(settings or {})
        helm = {key: _find(block, f"streaming.{key}") for key in _HELM_KEYS}
        if not any(helm.values()):
            _merge(self.data, _concealed(block) if secure else block)
            return
        for key in ("pipeline.configuration", "pipeline.configurationSecure"):
            self.update(_block_at(key, helm[key]), secure=secure or key.endswith("Secure"))
        if class_name := helm["pipeline.className"]:
            self.data.put("className", *class_name)
        properties = _block_at("javaProperties", helm["javaProperties"])
        for path, value in (_concealed(properties) if secure else properties).items():
            _override(self.data, str(path), value, properties.places[path])

    @overload
    def get(self, path: str) -> Any: ...
    @overload
    def get(self, path: str, fallback: T) -> T: ...
    def get(self, path: str, fallback: Any = None) -> Any:
        """The value at a path such as "source.kafka.groupId". A fallback's type is enforced."""
        value, place = _find(self.data, path) or (None, NOWHERE)
        if value is None:
            return fallback
        try:
            value = verbatim(self.placeholders.expand(value))
        except ValueError as error:
            raise ConfigError(f'{place}: "{path}": {error}') from None
        if fallback is None or type(value) is type(fallback):
            return value
        try:
            return _like(fallback, value, place)
        except (ValidationError, TypeError):
            raise ConfigError(
                f'{place}: "{path}" must be of type {type(fallback).__name__}, like {fallback!r}'
            ) from None

    def __getitem__(self, path: str) -> Any:
        """The value at a path that must exist."""
        if not _find(self.data, path):
            raise ConfigError(f'the configuration has no "{path}"{suggestion(path, _paths(self.data))}')
        return self.get(path)

    def place(self, path: str) -> Place:
        return (_find(self.data, path) or (None, NOWHERE))[1]


_HELM_KEYS = ("pipeline.className", "pipeline.configuration", "pipeline.configurationSecure", "javaProperties")


def _block_at(key: str, found: tuple[Any, Place] | None) -> Block:
    value, place = found or (None, NOWHERE)
    if value and not isinstance(value, Block):
        raise ConfigError(f'{place}: "streaming.{key}" must hold settings, each like "name: value"')
    return value or Block()


def _like(fallback: Any, value: Any, place: Place) -> Any:
    if type(fallback) is str:
        if isinstance(value, dict) or (isinstance(value, list) and not all(type(each) is str for each in value)):
            raise TypeError
        return value if isinstance(value, str) else place.text or as_text(value)
    if isinstance(value, bool):
        raise TypeError
    if isinstance(fallback, list | tuple) and not isinstance(value, list | tuple | dict):
        value = [part.strip() for part in value.split(",")] if isinstance(value, str) else [value]
    return TypeAdapter(type(fallback), config=ConfigDict(arbitrary_types_allowed=True)).validate_python(value)


def _find(data: Any, path: str) -> tuple[Any, Place] | None:
    """Keys may themselves hold dots, as Kafka's properties do."""
    keys = data if isinstance(data, Block) else range(len(data)) if isinstance(data, Items) else ()
    for key in keys:
        if path == str(key):
            return data[key], data.places[key]
        if path.startswith(f"{key}.") and (found := _find(data[key], path.removeprefix(f"{key}."))):
            return found
    return None


def _paths(block: Block) -> Iterator[str]:
    for key, value in block.items():
        yield str(key)
        yield from (f"{key}.{rest}" for rest in (_paths(value) if isinstance(value, Block) else ()))


def _override(block: Block, path: str, value: Any, place: Place) -> None:
    if path in block:
        block.put(path, value, place)
        return
    head, _, rest = path.partition(".")
    inner = block.get(head)
    if isinstance(inner, Items) and rest:
        # An item is meant by its number or, as a resource is, by its name.
        name, _, below = rest.partition(".")
        for number, item in enumerate(inner):
            if isinstance(item, Block) and below and name in (str(number), item.get("name")):
                _override(item, below, value, place)
                return
            if rest == str(number):
                inner[number], inner.places[number] = value, place
                return
        raise ConfigError(f'{place}: "{head}" has no item "{name}"')
    if not rest or not isinstance(inner, Block | None):
        block.put(path, value, place)
        return
    if inner is None:
        block.put(head, Block(place), place)
    if head == "properties":
        block[head].put(rest, value, place)
    else:
        _override(block[head], rest, value, place)


def _merge(base: Block, over: Block) -> None:
    for key, value in over.items():
        earlier = base.get(key)
        if isinstance(earlier, Block) and isinstance(value, Block):
            _merge(earlier, value)
        elif key == "resources" and isinstance(earlier, Items) and isinstance(value, Items):
            named = {str(item.get("name")): item for item in earlier if isinstance(item, Block)}
            for item, place in each_item(value, NOWHERE):
                if isinstance(item, Block) and str(item.get("name")) in named:
                    _merge(named[str(item.get("name"))], item)
                else:
                    earlier.put(item, place)
        elif value is not None or key not in base:
            base.put(key, value, over.places[key])


def _concealed(block: Block) -> Block:
    found: list[str] = []

    def conceal(container: Block | Items, names_resources: bool = False) -> None:
        for key in container if isinstance(container, Block) else range(len(container)):
            value = container[key]
            if isinstance(value, Block | Items):
                conceal(value, key == "resources" or (names_resources and isinstance(container, Items)))
            elif value is not None and not isinstance(value, bool) and not (names_resources and key == "name"):
                if isinstance(value, str) and "${" in value:
                    container[key] = SecureText(value)
                else:
                    found.extend({str(value), container.places[key].text or ""})

    conceal(block)
    hide(found)
    return block
