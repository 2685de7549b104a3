"""How an actor gets the driver's files and modules, on a node that shares no disk with it."""

from __future__ import annotations

import hashlib
import importlib.abc
import importlib.machinery
import itertools
import os
import tempfile
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import platformdirs

Stamp = tuple[int, int]
"""A file's size, and when it was last changed."""


class FileWanted(NamedTuple):
    """The answer is a stamp and the content, `None` if the copy is current, or an `OSError`."""

    path: Path
    held: Stamp | None


class ModuleWanted(NamedTuple):
    """The answer is a `ModuleSource`, or `None`."""

    name: str
    folders: Sequence[str] | None


class ModuleSource(NamedTuple):
    file: str | None
    source: bytes
    package_folders: list[str] | None


class Question(NamedTuple):
    number: int
    wanted: FileWanted | ModuleWanted


def stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class DriverLink(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """As the last finder of modules, it serves imports that the user's functions make only when they run."""

    def __init__(self, put: Callable[[list[Any]], None], driver: str, modules: Collection[str]) -> None:
        self._put = put
        self._driver = driver
        self._modules = modules
        self._numbers = itertools.count()
        self._waiting: dict[int, Future[Any]] = {}

    def _ask(self, wanted: FileWanted | ModuleWanted) -> Any:
        number = next(self._numbers)
        answer = self._waiting[number] = Future()
        self._put([Question(number, wanted)])
        return answer.result()

    def answer(self, question: int, answer: Any) -> None:
        self._waiting.pop(question).set_result(answer)

    def fetch(self, path: Path) -> Path:
        """A current copy of the driver's file, which the actors of one node share. Neighbours stay neighbours."""
        root = Path(os.environ.get("VOLTRAY_CACHE") or platformdirs.user_cache_dir("voltray"))
        folder = root / "shipped" / hashlib.sha256(f"{self._driver}:{path.parent}".encode()).hexdigest()[:16]
        copy = folder / path.name
        answer = self._ask(FileWanted(path, stamp(copy) if copy.exists() else None))
        if isinstance(answer, OSError):
            raise answer
        if answer:
            (_, changed), content = answer
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as partial:
                partial.write(content)
            os.utime(partial.name, ns=(changed, changed))
            os.replace(partial.name, copy)
        return copy

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname.partition(".")[0] not in self._modules:
            return None
        found: ModuleSource | None = self._ask(ModuleWanted(fullname, None if path is None else list(path)))
        if found is None:
            return None
        spec = importlib.machinery.ModuleSpec(fullname, self, origin=found.file, loader_state=found.source)
        spec.submodule_search_locations = found.package_folders
        spec.has_location = found.file is not None
        return spec

    def exec_module(self, module: ModuleType) -> None:
        spec = module.__spec__
        assert spec
        exec(compile(spec.loader_state, spec.origin or spec.name, "exec"), vars(module))
