import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from voltray import Pipeline, Record, processors, sinks, sources
from voltray.testing import run


def through(script, records, **options):
    """The results, and the errors of the dead letters by position."""
    kept, dead = sinks.memory(), sinks.memory()
    stream = Pipeline().on_error(dead_letter=dead).consume_from_source(sources.collection(records))
    run(stream.process_with(processors.javascript(script, **options)).terminate_with_sink(kept))
    return kept.records, {letter.position: letter.error for letter in dead.records}


def test_null_drops_and_a_throw_makes_only_its_own_record_bad():
    script = (
        "function process(n) { if (n == 1) throw new RangeError('one'); if (n == 2) return null; if (n < 4) return n }"
    )
    assert through(script, [0, 1, 2, 3, 4]) == ([0, 3], {1: "ScriptError: RangeError: one"})


def test_a_filter_keeps_the_records_themselves():
    records = [{"a": 1.0}, {"a": None}, {"a": 0.0}, {"a": 2.0, "raw": b"\xff"}]
    kept, errors = through("r => r.a.valueOf()", records, use="filter")
    assert (repr(kept), list(errors)) == (repr([records[0], records[3]]), [1])


def test_what_is_no_record_is_bad():
    script = "n => [new Map(), Promise.resolve(1), (c => c.self = c)({}), 'fine'][n]"
    kept, errors = through(script, [0, 1, 2, 3])
    assert (kept, list(errors)) == (["fine"], [0, 1, 2])


def test_a_record_that_never_returns_is_bad_and_the_others_pass():
    kept, errors = through("n => { while (n == 1); return n }", [0, 1], timeout="2s")
    assert (kept, errors) == ([0], {1: "ScriptError: the script did not return within 2 s"})


def test_a_kafka_record_has_voltsps_accessors():
    record = Record("é".encode(), "k", [("h", b"\xff")], 5, "in", 2, 7, "in/2")
    script = (
        "r => [`${r.getValue()}`, r.getKey(), r.getHeaders()[0][1][0], r.getTimestamp(), r.getTopic(), r.getOffset()]"
    )
    assert through(script, [record])[0] == [["é", "k", 255, 5, "in", 7]]
    assert through("r => { r.key = [1]; return r }", [record])[0] == [record.replace(key=[1])]
    assert (record.getValue(), record.getPartition()) == (record.value, 2)


def test_prints_are_shown(capsys):
    through("n => { console.log('saw', {n}); return n }", [1])
    assert capsys.readouterr().out == 'saw {"n":1}\n'


TEXTS = st.text(st.characters(codec="utf-8"), max_size=6)
VALUES = st.recursive(
    st.booleans() | st.integers(-(2**70), 2**70) | st.floats(0.1, 0.9) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.lists(VALUES | st.binary(max_size=4), min_size=1, max_size=6))
def test_values_cross_both_ways_unchanged(records):
    records = [*records, 2**53 + 1, {"id": -(2**63)}, ["bytes", "AA=="], json.dumps('"); throw 1; ("')]
    assert through("value => value", records) == (records, {})


@pytest.mark.parametrize("fault", ["null.field", "(c => c.self = c)({})"])
def test_a_script_in_an_option_loses_only_its_bad_records(results, fault):
    source = f"{{generate: {{generator: 'n => n == 1 ? {fault} : n', maxEventCount: 3}}}}"
    found = results(f"source: {source}\nsink: memory\nonError: {{deadLetter: memory}}")
    assert (found["memory"], [letter.position for letter in found["dead_letter"]]) == ([0, 2], [1])
