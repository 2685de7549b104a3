"""Finds the pipeline that a command line names."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from voltray.builder.pipeline import Pipeline, StartedWhileLoading, loading
from voltray.builder.streams import Terminated
from voltray.configuration import Configuration
from voltray.configuration.voltsp import IDLE_PROPERTIES
from voltray.core.context import log
from voltray.core.errors import ConfigError, VoltrayError, suggestion, summary, user_traceback
from voltray.definitions import load_definition

_DEFINITION_FILE = "voltsp.pipeline.definitionFile"


def load_pipeline(
    target: str | None,
    config_file: Path | None,
    secure_file: Path | None = None,
    properties: Sequence[str] | None = None,
) -> Pipeline:
    """`target` is a file, `module:name` or `module.Class`; without one, the configuration says which."""
    configuration = Configuration(config_file, secure=secure_file, properties=_properties(properties or ()))
    for name, reason in IDLE_PROPERTIES.items():
        if configuration.get(name) is not None:
            log.warning('"%s" has no effect: %s', name, reason)
    place = ""
    if target is None:
        key = _DEFINITION_FILE if configuration.get(_DEFINITION_FILE) else "className"
        target, place = str(configuration.get(key, "")), f"{configuration.place(key)}: "
    if not target:
        meant = difflib.get_close_matches("className", map(str, configuration.data), n=1, cutoff=0.7)
        if meant and meant != ["className"]:
            raise ConfigError(f'{configuration.place(meant[0])}: nothing reads "{meant[0]}"; did you mean "className"?')
        raise ConfigError("name a pipeline, as in `voltray run hello.py`, or give -c a file that has a className")
    folders = [*_class_path(), Path(), *([config_file.parent] if config_file else [])]
    sys.path += [str(folder.resolve()) for folder in folders]
    if target.lower().endswith((".yaml", ".yml")):
        with _users_code(configuration):
            return load_definition(target, configuration)
    with _users_code(configuration):
        try:
            module, attribute = _import(target)
            return _build(_definition(module, attribute), module.__name__.rpartition(".")[2], configuration)
        except StartedWhileLoading as started:
            return _build(started.args[0], "", configuration)
        except _NotFound as missing:
            raise ConfigError(f"{place}{missing}") from None


def _properties(flags: Sequence[str]) -> dict[str, str]:
    """The -D options of `JAVA_OPTS`, which VoltSP's launch scripts set, and then the flags."""
    try:
        options = [word[2:] for word in shlex.split(os.environ.get("JAVA_OPTS", "")) if word.startswith("-D")]
    except ValueError as error:
        raise ConfigError(f"JAVA_OPTS cannot be read: {error}") from None
    if not all(flag.partition("=")[0] and "=" in flag for flag in flags):
        raise ConfigError("--system-property is written KEY=value")
    return {name.strip(): value for name, _, value in (each.partition("=") for each in (*options, *flags))}


def _class_path() -> Iterator[Path]:
    """The folders, archives and Python files that `CP` lists."""
    for entry in map(Path, filter(None, os.environ.get("CP", "").split(os.pathsep))):
        if entry.suffix == ".jar":
            log.warning("CP lists %s, which has no effect: voltray does not run Java", entry)
        else:
            yield entry.parent if entry.suffix == ".py" or entry.name == "*" else entry


class _NotFound(ConfigError):
    pass


@contextmanager
def _users_code(configuration: Configuration) -> Iterator[None]:
    token = loading.set(configuration)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except VoltrayError:
        raise
    except SyntaxError as error:
        raise ConfigError(f"{error.filename}:{error.lineno}: {error.msg}") from None
    except Exception as error:
        raise ConfigError(user_traceback(error) or summary(error)) from None
    finally:
        loading.reset(token)


def _import(target: str) -> tuple[ModuleType, str | None]:
    where, _, name = target.partition(":")
    if where.endswith(".py"):
        return _import_file(Path(where)), name or None
    for module, attribute in [(where, name)] if name else [(where, ""), where.rpartition(".")[::2]]:
        try:
            if module:
                return importlib.import_module(module), attribute or None
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
    raise _NotFound(
        f'cannot find "{target}" in the current folder, beside the configuration, on CP or among the packages. '
        "A Java class must be written again in Python, as a class with a method define(pipeline), or in YAML"
    )


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise _NotFound(
            f"there is no file {path}{suggestion(path.name, (each.name for each in path.parent.glob('*.py')))}"
        )
    sys.path.insert(0, str(path.resolve().parent))
    name = path.stem if path.stem not in sys.modules and path.stem.isidentifier() else "_pipeline"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _definition(module: ModuleType, name: str | None) -> Any:
    candidates = {
        key: value
        for key, value in vars(module).items()
        if key == "define"
        or isinstance(value, Pipeline | Terminated)
        or (isinstance(value, type) and hasattr(value, "define"))
    }
    if name:
        if not hasattr(module, name):
            raise _NotFound(f'{module.__name__} has no "{name}"{suggestion(name, candidates)}')
        return getattr(module, name)
    distinct = {id(getattr(value, "pipeline", value)) for value in candidates.values()}
    if "define" in candidates or len(distinct) == 1:
        return candidates.get("define") or next(iter(candidates.values()))
    if candidates:
        raise _NotFound(f"{module.__name__} has several pipelines; add a colon and one of {', '.join(candidates)}")
    raise _NotFound(f"{module.__name__} has no function define(pipeline), no class with that method, and no Pipeline")


def _build(definition: Any, name: str, configuration: Configuration) -> Pipeline:
    if isinstance(definition, Pipeline | Terminated):
        built = definition.pipeline if isinstance(definition, Terminated) else definition
        built.config.update(configuration)
        return built
    pipeline = Pipeline(name, configuration)
    (definition().define if isinstance(definition, type) else definition)(pipeline)
    return pipeline
