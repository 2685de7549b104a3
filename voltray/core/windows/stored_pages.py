"""Merges, splits and closes a stored window's pages, never more of them at once than fit in a memory budget.

New pages may hold any key. When merging leaves too much in one branch, its rows move down to eight smaller branches by
their keys' hashes. So a key's rows lie along one path, and each branch can be closed by itself.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import polars as pl
from numpy.typing import NDArray

from voltray.core.windows.stored_folding import Folding
from voltray.core.windows.stored_manifest import Manifest, Outgoing, Page
from voltray.core.windows.stored_session import Overtaken, Session
from voltray.core.windows.times import NEVER

_BITS_PER_LEVEL = 3
_DEEPEST = 6
_MOST_PAGES_PER_BRANCH = 16
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _scrambled(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for _ in range(2):
        values = (values ^ (values >> np.uint64(32))) * _GOLDEN
    return values ^ (values >> np.uint64(32))


def _summary(key: pl.Series) -> NDArray[np.uint64]:
    if key.dtype in (pl.String, pl.Binary):
        return np.fromiter(map(zlib.crc32, key.cast(pl.Binary).fill_null(b"").to_list()), np.uint64, len(key))
    if key.dtype.is_numeric() or key.dtype == pl.Boolean:
        # Equal numbers agree whatever their types; adding zero also makes -0.0 and 0.0 agree.
        numbers: NDArray[np.float64] = key.cast(pl.Float64).fill_nan(0).fill_null(0).to_numpy() + 0.0
        return numbers.view(np.uint64)
    if key.dtype.is_temporal():
        return key.to_physical().cast(pl.Int64).fill_null(0).to_numpy().view(np.uint64)
    return np.zeros(len(key), np.uint64)


def stable_hashes(frame: pl.DataFrame, keys: Sequence[str]) -> NDArray[np.uint64]:
    """Part of the stored format. Polars' own hashes may change with its version."""
    hashes = np.zeros(len(frame), np.uint64)
    for name in keys:
        hashes = _scrambled(hashes + _summary(frame[name]))
    return hashes


class Pages:
    """`merge` and `close` each take one step, and return whether there was one to take."""

    def __init__(self, session: Session, folding: Folding, keys: Sequence[str], budget: int) -> None:
        self._session = session
        self._folding = folding
        self._keys = keys
        self._budget = budget

    def put(self, frame: pl.DataFrame, branch: str = "", closed: int = NEVER) -> Page:
        """The page counts once a manifest lists it."""
        bounds = self._folding.bounds(frame, closed)
        return Page(self._session.put(frame), branch, len(frame), int(frame.estimated_size()), *bounds, closed)

    def merge(self, slack: int = 1) -> bool:
        """With `slack`, only where the member that usually merges has fallen that far behind."""
        branches: dict[str, list[Page]] = defaultdict(list)
        for page in self._session.manifest.pages:
            branches[page.branch].append(page)
        for oldest, *rest in branches.values():
            added = sum(page.size for page in rest)
            # Rows that cannot be split are merged each time they double.
            full = added + oldest.size > self._budget * slack and added > min(oldest.size, self._budget) // 4
            if full and (oldest.size <= self._budget or added > oldest.size):
                self._rewrite([oldest, *rest], split_above=self._budget // 2)
            elif len(rest) >= _MOST_PAGES_PER_BRANCH * slack:
                self._rewrite(rest if oldest.size > added else [oldest, *rest])
            else:
                continue
            return True
        return False

    def _rewrite(self, old: Sequence[Page], split_above: int | None = None) -> None:
        with suppress(Overtaken):
            frame = self._folding.compacted([self._session.get(page.name) for page in old])
            branch, closed = old[0].branch, max(page.closed for page in old)
            pieces = {branch: frame}
            if split_above is not None and frame.estimated_size() > split_above and len(branch) < _DEEPEST:
                shift = np.uint64(_BITS_PER_LEVEL * len(branch))
                digits = (stable_hashes(frame, self._keys) >> shift) % np.uint64(2**_BITS_PER_LEVEL)
                pieces = {f"{branch}{digit}": frame.filter(digits == digit) for digit in np.unique(digits).tolist()}
            self._replace(old, [self.put(piece, name, closed) for name, piece in pieces.items()])

    def due(self) -> Page | None:
        frontier = self._folding.frontier(self._session.manifest)
        return next((page for page in self._session.manifest.pages if page.due <= frontier), None)

    def close(self) -> bool:
        if (first := self.due()) is None:
            return False
        frontier = self._folding.frontier(self._session.manifest)
        related = [
            page
            for page in self._session.manifest.pages
            if page.earliest < frontier
            and (page.branch.startswith(first.branch) or first.branch.startswith(page.branch))
        ]
        depth = min(len(page.branch) for page in related)
        old = [page for page in related if len(page.branch) == depth]
        if len(old) < len(related):
            self._rewrite(old, split_above=-1)
            return True
        with suppress(Overtaken):
            frames = [self._session.get(page.name) for page in old]
            results, remainder, closed = self._folding.close(frames, max(page.closed for page in old), frontier)
            left = [self.put(remainder, first.branch, closed)] if remainder is not None and len(remainder) else []
            self._replace(old, left, results if results is not None and len(results) else None)
        return True

    def _replace(self, old: Sequence[Page], new: Sequence[Page], results: pl.DataFrame | None = None) -> None:
        outgoing = None if results is None else (self._session.put(results), len(results))
        gone = set(old)

        def change(manifest: Manifest) -> None:
            if not gone <= set(manifest.pages):
                raise Overtaken
            # Within a branch, pages stay in the order of their rows' arrival, which count windows go by.
            stays = bool(new) and new[0].branch == old[0].branch
            place = manifest.pages.index(old[0]) if stays else len(manifest.pages)
            manifest.pages[place:place] = new
            manifest.pages = [page for page in manifest.pages if page not in gone]
            if outgoing:
                manifest.outbox.append(Outgoing(outgoing[0], manifest.results))
                manifest.results += outgoing[1]

        self._session.update(change)
        self._session.delete([page.name for page in old])
