"""Gathers what a stored window's senders deliver, and writes it in one go with the positions that it covers."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import polars as pl
from msgspec.structs import replace

from voltray.core.batch import Rejection
from voltray.core.errors import Rewind
from voltray.core.windows.aggregation import START, TypeGuard, stacked
from voltray.core.windows.feeder import LATE
from voltray.core.windows.shapes import TimeWindow
from voltray.core.windows.stored_feeder import Progress, Receipt, pack_refused
from voltray.core.windows.stored_manifest import Cover, Manifest, Origin, Standing
from voltray.core.windows.stored_members import Applicant, combined, worth_keeping
from voltray.core.windows.stored_session import Session, from_bytes, to_bytes
from voltray.core.windows.times import NEVER


@dataclass
class _Delivery:
    frames: list[pl.DataFrame] = field(default_factory=list)
    size: float = 0
    earliest: int = -NEVER
    refusals: int = 0
    """Those of this delivery; once it is whole, all that its sender must have answered before it may be stored."""


@dataclass
class _Sender:
    waiting: deque[tuple[_Delivery, Receipt, Callable[[], None]]] = field(default_factory=deque)
    refusals: int = 0
    stored: Receipt | None = None

    def storable(self) -> bool:
        """A delivery of which we refused a part waits until its sender has said which records those were."""
        if not self.waiting:
            return False
        (oldest, _, _), (_, latest, _) = self.waiting[0], self.waiting[-1]
        return latest.ended or oldest.refusals <= latest.answered


@dataclass
class Takings:
    """Deliveries that are about to be stored."""

    frames: list[pl.DataFrame] = field(default_factory=list)
    progress: dict[Origin, Progress] = field(default_factory=dict)
    releases: list[Callable[[], None]] = field(default_factory=list)


class Intake:
    def __init__(self, session: Session, applicant: Applicant) -> None:
        self.size: float = 0
        """Bytes that wait to be stored."""
        self._session = session
        self._job = applicant.job
        self._window = applicant.definition.window
        self._incoming = _Delivery()
        self._senders: dict[int, _Sender] = defaultdict(_Sender)
        self._expected = 1
        self._positions = {cover.origin: cover.position for cover in self.covers()}
        self._types = TypeGuard()
        self._shape = b""
        self._recorded: list[pl.Schema] = []

    def covers(self) -> list[Cover]:
        return [cover for cover in self._session.manifest.covers if cover.job == self._job]

    def heard_from_all(self) -> bool:
        return len(self._senders) == self._expected

    def ending(self) -> bool:
        """Whether a sender's last delivery waits."""
        return any(sender.waiting and sender.waiting[-1][1].ended for sender in self._senders.values())

    def storable(self) -> bool:
        return any(sender.storable() for sender in self._senders.values())

    def add(self, frame: pl.DataFrame) -> list[Rejection]:
        if (shape := self._session.manifest.shape) != self._shape:
            self._shape = shape
            self._types.conflict(from_bytes(shape))
        delivery = self._incoming
        if conflict := self._types.conflict(frame):
            delivery.refusals += 1
            return [Rejection(row, conflict) for row in range(len(frame))]
        late = np.zeros(0, np.bool_)
        if isinstance(self._window, TimeWindow):
            starts = frame[START].to_numpy()
            self._hold_open(self._window, int(starts[starts >= self._session.manifest.sealed].min(initial=-NEVER)))
            if (late := starts < self._session.manifest.sealed).any():
                delivery.refusals += 1
                frame = frame.filter(~late)
            delivery.earliest = min(delivery.earliest, int(starts[~late].min(initial=-NEVER)))
        if len(frame):
            delivery.frames.append(frame)
            delivery.size += frame.estimated_size()
        return [Rejection(row, LATE) for row in np.flatnonzero(late).tolist()]

    def _hold_open(self, window: TimeWindow, time: int) -> None:
        """A partition has woken with rows behind our standing: no other job may close their window from now on."""
        lowest, frontier = self._session.member.standing.lowest, window.frontier_at(time)
        if time < -NEVER and (lowest is None or frontier < lowest):

            def change(manifest: Manifest) -> None:
                manifest.members[self._session.name].standing = Standing(frontier)

            self._session.update(change)

    def end_delivery(self, receipt: Receipt, release: Callable[[], None]) -> None:
        delivery, self._incoming = self._incoming, _Delivery()
        sender = self._senders[receipt.sender]
        sender.refusals = delivery.refusals = sender.refusals + delivery.refusals
        sender.waiting.append((delivery, receipt, release))
        self._expected = receipt.senders
        self.size += delivery.size

    def take(self, everything: bool) -> Takings:
        takings = Takings()
        for sender in self._senders.values():
            own: dict[Origin, Progress] = {}
            while sender.storable() or (everything and sender.waiting):
                delivery, sender.stored, release = sender.waiting.popleft()
                self.size -= delivery.size
                takings.frames += delivery.frames
                takings.releases.append(release)
                own |= sender.stored.progress
            for _, later, _ in sender.waiting:
                for origin in own.keys() & later.progress.keys():
                    both = np.concatenate([own[origin].refused, later.progress[origin].refused])
                    own[origin] = own[origin]._replace(refused=both)
            takings.progress |= own
        return takings

    def record(self, takings: Takings, manifest: Manifest) -> None:
        """Note in the manifest what the takings cover, and how far they let windows close."""
        self._record_types(takings, manifest)
        others = []
        for cover in manifest.covers:
            if cover.job != self._job or cover.origin not in takings.progress:
                others.append(cover)
            elif cover.position != self._positions.get(cover.origin):
                raise Rewind(f"another copy of this job has stored records of {cover.partition}")
        manifest.covers = others + [
            Cover(self._job, *origin, position, highest, pack_refused(refused))
            for origin, (position, highest, refused) in takings.progress.items()
        ]
        manifest.covers = worth_keeping(manifest)
        manifest.latest = max([manifest.latest, *(each.highest for each in takings.progress.values())])
        receipts = [sender.stored for sender in self._senders.values() if sender.stored]
        member = manifest.members[self._session.name]
        member.ended = len(receipts) == self._expected and all(receipt.ended for receipt in receipts)
        member.standing = combined([receipt.mark for receipt in receipts if receipt.mark])
        unstored = [delivery.earliest for sender in self._senders.values() for delivery, _, _ in sender.waiting]
        if isinstance(self._window, TimeWindow) and (earliest := min(unstored, default=-NEVER)) < -NEVER:
            frontier, lowest = self._window.frontier_at(earliest), member.standing.lowest
            member.standing = replace(member.standing, lowest=frontier if lowest is None else min(frontier, lowest))

    def _record_types(self, takings: Takings, manifest: Manifest) -> None:
        if not (new := [frame.clear() for frame in takings.frames if frame.schema not in self._recorded]):
            return
        shapes, guard = [from_bytes(manifest.shape), *new] if manifest.shape else new, TypeGuard()
        for shape in shapes:
            if conflict := guard.conflict(shape):
                # The next attempt knows the other job's types, and refuses these records one by one.
                raise Rewind(conflict)
        manifest.shape = to_bytes(stacked(shapes))

    def stored(self, takings: Takings) -> None:
        self._positions |= {origin: each.position for origin, each in takings.progress.items()}
        for frame in takings.frames:
            if frame.schema not in self._recorded:
                self._recorded.append(frame.schema)
        for release in takings.releases:
            release()
