"""Tests that every source and sink should pass. Subclass one in a pytest module, and give it a `subject` fixture.

Each test gets a new subject, so the fixture should make a new topic, table or folder. No test needs Ray.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import polars as pl
from pydantic import PrivateAttr

from voltray.builder.pipeline import Pipeline
from voltray.connectors.collection import CollectionSource
from voltray.core.batch import Batch, dumps
from voltray.core.clock import Clock
from voltray.core.context import Context
from voltray.core.destinations import Sink, Writer
from voltray.core.errors import VoltrayError
from voltray.core.options import Options
from voltray.core.sources import Source
from voltray.testing.simulation import Simulation
from voltray.testing.waiting import eventually

Row = dict[str, Any]
_PATIENCE = "90s"
_TEXTS = ("plain", "Grüße, 世界 🙂", 'a "quote", a comma; a \\ and a\ttab', "two\nlines", "=1+1", "'; DROP TABLE t; --")


def sample_records(count: int = 60) -> list[Row]:
    """The records that the tests send: a whole number `n`, counting from 0, and an awkward `text`."""
    return [{"n": n, "text": _TEXTS[n % len(_TEXTS)]} for n in range(count)]


def _same(record: Any) -> Any:
    return record


@dataclass
class SourceSubject:
    source: Source
    send: Callable[[list[Row]], object]
    """Puts records into the system. Called before a finite source starts; else once it runs, on another thread."""
    as_sent: Callable[[Any], Row] = _same
    """Turns a record of the source back into the dict that was sent."""
    ordered: bool = True


@dataclass
class SinkSubject:
    sink: Sink
    received: Callable[[], Iterable[Row]]
    """All that the system holds so far, as dicts like those sent."""
    prepare: Callable[[Row], Any] | None = None
    """Turns a dict into the record that the sink takes."""
    ordered: bool = True
    patience: float = 60
    """How many seconds a written record may take to show in `received`."""


def _check_options(options: Options) -> None:
    kind = type(options)
    assert kind.__doc__, f"{kind.__name__} needs a docstring that states its guarantee"
    undescribed = [name for name, field in kind.model_fields.items() if not field.description]
    assert not undescribed, f"these options need a description: {undescribed}"
    assert type(pickle.loads(dumps(options))).kind() == kind.kind()


def _assert_all(found: Iterable[Row], expected: list[Row], ordered: bool, repeats: bool = False) -> None:
    rows = list(found)
    if repeats:
        rows = list({(row["n"], row["text"]): row for row in rows}.values())
    if not ordered:
        rows.sort(key=lambda row: row["n"])
    assert rows == expected, f"expected {expected}, and found {rows}"


class _Seen(Writer):
    def __init__(self) -> None:
        self.pairs: list[tuple[str, Any]] = []
        self.fails_at: int | None = None

    def write(self, batch: Batch) -> None:
        if self.fails_at is not None and len(self.pairs) + len(batch) > self.fails_at:
            raise VoltrayError("the test's sink has failed")
        self.pairs += batch.rows()


class _ProbeSink(Sink):
    """Keeps each record with its stable id."""

    in_driver = True

    _seen: _Seen = PrivateAttr(default_factory=_Seen)

    def encoder(self, context: Context) -> Callable[[Batch], Batch]:
        return lambda batch: batch.with_data(list(zip(batch.ids(), batch.values().rows(), strict=True)))

    def open(self, context: Context) -> Writer:
        return self._seen


class _Reading:
    """The runs of one source, and all that they have delivered."""

    def __init__(self, subject: SourceSubject) -> None:
        self._subject = subject
        probe = _ProbeSink()
        self.seen = probe._seen
        self.pipeline = Pipeline("conformance")
        self.pipeline.consume_from_source(subject.source).terminate_with_sink(probe)
        self.source = self.pipeline.plan().source
        self.traits = self.source.traits()

    def records(self) -> list[Row]:
        return [self._subject.as_sent(record) for _, record in self.seen.pairs]

    def has(self, count: int) -> Callable[[], bool]:
        return lambda: len({record["n"] for record in self.records()}) >= count

    @contextmanager
    def running(self, records: list[Row], acknowledged: bool = True) -> Iterator[Simulation]:
        """A run that is sent `records`. If they are to be `acknowledged`, a sender's error is the test's."""
        if records and self.traits.finite:
            self._subject.send(records)
        with ThreadPoolExecutor(1) as thread, Simulation(self.pipeline, clock=Clock()) as simulation:
            sending = None
            if records and not self.traits.finite:
                simulation.run_until(lambda: simulation.status().state == "running", _PATIENCE)
                simulation.advance("200ms")
                sending = thread.submit(self._subject.send, records)
            yield simulation
            if sending and acknowledged:
                simulation.run_until(sending.done, _PATIENCE)
                sending.result()
            if acknowledged and not simulation.finished:
                simulation.stop()


class SourceConformance:
    """Needs a fixture `subject` that gives a `SourceSubject`. What is checked follows from the source's `Traits`."""

    def test_options_are_documented_and_can_travel(self, subject: SourceSubject) -> None:
        _check_options(_Reading(subject).source)

    def test_each_record_arrives_once_with_an_id_of_its_own(self, subject: SourceSubject) -> None:
        reading, records = _Reading(subject), sample_records()
        with reading.running(records) as simulation:
            simulation.run_until(reading.has(len(records)), _PATIENCE)
            if reading.traits.finite:
                simulation.run_until(lambda: simulation.finished, _PATIENCE)
        _assert_all(reading.records(), records, subject.ordered)
        assert len(dict(reading.seen.pairs)) == len(records), "two records share an id"

    def test_a_dead_actor_loses_nothing_and_changes_no_id(self, subject: SourceSubject) -> None:
        reading, records = _Reading(subject), sample_records()
        with reading.running(records) as simulation:
            simulation.run_until(reading.has(1), _PATIENCE)
            simulation.crash("source" if reading.traits.replayable else _ProbeSink.kind())
            simulation.run_until(reading.has(len(records)), _PATIENCE)
        _assert_all(reading.records(), records, subject.ordered, repeats=True)
        assert len(dict(reading.seen.pairs)) == len(records), "a replayed record has another id"

    def test_a_durable_source_goes_on_after_what_was_delivered(self, subject: SourceSubject) -> None:
        reading, records = _Reading(subject), sample_records()
        half = len(records) // 2
        with reading.running(records[:half]) as simulation:
            simulation.run_until(reading.has(half), _PATIENCE)
        if not reading.traits.durable:
            _assert_all(reading.records(), records[:half], subject.ordered)
            return
        with reading.running(records[half:]) as simulation:
            simulation.run_until(reading.has(len(records)), _PATIENCE)
        _assert_all(reading.records(), records, subject.ordered)

    def test_what_a_failed_sink_did_not_take_is_not_committed(self, subject: SourceSubject) -> None:
        reading, records = _Reading(subject), sample_records(12)
        reading.seen.fails_at = len(records) - 1
        try:
            with reading.running(records, acknowledged=False) as simulation:
                simulation.run_until(lambda: simulation.finished, _PATIENCE)
        except VoltrayError as error:
            assert "the test's sink has failed" in str(error), error
        assert len(reading.seen.pairs) < len(records)
        # A source that holds its sender's request leaves the resending to that sender.
        if reading.traits.durable and reading.traits.replayable:
            reading.seen.fails_at = None
            with reading.running([]) as simulation:
                simulation.run_until(reading.has(len(records)), _PATIENCE)
            _assert_all(reading.records(), records, subject.ordered, repeats=True)


def _writing(subject: SinkSubject, records: Sequence[Row] | pl.DataFrame) -> Pipeline:
    pipeline = Pipeline("conformance")
    stream: Any = pipeline.consume_from_source(CollectionSource(records))
    (stream.process_with(subject.prepare) if subject.prepare else stream).terminate_with_sink(subject.sink)
    return pipeline


def _write(subject: SinkSubject, records: Sequence[Row] | pl.DataFrame) -> None:
    with Simulation(_writing(subject, records), clock=Clock()) as simulation:
        written = simulation.wait().records_written
    assert written == len(records), f"{written} of {len(records)} records were counted as written"


def _assert_received(subject: SinkSubject, records: list[Row], repeats: bool = False) -> None:
    try:
        eventually(lambda: len({row["n"] for row in subject.received()}) >= len(records), subject.patience)
    except TimeoutError:
        raise AssertionError("records that were acknowledged did not arrive") from None
    _assert_all(subject.received(), records, subject.ordered, repeats)


class SinkConformance:
    """Needs a fixture `subject` that gives a `SinkSubject`."""

    def test_options_are_documented_and_can_travel(self, subject: SinkSubject) -> None:
        (sink,) = _writing(subject, []).plan().sinks.values()
        _check_options(sink)

    def test_each_row_is_written_once(self, subject: SinkSubject) -> None:
        _write(subject, sample_records())
        _assert_received(subject, sample_records())

    def test_a_frame_is_written_as_its_rows_are(self, subject: SinkSubject) -> None:
        _write(subject, pl.DataFrame(sample_records()))
        _assert_received(subject, sample_records())

    def test_a_second_run_keeps_the_output_of_the_first(self, subject: SinkSubject) -> None:
        records = sample_records()
        for part in (records[:20], [], records[20:]):
            _write(subject, part)
        _assert_received(subject, records)

    def test_a_dead_sink_actor_loses_nothing(self, subject: SinkSubject) -> None:
        records = sample_records()
        pipeline = _writing(subject, records)
        (name,) = pipeline.plan().sinks
        with Simulation(pipeline, clock=Clock()) as simulation:
            simulation.run_until(lambda: simulation.status().report().records_written, _PATIENCE)
            simulation.crash(name)
            simulation.wait()
        _assert_received(subject, records, repeats=True)
