"""The node of a stored window: stores what arrives, closes what is due, emits it, and cleans up."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from voltray.core.batch import Batch, Rejection
from voltray.core.destinations import EmitterTask, Output
from voltray.core.errors import Outage, Rewind
from voltray.core.windows.definition import AT_WINDOW_END
from voltray.core.windows.shapes import TimeWindow
from voltray.core.windows.stored_feeder import Briefing, Receipt
from voltray.core.windows.stored_folding import new_folding
from voltray.core.windows.stored_intake import Intake
from voltray.core.windows.stored_manifest import Manifest, Outgoing
from voltray.core.windows.stored_members import Applicant, Watch, may_leave
from voltray.core.windows.stored_pages import Pages
from voltray.core.windows.stored_session import Session
from voltray.core.windows.stores import Shelf
from voltray.core.windows.times import NEVER

# Slices of results are counted in a later store's positions, so this is part of the stored format.
_ROWS_PER_BATCH = 20_000
_POLL_SECONDS = 0.2
_SWEEP_SECONDS = 60
_REST_PER_SECOND_OF_STORING = 12
_REST_PER_SECOND_OF_CLOSING = 3
_SLACK_FOR_THE_EMITTER = 4


class StoredTask(EmitterTask):
    def __init__(self, shelf: Shelf, applicant: Applicant, where: str, budget: int) -> None:
        definition, sharing = applicant.definition, applicant.sharing
        self._shelf = shelf
        self._applicant = applicant
        self._context = applicant.context
        self._now = applicant.context.clock.monotonic
        self._session = Session(shelf, applicant, where, budget)
        # Whichever job emits a shared window, its results have the same ids.
        self._name = sharing.name if sharing else definition.name
        self._folding = new_folding(replace(definition, name=self._name), self._context)
        self._pages = Pages(self._session, self._folding, definition.aggregation.key_columns(), budget)
        self._intake = Intake(self._session, applicant)
        self._briefing = Briefing(self._intake.covers())
        self._watch = Watch(self._context)
        self._most_waiting_bytes = budget // 4
        self._emitted: set[str] = set()
        self._delivered: set[str] = set()
        self._busy = self._finished = False
        self._frontier = NEVER
        self._store_at = self._seal_at = self._poll_at = self._sweep_at = self._now()
        self._closing_seconds = 0.0

    def feedback(self) -> Briefing | None:
        return None if self._intake.heard_from_all() else self._briefing

    def accept(self, batch: Batch, output: Output) -> Sequence[Rejection] | None:
        if isinstance(batch.note, Receipt):
            self._intake.end_delivery(batch.note, output.hold())
            return None
        return self._intake.add(batch.frame())

    def deadline(self) -> float:
        if self._busy or self._intake.ending():
            return 0
        if not self._intake.storable():
            return self._store_at if self._delivered else self._poll_at
        return 0 if self._intake.size > self._most_waiting_bytes else self._store_at

    def behind(self) -> bool:
        return self._busy or self._awaits_others()

    def _awaits_others(self) -> bool:
        """The last job that can emit stays, after its own input has ended, until all windows have closed."""
        session = self._session
        manifest = session.manifest
        if not (self._applicant.emits and session.member.ended) or may_leave(manifest, session.name):
            return False
        return bool(manifest.pages or self._unsent() or not all(each.ended for each in manifest.members.values()))

    def on_timer(self, output: Output) -> None:
        if not self._busy or self._delivered:
            self._store(last=False)
        self._work(output)

    def _store(self, last: bool) -> None:
        began, session = self._now(), self._session
        takings = self._intake.take(everything=last)
        pages = [self._pages.put(self._folding.gathered(takings.frames))] if takings.frames else []
        if self._applicant.sharing and not pages:
            session.reload()
        rested = not self._busy and (last or began >= self._seal_at)

        def change(manifest: Manifest) -> None:
            self._intake.record(takings, manifest)
            manifest.pages += pages
            self._drop_delivered(manifest)
            if self._applicant.emits:
                self._watch.drop_vanished(manifest, session.name)
                if manifest.emitter not in manifest.members or manifest.members[manifest.emitter].stopped:
                    manifest.emitter = session.name
            if manifest.emitter == session.name and (rested or manifest.members[session.name].ended):
                self._folding.seal(manifest)

        session.update(change)
        self._intake.stored(takings)
        self._delete_delivered()
        if began >= self._sweep_at:
            self._sweep_at = began + _SWEEP_SECONDS
            session.sweep()
        # Writes grow with the load, so that they take a small share of the time; a lone record is stored at once.
        now = self._now()
        self._store_at = now + min(_REST_PER_SECOND_OF_STORING * (now - began), _POLL_SECONDS)
        self._poll_at = now + _POLL_SECONDS

    def _drop_delivered(self, manifest: Manifest) -> None:
        manifest.outbox = [page for page in manifest.outbox if page.name not in self._delivered]

    def _delete_delivered(self) -> None:
        self._session.delete(sorted(self._delivered))
        self._emitted -= self._delivered
        self._delivered.clear()

    def _unsent(self) -> Outgoing | None:
        return next((page for page in self._session.manifest.outbox if page.name not in self._emitted), None)

    def _work(self, output: Output) -> None:
        """Take one step, so that credit is checked and memory is freed between steps."""
        began, session = self._now(), self._session
        if session.manifest.emitter != session.name:
            self._busy = self._pages.merge(_SLACK_FOR_THE_EMITTER)
        elif self._unsent() or not self._pages.merge():
            self._busy = bool(self._unsent()) or self._pages.close()
            if page := self._unsent():
                self._emit(page, output)
            if self._busy:
                self._closing_seconds += self._now() - began
        else:
            self._busy = True
        if self._busy:
            return
        # Closing rewrites the windows that stay open, so a large state is closed less often, not more slowly.
        if self._closing_seconds:
            self._seal_at = self._now() + _REST_PER_SECOND_OF_CLOSING * self._closing_seconds
            self._closing_seconds = 0
        manifest = session.manifest
        if isinstance(self._applicant.definition.window, TimeWindow) and not (self._pages.due() or self._unsent()):
            self._frontier = manifest.sealed
            self._context.gauge("watermark", manifest.sealed / 1e6)
        self._context.gauge("open_windows", sum(page.rows for page in manifest.pages))

    def _emit(self, page: Outgoing, output: Output) -> None:
        end, identity = page.first, f"{self._name}/{self._session.manifest.id}"
        for results in self._session.get(page.name).iter_slices(_ROWS_PER_BATCH):
            end += len(results)
            output.emit(AT_WINDOW_END, self._folding.batch(results, end, identity))
        self._emitted.add(page.name)
        output.when_delivered(partial(self._delivered.add, page.name))

    def frontier(self) -> int | None:
        return self._frontier if self._frontier > NEVER else None

    def finish(self, output: Output, complete: bool) -> None:
        """Open windows stay in the store, unless every job's input has ended."""
        self._store(last=True)
        self._work(output)
        while self._busy:
            self._work(output)
        self._finished = True

    def close(self) -> None:
        def leave(manifest: Manifest) -> None:
            self._drop_delivered(manifest)
            manifest.members[self._session.name].stopped = True

        try:
            if self._finished:
                # If this fails, the last results are only emitted again.
                self._session.patient = False
                with suppress(Outage, Rewind):
                    self._session.update(leave)
                    self._delete_delivered()
        finally:
            self._shelf.close()
