"""A job's Ray actors: starts them on suitable machines, and listens to each until it ends."""

from __future__ import annotations

import logging
import pickle
import socket
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray._private import state
from ray.exceptions import GetTimeoutError, OutOfMemoryError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from voltray.actors import runtime, shipping
from voltray.actors.actor import PING_SECONDS, Arrived, Logged, Mail, NodeActor, Printed, Settings
from voltray.actors.link import Question
from voltray.actors.placement import Machine, Wish, place
from voltray.actors.replica import ReplicaActor
from voltray.core.context import log
from voltray.engine.messages import SUPERVISOR, Address

_FEW_ACTORS = 16
_MOST_PINGS_A_SECOND = 250
"""Reports pile up between pings, so a large job pays with later commits and not with the driver's one core."""
_remote: Any = ray.remote  # Its type leaves options out.
_NO_RETRIES = {"max_restarts": 0, "max_task_retries": 0, "enable_task_events": False}
_RemoteNode = _remote(max_concurrency=4, **_NO_RETRIES)(NodeActor)
_RemoteReplica = _remote(max_concurrency=10_000, **_NO_RETRIES)(ReplicaActor)
_probe = _remote(num_cpus=0, max_calls=1, max_retries=0)(lambda: None)


@dataclass
class Member:
    wish: Wish
    actor: Any
    machine: str | None
    """Where it is, or is meant to go. `None` while it waits for room."""
    arrived: bool = False
    started: Any = None
    """Its latest `start` call. An actor in reserve has had none."""
    since: float = field(default_factory=time.monotonic)


class Fleet:
    def __init__(
        self, on_mail: Callable[[Mail], None], on_loss: Callable[[Member, str], None], actor_timeout: float
    ) -> None:
        self.members: dict[Address, Member] = {}
        self.lock = threading.RLock()
        self._on_mail = on_mail
        self._on_loss = on_loss
        self._actor_timeout = actor_timeout
        self._probes: dict[str, Any] = {}
        shipped = (None, frozenset[str]()) if runtime.embedded() else (socket.gethostname(), shipping.users_modules())
        loggers = [each for each in list(log.manager.loggerDict.values()) if isinstance(each, logging.Logger)]
        levels = {each.name: each.level for each in loggers if each.level and each.name.partition(".")[0] != "ray"}
        self._settings = Settings(("", 0), 1, levels | {log.name: log.getEffectiveLevel()}, sys.path, *shipped)

    def machines(self, counting_ours: bool = True) -> list[Machine]:
        """The machines that take work. With `counting_ours`, what our actors hold counts as free."""
        draining = state.state.get_draining_nodes()
        available = state.available_resources_per_node()  # type: ignore[no-untyped-call]
        held: dict[str | None, Counter[str]] = defaultdict(Counter)
        for member in list(self.members.values()) if counting_ours else ():
            held[member.machine].update(member.wish.needs)
        answering = {member.machine for member in list(self.members.values()) if member.arrived}
        machines = []
        for node in ray.nodes():  # type: ignore[no-untyped-call]
            name, total = node["NodeID"], node["Resources"]
            if node["Alive"] and name not in draining:
                unused = available.get(name, total)
                free = {kind: min(amount, unused.get(kind, 0) + held[name][kind]) for kind, amount in total.items()}
                suspect = (
                    name not in answering and name in self._probes and not ray.wait([self._probes[name]], timeout=0)[0]
                )
                machines.append(Machine(name, node["NodeManagerAddress"], total.get("CPU", 0), free, suspect))
        return machines

    def whereabouts(self) -> dict[Address, str]:
        return {address: member.machine for address, member in list(self.members.items()) if member.machine}

    def arrange(self, wishes: Sequence[Wish], replicas: Collection[str], afresh: bool = False) -> None:
        """End, move and start actors until there is one for each wish. `replicas` are the stages that are pools."""
        with self.lock:
            machines = self.machines()
            placed = place(wishes, machines, self.whereabouts(), afresh)
            for address, member in list(self.members.items()):
                if address not in placed or (member.machine and member.machine != placed[address]):
                    self.discard(member)
            suspects = [machine.id for machine in machines if machine.suspect]
            for wish in wishes:
                if wish.address not in self.members:
                    self.spawn(wish, placed[wish.address], wish.address.stage in replicas, suspects)

    def spawn(self, wish: Wish, machine: str | None, replica: bool = False, avoid: Sequence[str] = ()) -> None:
        """With no machine, the actor waits in Ray's queue, where the autoscaler sees it."""
        options: dict[str, Any] = {
            "num_cpus": wish.needs.get("CPU", 0),
            "num_gpus": wish.needs.get("GPU"),
            "memory": wish.needs.get("memory"),
        }
        if machine:
            strategy = NodeAffinitySchedulingStrategy(machine, soft=True, _spill_on_unavailable=True)
            options["scheduling_strategy"] = strategy
        elif avoid:
            options["label_selector"] = {"ray.io/node-id": f"!in({','.join(avoid)})"}
        threads = max(1, int(wish.needs.get("CPU", 0)))
        settings = self._settings._replace(address=(*wish.address,), polars_threads=threads)
        actor = (_RemoteReplica if replica else _RemoteNode).options(**options).remote(settings)
        member = self.members[wish.address] = Member(wish, actor, machine)
        threading.Thread(target=self._listen, args=[member], name=f"watch {wish.address}", daemon=True).start()

    def rename(self, member: Member, address: Address) -> None:
        with self.lock:
            self.members[address] = self.members.pop(member.wish.address)
            member.wish = replace(member.wish, address=address)

    def has(self, member: Member) -> bool:
        return self.members.get(member.wish.address) is member

    def discard(self, member: Member) -> bool:
        """End an actor. Returns whether it was still ours."""
        with self.lock:
            if not self.has(member):
                return False
            del self.members[member.wish.address]
        ray.kill(member.actor)
        return True

    def lose(self, member: Member) -> bool:
        """Discard an actor that has failed, and suspect its machine until that has run something for us."""
        with self.lock:
            if member.machine and self.has(member) and not runtime.embedded():
                there = NodeAffinitySchedulingStrategy(member.machine, soft=False)
                self._probes[member.machine] = _probe.options(scheduling_strategy=there).remote()
            return self.discard(member)

    def _listen(self, member: Member) -> None:
        timeout = None  # Placing and starting an actor can take any time.
        try:
            while True:
                items = pickle.loads(ray.get(member.actor.collect.remote(), timeout=timeout))
                for item in items:
                    self._hear(member, item)
                if len(self.members) > _FEW_ACTORS and all(map(_can_wait, items)):
                    time.sleep(min(PING_SECONDS, len(self.members) / _MOST_PINGS_A_SECOND))
                timeout = PING_SECONDS + self._actor_timeout
        except GetTimeoutError:
            reason = f"has not answered for {self._actor_timeout:g} s"
        except RayError as error:
            log.debug("%s: %s", member.wish.address, error)
            reason = "ran out of memory" if isinstance(error, OutOfMemoryError) else "has died"
            if getattr(error, "actor_init_failed", False):
                cause = str(error).strip().splitlines()[-1]
                reason = f"could not start ({cause}); every node needs the same voltray as the driver"
        with self.lock:
            if self.lose(member):
                self._on_loss(member, reason)

    def _hear(self, member: Member, item: Any) -> None:
        if isinstance(item, Mail):
            if member.started is not None:
                self._on_mail(item)
        elif isinstance(item, Printed):
            sys.stderr.write(item.text)
        elif isinstance(item, Logged):
            # The actor has judged its level, by the logger that it was written to.
            log.handle(log.makeRecord(log.name, item.level, "", 0, "%s", (item.text,), None))
        elif isinstance(item, Arrived):
            member.machine, member.arrived = item.machine, True
        elif isinstance(item, Question):
            threading.Thread(target=_answer, args=(member.actor, item), daemon=True).start()


def _can_wait(item: Any) -> bool:
    """Records for a sink in the driver cannot, since their sender waits for credit."""
    return item.address == SUPERVISOR if isinstance(item, Mail) else not isinstance(item, Question)


def _answer(actor: Any, question: Question) -> None:
    actor.answer.remote(question.number, shipping.provide(question.wanted))
