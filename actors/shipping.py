"""The driver's side of getting the user's code and files to nodes that share no disk."""

from __future__ import annotations

import pkgutil
import site
import sys
import sysconfig
import threading
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from voltray.actors.link import FileWanted, ModuleSource, ModuleWanted, stamp
from voltray.core.batch import dumps
from voltray.core.errors import ConfigError, summary
from voltray.core.plan import Plan

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_lock = threading.Lock()


def _is_users(name: str, module: ModuleType) -> bool:
    file = vars(module).get("__file__") or ""
    return file.endswith(".py") and not file.startswith(_INSTALLED) and name.partition(".")[0] != "voltray"


def pack(value: Any) -> bytes:
    """Functions and classes of modules that are not installed travel by value."""
    with _lock:
        for name, module in list(sys.modules.items()):
            if isinstance(module, ModuleType) and module.__name__ == name and _is_users(name, module):
                cloudpickle.register_pickle_by_value(module)
    return dumps(value)


def users_modules() -> frozenset[str]:
    """The top-level names that may be the user's own modules: those in import folders that are not installed."""
    folders = [folder for folder in map(Path, sys.path) if not str(folder.absolute()).startswith(_INSTALLED)]
    packages = {inner.name for folder in folders for inner in folder.glob("*/")}
    return frozenset({module.name for module in pkgutil.iter_modules(map(str, folders))} | packages)


def provide(wanted: FileWanted | ModuleWanted) -> Any:
    """The answer to an actor's question."""
    try:
        if isinstance(wanted, FileWanted):
            current = stamp(wanted.path)
            return None if current == wanted.held else (current, wanted.path.read_bytes())
        if (spec := PathFinder.find_spec(wanted.name.rpartition(".")[2], wanted.folders)) is None:
            return None
        if spec.origin and not spec.origin.endswith(".py"):
            return None
        folders = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
        return ModuleSource(spec.origin, Path(spec.origin).read_bytes() if spec.origin else b"", folders)
    except OSError as error:
        return error if isinstance(wanted, FileWanted) else None


def require_portable(plan: Plan) -> None:
    """Raise a `ConfigError` that names the stage which cannot be pickled."""
    steps = {step.name: step.processor for stage in plan.phases for step in plan.steps(stage)}
    parts = {"the source": plan.source, **steps, **plan.emitters, **plan.sinks, "the error handler": plan.errors}
    for name, part in parts.items():
        try:
            pack(part)
        except Exception as error:
            raise ConfigError(
                f"{name} cannot be sent to an actor: {summary(error)}\n"
                "It refers to something that belongs to this process, such as a connection, a file or a lock. "
                "Make it an object with __call__, and create that thing in its open() method."
            ) from None
