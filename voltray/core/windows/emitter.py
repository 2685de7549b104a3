"""A window as an emitter: works out, from its place in the plan, where times come from and what survives a crash."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import polars as pl
from pydantic import Field, InstanceOf, model_validator

from voltray.core.context import Context
from voltray.core.destinations import Emitter, EmitterTask, Feeder, ReplayRule, Upstream
from voltray.core.errors import ConfigError
from voltray.core.expressions import Selector, require_row_wise
from voltray.core.values import microseconds
from voltray.core.windows.aggregates import Aggregate
from voltray.core.windows.aggregation import Aggregation
from voltray.core.windows.counting import CountFeeder, CountTask
from voltray.core.windows.definition import AT_WINDOW_END, Definition
from voltray.core.windows.feeder import WindowFeeder
from voltray.core.windows.shapes import SessionWindow, TimeWindow, Window
from voltray.core.windows.stores import Store
from voltray.core.windows.task import WindowTask

_DEFAULT_GRACE = "5s"


class WindowEmitter(Emitter):
    """What `aggregate` builds. Placing it gives the emitter that runs."""

    triggers = (AT_WINDOW_END,)

    window: Window
    keys: Mapping[str, Selector] = Field(default={})
    aggregates: Mapping[str, InstanceOf[Aggregate]] = Field(min_length=1)
    store: Store | None = None
    durable: bool = True

    @model_validator(mode="after")
    def _well_formed(self) -> Self:
        fixed = ["window_start", "window_end", *(["truncated"] if isinstance(self.window, SessionWindow) else [])]
        names = [*self.keys, *fixed, *self.aggregates]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f'results would have two fields named "{repeated[0]}"')
        if self.store and not self.durable:
            raise ValueError("give a store or durable=False, not both")
        selectors = [*Aggregation(self.keys, self.aggregates).selectors().values(), getattr(self.window, "time", None)]
        for selector in selectors:
            if isinstance(selector, pl.Expr):
                require_row_wise(selector)
        return self

    def placed(self, upstream: Upstream) -> Emitter:
        before: Definition | None = getattr(upstream.emitters[-1], "definition", None) if upstream.emitters else None
        definition = Definition(
            upstream.name,
            self.window,
            Aggregation(self.keys, self.aggregates),
            clock="arrival",
            recovery="store" if self.store else "hold" if self.durable else "none",
            grace=None,
            reads_source=not upstream.emitters,
        )
        if isinstance(self.window, TimeWindow):
            chained = before is not None and isinstance(before.window, TimeWindow)
            definition = _chained(definition, before.window) if before and chained else _timed(definition, upstream)
        if definition.recovery == "hold":
            definition = _recoverable(definition, upstream, before)
        return (
            self.store.emitter(definition, upstream) if self.store else PlacedWindow(definition=definition).validated()
        )

    def open(self, context: Context) -> EmitterTask:
        raise NotImplementedError("only a placed window runs")


def _chained(definition: Definition, earlier: Window) -> Definition:
    window = definition.time_window
    if window.time is not None and not (isinstance(window.time, str) and window.time in ("window_start", "window_end")):
        raise ConfigError('a window after a window goes by that one\'s bounds: leave out time, or give "window_start"')
    if window.time == "window_end":
        window = window.model_copy(update={"time": None})
    return replace(definition, window=window, clock="chained", earlier=earlier)


def _timed(definition: Definition, upstream: Upstream) -> Definition:
    window, traits = definition.time_window, upstream.source.traits()
    if window.time is None and not (traits.timestamps and definition.reads_source):
        if not traits.arrival_time:
            raise ConfigError('stored records have no time of arrival, so the window must name a time, as in time="ts"')
        return definition
    definition = replace(definition, clock="source" if window.time is None else "event")
    if window.grace is None and traits.finite:
        return definition
    if window.late is None and not upstream.handles_errors:
        raise ConfigError(
            'records can come too late for their window. Say where they go: give the window late="drop" or late= '
            "a sink, or call on_error"
        )
    return replace(definition, grace=microseconds(_DEFAULT_GRACE if window.grace is None else window.grace))


def _recoverable(definition: Definition, upstream: Upstream, before: Definition | None) -> Definition:
    cure = "give aggregate a store=, or durable=False to accept that a crash loses the open windows"
    if not upstream.source.traits().replayable and not (before and before.recovery in ("store", "none")):
        raise ConfigError(f"the {upstream.source.kind()} source cannot replay records to rebuild a window; {cure}")
    if definition.clock == "arrival" or (
        before and definition.clock == "chained" and before.recovery in ("hold", "none")
    ):
        return definition
    if not all(emitter.replay_rule() for emitter in upstream.emitters):
        if not (before and before.recovery == "store"):
            cure = "put a Kafka topic between them, or give aggregate durable=False"
        raise ConfigError(f"a replay may not repeat what {upstream.emitters[-1].label()} emitted before it; {cure}")
    return replace(definition, recovery="replay")


class PlacedWindow(Emitter):
    """A window whose state is in its nodes' memory."""

    triggers = (AT_WINDOW_END,)
    shuffles = True

    definition: InstanceOf[Definition]

    def label(self) -> str:
        return self.definition.name

    def actors(self, suggested: int) -> int:
        return suggested if self.definition.aggregation.keys else 1

    def replay_rule(self) -> ReplayRule | None:
        return self.definition.time_window if self.definition.recovery == "replay" else None

    def exclusive(self) -> bool:
        return True

    def diverts_to(self) -> Sequence[str]:
        late: Any = getattr(self.definition.window, "late", None)
        return [] if late in (None, "drop") else [late]

    def weakens(self) -> str | None:
        lossy = self.definition.recovery == "none"
        return f"{self.definition.name} has durable=False, so a crash loses its open windows" if lossy else None

    def feeder(self, context: Context, targets: int) -> Feeder:
        kind = WindowFeeder if isinstance(self.definition.window, TimeWindow) else CountFeeder
        return kind(self.definition, context, targets)

    def open(self, context: Context) -> EmitterTask:
        kind = WindowTask if isinstance(self.definition.window, TimeWindow) else CountTask
        return kind(self.definition, context)
