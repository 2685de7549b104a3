"""Applies the error policy: stop, skip, ask a handler, or make dead letters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from voltray.core.batch import Batch, Rejection
from voltray.core.chunk import DerivedChunk
from voltray.core.context import Context, log
from voltray.core.errors import BadRecord, summary, user_traceback
from voltray.core.plan import Plan
from voltray.core.records import DeadLetter, SendTo
from voltray.engine.phase import require_named_sink


class BadRecords:
    def __init__(self, plan: Plan, context: Context) -> None:
        self._policy = plan.errors
        self._named_sinks = plan.named_sinks
        self._context = context
        self._announced: set[str] = set()

    def handle(self, stage: str, batch: Batch, rejections: Sequence[Rejection]) -> list[tuple[str, Batch]]:
        """What to send to which sink for these records.

        Raises:
            BadRecord: there is nowhere to put them.
        """
        bad = batch.take([rejection.row for rejection in rejections])
        context = self._context.for_stage(stage)
        context.count("errors", len(bad))
        # A refusal from the sink that bad records go to would otherwise go round for ever.
        if not self._policy.handles_errors() or stage == self._policy.dead_letter or isinstance(bad.chunk, _Letters):
            raise _stop(stage, bad, rejections[0].error, advise=not self._policy.handles_errors())
        letters = _letters(stage, bad, rejections)
        context.condition("last_error", f"{letters[-1].id}: {letters[-1].error}")
        last = letters[-1]
        context.note_bad_record(
            f"{last.partition}:{last.position}",
            last.error,
            lambda: [last.key, last.value, last.headers, *bad.take([len(bad) - 1]).rows()],
        )
        if stage not in self._announced:
            self._announced.add(stage)
            log.warning("%s refused record %s: %s; further ones are counted", stage, letters[0].id, letters[0].error)
        by_sink: dict[str, list[tuple[int, Any]]] = {}
        for row, letter in enumerate(letters):
            if (verdict := self._verdict(letter)) is None:
                context.count("skipped")
            else:
                context.count("dead_letters")
                by_sink.setdefault(verdict.sink, []).append((row, verdict.record))
        return [(sink, _Letters.batch(bad, chosen)) for sink, chosen in by_sink.items()]

    def _verdict(self, letter: DeadLetter) -> SendTo | None:
        answer: Any = letter
        if self._policy.handler:
            try:
                answer = self._policy.handler(letter)
            except Exception as error:
                reason = user_traceback(error) or summary(error)
                raise BadRecord(f"the error handler failed on record {letter.id} ({letter.error}):\n{reason}") from None
        if isinstance(answer, SendTo):
            require_named_sink("the error handler", answer.sink, self._named_sinks)
            return answer
        return SendTo(self._policy.dead_letter, answer) if self._policy.dead_letter and answer is not None else None


class _Letters(DerivedChunk):
    """Stands behind what the error policy sends."""

    @classmethod
    def batch(cls, bad: Batch, chosen: list[tuple[int, Any]]) -> Batch:
        origins = bad.take([row for row, _ in chosen])
        records = [record for _, record in chosen]
        chunk = cls(bad.chunk.partition, records, bad.chunk.end, make_ids=origins.ids, places=origins.positions())
        return Batch(records, chunk)


def _letters(stage: str, bad: Batch, rejections: Sequence[Rejection]) -> list[DeadLetter]:
    absent: list[Any] = [None] * len(bad)
    return list(
        map(
            DeadLetter,
            bad.ids(),
            [stage] * len(bad),
            [summary(rejection.error).partition("\nTraceback")[0] for rejection in rejections],
            [bad.chunk.partition] * len(bad),
            bad.positions().tolist(),
            bad.chunk.keys(bad.index) or absent,
            map(bad.chunk.original, bad.chunk_rows().tolist()),
            bad.chunk.headers(bad.index) or absent,
        )
    )


def _stop(stage: str, bad: Batch, error: BaseException | str, advise: bool) -> BadRecord:
    lines = [f"{stage} refused record {bad.take([0]).ids()[0]}: {summary(error)}", user_traceback(error)]
    if advise:
        lines.append("To go on past bad records, call on_error(dead_letter=...) or on_error(skip=True).")
    return BadRecord("\n".join(filter(None, lines)))
