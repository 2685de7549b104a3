"""The kinds of window, and their arithmetic. Times are microseconds since 1970, and windows exclude their end."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, Field, model_validator

from voltray.core.chunk import Indices
from voltray.core.destinations import Sink
from voltray.core.expressions import Selector
from voltray.core.options import Options
from voltray.core.values import Duration, microseconds

Time = TypeVar("Time", int, Indices)
MOST_OVERLAP = 100_000


def _positive(length: Any) -> Any:
    if not microseconds(length):
        raise ValueError("must be longer than zero")
    return length


Length = Annotated[Duration, AfterValidator(_positive)]


class Window(Options):
    role = "window"


class TimeWindow(Window):
    """Also the `ReplayRule` of a window that is rebuilt by replay."""

    time: Selector | None = Field(
        default=None,
        description="A column, expression or function giving a datetime, ISO-8601 text or a number. "
        "By default the source's timestamp, else the time of arrival.",
    )
    time_unit: Literal["s", "ms", "us", "ns"] | None = Field(default=None, description="Of numbers; by default ms.")
    grace: Duration | None = Field(
        default=None,
        description="How far out of order records may be: by default 5 s, or without limit on stored data.",
    )
    late: Sink | str | None = Field(default=None, description='A sink, the name of one, or "drop".')
    idle_timeout: Duration = Field(default="10s", description="When a silent partition stops holding windows open.")
    close_after_silence: Duration | None = Field(default=None, description="Close every window after this silence.")
    max_ahead: Duration = Field(default="1h", description="A time further ahead of the clock is a bad record.")

    @abstractmethod
    def frontier_at(self, watermark: Time) -> Time:
        """The frontier that a watermark brings. Windows that end by it are closed, and records before it are late."""

    @abstractmethod
    def last_end(self, time: int) -> int:
        """A frontier that closes every window which a record of this time, or an earlier one, feeds."""

    @abstractmethod
    def needed_from(self, frontier: int) -> int:
        """The earliest time of a record that can feed a window ending after `frontier`."""

    @abstractmethod
    def lengths(self) -> tuple[int, ...]: ...

    def fingerprint(self) -> str:
        # A function has no text that stays the same, and an expression's may change with Polars.
        time = self.time if self.time is None or isinstance(self.time, str) else "computed"
        return f"{self.kind()} {self.lengths()} {time} {self.time_unit or 'ms'}"


class SlicedWindow(TimeWindow):
    """Windows of one size that start at multiples of one slide. They are made of slices, each kept once."""

    @abstractmethod
    def lengths(self) -> tuple[int, int]:
        """The size and the slide."""

    def slice_length(self) -> int:
        return math.gcd(*self.lengths())

    def frontier_at(self, watermark: Time) -> Time:
        size, slide = self.lengths()
        return (watermark - size) // slide * slide + size

    def last_end(self, time: int) -> int:
        size, slide = self.lengths()
        return time // slide * slide + size

    def needed_from(self, frontier: int) -> int:
        size, slide = self.lengths()
        return self.frontier_at(frontier) + slide - size


class TumblingWindow(SlicedWindow):
    """Windows of one size, end to end, counted from 1970 in UTC."""

    size: Length = Field(kw_only=False, description="The length of each window.")

    def lengths(self) -> tuple[int, int]:
        return microseconds(self.size), microseconds(self.size)


class SlidingWindow(SlicedWindow):
    """Windows of one size that overlap."""

    size: Length = Field(kw_only=False, description="The length of each window.")
    slide: Length = Field(kw_only=False, description="The time from one window's start to the next.")

    @model_validator(mode="after")
    def _overlaps(self) -> Self:
        size, slide = self.lengths()
        if slide > size:
            raise ValueError("the slide is longer than the size, so some records would fall in no window")
        if size // slide > MOST_OVERLAP:
            raise ValueError(f"each record would fall in {size // slide:,} windows; the limit is {MOST_OVERLAP:,}")
        return self

    def lengths(self) -> tuple[int, int]:
        return microseconds(self.size), microseconds(self.slide)


class SessionWindow(TimeWindow):
    """Records of one key that follow each other by less than a gap. A session ends one gap after its last record."""

    gap: Length = Field(kw_only=False, description="The silence that ends a session.")
    maximum_duration: Length = Field(
        default="1d",
        description="Sessions are cut at multiples of this. A restart replays from the last cut.",
    )

    def lengths(self) -> tuple[int, int]:
        return microseconds(self.gap), microseconds(self.maximum_duration)

    def frontier_at(self, watermark: Time) -> Time:
        return watermark

    def last_end(self, time: int) -> int:
        return time + microseconds(self.gap)

    def needed_from(self, frontier: int) -> int:
        return frontier - frontier % microseconds(self.maximum_duration)


class CountWindow(Window):
    """A number of records of one key, in their order of arrival. After a crash they may be grouped differently."""

    size: int = Field(gt=0, kw_only=False, description="The records in each window.")
    max_wait: Length = Field(
        default="1m", description="Emit a window with fewer after this long, since it holds back the commit."
    )
