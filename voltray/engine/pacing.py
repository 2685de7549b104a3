"""Chooses how many records a source reads at once."""

from __future__ import annotations

MOST_RECORDS_PER_READ = 50_000
_LONGEST_ROUND_SECONDS = 1.5


class Pacer:
    """Batches grow with the backlog, but not so far that a slow stage or sink holds up commits and stops."""

    def __init__(self) -> None:
        self.limit = 1
        self._fixed_seconds = 0.0
        """What a round costs however small it is. Where that is long, smaller rounds would only be slower."""

    def observe(self, records: int, seconds: float) -> None:
        """A round of this many records took this long, from reading until every destination had consumed it."""
        allowed = max(_LONGEST_ROUND_SECONDS, 2.5 * self._fixed_seconds)
        if seconds <= allowed:
            growth = 4 if seconds < allowed / 16 else 2
            self.limit = min(max(self.limit, records * growth), MOST_RECORDS_PER_READ)
            self._fixed_seconds = min(self._fixed_seconds, seconds)
        elif records > 1:
            self.limit = min(self.limit, records // 2)
        else:
            self._fixed_seconds = seconds
