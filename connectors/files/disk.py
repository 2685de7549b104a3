"""Changes to files that outlast a power cut."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path


def sync(path: Path) -> None:
    """For a folder, this stores the names in it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in missing:
        sync(each.parent)


def replace_file(path: Path, write: Callable[[Path], object]) -> None:
    """Readers see the old file or the whole new one. Only one process may do this to a path at a time."""
    draft = path.with_name(f".{path.name}.draft")
    write(draft)
    sync(draft)
    draft.replace(path)
    sync(path.parent)
