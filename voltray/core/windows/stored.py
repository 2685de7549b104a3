"""A window whose state is on a `Shelf`: the part that every store shares."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import ExitStack
from typing import Annotated, ClassVar

from pydantic import AfterValidator, ByteSize, Field, InstanceOf, TypeAdapter

from voltray.core.context import Context
from voltray.core.destinations import Emitter, EmitterTask, Feeder, Upstream
from voltray.core.errors import ConfigError
from voltray.core.sources import Traits
from voltray.core.windows.definition import Definition
from voltray.core.windows.emitter import PlacedWindow
from voltray.core.windows.stored_feeder import StoredFeeder
from voltray.core.windows.stored_members import Applicant, Sharing
from voltray.core.windows.stored_task import StoredTask
from voltray.core.windows.stores import Shelf, Store

_SMALLEST_MERGE_SIZE = 1024


def _bytes(size: int | str) -> int:
    try:
        count = int(TypeAdapter(ByteSize).validate_python(size))
    except ValueError:
        count = 0
    if count < _SMALLEST_MERGE_SIZE:
        raise ValueError(f'{size!r} is not a size of 1 KiB or more; write it like "64MiB"')
    return count


class ShelfStore(Store):
    """A store that only has to keep bytes."""

    local: ClassVar[bool] = False
    """It is on one machine's disk, and `open` lets only one job in at a time."""

    merge_size: Annotated[int | str, AfterValidator(_bytes)] = Field(
        default="64MiB",
        description="How much state is merged or closed at once. The actor needs several times this much memory.",
    )

    @abstractmethod
    def where(self, context: Context) -> str:
        """The window's place, for messages."""

    @abstractmethod
    def open(self, context: Context) -> Shelf:
        """May raise `Outage`."""

    def check(self, context: Context) -> None:
        """Runs in the driver before Ray starts. Raise a `VoltrayError` that names what cannot be reached."""

    def sharing(self, context: Context) -> Sharing | None:
        """A store that is not `local` must give this."""
        return None

    def emitter(self, definition: Definition, upstream: Upstream) -> Emitter:
        if upstream.emitters and not isinstance(before := upstream.emitters[-1], StoredWindow):
            raise ConfigError(
                f"a store could not tell new records from those that {before.label()} emits again after a crash, and "
                "would count them twice. It must follow the source, or another window with a store"
            )
        return StoredWindow(definition=definition, store=self, traits=upstream.source.traits()).validated()


class StoredWindow(PlacedWindow):
    """Senders pre-aggregate, and one node for each job talks to the store."""

    store: InstanceOf[ShelfStore]
    traits: InstanceOf[Traits]

    def check(self, context: Context) -> None:
        self.store.check(context)

    def actors(self, suggested: int) -> int:
        return 1

    def exclusive(self) -> bool:
        return self.store.local

    def tied_to_machine(self) -> str | None:
        reason = f"its {self.store.kind()} store is on one machine's disk; use stores.voltdb"
        return reason if self.store.local else None

    def feeder(self, context: Context, targets: int) -> Feeder:
        return StoredFeeder(self.definition, context, self.traits)

    def open(self, context: Context) -> EmitterTask:
        applicant = Applicant(self.definition, self.traits, self.store.sharing(context), context)
        with ExitStack() as on_failure:
            shelf = self.store.open(context)
            on_failure.callback(shelf.close)
            task = StoredTask(shelf, applicant, self.store.where(context), int(self.store.merge_size))
            on_failure.pop_all()
        return task
