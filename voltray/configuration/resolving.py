"""Completes and validates connectors' options, gathering every problem with its place."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from voltray.configuration import voltsp
from voltray.configuration.configuration import Configuration
from voltray.configuration.documents import NOWHERE, Block, Items, Place, each_item
from voltray.configuration.preparing import Prepared, Preparer
from voltray.core import registry
from voltray.core.errors import ConfigError, suggestion
from voltray.core.options import O, Options, Resource

_SECTIONS = {"source": "source", "sink": "sink", "emitter": "emitter", "processors": "processor"}
_PARTS_OF_UNIONS = ("str", "int", "float", "bool", "callable", "datetime")
_UNKNOWN = object()
"""Stands for what would be borrowed from a source that is itself faulty."""


def options_from(model: type[O], block: Block) -> O:
    """A connector as a file gives it. It is validated with the plan, and its errors name its lines."""
    named = model.by_field_name({str(key): value for key, value in block.items()})
    options = model(**{name: value for name, value in named.items() if name in model.model_fields})
    options._given, options._place = block, str(block.place)
    return options


def settings_of(parent: Block, key: Any) -> Block:
    """The block under a key, which may be left empty."""
    value = Block(parent.places[key]) if parent[key] is None else parent[key]
    if not isinstance(value, Block):
        raise ConfigError(f'{parent.places[key]}: "{key}" must hold settings, each like "name: value"')
    return value


def listed_resources(parent: Block, problems: list[str]) -> Iterator[tuple[str, type[Resource] | None, Block]]:
    """The name, the model and the settings of each entry under `resources`. A faulty one has no model."""
    seen = set()
    for entry, place in each_item(parent.get("resources"), parent.places.get("resources", NOWHERE)):
        if not isinstance(entry, Block) or "name" not in entry or len(entry) != 2:
            problems.append(f'{place}: "resources" is a list; each has a "name" and one "kind: options"')
            continue
        name, (kind,) = str(entry["name"]), entry.without("name")
        if name in seen:
            problems.append(f'{place}: there is already a resource named "{name}"')
        seen.add(name)
        try:
            yield name, load("resource", kind, entry.places[kind]), settings_of(entry, kind)
        except ConfigError as error:
            problems += error.args
            yield name, None, Block()


def load(role: str, kind: Any, place: Place) -> Any:
    """A connector's model, by our name for it or by VoltSP's."""
    try:
        return registry.load(role, voltsp.our_kind(role, str(kind)))
    except ConfigError as error:
        if voltsp.is_missing(role, str(kind)):
            raise ConfigError(f'{place}: voltray has no counterpart of VoltSP\'s {role} "{kind}"') from None
        raise ConfigError(f"{place}: {error}") from None


class Resolver:
    """Code wins over the configuration, and that over what a sink borrows from the source."""

    def __init__(self, configuration: Configuration, resources: Mapping[str, Resource | None]) -> None:
        self.problems: list[str] = []
        self._preparer = Preparer(configuration.placeholders)
        self._resources: dict[str, Resource] = {}
        self._faulty_resources: set[str] = set()
        self._sections: dict[tuple[str, str], list[Block]] = {}
        self._read_sections(configuration.data)
        listed = {name: (model, block) for name, model, block in listed_resources(configuration.data, self.problems)}
        for name in dict.fromkeys([*listed, *resources]):
            model, block = listed.get(name, (None, Block()))
            resource = resources.get(name) or (model() if model else None)
            if resource is None and name not in listed:
                self.problems.append(f'the configuration has no resource "{name}"{suggestion(name, listed)}')
            if resource is None or (checked := self._validate(resource, block, {})) is resource:
                self._faulty_resources.add(name)
            else:
                self._resources[name] = checked

    def _read_sections(self, data: Block) -> None:
        for key, value in data.items():
            meant = difflib.get_close_matches(str(key).lower(), _SECTIONS, n=1, cutoff=0.75)
            if key not in _SECTIONS:
                if meant and isinstance(value, Block) and value.keys() & registry.installed(_SECTIONS[meant[0]]).keys():
                    self.problems.append(f'{data.places[key]}: nothing reads "{key}"; did you mean "{meant[0]}"?')
                continue
            for section, place in each_item(value, data.places[key]):
                if not isinstance(section, Block):
                    self.problems.append(f'{place}: "{key}" must hold settings, each like "kind: options"')
                    continue
                for kind in section:
                    self._read_section(_SECTIONS[key], section, kind)

    def _read_section(self, role: str, section: Block, kind: Any) -> None:
        if (role, kind) in voltsp.READ_BY_APPLICATIONS:
            return
        try:
            # A connector is loaded only if the pipeline uses it, so that one file can serve several.
            point = registry.installed(role).get(voltsp.our_kind(role, str(kind)).replace("-", "_"))
            if point is None:
                load(role, kind, section.places[kind])
            else:
                self._sections.setdefault((role, point.attr), []).append(settings_of(section, kind))
        except ConfigError as error:
            self.problems += error.args

    def resolve(self, options: O, source: Options | None = None) -> O:
        """A validated copy; or, with a problem noted, `options` itself."""
        blocks = self._sections.get((options.role, type(options).__name__), [Block()])
        # Where a list gives several processors of one kind, each takes the next.
        block = blocks.pop(0) if len(blocks) > 1 else blocks[0]
        own = options.by_field_name(block) | options.given()
        borrowed = options.fallback_settings(source, own) if source else {}
        if source and source._given is not None:
            attempted = type(source)(**dict.fromkeys(type(source).model_fields))
            borrowed = dict.fromkeys(options.fallback_settings(attempted, own), _UNKNOWN)
        return self._validate(options, block, borrowed)

    def resolve_alone(self, options: O) -> O:
        """Like `resolve`, for options that the configuration's sections are not about."""
        return self._validate(options, Block(), {})

    def _validate(self, options: O, block: Block, borrowed: Mapping[str, Any]) -> O:
        model, written = type(options), options._given if isinstance(options._given, Block) else None
        given = self._preparer.from_python(options) if written is None else self._preparer.from_file(model, written)
        configured = self._preparer.from_file(model, block, given.values | given.problems)
        merged = {**borrowed, **configured.values, **given.values}
        if all(isinstance(layer.values.get("properties"), Mapping) for layer in (configured, given)):
            merged["properties"] = {**configured.values["properties"], **given.values["properties"]}
        unready = configured.problems | given.problems
        # What is wrong with these has been said already.
        excused = {*unready, *(name for name, value in merged.items() if value is _UNKNOWN)}
        for name, problem in unready.items():
            place = _locate([name], given, configured)
            subject = f'{options.role} "{options.kind()}", option "{to_camel(name) if place else name}"'
            self.problems.append(f"{place or options._place}: {subject}: {problem}")
        context: dict[str, Any] = {"resources": self._resources}
        try:
            checked = options.validated({name: merged[name] for name in merged if name not in excused}, context)
            return options if excused else checked
        except ValidationError as invalid:
            errors = invalid.errors(include_url=False)
        except TypeError as unfit:  # Pydantic lets a validator's pass, as when a table's rows cannot share columns.
            self.problems.append(f'{options._place}: {options.role} "{options.kind()}": {unfit}')
            return options
        said = set()
        for error in errors:
            # The parts of a union appear in a location too, in words that users never wrote.
            path = tuple(part for part in error["loc"] if "[" not in str(part) and part not in _PARTS_OF_UNIONS)
            follows = any(f'no resource named "{name}"' in error["msg"] for name in self._faulty_resources)
            if not follows and not (path[0] in excused if path else excused) and path not in said:
                place = _locate(path, given, configured)
                if not place and written is None and block.place is not NOWHERE and not given.values:
                    place = block.place
                problem = _describe(options, error, path, context.get("owners", {}), bool(place) or written is not None)
                self.problems.append(f"{place or options._place or 'the pipeline'}: {problem}")
            said.add(path)
        return options


def _locate(path: Sequence[Any], *layers: Prepared) -> Place | None:
    """Where an option stands, if that is in a file."""
    layer = next((each for each in layers if path and path[0] in each.values | each.problems), Prepared())
    value, place = layer.written, None
    for part in path:
        keys = value if isinstance(value, Block) else range(len(value)) if isinstance(value, Items) else ()
        for key in [each for each in keys if _letters(each) == _letters(part)][:1]:
            value, place = value[key], value.places[key]
    return place


def _letters(name: object) -> str:
    return str(name).lower().replace("_", "").replace("-", "")


def _describe(
    options: Options, error: ErrorDetails, path: Sequence[Any], owners: Mapping[str, type[Options]], in_file: bool
) -> str:
    subject = f'{options.role} "{options.kind()}"'
    spell = to_camel if in_file else str
    names = list(map(str, path))
    if error["type"] == "extra_forbidden":
        owner = owners.get(names[-1], type(options))
        theirs = difflib.get_close_matches(names[-1], voltsp.translations(owner) if in_file else ())
        valid = [*map(spell, owner.model_fields), *theirs]
        unknown = ".".join([*map(spell, names[:-1]), names[-1]])
        return f'{subject} has no option "{unknown}"{suggestion(names[-1], valid)}'
    option = ".".join(map(spell, names))
    if error["type"] == "missing":
        in_configuration = ".".join([options.role, options.kind(), *map(to_camel, names)])
        in_code = options.role in ("source", "sink") and not in_file
        return f'{subject} needs "{option}"' + (f", or {in_configuration} in the configuration" if in_code else "")
    reason = error["msg"].removeprefix("Value error, ")
    reason = reason[0].lower() + reason[1:] if reason.startswith("Input") else reason
    return f'{subject}, option "{option}": {reason}' if names else f"{subject}: {reason}"
