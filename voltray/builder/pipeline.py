"""Where a pipeline's definition begins."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self, Unpack

from voltray.builder.graph import Graph, Vertex
from voltray.builder.planning import make_plan
from voltray.builder.streams import Stream
from voltray.configuration import Configuration
from voltray.core.destinations import Sink
from voltray.core.errors import ConfigError
from voltray.core.options import Resource, require_options
from voltray.core.plan import Plan
from voltray.core.records import DeadLetter
from voltray.core.sources import Source
from voltray.engine.status import ExecutionReport
from voltray.job import Job, RunOptions

loading: ContextVar[Configuration | None] = ContextVar("loading", default=None)
"""The command's settings, while it imports the user's file, which may be a script that ends by running its pipeline."""


class StartedWhileLoading(BaseException):
    """Hands a script's pipeline to the command, which has its own options and may only mean to check it."""


class Pipeline:
    """One source, and the streams that flow from it. `config` is a YAML file or a mapping."""

    def __init__(
        self, name: str = "pipeline", config: Configuration | str | Path | Mapping[str, Any] | None = None
    ) -> None:
        self.config = config if isinstance(config, Configuration) else Configuration(config)
        if loading.get() is not self.config:
            self.config.update(loading.get())
        self.graph = Graph(name)

    def with_name(self, name: str) -> Self:
        self.graph.name = name
        return self

    def configure_resource(self, name: str, resource: Resource | None = None) -> Self:
        """Name connection settings for connectors to share. What is left out comes from the configuration."""
        self.graph.resources[name] = resource and require_options(resource, Resource)
        return self

    def add_named_sink(self, name: str, sink: Sink) -> Self:
        """Let processors and the error handler write to a sink, by returning `SendTo(name, record)`."""
        if name in self.graph.named_sinks:
            raise ConfigError(f'there is already a sink named "{name}"')
        vertex = self.graph.destination(require_options(sink, Sink))
        # One sink under two names runs twice, so that each name has its own.
        self.graph.named_sinks[name] = Vertex(sink) if vertex in self.graph.named_sinks.values() else vertex
        return self

    def on_error(
        self,
        *,
        dead_letter: Sink | str | None = None,
        skip: bool = False,
        handler: Callable[[DeadLetter], Any] | None = None,
    ) -> Self:
        """Say what becomes of a bad record, which otherwise stops the pipeline.

        Args:
            dead_letter: a sink, or a named sink's name, that gets a `DeadLetter` for each.
            skip: only count them.
            handler: is called with each `DeadLetter`. It may return `SendTo`, or a record for `dead_letter`, or `None`
                to skip. If it raises, the pipeline stops.
        """
        if skip == bool(dead_letter or handler):
            raise ConfigError("on_error takes either skip=True, or dead_letter and/or handler")
        graph = self.graph
        if dead_letter is None or isinstance(dead_letter, str):
            graph.dead_letter = dead_letter
        else:
            graph.dead_letter = graph.destination(require_options(dead_letter, Sink), "dead_letter")
        graph.skip, graph.handler = skip, handler
        return self

    def consume_from_source(self, source: Source) -> Stream[Any]:
        if self.graph.source is not None:
            raise ConfigError("a pipeline has one source; to branch, use its stream twice")
        self.graph.source = require_options(source, Source)
        return Stream(self, self.graph.first)

    def plan(self) -> Plan:
        """Validate everything, and connect to nothing. Raises a `ConfigError` that lists every problem."""
        return make_plan(self.graph, self.config)

    def _repr_html_(self) -> str | None:
        """A notebook shows the graph of a pipeline that is complete."""
        from voltray.observability.graph import notebook_html

        try:
            return notebook_html(self.plan())
        except ConfigError:
            return None

    def start(self, **options: Unpack[RunOptions]) -> Job:
        """Start running, and return at once."""
        if loading.get():
            raise StartedWhileLoading(self)
        return Job(self.plan(), **options)

    def execute(self, **options: Unpack[RunOptions]) -> ExecutionReport:
        """Run until the input ends, or until Ctrl-C or SIGTERM has drained the pipeline."""
        job = self.start(**options)
        with job.stopping_on_signals():
            return job.wait()
