"""Turns the code that a YAML file holds or names into functions."""

from __future__ import annotations

import importlib
import re
import sys
import textwrap
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit

import polars as pl

from voltray.configuration.documents import Block, Place
from voltray.configuration.placeholders import Placeholders
from voltray.configuration.sql import sql_expression
from voltray.core import registry
from voltray.core.errors import ConfigError, suggestion, summary
from voltray.core.records import ProcedureRequest, Record, SendTo

LANGUAGES = ("sql", "python", "javascript", "java")
SCRIPT_KEYS = ("script", "scriptUrl", "function")
INSTEAD_OF_JAVA = (
    'voltray does not run Java; write the same in Python, as {python: "lambda record: ..."} or '
    "{python: module:function}, or in JavaScript"
)

_JAVA_METHOD = re.compile(r"[\w.$]+::\w+")
_JAVA_IN_SCRIPT = re.compile(r"\bJava\.type\s*\(|\bjava\.type\s*\(|^ *(?:import|from) java\b", re.MULTILINE)
_PYTHON = re.compile(r"\A\s*lambda\b[^:=<>]*:|^ *(?:async +)?def +\w+ *\(", re.MULTILINE)
_JAVASCRIPT = re.compile(
    r"\bfunction\*? +process *\(|^ *(?:const|let|var) +process *=|\A\s*(?:\w+|\([\w, ]*\)) *=>", re.MULTILINE
)
_FILE = re.compile(r"(?P<url>[^\n(]+\.(?P<suffix>py|m?js))(?::(?P<name>\w+))?")
_IMPORTABLE = re.compile(r"(?P<module>[\w.]+):(?P<name>[\w.]+)")
_TEMPLATE_LITERAL = re.compile(r"(`(?:[^`\\]|\\.)*`)", re.DOTALL)


def is_code(value: Any) -> bool:
    """Whether a value says that it is code, in a place where plain text could be meant."""
    if isinstance(value, Block):
        return len(value) == 1 and next(iter(value)) in LANGUAGES
    return isinstance(value, str) and bool(
        _JAVA_METHOD.fullmatch(value.strip()) or _PYTHON.search(value) or _JAVASCRIPT.search(value)
    )


def language_of(value: Any, place: Place, default: str) -> tuple[str, Any, Place]:
    """The language that a value names or plainly is in, its code, and where that stands."""
    if isinstance(value, Block):
        if not is_code(value):
            hint = suggestion(str(next(iter(value), "")), LANGUAGES[:-1])
            raise ValueError(f'expected code, under one key that names its language, as in "python: ..."{hint}')
        ((language, code),) = value.items()
        return language, code, value.places[language]
    text = value.strip() if isinstance(value, str) else ""
    file = _FILE.fullmatch(text) if default != "sql" or ":" in text else None
    if _JAVA_METHOD.fullmatch(text) and (default != "sql" or "." in text):
        return "java", value, place
    if _PYTHON.search(text) or (file and file["suffix"] == "py") or (_IMPORTABLE.fullmatch(text) and not file):
        return "python", value, place
    return "javascript" if _JAVASCRIPT.search(text) else default, value, place


class Scripts:
    """Every method raises a `ValueError` that says what is wrong with the code."""

    def __init__(self, placeholders: Placeholders) -> None:
        self._expand = placeholders.expand

    def selector(self, value: Any, place: Place) -> pl.Expr | Callable[..., Any]:
        """An expression or a function. Plain text is SQL."""
        language, code, place = language_of(value, place, "sql")
        return sql_expression(self._expand(code)) if language == "sql" else self._function(language, code, place)

    def function(self, value: Any, place: Place) -> Callable[..., Any]:
        """Plain text that is not Python is JavaScript, as in VoltSP."""
        return self._function(*language_of(value, place, "javascript"))

    def _function(self, language: str, code: Any, place: Place) -> Callable[..., Any]:
        if language == "java":
            raise ValueError(INSTEAD_OF_JAVA)
        if language == "sql":
            raise ValueError("this takes a function, in python or javascript, and not SQL")
        if language == "python":
            return self.python(code, place)
        try:
            processor = registry.load("processor", "javascript")
        except ConfigError as error:
            raise ValueError(str(error)) from None
        function: Callable[..., Any] = processor.function_of(self.javascript(code, place))
        return function

    def javascript(self, code: Any, place: Place) -> str:
        """The text of a script that is given inline or as a file."""
        key, text, place, _ = _parts(code, place)
        if key == "scriptUrl" or (not key and _FILE.fullmatch(text.strip())):
            return _without_java(_read(_find_file(self._expand(text.strip()), place)))
        if text.strip().startswith("${{"):
            return _without_java(self._expand(text))
        # Between backticks, ${...} is JavaScript's own.
        pieces = _TEMPLATE_LITERAL.split(text)
        return _without_java("".join(piece if n % 2 else str(self._expand(piece)) for n, piece in enumerate(pieces)))

    def python(self, code: Any, place: Place) -> Callable[..., Any]:
        """A lambda, a script that defines `process`, a file, or `module:function`."""
        key, text, place, name = _parts(code, place)
        text = str(self._expand(text))
        file = _FILE.fullmatch(text.strip()) if key != "script" else None
        importable = _IMPORTABLE.fullmatch(text.strip()) if key != "script" else None
        try:
            if file or key == "scriptUrl":
                path = _find_file(file["url"] if file else text, place)
                _add_import_folder(path)
                found = _run(_read(path), str(path), 1, (file and file["name"]) or name)
            elif importable:
                _add_import_folder(Path(place.file))
                found = _import(importable["module"], importable["name"])
            elif key == "function":
                raise ValueError('"function" is written like package.module:name')
            else:
                _add_import_folder(Path(place.file))
                found = _run(textwrap.dedent(text), place.file, place.value_line, name)
            found = found() if isinstance(found, type) and "__call__" in dir(found) else found
        except SyntaxError as error:
            raise ValueError(f"{error.msg}, at {error.filename}:{error.lineno}") from None
        except Exception as error:
            raise ValueError(summary(error).removeprefix("ValueError: ")) from None
        if not callable(found):
            raise ValueError(f"it names a {type(found).__name__}, not a function")
        return found  # type: ignore[no-any-return]


def _parts(code: Any, place: Place) -> tuple[str, str, Place, str]:
    """The key that gave the code if any, the code, its place, and the function to take from it."""
    key, name = "", "process"
    if isinstance(code, Block):
        for unknown in code.keys() - set(SCRIPT_KEYS):
            raise ValueError(f'there is no option "{unknown}"{suggestion(str(unknown), SCRIPT_KEYS)}')
        if not code or ("script" in code and "scriptUrl" in code):
            raise ValueError('give one of "script", "scriptUrl" and "function"')
        key = next(each for each in SCRIPT_KEYS if each in code)
        name = name if key == "function" else str(code.get("function", name))
        code, place = code[key], code.places[key]
    if not isinstance(code, str) or not code.strip():
        raise ValueError('expected code; put it in quotes, or below "script: |"')
    return key, code, place, name


def _find_file(url: str, place: Place) -> Path:
    scheme = urlsplit(url).scheme
    if scheme in ("http", "https", "s3"):
        raise ValueError(f'a script is a local file, as in "file:clean.py"; it is not fetched by {scheme}')
    folders = [Path(place.file).parent, Path()]
    if scheme == "classpath":
        url, folders = url.removeprefix("classpath:").lstrip("/"), [*folders, *map(Path, sys.path)]
    elif scheme == "file":
        url = unquote(url.removeprefix("file:").removeprefix("//"))
    for folder in folders:
        if (folder / url).is_file():
            return folder / url
    neighbours = (each.name for each in (folders[0] / url).parent.glob(f"*{Path(url).suffix}"))
    raise ValueError(f"there is no file {url}{suggestion(Path(url).name, neighbours)}")


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def _without_java(script: str) -> str:
    if _JAVA_IN_SCRIPT.search(script):
        raise ValueError(
            "the script reaches for a Java class, and voltray does not run Java; use the language's own library. "
            "For a VoltDB call, return a mapping of procedureName and parameters"
        )
    return script


def _add_import_folder(file: Path) -> None:
    if (folder := str(file.resolve().parent)) not in sys.path:
        sys.path.append(folder)


def _import(module: str, name: str) -> Any:
    found = importlib.import_module(module)
    try:
        return reduce(getattr, name.split("."), found)
    except AttributeError:
        public = (each for each in vars(found) if not each.startswith("_"))
        raise ValueError(f'{module} has no "{name}"{suggestion(name, public)}') from None


def _run(script: str, file: str, first_line: int, name: str) -> Any:
    """The function `name` of a script, or a lambda itself. Its tracebacks give the lines of the file."""
    module = ModuleType("voltray_script")
    names = vars(module)
    names |= {each.__name__: each for each in (ProcedureRequest, Record, SendTo)}
    padding = "\n" * (first_line - 1)
    if re.match(r"\s*lambda\b", _without_java(script)):
        return eval(compile(f"{padding}({script}\n)", file, "eval", dont_inherit=True), names)
    # Dataclasses look their module up. Once it is gone, the functions are pickled by value, as actors need.
    sys.modules[module.__name__] = module
    try:
        exec(compile(padding + script, file, "exec", dont_inherit=True), names)
    finally:
        del sys.modules[module.__name__]
    if name not in names:
        own = [key for key, value in names.items() if getattr(value, "__module__", "") == module.__name__]
        raise ValueError(f"the script must define {name}(record){suggestion(name, own)}")
    return names[name]
