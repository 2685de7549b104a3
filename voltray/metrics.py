"""Metrics of your own. They are summed over the cluster, and served and sent with voltray's."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from voltray.core.context import running
from voltray.core.errors import ConfigError
from voltray.core.meter import SECONDS_BUCKETS, Histogram, Instrument, Series

__all__ = ["counter", "gauge", "histogram"]

MOST_SERIES = 2000
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.]{0,199}")
_OVERFLOW = (("otel.metric.overflow", "true"),)
_RESERVED_LABELS = {"pipeline", "stage", "le"}


class _Metric:
    """It counts only inside a stage of a running pipeline, so a function that uses it can be called anywhere."""

    def __init__(self, instrument: Instrument) -> None:
        name = instrument.name
        if not _NAME.fullmatch(name):
            raise ConfigError(f'a metric\'s name has letters, digits, dots and underscores, and "{name}" has not')
        if re.match(r"(voltray|messaging)[._]", name):
            raise ConfigError(f'the metric "{name}" needs a name that does not start like one of voltray\'s own')
        self._instrument = instrument

    def _find(self, value: float, labels: dict[str, object]) -> tuple[dict[Series, Any], Series] | None:
        # One NaN would spoil a total for good.
        if (context := running.context) is None or not math.isfinite(value):
            return None
        values = context.meter.custom
        pairs = tuple(sorted([(name, str(label)) for name, label in labels.items()])) if labels else ()
        series = self._instrument, context.stage, pairs
        if series not in values:
            for name in _RESERVED_LABELS & labels.keys():
                raise ConfigError(f'the metric "{self._instrument.name}" cannot have a label "{name}": voltray sets it')
            if len(values) >= MOST_SERIES:
                series = self._instrument, context.stage, _OVERFLOW
        return values, series


class counter(_Metric):
    """A total that only grows. It goes on when an actor restarts."""

    def __init__(self, name: str, description: str = "", unit: str = "") -> None:
        super().__init__(Instrument("counter", name, description, unit))

    def add(self, amount: float = 1, /, **labels: object) -> None:
        if amount < 0:
            raise ConfigError(f'the counter "{self._instrument.name}" cannot go down; use a gauge or a histogram')
        if found := self._find(amount, labels):
            values, series = found
            values[series] = values.get(series, 0.0) + float(amount)


class gauge(_Metric):
    """A value that goes up and down. What is served is the sum of each living actor's last."""

    def __init__(self, name: str, description: str = "", unit: str = "") -> None:
        super().__init__(Instrument("gauge", name, description, unit))

    def set(self, value: float, /, **labels: object) -> None:
        if found := self._find(value, labels):
            values, series = found
            values[series] = float(value)


class histogram(_Metric):
    """How values are spread. `buckets` are upper bounds; the default suits seconds."""

    def __init__(
        self, name: str, description: str = "", unit: str = "", buckets: Sequence[float] = SECONDS_BUCKETS
    ) -> None:
        bounds = tuple(sorted({float(bound) for bound in buckets if math.isfinite(bound)}))
        if not bounds:
            raise ConfigError(f'the histogram "{name}" needs at least one bucket')
        super().__init__(Instrument("histogram", name, description, unit, bounds))

    def record(self, value: float, /, **labels: object) -> None:
        if found := self._find(value, labels):
            values, series = found
            if series not in values:
                values[series] = Histogram(self._instrument.buckets)
            values[series].add(float(value))
