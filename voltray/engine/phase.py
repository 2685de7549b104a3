"""Runs the processors that are fused into one node."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from voltray.core.batch import Batch, Rejection, Result
from voltray.core.context import Context
from voltray.core.errors import ConfigError, suggestion
from voltray.core.isolate import isolate
from voltray.core.plan import Branches, Plan, Step, walk
from voltray.core.stages import OTHERWISE
from voltray.engine.node import opened


@dataclass
class Outcome:
    """What came out of a phase."""

    outputs: list[tuple[str, Batch]] = field(default_factory=list)
    """Batches, each with the name of its sink or emitter."""
    rejected: list[tuple[str, Batch, Sequence[Rejection]]] = field(default_factory=list)
    """Bad records, each lot with the name of the stage that refused it."""

    def add_leftovers(self, stage: str, result: Result) -> None:
        """Take over the records that a stage did not pass on down its own stream."""
        self.rejected += ((stage, batch, rejections) for batch, rejections in result.rejected if rejections)
        self.outputs += (pair for pair in result.diverted if pair[0] != OTHERWISE)


class Phase:
    def __init__(self, plan: Plan, context: Context, resources: ExitStack) -> None:
        self._triggers = plan.phases[context.stage]
        self._named_sinks = plan.named_sinks
        self._windows = set(plan.replay_rules())
        self._stages = {}
        steps = plan.steps(context.stage)
        self.keeps_records = all(step.processor.keeps_records for step in steps)
        for step in steps:
            own = context.for_stage(step.name)
            stage = opened(step.processor.open, own)
            resources.callback(stage.close)
            self._stages[step.name] = stage, own

    def run(self, trigger: str, batch: Batch, replaying: bool) -> Outcome:
        """While `replaying`, only the branches that lead to a window run."""
        outcome = Outcome()
        self._spread(self._triggers.get(trigger, []), batch, replaying, outcome)
        if replaying:
            outcome.outputs = [pair for pair in outcome.outputs if pair[0] in self._windows]
        return outcome

    def _spread(self, branches: Branches, batch: Batch, replaying: bool, outcome: Outcome) -> None:
        if replaying:
            branches = [branch for branch in branches if self._leads_to_window(branch)]
        for number, branch in enumerate(branches, start=1):
            own = batch if number == len(branches) else batch.private_copy()
            if isinstance(branch, str):
                outcome.outputs.append((branch, own))
            else:
                self._apply(branch, own, replaying, outcome)

    def _leads_to_window(self, branch: Step | str) -> bool:
        return any(isinstance(end, str) and end in self._windows for end in walk([branch]))

    def _apply(self, step: Step, batch: Batch, replaying: bool, outcome: Outcome) -> None:
        stage, context = self._stages[step.name]
        with context.working(len(batch)):
            result = isolate(lambda piece: context.retrying(partial(stage.apply, piece)), batch)
        context.count("records_in", len(batch))
        context.count("records_out", sum(map(len, result.batches)))
        outcome.add_leftovers(step.name, result)
        for output in result.batches:
            self._spread(step.next, output, replaying, outcome)
        for name, rest in result.diverted:
            if name == OTHERWISE:
                self._spread(step.otherwise, rest, replaying, outcome)
            else:
                require_named_sink(step.name, name, self._named_sinks)


def require_named_sink(stage: str, name: str, named_sinks: Sequence[str]) -> None:
    if name not in named_sinks:
        hint = suggestion(name, named_sinks) or "; add it with add_named_sink"
        raise ConfigError(f'{stage} sent a record to "{name}", which is not a named sink{hint}')
