"""Chooses a machine for each actor: sources and replicas spread out, and everything else beside its senders."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from voltray.engine.messages import Address

Resources = Mapping[str, float]
"""Amounts by Ray's names: CPU, GPU and memory."""
_ROUNDING = 1e-6
_MOST_MACHINES_NAMED = 5


@dataclass(frozen=True)
class Machine:
    """A Ray node. That word is taken here by the parts of a pipeline."""

    id: str
    host: str
    cpus: float
    free: Resources
    suspect: bool = False
    """It has stopped answering, though Ray may take a minute to agree. It is the last resort."""


@dataclass(frozen=True)
class Wish:
    address: Address
    needs: Resources
    near: Sequence[Address] = ()
    """Its senders, which come before it among the wishes."""
    pinned: bool = False
    """Moving it would lose something, or cost much."""


def place(
    wishes: Sequence[Wish], machines: Sequence[Machine], current: Mapping[Address, str], afresh: bool = False
) -> dict[Address, str | None]:
    """A machine for each wish, or `None` where none has room. `free` must count what the `current` actors hold.

    Actors stay where they are, unless their machine is gone, their senders have left it, or we spread them `afresh`.
    """
    free = {machine.id: Counter(machine.free) for machine in machines}
    of_stage: Counter[tuple[str, str]] = Counter()
    in_all: Counter[str] = Counter()
    placed: dict[Address, str | None] = {}

    def settle(wish: Wish, machine: str) -> None:
        placed[wish.address] = machine
        free[machine].subtract(wish.needs)
        of_stage[wish.address.stage, machine] += 1
        in_all[machine] += 1

    for wish in wishes:
        if current.get(wish.address) in free and (wish.pinned or not (afresh or wish.near)):
            settle(wish, current[wish.address])
    for wish in wishes:
        if wish.address in placed:
            continue
        senders = Counter(placed.get(sender) for sender in wish.near)
        was_on = current.get(wish.address)
        if was_on in free and not afresh and (senders[was_on] or not senders.keys() & free.keys()):
            settle(wish, current[wish.address])
            continue
        ranks = {
            machine.id: (
                not senders[machine.id],
                machine.suspect,
                of_stage[wish.address.stage, machine.id] / machine.cpus,
                -senders[machine.id],
                machine.id != was_on,
                in_all[machine.id] / machine.cpus,
            )
            for machine in machines
            if machine.cpus and all(free[machine.id][name] + _ROUNDING >= need for name, need in wish.needs.items())
        }
        if ranks:
            settle(wish, min(ranks, key=ranks.__getitem__))
        else:
            placed[wish.address] = None
    return placed


def shortage(address: Address, needs: Resources, machines: Sequence[Machine]) -> str:
    """Says what an actor needs, and what is free."""

    def amounts(resources: Resources) -> str:
        return ", ".join(
            f"{resources.get(name, 0) / 2**30:.2f} GiB" if name == "memory" else f"{resources.get(name, 0):g} {name}"
            for name in needs
        )

    roomiest = sorted(machines, key=lambda machine: [-machine.free.get(name, 0) for name in needs])
    free = [f"{amounts(machine.free)} on {machine.host}" for machine in roomiest[:_MOST_MACHINES_NAMED]]
    if len(machines) > len(free):
        free.append(f"no more on {len(machines) - len(free)} other nodes")
    return f"{address} needs {amounts(needs)} on one node; free: {'; '.join(free) or 'nothing'}"
