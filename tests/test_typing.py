"""Editors and type checkers know the connectors, and what may follow what."""

import re
from pathlib import Path

import pytest
from mypy import api

import voltray
from voltray.core import registry


@pytest.mark.parametrize("role", ["source", "sink", "emitter", "processor", "resource", "store"])
def test_every_connector_is_declared_for_editors(role):
    text = Path(voltray.__file__).with_name(f"{role}s.py").read_text()
    declared = dict(re.findall(r"^    (\w+) = (\w+)$", text, re.MULTILINE))
    assert declared == {name: point.attr for name, point in registry.installed(role).items()}


def test_a_type_checker_rejects_stages_out_of_order_and_unknown_options(tmp_path, monkeypatch):
    program = """from voltray import Pipeline, agg, sinks, sources, windows
stream = Pipeline().consume_from_source(sources.kafka("t", group_id="g", format="json"))
stream.key_by("k").window(windows.tumbling("1s")).aggregate(n=agg.count()).terminate_with_sink(sinks.stdout()).execute()
stream.key_by("k").aggregate(n=agg.count())
stream.execute()
sources.kafka("t", group="g")
"""
    monkeypatch.chdir(Path(__file__).parents[1])
    report, _, _ = api.run(["--follow-imports=silent", "--config-file=", f"--cache-dir={tmp_path}", "-c", program])
    assert re.findall(r"<string>:(\d+): error", report) == ["4", "5", "6"], report
