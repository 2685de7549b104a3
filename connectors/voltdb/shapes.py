"""Turns records of any shape into one column of values for each parameter or table column."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from operator import itemgetter
from typing import Any

import polars as pl

from voltray.connectors.voltdb.catalog import Signature
from voltray.connectors.voltdb.types import Slot, Values, VoltType, conform
from voltray.core.columns import as_mapping
from voltray.core.errors import suggestion

Records = pl.DataFrame | Sequence[Any]
Columns = tuple[list[Values], dict[int, str]]
"""The values for each slot, and why some rows have none."""


def transposed(rows: Sequence[Sequence[Any]], width: int) -> list[Values]:
    return [list(map(itemgetter(place), rows)) for place in range(width)]


def by_position(records: Records, signature: Signature, noun: str = "parameters") -> Columns:
    width = len(signature.slots)

    def miscount(count: int) -> str:
        return f"{signature.name} takes {width} {noun}, not {count}"

    if isinstance(records, pl.DataFrame):
        if records.width == width:
            return list(records.get_columns()), {}
        reason = f"{miscount(records.width)} ({', '.join(records.columns)})"
        return [[None] * len(records)] * width, dict.fromkeys(range(len(records)), reason)
    if set(map(len, records)) <= {width}:
        return transposed(records, width), {}
    misfits = {row: miscount(len(record)) for row, record in enumerate(records) if len(record) != width}
    return transposed([record if len(record) == width else [None] * width for record in records], width), misfits


def by_name(records: Records, table: Signature, ignore_extra: bool) -> Columns:
    """Fields match columns in any case. A column that a record lacks gets its default."""
    names = [slot.name for slot in table.slots]

    def problem(fields: Sequence[Any]) -> str | None:
        matches = [str(name).upper() for name in fields]
        for name, match in zip(fields, matches, strict=True):
            if match not in names and not ignore_extra:
                return f'{table.name} has no column "{name}"{suggestion(match, names)}'
            if match in names and matches.count(match) > 1:
                return f'two fields stand for the column "{match}"'
        return None if set(matches) & set(names) else f"no field is a column of {table.name}"

    if isinstance(records, pl.DataFrame):
        given = {column.name.upper(): column for column in records}
        reason = problem(records.columns)
        columns: list[Values] = [
            given[slot.name] if slot.name in given else pl.Series([_default(slot)]).new_from_index(0, len(records))
            for slot in table.slots
        ]
        return columns, dict.fromkeys(range(len(records)), reason) if reason else {}
    if all(kind in (tuple, list) for kind in set(map(type, records))):
        return by_position(records, table, "columns")
    defaults = [_default(slot) for slot in table.slots]
    layouts: dict[tuple[Any, ...], tuple[str | None, list[Any]]] = {}
    rows, misfits = [], {}
    for row, record in enumerate(records):
        if type(record) in (tuple, list):
            rows.append(record)
            continue
        mapping: Mapping[Any, Any] = as_mapping(record)
        if (fields := tuple(mapping)) not in layouts:
            spellings = {str(name).upper(): name for name in fields}
            layouts[fields] = problem(fields), [spellings.get(name) for name in names]
        reason, keys = layouts[fields]
        rows.append(list(map(mapping.get, keys, defaults)))
        if reason:
            misfits[row] = reason
    columns, miscounts = by_position(rows, table, "columns")
    return columns, misfits | miscounts


def _default(slot: Slot) -> Any:
    """A bulk load must give every column, so defaults are filled in here."""
    text = slot.default
    if text is None or text == "NULL":
        return None
    if slot.type is VoltType.TIMESTAMP:
        if text.startswith("CURRENT_TIMESTAMP"):
            return datetime.now(UTC)
        return (
            pl.Series([int(text)]).cast(pl.Datetime("us", "UTC"))[0] if text.lstrip("-").isdigit() else text.strip("'")
        )
    if slot.type is VoltType.VARBINARY:
        return bytes.fromhex(text.strip("'"))
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == "'" else text


def conformed(columns: Columns, slots: Sequence[Slot]) -> tuple[list[pl.Series], dict[int, str]]:
    values, misfits = columns
    series = []
    for column, slot in zip(values, slots, strict=True):
        typed, reasons = conform(column, slot)
        if slot.type is VoltType.VARCHAR and not slot.array:
            for row in (typed == "\\N").arg_true():
                reasons[row] = f"VoltDB would store the text \\N in {slot.name} as NULL"
        series.append(typed)
        misfits = reasons | misfits
    return series, misfits
