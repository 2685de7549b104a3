"""Finds the pipeline that a command line names."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from voltray.builder.pipeline import Pipeline, StartedWhileLoading, loading
from voltray.builder.streams import Terminated
from voltray.configuration import Configuration
from voltray.core.errors import ConfigError, VoltrayError, suggestion, summary, user_traceback


def load_pipeline(target: str | None, config_file: Path | None) -> Pipeline:
    """`target` is a file, `module:name` or `module.Class`; without one, the configuration's `className` is."""
    configuration = Configuration(config_file)
    place = ""
    if target is None:
        target = configuration.get("className", "")
        place = f"{configuration.document.place(('className',))}: "
    if not target:
        raise ConfigError("name a pipeline, as in `voltray run hello.py`, or give -c a file that has a className")
    sys.path += [str(folder.resolve()) for folder in (Path(), *([config_file.parent] if config_file else []))]
    with _users_code():
        try:
            module, name = _import(target)
            return _build(_definition(module, name), module.__name__.rpartition(".")[2], configuration)
        except StartedWhileLoading as started:
            return _build(started.args[0], "", configuration)
        except _NotFound as missing:
            raise ConfigError(f"{place}{missing}") from None


class _NotFound(ConfigError):
    pass


@contextmanager
def _users_code() -> Iterator[None]:
    token = loading.set(True)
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
    raise _NotFound(f'cannot find "{target}" in the current folder, beside the configuration, or among the packages')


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
        if configuration.document.data:
            built.config = configuration
        return built
    pipeline = Pipeline(name, configuration)
    (definition().define if isinstance(definition, type) else definition)(pipeline)
    return pipeline
