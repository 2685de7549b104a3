"""Takes a record's contents out of an error message, which often quotes them."""

from __future__ import annotations

import re
from collections.abc import Iterable

_LONGEST_MESSAGE = 300
_WORD = re.compile(r"[^\W_]+")
# The names of fields say what is wrong, and are no secret.
_FIELD_NAME = re.compile(r"""(["'])[^\W\d]\w{0,63}\1\s?:""")
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-fA-F]{4}|[nrt])")


def without_contents(message: str, records: Iterable[object]) -> str:
    """The message, shortened, with every word or number that occurs in the records replaced by an ellipsis."""
    kind, colon, rest = message.partition(": ")
    if not (colon and kind.isidentifier() and kind[0].isupper()):
        kind, colon, rest = "", "", message
    texts = (
        each.decode(errors="replace") if isinstance(each, bytes) else repr(each) for each in records if each is not None
    )
    contents = _ESCAPE.sub(" ", _FIELD_NAME.sub(" ", " ".join(texts))).casefold()
    words = set(_WORD.findall(contents))

    def mask(found: re.Match[str]) -> str:
        word = found[0].casefold()
        # A message may quote only a part of a value; very short words occur in anything.
        return "…" if word in words or (len(word) > 3 and word in contents) else found[0]

    shortened = _ESCAPE.sub("…", rest[:_LONGEST_MESSAGE]) + ("…" if len(rest) > _LONGEST_MESSAGE else "")
    return kind + colon + re.sub(r"…(?:[ .@/_-]?…)+", "…", _WORD.sub(mask, shortened))
