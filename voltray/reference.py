"""Writes a reference page for each connector and format from its options: `python -m voltray.reference FOLDER`."""

from __future__ import annotations

import inspect
import json
import sys
from collections import abc
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import polars as pl
from pydantic import AliasChoices, SecretStr
from pydantic.alias_generators import to_camel, to_snake
from pydantic.fields import FieldInfo

from voltray.core import registry
from voltray.core.formats.contract import Format
from voltray.core.options import Options

_ROLES = ("source", "sink", "emitter", "processor", "store", "resource", "format")
_NOTICE = "<!-- Generated from the options by `python -m voltray.reference docs/reference`. Do not edit. -->"
_WORDS: dict[Any, str] = {
    str: "text",
    bytes: "bytes",
    int: "integer",
    float: "number",
    bool: "boolean",
    Path: "path",
    SecretStr: "secret",
    timedelta: "duration",
    datetime: "time",
    pl.Expr: "expression",
    Format: "[format](README.md#formats)",
    abc.Callable: "function",
    **dict.fromkeys([dict, abc.Mapping], "mapping"),
    **dict.fromkeys([list, tuple, abc.Sequence], "list"),
}


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value is None or isinstance(value, Options) or callable(value) or value in ((), [], {}):
        return ""
    return f"`{json.dumps(value, default=str)}`"


class _Manual:
    def __init__(self, package: str) -> None:
        self._names: dict[type[Options], list[str]] = {}
        self._pages: dict[type[Options], str] = {}
        for role in _ROLES:
            for name, point in sorted(registry.installed(role).items()):
                if point.dist and point.dist.name == package:
                    self._names.setdefault(registry.load(role, name), []).append(name)
        for kind, names in self._names.items():
            names.sort(key=lambda name: name != kind.kind())
            self._pages[kind] = f"{kind.role}-{names[0]}.md".replace("_", "-")

    def pages(self) -> dict[str, str]:
        written: dict[str, str] = {}
        # Writing a page can bring up a block of options, which needs a page of its own.
        while waiting := [kind for kind, page in self._pages.items() if page not in written]:
            written |= {self._pages[kind]: "\n".join(self._page(kind)) + "\n" for kind in waiting}
        return written | {"README.md": "\n".join(self._index()) + "\n"}

    def _index(self) -> Iterator[str]:
        yield from (_NOTICE, "", "# Reference", "")
        yield "An option is written in snake case in Python and in camel case in YAML. One that is required may come"
        yield "from the configuration instead of the code. The page of a source or sink begins with its guarantee."
        for role in (*_ROLES, "block"):
            kinds = [kind for kind in self._pages if (kind.role if kind in self._names else "block") == role]
            if kinds:
                yield from ("", f"## {role.capitalize()}s", "", "| Name | What it is |", "|---|---|")
            for kind in sorted(kinds, key=self._name):
                first_sentence = _cell(inspect.getdoc(kind) or "").partition(". ")[0].removesuffix(".")
                yield f"| [{self._name(kind)}]({self._pages[kind]}) | {first_sentence} |"

    def _name(self, kind: type[Options]) -> str:
        return (
            self._names[kind][0]
            if kind in self._names
            else to_snake(kind.__name__.replace("OAuth", "Oauth")).lstrip("_")
        )

    def _page(self, kind: type[Options]) -> Iterator[str]:
        name = self._name(kind)
        yield from (_NOTICE, "", f"# The {name} {kind.role if kind in self._names else 'block'}", "")
        yield from (inspect.getdoc(kind) or "", "")
        fields = sorted(
            kind.model_fields.items(), key=lambda pair: (pair[1].kw_only is not False, not pair[1].is_required())
        )
        if kind in self._names:
            positional = "".join(f"{option}, " for option, field in fields if field.kw_only is False)
            call = f"{kind.role}s.{name}({positional}{'...' if fields else ''})"
            usage = f'format="{name}"' if kind.role == "format" else call
            others = "".join(f", or `{other}`" for other in self._names[kind][1:])
            extras = registry.installed(kind.role)[name].extras
            needs = f" It needs the `{extras[0]}` extra." if extras else ""
            yield from (f"In Python, `{usage}`. In YAML, `{name.replace('_', '-')}`{others}.{needs}", "")
        if not fields:
            yield "It has no options."
            return
        yield from ("| Option | In YAML | Takes | Default | Meaning |", "|---|---|---|---|---|")
        for option, field in fields:
            aliases = field.validation_alias.choices if isinstance(field.validation_alias, AliasChoices) else []
            spellings = dict.fromkeys([to_camel(option), *(str(alias) for alias in aliases if alias != option)])
            cells = [f"`{option}`", ", ".join(f"`{each}`" for each in spellings), self._takes(field.annotation)]
            yield f"| {' | '.join(map(_cell, [*cells, _default(field), field.description or '']))} |"

    def _takes(self, annotation: Any) -> str:
        words = list(dict.fromkeys(self._words(annotation)))
        if {_WORDS[timedelta], _WORDS[Path], _WORDS[Format]} & set(words):
            words = [word for word in words if word != _WORDS[str]]
        return ", ".join(words)

    def _words(self, annotation: Any) -> Iterator[str]:
        origin, inner = get_origin(annotation), get_args(annotation)
        if origin is Annotated:
            yield from self._words(inner[0])
        elif origin in (Union, UnionType):
            for each in inner:
                yield from self._words(each)
        elif origin is Literal:
            yield from (f"`{json.dumps(each)}`" for each in inner)
        elif (origin or annotation) in _WORDS:
            yield _WORDS[origin or annotation]
        elif isinstance(annotation, type) and issubclass(annotation, Options):
            if annotation.role in _ROLES and annotation not in self._names:
                yield annotation.role
            else:
                page = self._pages.setdefault(annotation, f"block-{self._name(annotation)}.md".replace("_", "-"))
                yield f"[{self._name(annotation)}]({page})"
        elif annotation not in (NoneType, Any):
            yield to_snake(getattr(annotation, "__name__", "")).replace("_", " ").strip()


def pages(package: str = "voltray") -> dict[str, str]:
    """The text of each page for one installed package's connectors, by file name."""
    return _Manual(package).pages()


def write(folder: Path, package: str = "voltray") -> None:
    """Also removes the generated pages of connectors that are gone."""
    current = pages(package)
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.glob("*.md"):
        if path.name not in current and path.read_text(encoding="utf-8").startswith(_NOTICE):
            path.unlink()
    for name, text in current.items():
        (folder / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit("usage: python -m voltray.reference FOLDER [PACKAGE]")
    write(Path(sys.argv[1]), *sys.argv[2:])
