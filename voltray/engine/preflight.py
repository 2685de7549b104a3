"""What happens before any node starts: connectors are checked, and the source's coordinator is opened."""

from __future__ import annotations

import uuid

from voltray.core.clock import Clock
from voltray.core.context import Context
from voltray.core.plan import SOURCE, Plan
from voltray.core.sources import Coordinator


def preflight(plan: Plan, clock: Clock, parallelism: int) -> tuple[Coordinator, Context]:
    """Returns the coordinator and the supervisor's context. Raises what cannot be reached, by name."""
    context = Context(pipeline=plan.name, run_id=uuid.uuid4().hex[:12], stage="commit", clock=clock)
    steps = {step.name: step.processor for stage in plan.phases for step in plan.steps(stage)}
    plan.source.check(context.for_stage(SOURCE))
    for name, step in steps.items():
        step.check(context.for_stage(name))
    for name in (*plan.emitters, *plan.sinks):
        plan.destination(name).check(context.for_stage(name))
    return plan.source.coordinate(context.for_stage(SOURCE), parallelism, plan.exclusive()), context
