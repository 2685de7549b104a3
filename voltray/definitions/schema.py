"""The JSON Schema of definitions, made from the option models of the installed connectors.

It serves editors, so it errs on the side of accepting: no option is required, since the configuration may give it,
and any value may be a placeholder. `voltray check` has the last word.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import AliasChoices, TypeAdapter
from pydantic.alias_generators import to_camel
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from voltray.configuration import voltsp
from voltray.configuration.preparing import alternatives, takes_code
from voltray.configuration.scripts import SCRIPT_KEYS
from voltray.core import registry
from voltray.core.errors import ConfigError
from voltray.core.options import Options, Resource
from voltray.core.processors.frames import LookupProcessor
from voltray.definitions.definition import LEVELS
from voltray.definitions.steps import STEP_KEYS
from voltray.definitions.windows import SHAPES, VOLTSP_WINDOW_KEYS, VOLTSP_WINDOWS, WINDOW_KEYS

Json = dict[str, Any]

_TEXT = {"type": "string"}
_SCALAR = {"type": ["string", "number", "boolean"]}
_PLACEHOLDER = {"type": "string", "pattern": r"\$\{"}
_ALSO_SPELLED: dict[str, Json] = {
    "integer": {"type": "string", "pattern": r"^[-+]?[\d_]+$"},
    "number": {"type": "string", "pattern": r"^[-+]?[\d_.eE+-]+$"},
    "boolean": {"enum": ["true", "false", "yes", "no", "on", "off"]},
    "string": {"type": ["number", "boolean"]},
}


def json_schema() -> Json:
    models = _Models()
    flow = {
        "processors": _list_or_one(_ref("processor")),
        "sink": _described(_any_of(_ref("sink"), _ref("emitter")), "Where records end, or a name from `sinks`."),
        "emitter": _described(_ref("emitter"), "Ends this phase; each trigger starts another."),
        "branches": _described(_list_or_one(_ref("branch")), "Flows that each get every record."),
        "routes": _described(_list_or_one(_ref("route")), "A record takes the first flow whose `when` it meets."),
    }
    triggers = {"triggers": _list_or_one(_object({"trigger": _TEXT, **flow}))}
    script = _any_of(_TEXT, _object(dict.fromkeys([*SCRIPT_KEYS, "timeout", "timeoutMs", "concurrency"], _SCALAR)))
    columns = _any_of(_SCALAR, {"type": ["array", "object"]})
    window_options = {
        "keyBy": _described(columns, "The keys, in SQL: with commas, as a list, or by name."),
        "aggregate": _described(columns, 'Calls such as "count(*) AS n, sum(price)".'),
        "store": _one_kind(models.installed("store")),
        "durable": _loosened({"type": "boolean"}),
    }
    shapes = {name: _any_of(_SCALAR, models.ref(model)) for name, model in SHAPES.items()}
    theirs: Json = {key: {} for key in (*VOLTSP_WINDOW_KEYS, *WINDOW_KEYS)}
    voltsp_windows = {
        kind: _object(models.properties(SHAPES[shape]) | theirs | triggers) for kind, shape in VOLTSP_WINDOWS.items()
    }
    verbs = {
        "filter": _described(_ref("code"), "Keep the records for which SQL, or a function, is true."),
        "select": _described(columns, "Keep only these columns, in SQL."),
        "withColumns": _described(columns, "Add or replace columns, in SQL."),
        "withId": _described({"type": ["string", "null"]}, "Add each record's stable id, as this column."),
        "python": _described(script, "A lambda, a script that defines process, a file, or module:function."),
        "javascript": _described(script, "A script that defines process, an arrow function, or a file."),
        "flatMap": _described(_ref("code"), "A function that gives any number of records for each."),
        "processBatches": _described(_ref("code"), "A Python function from frame to frame."),
        "lookup": models.ref(LookupProcessor),
        "window": _object(shapes | window_options),
    }
    emitters = models.installed("emitter", triggers) | voltsp_windows
    level = _loosened({"enum": list(LEVELS)})
    top: dict[str, Json] = {
        "$schema": _TEXT,
        "version": {"enum": [1, "1", "1.0"]},
        "name": _described(_SCALAR, "By default the file's name."),
        "resources": _list_or_one(_one_kind(models.installed("resource"), {"name": _SCALAR})),
        "source": _one_kind(models.installed("source")),
        **flow,
        "sinks": _described({"additionalProperties": _ref("sink")}, "Sinks by name, for flows, scripts and errors."),
        "onError": _any_of(
            {"const": "skip"},
            _object({"deadLetter": _ref("sink"), "skip": _loosened({"type": "boolean"}), "handler": _ref("code")}),
        ),
        "logging": _object({"globalLevel": level, "loggers": {"type": "object", "additionalProperties": level}}),
    }
    grammar = {
        "code": _any_of(_SCALAR, _object({"sql": _SCALAR, "python": script, "javascript": script})),
        "processor": _one_kind(
            models.installed("processor") | voltsp_windows | verbs, dict.fromkeys(STEP_KEYS, _SCALAR)
        ),
        "sink": _any_of(_TEXT, _one_kind(models.installed("sink"))),
        "emitter": _one_kind(emitters, triggers),
        "branch": _object(flow),
        "route": _object({"when": _ref("code"), **flow}),
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "voltray pipeline",
        **_object(top),
        "patternProperties": {"^x-": {}},
        "required": ["source"],
        "$defs": grammar | models.definitions,
    }


def _ref(name: str) -> Json:
    return {"$ref": f"#/$defs/{name}"}


def _any_of(*schemas: Json) -> Json:
    return {"anyOf": list(schemas)}


def _described(schema: Json, description: str | None) -> Json:
    return schema | {"description": description} if description else schema


def _object(properties: Mapping[str, Json]) -> Json:
    return {"type": "object", "properties": dict(properties), "additionalProperties": False}


def _list_or_one(item: Json) -> Json:
    return _any_of({"type": "array", "items": item}, item, {"type": "null"})


def _one_kind(kinds: Mapping[str, Json], beside: Mapping[str, Json] = {}) -> Json:
    block = _object({**kinds, **beside}) | {"oneOf": [{"required": [kind]} for kind in kinds]}
    return _any_of(block, {"enum": list(kinds)})


def _loosened(schema: Json) -> Json:
    """Also the other spellings that are read: a placeholder, quoted numbers, and words in either case."""
    if not schema:
        return schema
    parts = [dict(part) for part in schema.get("anyOf", [schema])]
    for part in list(parts):
        if words := part.get("enum", [part.pop("const")] if "const" in part else []):
            cases = (case for word in words for case in (word, str(word).lower(), str(word).upper()))
            part["enum"] = list(dict.fromkeys(cases))
        elif isinstance(kind := part.get("type"), str) and kind in _ALSO_SPELLED:
            parts.append(_ALSO_SPELLED[kind])
    return _any_of(*parts, _PLACEHOLDER)


class _Lenient(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Json:
        return {}

    def function_before_schema(self, schema: Any) -> Json:
        # Such a validator is there to accept further spellings; only a choice of words is worth keeping.
        inner = super().function_before_schema(schema)
        return inner if "enum" in inner else {}


class _Models:
    def __init__(self) -> None:
        self.definitions: dict[str, Json] = {}

    def installed(self, role: str, further: Mapping[str, Json] = {}) -> dict[str, Json]:
        """Each kind in every spelling. One whose extra is missing takes any options."""
        kinds: dict[str, Json] = {}
        for name in sorted(registry.installed(role)):
            try:
                schema = self.ref(registry.load(role, name), further)
            except (ConfigError, ImportError):
                schema = {}
            kinds |= dict.fromkeys([name.replace("_", "-"), name], schema)
        return kinds | {
            alias: kinds[ours] for (of, alias), ours in voltsp.KINDS.items() if of == role and ours in kinds
        }

    def ref(self, model: type[Options], further: Mapping[str, Json] = {}) -> Json:
        name = _name(model)
        if name not in self.definitions:
            self.definitions[name] = {}
            block = _object(self.properties(model) | dict(further)) | {"type": ["object", "null"]}
            self.definitions[name] = _described(block, (model.__doc__ or "").partition("\n")[0])
        return _ref(name)

    def properties(self, model: type[Options]) -> dict[str, Json]:
        properties: dict[str, Json] = {}
        validators = (each.info for each in model.__pydantic_decorators__.field_validators.values())
        respelled = {name for each in validators if each.mode != "after" for name in each.fields}
        for name, field in model.model_fields.items():
            schema = _described({} if name in respelled else self._field(field), field.description)
            first, *others = _spellings(name, field)
            same = _ref(f"{_name(model)}/properties/{first}") if _name(model) in self.definitions else schema
            properties |= {first: schema} | dict.fromkeys(others, same | {"doNotSuggest": True})
        if "voltClientResource" in properties:  # Older VoltSP files give the resource's options in its place.
            properties |= {key: {"doNotSuggest": True} for key in ("servers", "client")}
        for key, translation in voltsp.translations(model).items():
            idle = isinstance(translation, voltsp.NoEffect) and f"Has no effect: {translation.reason}."
            if not isinstance(translation, voltsp.Refused):
                properties[key] = {"description": idle or "As in VoltSP.", "doNotSuggest": True}
        return properties

    def _field(self, field: FieldInfo) -> Json:
        if takes_code(field.annotation):
            return _any_of(_ref("code"), {"type": ["object", "array", "null"]})
        kinds = alternatives(field.annotation)
        block = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Options)), None)
        if block and block.role in ("format", "store"):
            return _any_of(_one_kind(self.installed(block.role)), _TEXT, {"type": "null"})
        if block and block.role == "sink":
            return _ref("sink")
        if block:
            return _any_of(self.ref(block), _TEXT if issubclass(block, Resource) else _SCALAR)
        adapter: TypeAdapter[Any] = TypeAdapter(field.rebuild_annotation(), config={"arbitrary_types_allowed": True})
        schema = adapter.json_schema(schema_generator=_Lenient)
        return {} if "$defs" in schema else _loosened(schema)


def _name(model: type[Options]) -> str:
    return f"{model.role}.{model.__name__}"


def _spellings(name: str, field: FieldInfo) -> Iterable[str]:
    others = field.validation_alias.choices if isinstance(field.validation_alias, AliasChoices) else []
    return dict.fromkeys([to_camel(name), name, name.replace("_", "-"), *map(str, others)])
