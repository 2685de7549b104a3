"""The contract of a state store, which serves where replay will not do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from voltray.core.destinations import Emitter, Upstream
from voltray.core.options import Options
from voltray.core.windows.definition import Definition


class Store(Options):
    role = "store"

    @abstractmethod
    def emitter(self, definition: Definition, upstream: Upstream) -> Emitter:
        """The window stage that keeps its state here. Raise `ConfigError` if it cannot."""


class Shelf(ABC):
    """One window's place in a store: pages that never change, and a manifest that is replaced as a whole.

    Every call comes from the same thread. Any may raise `Outage`, and is then repeated.
    """

    @abstractmethod
    def load(self) -> tuple[int, bytes]:
        """The manifest's version and contents; version 0 if there is none."""

    @abstractmethod
    def swap(self, version: int, manifest: bytes) -> bool:
        """Store the next version if the current one is `version`. It and all pages put so far are then durable."""

    @abstractmethod
    def put(self, name: str, page: bytes) -> None: ...

    @abstractmethod
    def get(self, name: str) -> bytes | None: ...

    @abstractmethod
    def delete(self, names: Sequence[str]) -> None:
        """Some of these pages may be gone already."""

    @abstractmethod
    def names(self) -> Sequence[str]:
        """Of all pages, even those only partly put."""

    @abstractmethod
    def close(self) -> None: ...
