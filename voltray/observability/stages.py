"""A plan as a flat list of stages."""

from __future__ import annotations

from typing import NamedTuple

from voltray.core.options import Options
from voltray.core.plan import SOURCE, Plan
from voltray.core.secrets import masked


class Stage(NamedTuple):
    name: str
    options: Options
    host: str
    """The stage in whose actors it runs."""
    before: list[str]

    @property
    def role(self) -> str:
        return self.options.role

    @property
    def kind(self) -> str:
        return self.options.kind()

    @property
    def intake(self) -> str:
        """The measure of the records that it takes. An emitter's own actors may see only partial aggregates."""
        return "records_fed" if self.role == "emitter" else "records_in"

    @property
    def topic(self) -> str | None:
        """Where a Kafka or MQTT connector reads or writes, if that is fixed."""
        found = (getattr(self.options, name, None) for name in ("topic_names", "topic_name", "topic_filter", "topic"))
        topic = next(filter(None, found), None)
        topic = ",".join(topic) if isinstance(topic, list | tuple) else topic
        return masked(topic) if isinstance(topic, str) else None


def stages_of(plan: Plan) -> dict[str, Stage]:
    """Every stage comes after those that feed it."""
    before = plan.stages_before()
    stages = []
    for host in plan.phases:
        stages.append(Stage(host, plan.source if host == SOURCE else plan.emitters[host], host, before[host]))
        stages += (Stage(step.name, step.processor, host, before[step.name]) for step in plan.steps(host))
    sinks = [Stage(name, sink, name, before[name]) for name, sink in plan.sinks.items()]
    return {stage.name: stage for stage in stages + sorted(sinks, key=lambda sink: not sink.before)}
