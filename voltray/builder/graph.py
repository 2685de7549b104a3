"""What the builder has been told so far, before validation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from voltray.core.destinations import Emitter, Sink
from voltray.core.options import Resource
from voltray.core.records import DeadLetter
from voltray.core.sources import Source
from voltray.core.stages import Processor


@dataclass(eq=False)
class Vertex:
    options: Processor | Emitter | Sink
    name: str | None = None
    outlets: dict[str, list[Vertex]] = field(default_factory=lambda: defaultdict(list))
    """What follows: by trigger for an emitter; under `NEXT` and `OTHERWISE` for a processor."""


NEXT = "<next>"


@dataclass
class Graph:
    name: str
    source: Source | None = None
    first: list[Vertex] = field(default_factory=list)
    resources: dict[str, Resource | None] = field(default_factory=dict)
    named_sinks: dict[str, Vertex] = field(default_factory=dict)
    dead_letter: Vertex | str | None = None
    skip: bool = False
    handler: Callable[[DeadLetter], Any] | None = None
    destinations: dict[int, Vertex] = field(default_factory=dict)

    def destination(self, options: Emitter | Sink, name: str | None = None) -> Vertex:
        """One object used in several places is one sink or emitter, with several inputs."""
        vertex = self.destinations.setdefault(id(options), Vertex(options))
        vertex.name = vertex.name or name
        return vertex

    def side_sink(self, sink: Sink, label: str) -> str:
        """Make a sink a named one, if it is not yet, and give its name."""
        vertex = self.destination(sink)
        names = [name for name, named in self.named_sinks.items() if named is vertex]
        name = names[0] if names else unused_name(label, self.named_sinks)
        self.named_sinks[name] = vertex
        return name


def unused_name(label: str, taken: Collection[str]) -> str:
    return next(name for number in count(1) if (name := label if number == 1 else f"{label}-{number}") not in taken)
