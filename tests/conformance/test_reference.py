from pathlib import Path

from voltray import reference

FOLDER = Path(__file__).parents[2] / "docs" / "reference"


def test_no_reference_page_is_stale():
    stored = {path.name: path.read_text(encoding="utf-8") for path in FOLDER.glob("*.md")}
    current = reference.pages()
    stale = sorted(name for name in {*stored, *current} if stored.get(name) != current.get(name))
    assert not stale, "run: python -m voltray.reference docs/reference"


def test_a_page_gives_the_guarantee_and_every_option():
    page = reference.pages()["sink-file.md"]
    assert "at least once" in page
    assert "| `dir_path` | `dirPath`, `path` | path | required |" in page
    assert '| `compression` | `compression` | `"gzip"`, `"none"` | `"none"` |' in page
