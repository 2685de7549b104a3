"""Completes and validates connectors' options, gathering every problem with its place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from voltray.configuration.configuration import Configuration
from voltray.configuration.documents import KeyPath
from voltray.core import registry
from voltray.core.errors import ConfigError, suggestion
from voltray.core.options import O, Options, Resource


class Resolver:
    """Code wins over the configuration, and that over what a sink borrows from the source."""

    def __init__(self, configuration: Configuration, resources: Mapping[str, Resource | None]) -> None:
        self.problems: list[str] = []
        self._document = configuration.document
        self._resources: dict[str, Resource] = {}
        self._sections = {role: self._section(role) for role in ("source", "sink", "emitter")}
        listed = self._listed_resources()
        for name in dict.fromkeys([*listed, *resources]):
            path, kind, settings = listed.get(name, ((), None, {}))
            resource = resources.get(name) or (kind and kind())
            if resource is None:
                self.problems.append(f'the configuration has no resource "{name}"{suggestion(name, listed)}')
            else:
                self._resources[name] = self._validate(resource, path, settings, {})

    def _complain(self, path: KeyPath, problem: object) -> None:
        self.problems.append(f"{self._document.place(path) or 'the configuration'}: {problem}")

    def _block(self, path: KeyPath, value: Any) -> Mapping[str, Any]:
        if value is not None and not isinstance(value, Mapping):
            self._complain(path, f'"{path[-1]}" must hold settings, each like "name: value"')
        return value if isinstance(value, Mapping) else {}

    def _section(self, role: str) -> dict[type[Options], tuple[KeyPath, Mapping[str, Any]]]:
        section = {}
        for kind, settings in self._block((role,), self._document.data.get(role)).items():
            try:
                section[registry.load(role, str(kind))] = (role, kind), self._block((role, kind), settings)
            except ConfigError as error:
                self._complain((role, kind), error)
        return section

    def _listed_resources(self) -> dict[str, tuple[KeyPath, Any, Mapping[str, Any]]]:
        listed = {}
        entries = self._document.data.get("resources") or []
        for number, entry in enumerate(entries if isinstance(entries, list) else [None]):
            kinds = [key for key in entry if key != "name"] if isinstance(entry, Mapping) and "name" in entry else []
            if len(kinds) != 1:
                self._complain(
                    ("resources", number), '"resources" is a list; each has a "name" and one "kind: options"'
                )
                continue
            path = ("resources", number, kinds[0])
            try:
                listed[entry["name"]] = path, registry.load("resource", kinds[0]), self._block(path, entry[kinds[0]])
            except ConfigError as error:
                self._complain(path, error)
        return listed

    def resolve(self, options: O, source: Options | None = None) -> O:
        """A validated copy; or, with a problem noted, `options` itself."""
        path, settings = self._sections.get(options.role, {}).get(type(options), ((), {}))
        return self._validate(options, path, settings, options.fallback_settings(source) if source else {})

    def _validate(self, options: O, path: KeyPath, settings: Mapping[str, Any], borrowed: Mapping[str, Any]) -> O:
        given = options.given()
        configured = options.by_field_name(settings)
        merged = {**borrowed, **configured, **given}
        for name, value in given.items():
            if name == "properties" and isinstance(value, Mapping) and isinstance(configured.get(name), Mapping):
                merged[name] = {**configured[name], **value}
        context: dict[str, Any] = {"resources": self._resources}
        try:
            return options.validated(merged, context)
        except ValidationError as invalid:
            spellings = {name: key for key in settings for name in options.by_field_name({key: None})}
            for error in invalid.errors(include_url=False):
                name, *inner = error["loc"] or ("",)
                from_file = bool(path) and name not in given and (name in configured or not name)
                place = self._document.place((*path, spellings.get(str(name), name), *inner)) if from_file else None
                problem = _describe(options, error, context.get("owners", {}), camel=from_file)
                self.problems.append(f"{place or options._place or 'the pipeline'}: {problem}")
            return options


def _describe(options: Options, error: ErrorDetails, owners: Mapping[str, type[Options]], camel: bool) -> str:
    subject = f'{options.role} "{options.kind()}"'
    spell = to_camel if camel else str
    # The parts of a union appear in a location too, in words that users never wrote.
    names = [part for part in map(str, error["loc"]) if "[" not in part and part not in ("str", "int", "callable")]
    if error["type"] == "extra_forbidden":
        valid = map(spell, owners.get(names[-1], type(options)).model_fields)
        return f'{subject} has no option "{".".join(names)}"{suggestion(names[-1], valid)}'
    if error["type"] == "missing":
        in_file = ".".join([options.role, options.kind(), *map(to_camel, names)])
        elsewhere = f", or {in_file} in the configuration" if options.role in ("source", "sink") else ""
        return f'{subject} needs "{".".join(names)}"{elsewhere}'
    reason = error["msg"].removeprefix("Value error, ")
    reason = reason[0].lower() + reason[1:] if reason.startswith("Input") else reason
    return f'{subject}, option "{".".join(map(spell, names))}": {reason}' if names else f"{subject}: {reason}"
