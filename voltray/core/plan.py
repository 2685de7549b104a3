"""The inert description of a pipeline, which Python and YAML both build."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from voltray.core.destinations import Destination, Emitter, ReplayRule, Sink
from voltray.core.records import DeadLetter
from voltray.core.secrets import SECRETS, Secrets
from voltray.core.sources import Source
from voltray.core.stages import Processor

SOURCE = "source"
"""The name of the source's stage, and of its only trigger."""


@dataclass
class Step:
    name: str
    processor: Processor
    next: Branches = field(default_factory=list)
    otherwise: Branches = field(default_factory=list)
    """Where the rest goes, for a step that splits its stream."""


Branches = list[Step | str]
"""Where a stream goes: to further steps, and to sinks and emitters by name."""


def walk(branches: Branches) -> Iterator[Step | str]:
    for branch in branches:
        yield branch
        if isinstance(branch, Step):
            yield from walk(branch.next + branch.otherwise)


@dataclass(frozen=True)
class ErrorPolicy:
    """What becomes of a bad record. With nothing set, it stops the pipeline."""

    dead_letter: str | None = None
    skip: bool = False
    handler: Callable[[DeadLetter], Any] | None = None

    def handles_errors(self) -> bool:
        return bool(self.dead_letter or self.skip or self.handler)


@dataclass
class Plan:
    name: str
    source: Source
    phases: dict[str, dict[str, Branches]]
    """For the source and then each emitter, upstream first: what follows each of its triggers."""
    emitters: dict[str, Emitter]
    sinks: dict[str, Sink]
    named_sinks: tuple[str, ...] = ()
    """The sinks that any stage may send to."""
    errors: ErrorPolicy = field(default_factory=ErrorPolicy)
    secrets: Secrets = SECRETS
    """Travels with the plan, so that actors mask them too."""

    def destination(self, name: str) -> Destination:
        return self.sinks[name] if name in self.sinks else self.emitters[name]

    def steps(self, stage: str) -> list[Step]:
        """The steps that run in the actors of the source or an emitter."""
        return [step for branches in self.phases[stage].values() for step in walk(branches) if isinstance(step, Step)]

    def destinations(self, stage: str) -> list[str]:
        """Everything that the actors of the source or an emitter can send to."""
        names = [name for branches in self.phases[stage].values() for name in walk(branches) if isinstance(name, str)]
        names += [sink for name in names if name in self.emitters for sink in self.emitters[name].diverts_to()]
        return list(dict.fromkeys([*names, *self.named_sinks, *filter(None, [self.errors.dead_letter])]))

    def senders(self, destination: str) -> list[str]:
        return [stage for stage in self.phases if destination in self.destinations(stage)]

    def stages_before(self) -> dict[str, list[str]]:
        """For every stage, those whose stream leads straight to it."""
        before: dict[str, list[str]] = {SOURCE: []}
        for stage, phase in self.phases.items():
            links = [(stage, after) for after in phase.values()]
            for name, branches in links + [(step.name, step.next + step.otherwise) for step in self.steps(stage)]:
                for branch in branches:
                    before.setdefault(branch if isinstance(branch, str) else branch.name, []).append(name)
        return before | {name: [] for name in self.sinks if name not in before}

    def replay_rules(self) -> dict[str, ReplayRule]:
        return {name: rule for name, emitter in self.emitters.items() if (rule := emitter.replay_rule())}

    def transactional_sink(self) -> str | None:
        return next((name for name, sink in self.sinks.items() if sink.transactional()), None)

    def exclusive(self) -> bool:
        """Whether a second copy of the job must not share its partitions."""
        return bool(self.transactional_sink()) or any(emitter.exclusive() for emitter in self.emitters.values())
