"""What the parts of a definition share while it is read: the pipeline so far, and the problems so far."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from voltray.builder.pipeline import Pipeline
from voltray.builder.streams import Stream
from voltray.configuration.documents import Block, Place, each_item
from voltray.configuration.resolving import Resolver, load, options_from, settings_of
from voltray.configuration.scripts import Scripts, is_code
from voltray.configuration.sql import split_at_commas
from voltray.core.destinations import Sink
from voltray.core.errors import ConfigError, suggestion
from voltray.core.options import O


class Reading:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.problems: list[str] = []
        self.scripts = Scripts(pipeline.config.placeholders)
        self.expand = pipeline.config.placeholders.expand
        self.sinks: dict[str, Sink] = {}
        self.window_names: set[str] = set()

    @contextmanager
    def at(self, place: Place, subject: object = "") -> Iterator[None]:
        """Note what goes wrong inside, and go on, so that one run shows every problem."""
        try:
            yield
        except (ConfigError, ValueError) as error:
            for problem in error.args if isinstance(error, ConfigError) else [str(error)]:
                placed = problem.startswith(f"{place.file}:")
                self.problems.append(problem if placed else f"{place}: {f'{subject}: ' if subject else ''}{problem}")

    def allow_only(self, block: Block, keys: Collection[str], subject: str) -> None:
        for key in block:
            if key not in keys:
                self.problems.append(f'{block.places[key]}: {subject} has no "{key}"{suggestion(str(key), keys)}')

    def connector(self, role: str, value: Any, place: Place) -> Any:
        """The options that `kind: options`, or a kind alone, stands for."""
        kind, block = one_kind(role, value, place)
        return options_from(load(role, kind, block.places[kind]), settings_of(block, kind))

    def checked(self, options: O) -> O:
        """Options that are needed before the plan is made, or that would stand in it where errors lose their lines."""
        resolver = Resolver(self.pipeline.config, self.pipeline.graph.resources)
        resolver.problems.clear()  # Those of the configuration and the resources come with the plan.
        checked = resolver.resolve_alone(options)
        if checked is options:
            raise ConfigError(*resolver.problems)
        return checked

    def sink(self, value: Any, place: Place) -> Sink:
        """A sink, or the name of one under `sinks`."""
        if not isinstance(value, str) or not self.sinks:
            return self.connector("sink", value, place)  # type: ignore[no-any-return]
        name = self.expand(value)
        if name in self.sinks:
            return self.sinks[name]
        try:
            return self.connector("sink", name, place)  # type: ignore[no-any-return]
        except ConfigError:
            raise ValueError(f'there is no sink named "{name}"{suggestion(name, self.sinks)}') from None

    def listed(self, value: Any, place: Place) -> Iterator[tuple[str | None, Any, Place]]:
        """Columns as SQL with commas, as a list, or as a mapping by name: the name if any, the value and its place."""
        for item, here in each_item(value, place):
            if isinstance(item, Block) and not is_code(item):
                yield from ((str(name), item[name], item.places[name]) for name in item)
            elif isinstance(item, str) and not is_code(item):
                yield from ((None, text, here) for text in split_at_commas(item))
            else:
                yield None, item, here


def one_kind(role: str, value: Any, place: Place) -> tuple[str, Block]:
    """The one key of a block, and the block."""
    if isinstance(value, str):
        kind, value = value, Block(place)
        value.put(kind, None, place)
    if not isinstance(value, Block) or not value:
        raise ValueError(f'a {role} is written "kind: options"')
    if len(value) > 1:
        first, second, *_ = value
        raise ConfigError(
            f'{value.places[second]}: a {role} has one kind, and this has "{first}" and "{second}"; '
            "indent its options below the kind"
        )
    return next(iter(value)), value


def mark(stream: Stream[Any], place: Place) -> None:
    """Have the plan's errors about what was last added to a stream name this place."""
    options = stream._followers[-1].options
    if not isinstance(options._given, Block):
        options._place = str(place)
