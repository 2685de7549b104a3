import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from voltray import ConfigError
from voltray.definitions import load_definition
from voltray.testing import run


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Loads an indented text as p.yaml, with its first line as line 1."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(text, config=None):
        Path("p.yaml").write_text(textwrap.dedent(text).lstrip("\n"))
        return load_definition("p.yaml", config)

    return load


@pytest.fixture
def results(load):
    """Runs a definition, and gives the records of each of its memory sinks, by name."""

    def results(text, config=None):
        pipeline = load(text, config)
        run(pipeline)
        return {name: sink.records for name, sink in pipeline.plan().sinks.items() if sink.kind() == "memory"}

    return results


@pytest.fixture
def problems(load):
    def problems(text, config=None):
        with pytest.raises(ConfigError) as raised:
            load(text, config).plan()
        return list(raised.value.args)

    return problems


@pytest.fixture(scope="session")
def validator():
    """Of the schema that the command prints."""
    printed = subprocess.run([sys.executable, "-m", "voltray", "schema"], capture_output=True, check=True, timeout=200)
    schema = json.loads(printed.stdout)
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)
