import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from voltray import sinks
from voltray.core.destinations import Sink, Writer
from voltray.testing.conformance import SinkConformance, SinkSubject

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_connector"


def test_the_example_package_is_found_by_its_entry_points_and_conforms(tmp_path):
    project, site = shutil.copytree(EXAMPLE, tmp_path / "project"), tmp_path / "site"

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        result = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    python("-m", "pip", "install", "--quiet", "--no-deps", "--disable-pip-version-check", "--target", site, project)
    assert "10 passed" in python("-m", "pytest", "-q", shutil.copy(EXAMPLE / "test_sqlite.py", tmp_path))
    python("-m", "voltray.reference", "pages", "voltray-sqlite")
    assert "`sinks.sqlite(database, table, ...)`" in (tmp_path / "pages" / "sink-sqlite.md").read_text()
    assert not hasattr(sinks, "sqlite")


def test_the_suite_fails_a_sink_that_acknowledges_before_it_writes():
    stored = []

    class Hoarder(Writer):
        held = ()

        def write(self, batch):
            stored.extend(self.held)
            self.held = batch.rows()

    class HoardingSink(Sink):
        def open(self, context):
            return Hoarder()

    with pytest.raises(AssertionError, match="did not arrive"):
        SinkConformance().test_each_row_is_written_once(SinkSubject(HoardingSink(), lambda: stored, patience=0.1))
