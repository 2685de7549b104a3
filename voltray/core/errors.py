"""The errors that the runtime tells apart. Each holds only text, so it survives pickling."""

from __future__ import annotations

import difflib
import traceback
from collections.abc import Iterable
from pathlib import Path

from voltray.core.secrets import masked

_OWN_FOLDER = str(Path(__file__).parents[1])


class VoltrayError(Exception):
    """Stops the pipeline. The message is for the user, and is shown without a traceback."""

    def __str__(self) -> str:
        return masked(super().__str__())


class ConfigError(VoltrayError):
    """The pipeline or its configuration is wrong. Each argument is one problem."""

    def __str__(self) -> str:
        return masked("\n".join(self.args))


class BadRecord(VoltrayError):
    """A record failed, and the pipeline has nowhere to put it."""


class Outage(VoltrayError):
    """Nothing is known to be wrong with the records; the operation will be tried again."""


class AccessRefused(Outage):
    """Credentials or certificates were refused: fatal until the connector has succeeded once."""


class Rewind(VoltrayError):
    """Work in flight is void; the pipeline goes on from its committed positions."""


class Superseded(VoltrayError):
    """A newer copy of this job has taken over, so this one must not be restarted."""


class LateRecord(Exception):
    """A record arrived after its window had closed."""


def suggestion(name: str, valid: Iterable[str]) -> str:
    """The end of a sentence about an unknown name: the nearest valid one, or all of them."""
    names = sorted(set(valid))
    by_lower = {known.lower(): known for known in names}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1)
    if nearest:
        return f'; did you mean "{by_lower[nearest[0]]}"?'
    return f"; the choices are {', '.join(names[:30])}" if names else ""


def summary(error: BaseException | str) -> str:
    """An error as one short text."""
    if isinstance(error, str | VoltrayError):
        return masked(str(error))
    return masked(f"{type(error).__name__}: {error}")


def user_traceback(error: BaseException | str) -> str:
    """The traceback of the user's code alone, or nothing if the error arose elsewhere."""
    if isinstance(error, str):
        return ""
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_OWN_FOLDER)
    ]
    while frames and any(part in frames[0].filename for part in ("site-packages", "/lib/python", "<frozen")):
        del frames[0]
    if not frames:
        return ""
    return "Traceback (most recent call last):\n" + "".join(traceback.format_list(frames)) + summary(error)
