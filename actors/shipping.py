"""Pickles a plan so that it carries the user's own code to nodes that share no disk."""

from __future__ import annotations

import site
import sys
import sysconfig
import threading
from types import ModuleType
from typing import Any

import cloudpickle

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
