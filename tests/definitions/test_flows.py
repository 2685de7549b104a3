import logging
from importlib.metadata import EntryPoint

import pytest

from voltray.core import registry

EVENTS = """
    source:
      collection:
        elements:
          - {user: a, amount: 1, ts: 1000}
          - {user: b, amount: 5, ts: 2000}
          - {user: a, amount: 3, ts: 3000}
          - {user: a, amount: 3, ts: 14000}
    """


def fields(rows, *names):
    return sorted(tuple(row[name] for name in names) for row in rows)


def test_branches_each_get_all_and_routes_the_first_match(results):
    found = results(
        """
        source: {collection: {elements: [1, 2, 3, 4]}}
        sinks: {all: memory, big: memory, odd: memory, rest: memory}
        branches:
          - sink: all
          - routes:
              - when: value > 2
                processors:
                  - python: "lambda n: -n"
                sink: big
              - when: n => n % 2
                sink: odd
              - sink: rest
        """
    )
    assert found == {"all": [1, 2, 3, 4], "big": [-3, -4], "odd": [1], "rest": [2]}


def test_scripts_and_errors_reach_named_sinks(results):
    found = results(
        """
        source: {collection: {elements: [0, 1, 2, 3]}}
        sinks: {aside: memory, dead: memory}
        processors:
          - python: "lambda n: SendTo('aside', n) if n == 1 else 6 // n"
          - javascript: 'n => n == 3 ? sendTo("aside", "three") : n'
        sink: memory
        onError: {deadLetter: dead}
        """
    )
    assert (found["memory"], found["aside"]) == ([2], [1, "three"])
    assert [(letter.value, letter.error[:17]) for letter in found["dead"]] == [(0, "ZeroDivisionError")]


@pytest.mark.parametrize("policy", ["skip", "{skip: true}", "{handler: 'lambda letter: None'}"])
def test_bad_records_may_be_skipped(results, policy):
    text = f"source: {{collection: {{elements: [x, '1']}}}}\nprocessors: [python: builtins:int]\nonError: {policy}\n"
    assert results(text + "sink: memory") == {"memory": [1]}


def test_a_window_takes_its_keys_and_aggregates_in_sql(results):
    rows = results(
        EVENTS
        + """
    processors:
      - window:
          tumbling: {size: PT10S, time: ts}
          keyBy: upper(user) AS who
          aggregate:
            - count(*) AS n, sum(amount * 2)
            - {kinds: COUNT(DISTINCT amount), mean: avg(amount), top: "top_k(amount, 1)"}
    sink: memory
    """
    )["memory"]
    assert fields(rows, "who", "n", "sum_amount", "kinds", "mean", "top") == [
        ("A", 1, 6, 1, 3.0, [3]),
        ("A", 2, 8, 2, 2.0, [3]),
        ("B", 1, 10, 1, 5.0, [5]),
    ]


@pytest.mark.parametrize(
    ("shape", "counts"),
    [
        ("count: 3", [1, 3]),
        ("sliding: {size: 20s, slide: 10s, time: ts}", [1, 3, 4]),
        ("session: {gap: 5s, time: \"lambda event: event['ts']\"}", [1, 3]),
        ("tumbling: {size: 10s, time: ts * 1000, timeUnit: us}", [1, 3]),
    ],
)
def test_each_shape_of_window(results, shape, counts):
    rows = results(f"{EVENTS}processors:\n    - window:\n        {shape}\n        aggregate: count\n    sink: memory")
    assert sorted(row["count"] for row in rows["memory"]) == counts


def test_late_records_go_to_a_sink_of_their_own(results):
    found = results(
        EVENTS.replace("ts: 1000", "ts: 11000")
        + """
    processors:
      - window:
          tumbling: {size: 10s, time: ts, grace: 0s, late: {memory: {}}}
          aggregate: count
    sink: memory
    """
    )
    assert (len(found["late"]), fields(found["memory"], "count")) == (2, [(2,)])


@pytest.mark.parametrize("section", ["emitter", "sink"])
@pytest.mark.parametrize("indent", ["", "  "])
@pytest.mark.parametrize("trigger", ["atEndOfWindow", "org.voltdb.stream.plugin.window.api.WindowTrigger#atWindowEnd"])
def test_voltsps_window_emitter(results, caplog, section, indent, trigger):
    rows = results(
        f"""{EVENTS}
    {section}:
      tumbling-time-window:
        windowSpan: 10s
        keyExtractor: |
          function process(event) {{ return event.user; }}
        timeConfig:
          eventTimeExtractor: "function process(event) {{ return event.ts; }}"
          watermarkStrategy: MAX_EVENT_TIME
        aggregateDefinition:
          from: com.example.Event
          builder:
            - type: count
            - type: sum (amount)
      {indent}triggers:
      {indent}  - trigger: {trigger}
      {indent}    processors:
      {indent}      - filter: count > 1
      {indent}    sink:
      {indent}      memory: {{}}
    """
    )["memory"]
    assert fields(rows, "key", "count", "sum_amount") == [("a", 2, 4)]
    assert '"watermarkStrategy" has no effect' in caplog.text


def test_an_emitter_starts_a_flow_for_its_trigger(results):
    found = results(
        """
        source: {generate: {generator: n => n * 2, maxEventCount: "5"}}
        emitter:
          batching: {size: 2}
          triggers: {trigger: onBatch, sink: memory}
        """
    )
    assert found == {"memory": [[0, 2], [4, 6], [8]]}


def test_the_configuration_completes_a_definition_which_wins(load):
    config = {"source": {"kafka": {"bootstrapServers": "b:1", "groupId": "configured", "topicNames": "in"}}}
    plan = load("source: {kafka: {groupId: defined}}\nsink: {kafka: {topicName: 2024}}", config).plan()
    assert (plan.name, plan.source.group_id, plan.source.topic_names) == ("p", "defined", ["in"])
    assert (plan.sinks["kafka"].topic_name, plan.sinks["kafka"].bootstrap_servers) == ("2024", ["b:1"])


def test_a_users_own_connector_needs_no_further_code(results, monkeypatch, tmp_path):
    (tmp_path / "acme_source.py").write_text(
        "from collections.abc import Callable\n"
        "from voltray.connectors.generate import GenerateSource\n"
        "class AcmeSource(GenerateSource):\n"
        "    after_each: Callable[[int], int]\n"
        "    def decoder(self, context):\n"
        "        composed = lambda n: self.after_each(self.generator(n))\n"
        "        return GenerateSource(composed).validated().decoder(context)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    point = EntryPoint("acme_events", "acme_source:AcmeSource", "voltray.sources")
    monkeypatch.setitem(registry.installed("source"), "acme_events", point)
    source = "acme-events: {generator: 'lambda n: n + 1', afterEach: n => n * 10, max-event-count: 2}"
    assert results(f"source:\n  {source}\nsink: memory") == {"memory": [10, 20]}


def test_logging_levels_are_set(load, caplog):
    caplog.set_level(logging.INFO, "voltray")
    caplog.set_level(logging.INFO, "mine")
    load("source: stdin\nsink: stdout\nlogging: {globalLevel: warn, loggers: {mine: TRACE, org.voltdb: DEBUG}}")
    assert (logging.getLogger("voltray").level, logging.getLogger("mine").level) == (logging.WARNING, logging.DEBUG)
    assert '"org.voltdb" has no effect' in caplog.text


def test_every_problem_is_reported_at_once_and_only_once(problems):
    assert problems(
        """
        version: 2
        nam: typos
        resources:
          - name: db
            voltdb-clien: {servers: a}
        source:
          kafka:
            bootstrapServers: b:1
            topics: in
            groupId: ${no.group}
            maxPollRecords: many
        processors:
          - filter: price >
          - window:
              tumbling: {size: 10, time: ts}
              aggregate: summ(price)
        routes:
          - when: a > 1
            sink: {voltdb-procedure: {voltClientResource: db}}
          - when: a > 2
            sink: {stdot: {}}
          - sink:
              kafka: {topicName: out, exactlyOne: true}
        onError: {deadleter: dead}
        """
    ) == [
        'p.yaml:1: "version" must be 1',
        'p.yaml:2: a pipeline has no "nam"; did you mean "name"?',
        'p.yaml:5: there is no resource "voltdb-clien"; did you mean "voltdb_client"?',
        'p.yaml:10: source "kafka", option "groupId": ${no.group} has no value: give --system-property no.group=..., a '
        "setting of that name, the environment variable NO_GROUP, or a default as in ${no.group:default}",
        'p.yaml:11: source "kafka", option "maxPollRecords": input should be a valid integer, unable to parse string '
        "as an integer",
        """p.yaml:13: filter: the SQL "price >" is wrong: unable to parse 'price >' as Expr""",
        'p.yaml:15: window "tumbling", option "size": \'10\' is not a duration; write it like "250ms", "10s", "5m", '
        '"2h", "1d" or "PT10S"',
        'p.yaml:16: aggregate: there is no aggregate "summ"; did you mean "sum"?',
        'p.yaml:21: there is no sink "stdot"; did you mean "stdout"?',
        'p.yaml:23: sink "kafka" has no option "exactlyOne"; did you mean "exactlyOnce"?',
        'p.yaml:24: "onError" has no "deadleter"; did you mean "deadLetter"?',
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "p.yaml defines no pipeline"),
        ("# to do\n", "p.yaml defines no pipeline"),
        ("sink: stdout", 'p.yaml:1: a pipeline needs a "source"'),
        ("source: stdin", "p.yaml:1: the stream goes nowhere"),
        ("source: {beats: {}}\nsink: stdout", "p.yaml:1: voltray has no counterpart of VoltSP's source"),
        ("source: stdin\nsinks: {archive: stdout}\nsink: archiv", 'p.yaml:3: there is no sink named "archiv"; did'),
        ("source: stdin\nroutes:\n- {when: a, sink: stdout}", "p.yaml:3: the last route takes what the others leave"),
        ("source: stdin\nemitter: {batching: {}}", 'p.yaml:2: an emitter needs one list of "triggers"'),
        (
            "source: stdin\nemitter:\n  batching:\n  triggers:\n  - {trigger: onBach, sink: stdout}",
            'p.yaml:5: there is no trigger "onBach"; did you mean "onBatch"?',
        ),
        (
            "source: stdin\nsink: stdout\nprocessors:\n- window: {tumbling: 1s, aggregate: count}",
            "p.yaml:4: window: the stdin source cannot replay",
        ),
        (
            "source: stdin\nsink: stdout\nprocessors:\n- window: {count: 2, aggregate: sum(a) / sum(b)}",
            "p.yaml:4: aggregate: an aggregate is one call",
        ),
    ],
)
def test_a_faulty_structure_is_one_problem(problems, text, message):
    (problem,) = problems(text)
    assert problem.startswith(message)
