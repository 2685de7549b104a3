"""Runs an attempt's nodes in Ray actors, or in the driver where they need it."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from voltray.actors import runtime
from voltray.actors.actor import PING_SECONDS, Courier, Mail
from voltray.actors.fleet import Fleet, Member
from voltray.actors.placement import Resources, Wish, place, shortage
from voltray.actors.pools import pools_in, replicas_of
from voltray.actors.shipping import pack
from voltray.core.clock import Clock
from voltray.core.context import log
from voltray.core.errors import ConfigError, Rewind, VoltrayError
from voltray.core.meter import Meter
from voltray.core.plan import SOURCE
from voltray.core.sources import Assignment
from voltray.engine.attempt import Attempt
from voltray.engine.host import Host
from voltray.engine.messages import SUPERVISOR, Address, Failed, Measured, Message
from voltray.engine.seat import Seat

_ACTOR_BYTES = 256 * 2**20
_SECONDS_TO_HALT = 1.5
_RESERVE = "<reserve>"


class RayHosts:
    """On a cluster, each source actor holds `source_cpus`, which also covers the emitters and sinks beside it."""

    def __init__(
        self,
        to_supervisor: Callable[[int, list[Message]], None],
        actor_timeout: float,
        source_cpus: float = 0.1,
        placement_timeout: float = 600,
    ) -> None:
        self._fleet = Fleet(lambda mail: self._post(*mail), self._report_loss, actor_timeout)
        self._in_driver: dict[Address, Host] = {}
        self._to_supervisor = to_supervisor
        self._actor_timeout = actor_timeout
        self._source_cpus = source_cpus
        self._placement_timeout = placement_timeout
        self._courier = Courier("driver")
        self._attempt: Attempt | None = None
        self._wishes: list[Wish] = []
        self._pools: dict[tuple[str, str], list[Any]] = {}
        self._known_machines: set[str] = set()
        self._spread_afresh = False
        self._warned: set[str] = set()
        self._closed = threading.Event()
        threading.Thread(target=self._watch_driver, name="watch driver", daemon=True).start()

    @property
    def actors(self) -> dict[Address, Any]:
        """Ray's handle for each of the pipeline's actors."""
        members = list(self._fleet.members.items())
        return {address: member.actor for address, member in members if address.stage != _RESERVE}

    def whereabouts(self) -> dict[Address, str]:
        """The id of the Ray node that each running actor is on."""
        members = [member for member in list(self._fleet.members.values()) if member.arrived]
        return {each.wish.address: each.machine for each in members if each.machine and each.started is not None}

    def cpus(self) -> int:
        return max(1, int(ray.cluster_resources().get("CPU", 1)))

    def launch(self, attempt: Attempt, assignments: Sequence[Assignment]) -> None:
        for name, emitter in attempt.plan.emitters.items():
            if (reason := emitter.tied_to_machine()) and (machines := len(self._fleet.machines())) > 1:
                raise ConfigError(f"{name} cannot run on a cluster of {machines} machines: {reason}")
        packed = ray.put(pack(attempt))
        assigned = dict(zip(attempt.addresses(SOURCE), assignments, strict=True))
        pools = pools_in(attempt.plan)
        senders, neighbours = _wiring(attempt)
        fleet = self._fleet
        with fleet.lock:
            self._attempt = attempt
            for address in filter(attempt.in_driver, attempt.addresses()):
                self._in_driver.setdefault(address, Host(Seat(address), self._post))
            self._wishes = self._wishes_of(attempt, senders)
            self._arrange(pools.keys())
            actors = self.actors
            self._pools = {
                (attempt.run_id, name): [actors[Address(name, number)] for number in range(pool.replicas)]
                for name, pool in pools.items()
            }
            for address, member in fleet.members.items():
                if pool := pools.get(address.stage):
                    threads = pool.cpus or self._threads(pool.replicas, 1)
                    member.started = member.actor.start.remote(tuple(address), packed, threads)
                else:
                    threads = self._threads(attempt.counts[address.stage], member.wish.needs.get("CPU", 0))
                    peers = {tuple(peer): actors[peer] for peer in neighbours[address] if peer in actors}
                    arguments = tuple(address), packed, threads, pack(assigned.get(address)), peers, self._pools
                    member.started = member.actor.start.remote(*arguments)
                waiting = attempt.number, address, member.started
                threading.Thread(target=self._await_start, args=waiting, daemon=True).start()
        replicas_of.update(self._pools)
        for address, host in self._in_driver.items():
            host.seat.threads = self._threads(1, 1)
            host.start(attempt, assigned.get(address))

    def _needs(self, cpus: float, gpus: float = 0) -> Resources:
        """An embedded Ray serves this job alone, so there every actor fits, as long as there are GPUs for it."""
        needs = {"GPU": gpus} if runtime.embedded() else {"GPU": gpus, "CPU": cpus, "memory": _ACTOR_BYTES}
        return {name: amount for name, amount in needs.items() if amount}

    def _threads(self, actors_of_stage: int, cpus_held: float) -> int:
        return max(1, self.cpus() // actors_of_stage if runtime.embedded() else int(cpus_held))

    def _wishes_of(self, attempt: Attempt, senders: dict[Address, list[Address]]) -> list[Wish]:
        """Replicas come first, since few machines may suit them."""
        wishes = [
            Wish(Address(name, number), self._needs(pool.cpus or 1, pool.gpus), pinned=True)
            for name, pool in pools_in(attempt.plan).items()
            for number in range(pool.replicas)
        ]
        precious = _precious(attempt)
        for address in attempt.addresses():
            if not attempt.in_driver(address):
                needs = self._needs(self._source_cpus if address.stage == SOURCE else 0)
                wishes.append(Wish(address, needs, senders[address], address in precious))
        return wishes

    def _arrange(self, pools: Collection[str]) -> None:
        fleet = self._fleet
        if runtime.embedded() and pools:
            placed = place(self._wishes, fleet.machines(), fleet.whereabouts())
            if wish := next((wish for wish in self._wishes if not placed[wish.address]), None):
                raise ConfigError(shortage(wish.address, wish.needs, fleet.machines()))
        vacant = [
            each.address for each in self._wishes if each.address.stage == SOURCE and each.address not in fleet.members
        ]
        for address, member in zip(vacant, [each for each in self._reserve() if each.arrived], strict=False):
            fleet.rename(member, address)
        fleet.arrange(self._wishes, pools, self._spread_afresh)
        self._spread_afresh = False
        self._known_machines = {machine.id for machine in fleet.machines() if not machine.suspect}

    def _reserve(self) -> list[Member]:
        return [member for address, member in list(self._fleet.members.items()) if address.stage == _RESERVE]

    def reserve(self, count: int) -> int | None:
        """Keep this many further source actors starting, or asking Ray for room, while the pipeline runs on.

        Returns how many are ready for the next launch, or `None` while some that have room are still starting.
        """
        fleet = self._fleet
        with fleet.lock:
            for member in self._reserve()[count:]:
                fleet.discard(member)
            if len(self._reserve()) < count and not self._closed.is_set():
                wishes = [Wish(Address(_RESERVE, number), self._needs(self._source_cpus)) for number in range(count)]
                placed = place([*self._wishes, *wishes], fleet.machines(), fleet.whereabouts())
                for wish in wishes:
                    if wish.address not in fleet.members:
                        fleet.spawn(wish, placed[wish.address])
            reserve = self._reserve()
        ready = sum(member.arrived for member in reserve)
        return ready if ready == sum(member.machine is not None for member in reserve) else None

    def reason_to_move(self) -> str | None:
        """Why the pipeline should drain and be launched again, if the cluster has changed under it."""
        emitters = self._attempt.plan.emitters.values() if self._attempt else ()
        if runtime.embedded() or any(emitter.tied_to_machine() for emitter in emitters):
            return None
        with self._fleet.lock:
            machines = [machine for machine in self._fleet.machines() if not machine.suspect]
            current = self.whereabouts()
            if len(current) < len(self._wishes):
                return None
            usable = {machine.id for machine in machines}
            # Moving with nowhere to go would only stop the work early. The autoscaler replaces the node meanwhile.
            if set(current.values()) - usable and all(place(self._wishes, machines, current).values()):
                return "a node is being drained"
            if usable - self._known_machines:
                self._known_machines = usable
                placed = place(self._wishes, machines, current, afresh=True).values()
                if all(placed) and set(placed) - set(current.values()):
                    self._spread_afresh = True
                    return "a node has joined the cluster"
        return None

    def _await_start(self, attempt: int, address: Address, call: Any) -> None:
        try:
            ray.get(call)
        except RayActorError:
            return  # Its watcher reports that.
        except RayError as error:
            reason = VoltrayError(f"{address} could not load the pipeline: {getattr(error, 'cause', error)!r}")
            self._to_supervisor(attempt, [Failed(address, reason)])

    def _report_loss(self, member: Member, reason: str) -> None:
        address = member.wish.address
        if self._attempt and member.started is not None:
            self._to_supervisor(self._attempt.number, [Failed(address, Rewind(f"the actor {address} {reason}"))])

    def _watch_driver(self) -> None:
        while not self._closed.wait(PING_SECONDS):
            self._report_driver()
            self._report_shortages()
            for attempt, address in dict.fromkeys(self._courier.lost()):
                self._to_supervisor(attempt, [Failed(address, Rewind(f"the driver has lost touch with {address}"))])

    def _report_driver(self) -> None:
        self._to_supervisor(0, [host.seat.measured(Clock()) for host in list(self._in_driver.values())])

    def _report_shortages(self) -> None:
        now = time.monotonic()
        waiting = [
            member
            for member in list(self._fleet.members.values())
            if not member.machine and member.started is not None and now - member.since > PING_SECONDS
        ]
        self._warned &= {member.wish.address.stage for member in waiting}
        machines = self._fleet.machines(counting_ours=False) if waiting else []
        for member in waiting:
            assert self._attempt
            address = member.wish.address
            text = shortage(address, member.wish.needs, machines)
            if address.stage not in self._warned:
                self._warned.add(address.stage)
                log.warning("%s; waiting up to %g s for room", text, self._placement_timeout)
            meter = Meter(conditions={("outage", address.stage): text})
            messages: list[Message] = [Measured(address, f"waiting {address}", meter)]
            if now - member.since > self._placement_timeout:
                messages.append(Failed(address, VoltrayError(f"no room after {self._placement_timeout:g} s: {text}")))
            self._to_supervisor(self._attempt.number, messages)

    def _post(self, attempt: int, address: Address, messages: list[Message]) -> None:
        if address == SUPERVISOR:
            self._to_supervisor(attempt, messages)
        elif address in self._in_driver:
            self._in_driver[address].receive(attempt, messages)
        else:
            with self._fleet.lock:
                member = self._fleet.members.get(address)
            if member:
                self._courier.post(member.actor, Mail(attempt, address, messages))

    def send(self, address: Address, message: Message) -> None:
        assert self._attempt
        self._post(self._attempt.number, address, [message])

    def halt(self) -> None:
        assert self._attempt
        self._halt(_precious(self._attempt), None)

    def _halt(self, precious: Sequence[Address], driver_patience: float | None) -> None:
        """Replicas hold nothing of an attempt, and run on."""
        fleet = self._fleet
        stages = self._attempt.counts if self._attempt else {}
        calls: dict[Any, Member] = {}
        with fleet.lock:
            for address, member in list(fleet.members.items()):
                if address.stage in stages and member.started is not None and (member.arrived or address in precious):
                    patience = None if address in precious else _SECONDS_TO_HALT
                    calls[member.actor.halt.remote(patience, member.started)] = member
                elif address.stage in stages:
                    fleet.discard(member)
        for host in self._in_driver.values():
            host.halt(driver_patience)
        deadline = time.monotonic() + self._actor_timeout
        while calls := {call: member for call, member in calls.items() if fleet.has(member)}:
            for call in ray.wait(list(calls), num_returns=len(calls), timeout=0.1)[0]:
                member = calls.pop(call)
                with suppress(RayError):
                    if not ray.get(call):
                        fleet.discard(member)
                    continue
                fleet.lose(member)
            for member in calls.values() if time.monotonic() > deadline else ():
                if member.wish.address not in precious or not member.machine:
                    fleet.lose(member)

    def close(self) -> None:
        """Give connectors a moment to let go, then end every actor."""
        self._closed.set()
        self._halt((), _SECONDS_TO_HALT)
        self._report_driver()
        for host in self._in_driver.values():
            host.seat.close_kept_reader()
        for key in self._pools:
            replicas_of.pop(key, None)
        with self._fleet.lock:
            members = list(self._fleet.members.values())
        closing = {SOURCE, *(stage for _, stage in self._pools)}
        if calls := [
            each.actor.close.remote() for each in members if each.arrived and each.wish.address.stage in closing
        ]:
            ray.wait(calls, num_returns=len(calls), timeout=self._actor_timeout)
        for member in members:
            self._fleet.discard(member)


def _precious(attempt: Attempt) -> list[Address]:
    """Replacing the actor of a source that cannot replay would lose what it keeps."""
    return [] if attempt.plan.source.traits().replayable else attempt.addresses(SOURCE)


def _wiring(attempt: Attempt) -> tuple[dict[Address, list[Address]], dict[Address, list[Address]]]:
    """Each node's senders; and those with its targets, which are the only actors that it needs handles for."""
    senders, neighbours = defaultdict(list), defaultdict(list)
    for stage in attempt.plan.phases:
        for destination in attempt.plan.destinations(stage):
            for sender in attempt.addresses(stage):
                for target in attempt.targets(sender, destination):
                    senders[target].append(sender)
                    neighbours[target].append(sender)
                    neighbours[sender].append(target)
    return senders, neighbours
