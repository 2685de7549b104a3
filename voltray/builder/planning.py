"""Turns the builder's graph and the configuration into a validated plan."""

from __future__ import annotations

import graphlib

from voltray.builder.graph import NEXT, Graph, Vertex, unused_name
from voltray.configuration import Configuration
from voltray.configuration.resolving import Resolver
from voltray.core.destinations import Emitter, Sink, Upstream
from voltray.core.errors import ConfigError, suggestion
from voltray.core.plan import SOURCE, Branches, ErrorPolicy, Plan, Step, walk
from voltray.core.stages import OTHERWISE, Processor


def make_plan(graph: Graph, configuration: Configuration) -> Plan:
    """Raises a `ConfigError` with every problem found."""
    return _Planner(graph, configuration).plan()


class _Planner:
    def __init__(self, graph: Graph, configuration: Configuration) -> None:
        if graph.source is None:
            raise ConfigError(f'pipeline "{graph.name}" has no source: call consume_from_source')
        self._graph = graph
        self._resolver = Resolver(configuration, graph.resources)
        self._problems = self._resolver.problems
        self._plan = Plan(graph.name, self._resolver.resolve(graph.source), {SOURCE: {}}, {}, {})
        self._names: dict[Vertex, str] = {}
        self._taken = {SOURCE, "commit", *graph.named_sinks}

    def plan(self) -> Plan:
        graph, plan = self._graph, self._plan
        plan.named_sinks = tuple(self._destination(vertex, name) for name, vertex in graph.named_sinks.items())
        plan.phases[SOURCE][SOURCE] = self._branches(graph.first, "the source")
        dead_letter = graph.dead_letter
        if isinstance(dead_letter, Vertex):
            dead_letter = self._destination(dead_letter)
        elif dead_letter:
            self._require_named_sink("on_error", dead_letter)
        plan.errors = ErrorPolicy(dead_letter, graph.skip, graph.handler)
        if not self._problems:
            self._place_emitters()
        if not self._problems:
            self._check_transactions()
        if self._problems:
            raise ConfigError(*dict.fromkeys(self._problems))
        return plan

    def _require_named_sink(self, user: str, name: str) -> None:
        if name not in self._graph.named_sinks:
            self._problems.append(f'{user} names no sink "{name}"{suggestion(name, self._graph.named_sinks)}')

    def _name(self, vertex: Vertex, options: Processor | Emitter | Sink) -> str:
        label = vertex.name or (options.kind() if options is vertex.options else options.label())
        name = unused_name(label, self._taken)
        self._taken.add(name)
        return name

    def _branches(self, vertices: list[Vertex], after: str) -> Branches:
        if not vertices:
            self._problems.append(f"the stream after {after} goes nowhere: end it with terminate_with_sink")
        return [
            self._step(each) if isinstance(each.options, Processor) else self._destination(each) for each in vertices
        ]

    def _step(self, vertex: Vertex) -> Step:
        assert isinstance(vertex.options, Processor)
        processor = self._resolver.resolve(vertex.options)
        name = self._name(vertex, processor)
        rest = vertex.outlets.get(OTHERWISE)
        if rest and not vertex.outlets[NEXT]:
            return Step(name, processor, [], self._branches(rest, name))
        return Step(
            name, processor, self._branches(vertex.outlets[NEXT], name), self._branches(rest, name) if rest else []
        )

    def _destination(self, vertex: Vertex, fixed_name: str | None = None) -> str:
        if vertex not in self._names:
            assert not isinstance(vertex.options, Processor)
            options = self._resolver.resolve(vertex.options, self._plan.source)
            name = self._names[vertex] = fixed_name or self._name(vertex, options)
            if isinstance(options, Sink):
                self._plan.sinks[name] = options
            else:
                self._plan.emitters[name] = options
                if not vertex.outlets:
                    self._problems.append(f"nothing follows the emitter {name}: call emit(trigger) on it")
                self._plan.phases[name] = {key: self._branches(after, name) for key, after in vertex.outlets.items()}
        return self._names[vertex]

    def _place_emitters(self) -> None:
        plan = self._plan
        feeders = {
            name: [stage for stage, phase in plan.phases.items() if any(name in walk(each) for each in phase.values())]
            for name in plan.emitters
        }
        try:
            order = list(graphlib.TopologicalSorter(feeders).static_order())
        except graphlib.CycleError as error:
            raise ConfigError(f"the emitters form a loop: {' -> '.join(error.args[1])}") from None
        plan.phases = {stage: plan.phases[stage] for stage in order or [SOURCE]}
        unplaced, plan.emitters = plan.emitters, {}
        before: dict[str, list[str]] = {SOURCE: []}
        for name in order[1:]:
            before[name] = [each for stage in feeders[name] if stage != SOURCE for each in (*before[stage], stage)]
            upstream = Upstream(
                name,
                plan.source,
                tuple(plan.emitters[stage] for stage in before[name]),
                plan.errors.handles_errors(),
                bool(plan.transactional_sink()),
            )
            try:
                plan.emitters[name] = unplaced[name].placed(upstream)
            except ConfigError as error:
                self._problems += (f"{unplaced[name]._place}: {name}: {problem}" for problem in error.args)
                plan.emitters[name] = unplaced[name]
            for sink in plan.emitters[name].diverts_to():
                self._require_named_sink(f"{unplaced[name]._place}: {name}", sink)

    def _check_transactions(self) -> None:
        plan = self._plan
        sinks = [name for name, sink in plan.sinks.items() if sink.transactional()]
        if len(sinks) > 1:
            self._problems.append(f"only one sink can be exactly-once, not both {sinks[0]} and {sinks[1]}")
        for name in sinks:
            if problem := plan.sinks[name].refuses_source(plan.source):
                self._problems.append(f"{plan.sinks[name]._place}: {name}: {problem}")
            for stage in set(plan.senders(name)) - {SOURCE, *plan.replay_rules()}:
                self._problems.append(
                    f"{name} cannot be exactly-once after {stage}, whose output a replay may not repeat. "
                    "Only processors, and windows on event time without a store, may come before it"
                )
