import json
import random
import string

import pytest
from observability.watching import Observed, get
from playwright.sync_api import expect
from rich.console import Console

from voltray import Pipeline, agg, sinks, sources, windows
from voltray.core.clock import Clock
from voltray.core.redaction import without_contents
from voltray.core.secrets import hide
from voltray.observability.terminal import view
from voltray.testing import LogSource

NAME = '</title><img src=x onerror="window.hit=1">'
ERROR = "<script>window.hit=1</script> <b>bold</b> [red]\x1b[2J"


def check(row):
    if row["card"] != "fine":
        raise ValueError(f"{ERROR} for {row['card']}")
    return row


@pytest.fixture
def job():
    log = LogSource(2)
    log.append([{"ts": 1000, "card": "fine"}, {"ts": 2000, "card": "4111-secret"}])
    log.append([{"ts": 90_000, "card": "fine"}], partition=1)
    pipeline = Pipeline(NAME).on_error(skip=True).add_named_sink("<i>aside</i>", sinks.blackhole())
    stream = pipeline.consume_from_source(log).process_with(check)
    counts = stream.window(windows.tumbling("10s", time="ts", late="drop")).aggregate(n=agg.count())
    with Observed(counts.terminate_with_sink(sinks.blackhole())) as job:
        job.log = log
        job.watch(2)
        yield job


def test_the_page_shows_text_as_text_and_stays_live(job, page):
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.goto(job.url)
    job.log.append([{"ts": 3000, "card": "fine"}] * 1000)
    job.watch(1)
    expect(page.locator("#stages tr").nth(1)).to_contain_text("1,003", timeout=30_000)
    assert page.inner_text("h1") == NAME
    assert page.title().startswith(NAME)
    assert "<script>window.hit=1</script> <b>bold</b>" in page.inner_text("#errors")
    assert "<i>aside</i>" in page.text_content("svg.graph")
    assert page.locator("main img, main script, main i, #errors b").count() == 0
    assert page.evaluate("window.hit") is None
    assert "secret" not in page.content() and "4111" not in page.content()
    assert job.status().conditions("watermark").popitem()[1] in page.inner_text("#watermarks")
    assert page.locator(".chart polyline").count() == 4
    assert requests and all(url.startswith(job.url) for url in requests)
    assert complaints == []

    job.observer.close()
    expect(page.locator("#gone")).to_be_visible(timeout=30_000)


def test_no_endpoint_shows_a_record(job):
    assert not any("secret" in get(job.url + path)[1] for path in ("/", "/metrics", "/healthz"))


def test_a_secret_topic_is_not_shown(kafka, group):
    topic = kafka.create_topic()
    hide([topic, group])
    kafka.send(topic, [{"ts": 1000, "card": "fine"}, {"ts": 1000, "card": "bad"}])
    source = sources.kafka(topic, bootstrap_servers=kafka.address, group_id=group, format="json")
    stream = Pipeline().on_error(skip=True).consume_from_source(source).process_with(check)
    counts = stream.window(windows.tumbling("10s", time="ts")).aggregate(n=agg.count())
    with Observed(counts.terminate_with_sink(sinks.blackhole()), clock=Clock()) as job:
        job.run_until(lambda: job.status().total("errors") and job.status().conditions("watermark"), "60s")
        shown = job.scrape() + get(job.url)[1]
    assert "***/0:1" in shown and topic not in shown and group not in shown


def test_the_terminal_obeys_nothing_in_a_name():
    pipeline = Pipeline("[red]a\x1b[2J").consume_from_source(sources.generate(str, tps=10, max_event_count=100))
    with Observed(pipeline.terminate_with_sink(sinks.blackhole())) as job:
        reading = job.watch(4)
    console = Console(width=80, color_system=None)
    with console.capture() as screen:
        console.print(view(reading))
    assert "[red]a" in screen.get() and "\x1b" not in screen.get()
    assert "41% read, 6 s left" in screen.get()


def test_a_notebook_shows_the_graph():
    pipeline = Pipeline(NAME)
    stream = pipeline.consume_from_source(sources.collection([])).process_with(check)
    assert pipeline._repr_html_() is None
    html = stream.terminate_with_sink(sinks.stdout())._repr_html_()
    assert all(f'data-stage="{name}"' in html for name in ("source", "check", "stdout"))
    assert "<img" not in html


@pytest.mark.parametrize(
    ("message", "record", "shown"),
    [
        ("ValueError: could not convert: 'ann@x.org'", b"ann@x.org", "ValueError: could not convert: '…'"),
        ("KeyError: 'price'", {"name": "Ann"}, "KeyError: 'price'"),
        ("Expected `int` at `$.price`", b'{"price": "dear"}', "Expected `int` at `$.price`"),
        ("ValueError: no ZOË", b'{"name": "Zo\\u00eb"}', "ValueError: no …"),
        ("ValueError: bad prefix 411122", {"card": 4111223344}, "ValueError: bad prefix …"),
        ("Ann: too young", "Ann", "…: too young"),
    ],
)
def test_an_error_keeps_its_sense_without_the_record(message, record, shown):
    assert without_contents(message, [record]) == shown


def test_no_quoted_value_survives():
    generator = random.Random(2)
    for _ in range(300):
        words = ["".join(generator.choices(string.ascii_letters + "019éЖ", k=generator.randint(4, 9))) for _ in "ab"]
        value = generator.choice([" ", "\n", "'", '"', "-", "_"]).join(words)
        record = generator.choice([value, value.encode(), {"field": value}, json.dumps({"field": value}).encode()])
        quoted = generator.choice([str, repr, str.upper, json.dumps, lambda text: repr(text.encode())])(value)
        shown = without_contents(f"ValueError: bad {quoted}", [record])
        assert set(shown.removeprefix("ValueError: bad ").removeprefix("b")) <= set("… \n'\"\\-_"), (value, shown)
