"""One start of a pipeline's nodes: how many there are, who sends to whom, and where they go on from."""

from __future__ import annotations

from dataclasses import dataclass

from voltray.core.destinations import Sink
from voltray.core.plan import SOURCE, Plan, walk
from voltray.core.tracing import Sampling
from voltray.engine.bookkeeping import Resumption
from voltray.engine.messages import Address


@dataclass(frozen=True)
class Attempt:
    number: int
    run_id: str
    plan: Plan
    counts: dict[str, int]
    """How many nodes each stage has."""
    partitions: list[tuple[str, ...]]
    """What each source node reads."""
    resumption: Resumption
    sampling: Sampling | None = None

    def addresses(self, stage: str | None = None) -> list[Address]:
        stages = [stage] if stage else list(self.counts)
        return [Address(name, instance) for name in stages for instance in range(self.counts[name])]

    def targets(self, sender: Address, destination: str) -> list[Address]:
        """A sender keeps to one node, which keeps a partition's order, unless the destination shuffles."""
        if destination in self.plan.emitters and self.plan.emitters[destination].shuffles:
            return self.addresses(destination)
        return [Address(destination, sender.instance % self.counts[destination])]

    def senders(self, target: Address) -> list[Address]:
        candidates = [each for stage in self.plan.senders(target.stage) for each in self.addresses(stage)]
        return [sender for sender in candidates if target in self.targets(sender, target.stage)]

    def partitions_at(self, address: Address) -> tuple[str, ...]:
        """The source partitions whose records can reach a node."""
        if address.stage == SOURCE:
            return self.partitions[address.instance]
        if self.counts[address.stage] == 1:
            return tuple(name for group in self.partitions for name in group)
        return tuple(dict.fromkeys(name for sender in self.senders(address) for name in self.partitions_at(sender)))

    def in_driver(self, address: Address) -> bool:
        if address.stage == SOURCE:
            return self.plan.source.traits().in_driver
        return address.stage in self.plan.sinks and self.plan.sinks[address.stage].in_driver


def count_nodes(plan: Plan, sources: int, cpus: int) -> dict[str, int]:
    """How many nodes each stage gets. Past one for each core, more only cost memory and calls."""
    counts = {SOURCE: sources}
    in_streams = {
        name
        for phase in plan.phases.values()
        for branches in phase.values()
        for name in walk(branches)
        if isinstance(name, str)
    }
    for name in [*plan.emitters, *plan.sinks]:
        destination = plan.destination(name)
        senders = max(counts[stage] for stage in plan.senders(name)) if name in in_streams else 1
        if isinstance(destination, Sink):
            alone = destination.in_driver or (destination.transactional() and bool(plan.emitters))
            counts[name] = 1 if alone else min(senders, destination.actors(min(senders, cpus)))
        elif plan.emitters[name].shuffles:
            # Its senders have already done most of the work, and each batch of theirs costs a call to every one.
            counts[name] = destination.actors(max(1, min(senders, cpus, 16) // 2))
        else:
            counts[name] = min(senders, destination.actors(min(senders, cpus)))
    return counts
