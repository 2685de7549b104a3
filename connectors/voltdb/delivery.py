"""Sends messages until each is accepted or refused for good, never letting an older write win."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from voltray.connectors.voltdb import decoding
from voltray.connectors.voltdb.cluster import EVERY_PARTITION, Cluster
from voltray.connectors.voltdb.connection import (
    NEVER_APPLIED,
    UNEXPECTED_FAILURE,
    UNSENT,
    Answers,
    is_refusal,
    is_success,
)
from voltray.connectors.voltdb.encoding import contents
from voltray.core.batch import Rejection
from voltray.core.chunk import Indices
from voltray.core.errors import AccessRefused, Outage

# The server drops a connection that sends more than 50 MiB in one message.
_LARGEST_MESSAGE_BYTES = 50_000_000
_LONGEST_REASON = 600
# Anchored, since other errors quote the record's own text.
_UNIQUE_VIOLATION = re.compile(r"VOLTDB ERROR: CONSTRAINT VIOLATION[^,]*Constraint Type (UNIQUE|PRIMARY_KEY)")


class Messages(NamedTuple):
    """One for each record, whose row is its handle."""

    encoded: pa.Array
    partitions: Indices
    """Each one's partition, or `EVERY_PARTITION`."""
    misfits: dict[int, str]
    """Records that cannot be sent, and why."""


@dataclass
class Replies:
    """What became of each of a batch's calls or rows."""

    size: int
    refused: dict[int, str] = field(default_factory=dict)
    duplicates: set[int] = field(default_factory=set)
    """Those that broke a unique constraint when resent or replayed, and so count as delivered, with no response."""
    data: bytearray = field(default_factory=bytearray)
    starts: Indices = field(init=False)
    """Where each successful call's response begins in `data`; otherwise -1."""

    def __post_init__(self) -> None:
        self.starts = np.full(self.size, -1)

    @property
    def rejections(self) -> list[Rejection]:
        return [Rejection(*pair) for pair in sorted(self.refused.items())]

    def results(self) -> decoding.Results:
        """The tables and application statuses of the successful calls, in order."""
        calls = np.flatnonzero(self.starts >= 0)
        return decoding.results(self.data, self.starts[calls], calls)

    def table(self, place: int = 0) -> tuple[pl.DataFrame, Indices]:
        """The rows of every response's table at this place, in the calls' order, and each row's call."""
        tables = [table for table in self.results().tables if table.place == place]
        if not tables:
            return pl.DataFrame(), np.zeros(0, np.int64)
        calls = np.concatenate([np.repeat(table.calls, table.counts) for table in tables])
        if len(tables) == 1:
            return tables[0].frame, calls
        order = np.argsort(calls, kind="stable")
        return pl.concat([table.frame for table in tables], how="diagonal_relaxed")[order], calls[order]


class Delivery:
    """The progress of one batch, which outlasts outages."""

    def __init__(self, size: int, replayed: bool, retries: int) -> None:
        self.replies = Replies(size)
        self.pending = np.arange(size)
        self.may_have_run = np.full(size, replayed)
        self._retries = retries
        self._unexplained = np.zeros(size, np.int64)

    def set_aside(self, misfits: dict[int, str], sizes: Indices, changed: Callable[[], bool]) -> None:
        """Reject the pending records that cannot be sent, unless `changed` finds that the schema has."""
        huge = np.flatnonzero(sizes > _LARGEST_MESSAGE_BYTES).tolist()
        misfits = dict.fromkeys(huge, f"it has more than {_LARGEST_MESSAGE_BYTES:,} bytes, VoltDB's limit") | misfits
        if not misfits:
            return
        if changed():
            raise SchemaChanged
        unfit = np.isin(self.pending, list(misfits))
        self.replies.refused |= {row: misfits[row] for row in self.pending[unfit].tolist()}
        self.pending = self.pending[~unfit]

    def attempt(self, cluster: Cluster, messages: Messages, changed: Callable[[], bool]) -> None:
        """Send what is pending. Raises an `Outage` if some still is. `changed` says if the messages are outdated."""
        self.set_aside(messages.misfits, np.diff(contents(messages.encoded)[0]), changed)
        # A multi-partition call can be overtaken by later single-partition ones, so the two kinds take turns.
        wide = messages.partitions[self.pending] == EVERY_PARTITION
        for run in np.split(self.pending, np.flatnonzero(np.diff(wide)) + 1) if len(wide) else ():
            partitions = messages.partitions[run]
            answers = cluster.exchange(messages.encoded, run, partitions)
            again, outage = self._judge(cluster, answers, run, changed)
            if outage:
                # What followed a failure in its partition goes again too, to stay the later write.
                first_failure = np.full(EVERY_PARTITION + 1, len(run))
                np.minimum.at(first_failure, partitions[again], np.flatnonzero(again))
                again = np.arange(len(run)) >= first_failure[partitions]
                self.may_have_run[run] |= ~np.isin(answers.statuses[run], NEVER_APPLIED)
                for row in run[again].tolist():
                    self.replies.refused.pop(row, None)
                    self.replies.duplicates.discard(row)
                self.pending = np.concatenate([run[again], self.pending[len(run) :]])
                raise outage
            self.pending = self.pending[len(run) :]

    def _judge(
        self, cluster: Cluster, answers: Answers, run: Indices, changed: Callable[[], bool]
    ) -> tuple[NDArray[np.bool_], Outage | None]:
        replies = self.replies
        statuses = answers.statuses[run]
        applied = is_success(statuses)
        replies.starts[run[applied]] = answers.starts[run[applied]] + len(replies.data)
        replies.data += answers.data
        failed = is_refusal(statuses)
        again = ~applied & ~failed
        causes = run[again & (statuses != UNSENT)][:1].tolist()
        outage = cluster.outage(answers, causes[0]) if causes else None
        unreachable: Outage | None = None
        for place in np.flatnonzero(failed).tolist():
            row = int(run[place])
            text = decoding.status_text(answers.data, int(answers.starts[row]))
            if _UNIQUE_VIOLATION.match(text) and self.may_have_run[row]:
                if replies.starts[row] < 0:
                    replies.duplicates.add(row)
                continue
            try:
                cause = unreachable or self._passing_cause(cluster, answers, row, text, changed)
            except Outage as trouble:
                cause = unreachable = trouble
            if cause:
                again[place], outage = True, outage or cause
            elif replies.starts[row] < 0:
                reason = " ".join(text.partition("\nRelevant Tuples")[0].removeprefix("VOLTDB ERROR: ").split())
                replies.refused[row] = f"VoltDB refused it: {reason[:_LONGEST_REASON]}"
        return again, (outage or Outage(f"{cluster.where} did not answer")) if again.any() else None

    def _passing_cause(
        self, cluster: Cluster, answers: Answers, row: int, text: str, changed: Callable[[], bool]
    ) -> Outage | None:
        if "CONSTRAINT VIOLATION" not in text and changed():
            return SchemaChanged()
        # An exception in the procedure has this status too. It was rolled back, and would happen again.
        if answers.statuses[row] != UNEXPECTED_FAILURE or text.startswith("VOLTDB ERROR"):
            return None
        outage = cluster.outage(answers, row)
        self._unexplained[row] += 1
        return outage if isinstance(outage, AccessRefused) or self._unexplained[row] <= self._retries else None


class SchemaChanged(Outage):
    """The messages were made for an earlier catalog, and must be made again."""
