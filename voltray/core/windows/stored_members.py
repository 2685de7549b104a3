"""Who feeds a stored window: joining, fencing, vanishing, and how far all of them let it close."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from voltray.core.context import Context, log
from voltray.core.errors import VoltrayError
from voltray.core.sources import Traits
from voltray.core.windows.definition import Definition
from voltray.core.windows.stored_manifest import FORMAT_VERSION, Cover, Job, Manifest, Member, Standing, describe
from voltray.core.windows.watermarks import Mark, Marks

_LONGEST_LOOK_SECONDS = 2
_MOST_SPARE_COVERS = 1024


class Sharing(NamedTuple):
    """The settings of a window that several jobs may feed."""

    name: str
    emit: bool
    contributors: Sequence[str]
    timeout: float


@dataclass(frozen=True)
class Applicant:
    """A node that is about to feed a window."""

    definition: Definition
    traits: Traits
    sharing: Sharing | None
    context: Context

    @property
    def job(self) -> str:
        return self.context.pipeline if self.sharing else ""

    @property
    def emits(self) -> bool:
        return not self.sharing or self.sharing.emit

    def admitted(self, manifest: Manifest | None, session: str, where: str) -> Manifest:
        """The manifest with this node as a member, in the place of those it succeeds."""
        own = Job(self.context.run_id, self.traits.finite and not self.traits.durable)
        described = describe(self.definition)
        if manifest is None or self._starts_over(manifest, own):
            manifest = Manifest(FORMAT_VERSION, uuid.uuid4().hex[:12], described)
        if manifest.definition != described:
            raise VoltrayError(
                f"{where} holds a window {manifest.definition}, but this one is {described}. "
                "Put the old definition back, or give the new one a place of its own"
            )
        partitions = list(self.context.partitions)
        for name, member in list(manifest.members.items()):
            if not self.sharing:
                del manifest.members[name]
            elif self._succeeds(member):
                left = [each for each in member.partitions if each not in partitions]
                member.stopped |= left != member.partitions
                member.partitions = left
                if not left:
                    del manifest.members[name]
        if not manifest.pages and not manifest.members:
            manifest.shape = b""
        timeout = self.sharing.timeout if self.sharing else 0
        manifest.jobs[self.job] = own
        for job in self.sharing.contributors if self.sharing else ():
            if job not in manifest.jobs:
                manifest.jobs[job] = Job()
                manifest.members[f"awaited-{job}"] = Member(job, "", [], False, timeout, stopped=True)
        manifest.members[session] = Member(self.job, own.run, partitions, self.emits, timeout)
        return manifest

    def _starts_over(self, manifest: Manifest, own: Job) -> bool:
        """A batch job reads all its input again, so what its last run left must not be added to."""
        last = manifest.jobs.get(self.job)
        if last is None or len(manifest.jobs) > 1 or last.run == own.run or not (last.once and own.once):
            return False
        return self.traits.replayable or not (manifest.pages or manifest.outbox)

    def _succeeds(self, member: Member) -> bool:
        # Two runs that listen on a socket, say, give their partitions the same names and yet read different records.
        same_records = (self.traits.durable and self.traits.replayable) or member.run == self.context.run_id
        return member.job == self.job and (same_records or member.stopped)


class Watch:
    """Finds members that have vanished. It counts only time in which it could see them, and compares no clocks."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._looked_at = context.clock.monotonic()
        self._silent: dict[str, tuple[int, float]] = {}

    def drop_vanished(self, manifest: Manifest, session: str) -> None:
        now = self._context.clock.monotonic()
        passed, self._looked_at = min(now - self._looked_at, _LONGEST_LOOK_SECONDS), now
        before, self._silent = self._silent, {}
        for name, member in list(manifest.members.items()):
            beat, silence = before.get(name, (None, 0.0))
            self._silent[name] = member.beat, silence + passed if beat == member.beat else 0
            if name != session and self._silent[name][1] > member.timeout:
                del manifest.members[name]
                if not member.ended:
                    text = '%s: the job "%s" has been silent for %g s; windows close without it'
                    log.warning(text, self._context.stage, member.job, member.timeout)


def combined(marks: Sequence[Mark]) -> Standing:
    """The standing of a member, from the marks of its senders."""
    if not marks or len(marks) < marks[0].senders:
        return Standing()
    if active := [(mark.lowest, mark.slowest) for mark in marks if mark.lowest is not None]:
        return Standing(*min(active))
    by_clock = min((mark.by_clock for mark in marks if mark.by_clock is not None), default=None)
    return Standing(None, "", by_clock, all(mark.exhausted for mark in marks))


def allowed(definition: Definition, manifest: Manifest) -> tuple[int, str]:
    """How far the members let windows close, and who keeps them from closing further."""
    marks = Marks(definition)
    for number, member in enumerate(manifest.members.values()):
        own = member.standing
        who = " of ".join(filter(None, [own.slowest, member.job and f'the job "{member.job}"'])) or "the start"
        marks.hear(Mark(number, len(manifest.members), own.lowest, who, manifest.latest, own.by_clock, own.exhausted))
    return marks.frontier()


def may_leave(manifest: Manifest, session: str) -> bool:
    """Whether another member will go on emitting."""
    others = (member for name, member in manifest.members.items() if name != session)
    return any(member.emits and not member.ended and not member.stopped for member in others)


def worth_keeping(manifest: Manifest) -> list[Cover]:
    """The covers, less the oldest of those for runs, connections and files that nobody reads any more."""
    if len(manifest.covers) <= _MOST_SPARE_COVERS:
        return manifest.covers
    claimed = {(member.job, name) for member in manifest.members.values() for name in member.partitions}
    kept, spare = [], 0
    for cover in reversed(manifest.covers):
        needed = not cover.identity or (cover.job, cover.partition) in claimed
        claimed.discard((cover.job, cover.partition))
        spare += not needed
        if needed or spare <= _MOST_SPARE_COVERS:
            kept.append(cover)
    return kept[::-1]
