import sys
import textwrap

import pytest

from voltray.core.secrets import SECRETS


@pytest.fixture(autouse=True)
def own_process_state(monkeypatch, tmp_path):
    """Loading adds to the import path and to the secrets, which must not reach other tests."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(SECRETS, "_values", set())
    monkeypatch.setattr(SECRETS, "_pattern", None)
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def write(tmp_path):
    """Saves an indented text under a name in the current folder, with its first line as line 1."""

    def save(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path.relative_to(tmp_path)

    return save
