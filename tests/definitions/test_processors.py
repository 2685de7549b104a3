import textwrap
from pathlib import Path

import polars as pl
import pytest

from voltray import BadRecord, ConfigError, Pipeline, col, sinks, sources
from voltray.testing import run

BIDS = [{"auction": 1, "price": 10, "by": "ann"}, {"auction": 2, "price": 25, "by": "bob"}]


def definition(processors):
    steps = textwrap.dedent(processors).strip("\n")
    return f"source:\n  collection:\n    elements: ${{bids}}\nsink: memory\nprocessors:\n{steps}\n"


@pytest.fixture
def through(results):
    return lambda processors, bids=BIDS: results(definition(processors), {"bids": bids, "least": 20})["memory"]


def test_sql_gives_what_the_same_expressions_give_in_python(through):
    kept = sinks.memory()
    stream = Pipeline().consume_from_source(sources.collection(BIDS)).filter(col("price") * 2 > 20)
    stream = stream.with_columns(half=col("price") / 2).select("auction", "half", who=col("by").str.to_uppercase())
    run(stream.terminate_with_sink(kept))
    processors = """
        - filter: price * 2 > ${least} AND auction IN (1, 2)
        - withColumns: price / 2 AS half
        - select: auction, half, upper(by) AS who
        """
    assert through(processors) == kept.records == [{"auction": 2, "half": 12.5, "who": "BOB"}]


@pytest.mark.parametrize(
    "select",
    [
        "by, concat(by, ',', 'x') AS tag, 1 AS one",
        """[by, "concat(by, ',', 'x') AS tag", {one: 1}]""",
        """{by: by, tag: {sql: "by || ',x'"}, one: 1}""",
    ],
)
def test_columns_are_a_text_a_list_or_a_mapping(through, select):
    assert through(f"- select: {select}")[0] == {"by": "ann", "tag": "ann,x", "one": 1}


def test_a_star_keeps_every_column(through):
    assert through("- select: '*, price + 1 AS more'")[0] == BIDS[0] | {"more": 11}


@pytest.mark.parametrize(
    "step",
    [
        "python: \"lambda bid: bid['price'] + 1\"",
        "python: {script: \"def process(bid): return bid['price'] + 1\"}",
        "python: {script: \"async def process(bid): return bid['price'] + 1\", concurrency: 2}",
        "python: pricing.py",
        "python: pricing.py:other",
        "python: pricing:other",
        "python: {function: 'pricing:Pricer'}",
        "python: {scriptUrl: 'file:pricing.py', function: other}",
        "python: {scriptUrl: 'classpath:/pricing.py', timeout: 1s}",
        "javascript: bid => bid.price + 1",
        "javascript: {script: 'function process(bid) { return bid.price + 1 }', timeout: 20s}",
        "javascript: {scriptUrl: 'file:pricing.js'}",
        "javascript: pricing.js",
    ],
)
def test_each_way_to_give_a_function(through, step):
    Path("pricing.js").write_bytes(b"\xef\xbb\xbffunction process(bid) {\r\n  return bid.price + 1;\r\n}\r\n")
    Path("pricing.py").write_text(
        "def process(bid): return bid['price'] + 1\nother = process\n"
        "class Pricer:\n  def open(self): self.more = 1\n  def __call__(self, bid): return bid['price'] + self.more\n"
    )
    assert through(f"- {step}") == [11, 26]


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("filter: \"lambda bid: bid['price'] > ${least}\"", BIDS[1:]),
        ("filter: bid => bid.price > ${least}", BIDS[1:]),
        ("filter: {javascript: 'function process(bid) { return bid.price - 10 }'}", BIDS[1:]),
        ("flatMap: \"lambda bid: [bid['by']] * bid['auction']\"", ["ann", "bob", "bob"]),
        ("flatMap: bid => Array(bid.auction).fill(bid.by)", ["ann", "bob", "bob"]),
        ("processBatches: \"lambda frame: frame.select('by')\"", [{"by": "ann"}, {"by": "bob"}]),
        ("javascript: bid => `${bid.by} ${bid.price}` + ${least}", ["ann 1020", "bob 2520"]),
        ("lookup: {table: [{by: bob, land: NO}], on: by, missing: drop}", [BIDS[1] | {"land": "NO"}]),
        ("lookup: {table: lands.csv, on: by, missing: drop}", [BIDS[1] | {"land": "NO"}]),
        ("lookup: {table: {file: {path: lands.csv, format: csv}}, on: by, missing: drop}", [BIDS[1] | {"land": "NO"}]),
        ("lookup: {table: lands.parquet, on: by, missing: drop}", [BIDS[1] | {"land": "NO"}]),
    ],
)
def test_each_verb(through, step, expected):
    Path("lands.csv").write_bytes(b"by;land\r\nbob;NO\r\ncat;SE\r\n")
    pl.DataFrame({"by": ["bob"], "land": ["NO"]}).write_parquet("lands.parquet")
    assert through(f"- {step}") == expected


def test_ids_and_names(load, through):
    assert [row["n"][-2:] for row in through("- withId: n")] == [":0", ":1"]
    plan = load(definition("- {name: cheap, filter: price < 1}\n- python: builtins:str"), {"bids": []}).plan()
    assert [step.name for step in plan.steps("source")] == ["cheap", "str"]


def test_a_stage_may_ask_for_actors_of_its_own(load):
    plan = load(definition("- python: builtins:str\n  replicas: ${n:3}"), {"bids": []}).plan()
    assert plan.steps("source")[0].processor.replicas == 3


def test_a_traceback_names_the_line_of_the_yaml_file(through):
    with pytest.raises(BadRecord, match=r'File "p\.yaml", line 9, in process\n +return 1 / 0'):
        through("- python:\n    script: |\n      def process(bid):\n          return 1 / 0")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("filtr: a", 'no processor "filtr"; did you mean "filter"'),
        ("filter: price >", 'the SQL "price >" is wrong'),
        ("filter: price > avg(price)", "looks at several records at once"),
        ("select: now() AS at", "would stay that of the start"),
        ("select: price, price + 1", 'two columns would be named "price"'),
        ("filter: " + " OR ".join(["a = 1"] * 5000), "more than 500 operators"),
        ("java: {source: 'x -> x'}", "does not run Java; write the same in Python"),
        ("filter: com.acme.Rules::isValid", "does not run Java"),
        ("javascript: \"var R = Java.type('a.B'); function process(x) {}\"", "reaches for a Java class"),
        ("javascript: 'function proces(x) {}'", r"must define function process\(input\)"),
        ("javascript: 'function process(x) { return ) }'", "does not load: line 1: SyntaxError"),
        ("javascript: 'function process(a, b) {}'", "given 1 argument, and the script's takes 2"),
        ("python: 'def proces(x): pass'", r'must define process\(record\); did you mean "proces"'),
        ("python: 'def process(a, b): pass'", "must take one record"),
        ("python: 'def process(x) pass'", r"expected ':', at p\.yaml:6"),
        ("python: json:laods", 'json has no "laods"; did you mean "loads"'),
        ("python: absent.py", r"there is no file absent\.py"),
        ("python: {scriptUrl: 'https://localhost/a.py'}", "a script is a local file"),
        ("python: {script: 'lambda x: x', timout: 1s}", 'has no "timout"; did you mean "timeout"'),
        ("python: 'lambda x: ${absent}'", r"\$\{absent\} has no value"),
        ("lookup: {table: absent.csv, on: by}", "no file matches"),
        ("lookup: {table: [{by: 1}, {by: a}], on: by}", '"by" mixes int and str'),
        ("onnx-genai: {}", "no counterpart of VoltSP's processor"),
        ("{python: , script: x}", "indent its options below the kind"),
    ],
    ids=lambda value: value[:30],
)
def test_a_faulty_processor_is_refused_at_its_line(load, step, message):
    with pytest.raises(ConfigError, match=rf"^p\.yaml:6: .*{message}") as raised:
        load(definition(f"- {step}"), {"bids": BIDS}).plan()
    assert len(raised.value.args) == 1
