"""Takes a record's contents out of an error message, which often quotes them."""

from __future__ import annotations

import re
from collections.abc import Iterable

_LONGEST_MESSAGE = 300
_WORD = re.compile(r"[^\W_]+")
_KIND = re.compile(r"\w*(?:Error|Exception|Record): ")
# The names of fields say what is wrong, and are no secret.
_FIELD_NAME = re.compile(r"""(["'])[^\W\d]\w{0,63}\1\s?:""")
_ESCAPES = re.compile(r"(?:\\x[0-9a-f]{2})+|\\u[0-9a-fA-F]{4}|\\[nrt]")


def without_contents(message: str, records: Iterable[object]) -> str:
    """The message, shortened, with every word or number that occurs in the records replaced by an ellipsis."""
    kind = found[0] if (found := _KIND.match(message)) else ""
    rest = _unescaped(message.removeprefix(kind))
    contents = _FIELD_NAME.sub(" ", " ".join(_as_text(each) for each in records if each is not None)).casefold()

    def mask(found: re.Match[str]) -> str:
        word = found[0].casefold()
        # A message may quote only a part of a value, but a very short word is a part of anything.
        quoted = word in contents and (len(word) > 3 or re.search(rf"(?<![^\W_]){word}(?![^\W_])", contents))
        return "…" if quoted else found[0]

    shortened = rest[:_LONGEST_MESSAGE] + ("…" if len(rest) > _LONGEST_MESSAGE else "")
    return kind + re.sub(r"…(?:[ .@/_-]?…)+", "…", _WORD.sub(mask, shortened))


def _as_text(record: object) -> str:
    text = record.decode(errors="replace") if isinstance(record, bytes) else repr(record)
    return f"{text} {_unescaped(text)}"


def _unescaped(text: str) -> str:
    def character(found: re.Match[str]) -> str:
        if found[0][1] == "x":
            return bytes.fromhex(found[0].replace("\\x", "")).decode(errors="replace")
        return chr(int(found[0][2:], 16)) if found[0][1] == "u" else " "

    return _ESCAPES.sub(character, text)
