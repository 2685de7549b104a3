"""Python blocks in the docs run, page by page. One fenced as a `fragment` needs servers or context, and is compiled."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|yaml)( fragment)?\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_code_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for language, fragment, text in BLOCK.findall(page.read_text()):
        if language == "yaml":
            assert list(yaml.safe_load_all(text))
        elif fragment:
            compile(text, page.name, "exec")
        else:
            exec(compile(text, page.name, "exec"), names)


def test_the_site_builds_with_no_broken_link(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert "consume_from_source" in (tmp_path / "api/index.html").read_text()
