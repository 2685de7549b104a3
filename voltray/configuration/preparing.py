"""Makes settings ready for a connector's model: placeholders, code, and VoltSP's spellings."""

from __future__ import annotations

import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import polars as pl
from pydantic import SecretStr
from pydantic.alias_generators import to_camel

from voltray.configuration import voltsp
from voltray.configuration.documents import Block, Items, Place, each_item
from voltray.configuration.placeholders import Placeholders, as_text
from voltray.configuration.scripts import Scripts, is_code
from voltray.core.context import log
from voltray.core.options import Options

_SCRIPT = "script"
"""An option that is left as it is, since JavaScript has a `${...}` of its own."""


@dataclass
class Prepared:
    """One layer of a connector's settings, by field name."""

    values: dict[str, Any] = field(default_factory=dict)
    written: Block = field(default_factory=Block)
    """Those from a file, as they stand there."""
    problems: dict[str, str] = field(default_factory=dict)
    """For the options that could not be made ready."""


def alternatives(annotation: Any) -> list[Any]:
    """The types of a union, without their annotations."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return alternatives(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [each for argument in arguments for each in alternatives(argument)]
    return [annotation]


def takes_code(annotation: Any) -> bool:
    return any(each is pl.Expr or typing.get_origin(each) is Callable for each in alternatives(annotation))


class Preparer:
    def __init__(self, placeholders: Placeholders) -> None:
        self._expand = placeholders.expand
        self._scripts = Scripts(placeholders)

    def from_python(self, options: Options) -> Prepared:
        prepared = Prepared()
        for name, value in options.given().items():
            declared = type(options).model_fields.get(name)
            # An option of any type holds the user's records, such as a collection's, and those stay as they are.
            is_data = name == _SCRIPT or (declared and declared.annotation is Any and not isinstance(value, str))
            try:
                prepared.values[name] = value if is_data or options._given is None else self._python_value(value)
            except ValueError as error:
                prepared.problems[name] = str(error)
        return prepared

    def _python_value(self, value: Any) -> Any:
        if isinstance(value, Options) and value._given is not None:
            block = value._given if isinstance(value._given, Block) else None
            inner = self.from_python(value) if block is None else self.from_file(type(value), block)
            for name, problem in inner.problems.items():
                raise ValueError(f"{name}: {problem}")
            copy = value.model_copy()
            copy._given = inner.values
            return copy
        if type(value) is dict:
            return {key: self._python_value(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self._python_value, value))
        return self._expand(value) if isinstance(value, str) else value

    def from_file(self, model: type[Options], block: Block, overridden: Mapping[str, Any] = {}) -> Prepared:
        """`overridden` are the options that will win over these, and so need no reading."""
        prepared = Prepared()
        written = prepared.written = _by_field_name(model, block, prepared.problems)
        translations = voltsp.translations(model)
        for name, value in written.without().items():
            place, translation = written.places[name], translations.get(name)
            try:
                if isinstance(translation, voltsp.NoEffect):
                    log.warning('%s: "%s" has no effect: %s', place, name, translation.reason)
                elif isinstance(translation, voltsp.Refused):
                    prepared.problems[name] = translation.advice
                elif translation:
                    settings = translation(self._expand(value), others := {*overridden, *written})
                    if (ours := next(iter(settings))) in others:
                        log.warning('%s: "%s" has no effect: "%s" is set', place, name, to_camel(ours))
                    else:
                        prepared.values = settings | prepared.values
                        for ours in settings.keys() - written.keys():
                            written.put(ours, value, place)
                elif name == _SCRIPT:
                    prepared.values[name] = value
                elif name not in overridden or name == "properties":
                    declared = model.model_fields.get(name)
                    prepared.values[name] = self._file_value(value, declared.annotation if declared else Any, place)
            except ValueError as error:
                prepared.problems[name] = str(error)
        return prepared

    def _file_value(self, value: Any, annotation: Any, place: Place) -> Any:
        kinds = alternatives(annotation)
        if isinstance(value, Options):
            return self._python_value(value)
        if takes_code(annotation) and (is_code(value) or (isinstance(value, str) and str not in kinds)):
            return self._code(value, kinds, place)
        if isinstance(value, Block):
            return self._mapping(value, kinds)
        if isinstance(value, Items):
            return [self._file_value(item, _inner(kinds), here) for item, here in each_item(value, place)]
        value = self._expand(value)
        if isinstance(value, int | float) and _wants_text([*kinds, *alternatives(_inner(kinds))]):
            return place.text or as_text(value)
        return value

    def _code(self, value: Any, kinds: list[Any], place: Place) -> Any:
        if pl.Expr not in kinds:
            return self._scripts.function(value, place)
        return self._scripts.selector(value, place)

    def _mapping(self, block: Block, kinds: list[Any]) -> dict[Any, Any]:
        model = next((each for each in kinds if isinstance(each, type) and issubclass(each, Options)), None)
        if model is None:
            return {key: self._file_value(item, _inner(kinds), block.places[key]) for key, item in block.items()}
        inner = self.from_file(model, block)
        for name, problem in inner.problems.items():
            raise ValueError(f"{to_camel(name)}: {problem}")
        return inner.values


def _by_field_name(model: type[Options], block: Block, problems: dict[str, str]) -> Block:
    named = Block(block.place)
    for key, value in block.items():
        (name,) = model.by_field_name({str(key): value})
        if name in named and named.places[name].file == block.places[key].file:
            problems[name] = f"it is given twice, in two spellings; it is also at {named.places[name]}"
        named.put(name, value, block.places[key])
    return named


def _wants_text(kinds: list[Any]) -> bool:
    """A password or a topic may be all digits."""
    text, number = (any(each in kinds for each in group) for group in [(str, SecretStr, Path), (int, float, bool)])
    return text and not number


def _inner(kinds: list[Any]) -> Any:
    """The type of the items of a list, or of the values of a mapping."""
    for kind in kinds:
        origin = typing.get_origin(kind)
        if origin in (list, tuple, dict, Sequence, Mapping) and (arguments := typing.get_args(kind)):
            return arguments[0] if origin is tuple else arguments[-1]
    return Any
