"""Says what a plan really promises, and draws it."""

from __future__ import annotations

from collections.abc import Iterator

from voltray.core.plan import SOURCE, Branches, Plan


def guarantees(plan: Plan) -> dict[str, str]:
    """For each sink, in words."""
    traits = plan.source.traits()
    promises = {}
    for name, sink in plan.sinks.items():
        losses = [reason for stage in _upstream(plan, name) if (reason := plan.emitters[stage].weakens())]
        if losses:
            promises[name] = f"records can be lost: {losses[0]}"
        elif sink.transactional():
            promises[name] = "exactly once, for readers of committed records"
        elif traits.durable:
            promises[name] = "at least once"
        elif traits.replayable:
            promises[name] = "at least once within this run; the source stores no position for the next"
        else:
            promises[name] = "at least once while the source's process lives; it cannot replay what it has read"
    return promises


def _upstream(plan: Plan, name: str) -> Iterator[str]:
    for stage in plan.senders(name):
        if stage != SOURCE:
            yield stage
            yield from _upstream(plan, stage)


def cautions(plan: Plan) -> list[str]:
    """The stages with effects or changing answers, which the replay of a window repeats."""
    found: list[str] = []

    def feeds_window(branches: Branches) -> str | None:
        windows = []
        for branch in branches:
            if isinstance(branch, str):
                windows.append(branch if branch in plan.replay_rules() else None)
                continue
            windows.append(window := feeds_window(branch.next + branch.otherwise))
            if window and not branch.processor.repeatable:
                found.append(
                    f"a restart runs {branch.name} again for the open windows of {window}, and its answers may have "
                    "changed; give the aggregate a store if that matters"
                )
        return next(filter(None, windows), None)

    for phase in plan.phases.values():
        for branches in phase.values():
            feeds_window(branches)
    return found


def drawing(plan: Plan) -> str:
    promises = guarantees(plan)

    def lines(branches: Branches) -> Iterator[str]:
        for number, branch in enumerate(branches, start=1):
            first, rest = ("└─ ", "   ") if number == len(branches) else ("├─ ", "│  ")
            if not isinstance(branch, str):
                head, below = branch.name, list(lines(branch.next))
                below += ["otherwise", *lines(branch.otherwise)] if branch.otherwise else []
            elif branch in plan.sinks:
                head, below = f"sink {branch}: {promises[branch]}", []
            else:
                head = f"emitter {branch}"
                below = [line for trigger, after in plan.phases[branch].items() for line in (trigger, *lines(after))]
            yield first + head
            yield from (rest + line for line in below)

    aside = dict.fromkeys(filter(None, [*plan.named_sinks, plan.errors.dead_letter]))
    return "\n".join(
        [
            f"pipeline {plan.name}",
            f"source {plan.source.kind()}",
            *lines(plan.phases[SOURCE][SOURCE]),
            *(f"sink {name}: {promises[name]}" for name in aside),
            *(f"caution: {text}" for text in cautions(plan)),
        ]
    )
