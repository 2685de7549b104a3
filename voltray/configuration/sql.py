"""SQL expressions, which Polars compiles to the same expressions that Python code builds."""

from __future__ import annotations

import re

import polars as pl
from polars.exceptions import PolarsError

_QUOTED = r"'[^']*'|\"[^\"]*\"|`[^`]*`"
_STRUCTURE = re.compile(rf"{_QUOTED}|[(\[\]),]")
_CLOCK = re.compile(r"\b(?:now\s*\(|current_(?:timestamp|date|time)\b|localtime(?:stamp)?\b)", re.IGNORECASE)
# To the parser a bare USER is a function, which Polars lacks; to users it is a column.
_USER = re.compile(rf"{_QUOTED}|\b(user)\b", re.IGNORECASE)
# Polars parses and evaluates by recursion, with no limit of its own.
MOST_OPERATORS = 500
_OPERATOR = re.compile(r"[-+*/%|(]|\b(?:and|or|not|when)\b", re.IGNORECASE)


def sql_expression(text: object) -> pl.Expr:
    """One expression, perhaps with `AS name`. A number or a truth value stands for itself."""
    if isinstance(text, bool | int | float):
        return pl.lit(text)
    if not isinstance(text, str):
        raise ValueError('expected an SQL expression, such as "price > 100"')
    unquoted = re.sub(_QUOTED, "''", text)
    if _CLOCK.search(unquoted):
        raise ValueError("in SQL the current time would stay that of the start; read the clock in a python processor")
    if len(_OPERATOR.findall(unquoted)) > MOST_OPERATORS:
        raise ValueError(f"the SQL has more than {MOST_OPERATORS} operators; use IN, or a lookup")
    if text.strip() == "*":
        return pl.all()
    if text.isidentifier() and text.lower() not in ("true", "false", "null"):
        return pl.col(text)  # Even if it is one of SQL's many keywords.
    try:
        return pl.sql_expr(_USER.sub(lambda found: f'"{found[1]}"' if found[1] else found[0], text.strip()))
    except PolarsError as error:
        raise ValueError(f'the SQL "{text.strip()}" is wrong: {str(error).splitlines()[0]}') from None


def split_at_commas(text: str) -> list[str]:
    """The items of an SQL list. Raises a `ValueError` if a bracket closes that the text has not opened."""
    items, depth, start = [], 0, 0
    for sign in _STRUCTURE.finditer(text):
        depth += (sign[0] in ("(", "[")) - (sign[0] in (")", "]"))
        if depth < 0:
            raise ValueError(f'the SQL "{text.strip()}" closes a bracket that it has not opened')
        if sign[0] == "," and not depth:
            items.append(text[start : sign.start()])
            start = sign.end()
    return [item.strip() for item in (*items, text[start:]) if item.strip()]
