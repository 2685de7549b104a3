"""What the database says of its procedures and tables."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import msgspec
import polars as pl

from voltray.connectors.voltdb.types import Slot, VoltType
from voltray.core.errors import VoltrayError, suggestion

SELECTORS = ("PROCEDURES", "PROCEDURECOLUMNS", "COLUMNS", "PRIMARYKEYS")


class NotInCatalog(VoltrayError):
    """The database has no such procedure or table, or none that we can use."""


class Signature(NamedTuple):
    """A procedure's parameters, or a table's columns."""

    name: str
    slots: tuple[Slot, ...]
    key: int | None = None
    """The slot that chooses the partition, if there is one."""
    primary_key: bool = False


class Catalog:
    """Made from the answers of `@SystemCatalog` to each of `SELECTORS`. Names are matched in any case."""

    def __init__(self, where: str, *answers: pl.DataFrame) -> None:
        self._where = where
        procedures, self._parameters, self._columns, keys = answers
        self._remarks: dict[str, str | None] = dict(procedures.select("PROCEDURE_NAME", "REMARKS").iter_rows())
        self._tables: set[str] = set(self._columns["TABLE_NAME"])
        self._with_primary_key = set(keys["TABLE_NAME"])
        self.procedure = cache(self._procedure)
        self.table = cache(self._table)

    def _spelling(self, what: str, name: str, known: set[str]) -> str:
        found = name if name in known else next((each for each in known if each.upper() == name.upper()), None)
        if found is None:
            raise NotInCatalog(f'{self._where} has no {what} "{name}"{suggestion(name, known) or "; load the DDL"}')
        return found

    def _procedure(self, name: str) -> Signature:
        exact = self._spelling("procedure", name, set(self._remarks))
        rows = self._parameters.filter(pl.col("PROCEDURE_NAME") == exact).sort("ORDINAL_POSITION")
        slots = tuple(
            Slot(f"parameter {number} of {exact}", self._type(exact, kind), "ARRAY_PARAMETER" in (remarks or ""))
            for number, (kind, remarks) in enumerate(rows.select("TYPE_NAME", "REMARKS").iter_rows(), start=1)
        )
        key = msgspec.json.decode(self._remarks[exact] or "{}").get("partitionParameter")
        return Signature(exact, slots, key if key in range(len(slots)) else None)

    def _table(self, name: str) -> Signature:
        exact = self._spelling("table", name, self._tables)
        rows = self._columns.filter(pl.col("TABLE_NAME") == exact).sort("ORDINAL_POSITION")
        slots = tuple(
            Slot(column, self._type(exact, kind), default=default)
            for column, kind, default in rows.select("COLUMN_NAME", "TYPE_NAME", "COLUMN_DEF").iter_rows()
        )
        return Signature(exact, slots, rows["REMARKS"].index_of("PARTITION_COLUMN"), exact in self._with_primary_key)

    def _type(self, owner: str, name: str) -> VoltType:
        if name not in VoltType.__members__:
            raise NotInCatalog(f"{owner} in {self._where} takes the type {name}, which voltray cannot send")
        return VoltType[name]
