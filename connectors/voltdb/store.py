"""Window state in VoltDB, where several jobs can feed one window."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

import polars as pl
from pydantic import AfterValidator, Field

from voltray.connectors.voltdb.catalog import NotInCatalog
from voltray.connectors.voltdb.client import CallFailed, Client
from voltray.connectors.voltdb.resource import UsesVoltdb
from voltray.core.context import Context
from voltray.core.errors import ConfigError, VoltrayError
from voltray.core.values import Duration, Names, seconds
from voltray.core.windows.stored import ShelfStore
from voltray.core.windows.stored_members import Sharing
from voltray.core.windows.stores import Shelf

_LARGEST_VALUE = 2**20
_LONGEST_NAME = 200
_TABLES = f"""\
CREATE TABLE voltray_windows_1 (
    name VARCHAR({_LONGEST_NAME}) NOT NULL,
    version BIGINT NOT NULL,
    manifest VARBINARY({_LARGEST_VALUE}) NOT NULL,
    PRIMARY KEY (name)
);
PARTITION TABLE voltray_windows_1 ON COLUMN name;
CREATE TABLE voltray_pages_1 (
    page VARCHAR(63 BYTES) NOT NULL,
    part INTEGER NOT NULL,
    name VARCHAR({_LONGEST_NAME}) NOT NULL,
    contents VARBINARY({_LARGEST_VALUE}) NOT NULL,
    PRIMARY KEY (page, part)
);
PARTITION TABLE voltray_pages_1 ON COLUMN page;
"""
_BY_NAME = "PARTITION ON TABLE voltray_windows_1 COLUMN name"
_BY_PAGE = "PARTITION ON TABLE voltray_pages_1 COLUMN page"
_PROCEDURES = {
    "load": (_BY_NAME, "SELECT version, manifest FROM voltray_windows_1 WHERE name = ?"),
    "create": (_BY_NAME, "INSERT INTO voltray_windows_1 VALUES (?, 1, ?)"),
    "swap": (
        f"{_BY_NAME} PARAMETER 1",
        "UPDATE voltray_windows_1 SET manifest = ?, version = version + 1 WHERE name = ? AND version = ?",
    ),
    "put": (_BY_PAGE, "UPSERT INTO voltray_pages_1 VALUES (?, ?, ?, ?)"),
    "get": (_BY_PAGE, "SELECT contents FROM voltray_pages_1 WHERE page = ? AND part = ?"),
    "delete": (_BY_PAGE, "DELETE FROM voltray_pages_1 WHERE page = ?"),
    "list": ("", "SELECT DISTINCT page FROM voltray_pages_1 WHERE name = ? ORDER BY page"),
}


def _procedure(verb: str) -> str:
    return f"voltray_{verb}_1"


def _at_least_a_second(timeout: Any) -> Any:
    if seconds(timeout) < 1:
        raise ValueError("must be a second or longer")
    return timeout


class VoltdbStore(UsesVoltdb, ShelfStore):
    """Keep open windows in VoltDB. Jobs that give the same `name` feed the same windows, and one of them emits."""

    role = "store"

    name: str | None = Field(
        default=None,
        kw_only=False,
        min_length=1,
        max_length=_LONGEST_NAME,
        description="Names the window in the database. By default the pipeline's name, a slash and the stage's.",
    )
    emit: bool = Field(default=True, description="If false, this job only contributes, and leaves emitting to another.")
    contributors: Names = Field(
        default=(), description="The pipelines to wait for, by name, before the very first window closes."
    )
    contributor_timeout: Annotated[Duration, AfterValidator(_at_least_a_second)] = Field(
        default="1m", description="How long windows wait for this job when it is gone, or for one that has not come."
    )
    create_tables: bool = Field(default=True, description="Load `ddl()` if the database lacks it.")

    @staticmethod
    def ddl() -> str:
        """The tables and procedures, which serve every window in a database."""
        return _TABLES + "".join(
            f"CREATE PROCEDURE {_procedure(verb)} {routing}".rstrip() + f"\n    AS {statement};\n"
            for verb, (routing, statement) in _PROCEDURES.items()
        )

    def _name(self, context: Context) -> str:
        return self.name or f"{context.pipeline}/{context.stage}"

    def where(self, context: Context) -> str:
        return f'the window "{self._name(context)}" in {self.database().where()}'

    def sharing(self, context: Context) -> Sharing:
        return Sharing(self._name(context), self.emit, tuple(self.contributors), seconds(self.contributor_timeout))

    def check(self, context: Context) -> None:
        if self.name is None and context.pipeline == Context.pipeline:
            raise ConfigError(
                f"{context.stage} would share its windows with every other unnamed pipeline on this database; "
                'name the pipeline, or the store, as in stores.voltdb("totals")'
            )
        with Client(self.database(), context) as client:
            if _is_loaded(client):
                return
            reason = "create_tables is false"
            if self.create_tables:
                try:
                    client.sql(self.ddl())
                except VoltrayError as error:
                    reason = str(error)
            # Another job may have loaded it in the meantime.
            if not _is_loaded(client):
                raise VoltrayError(
                    f"{self.database().where()} lacks the tables for windows ({reason}). "
                    f"Have an administrator load this:\n\n{self.ddl()}"
                )

    def open(self, context: Context) -> Shelf:
        return VoltdbShelf(Client(self.database(), context), self._name(context), self.where(context))


def _is_loaded(client: Client) -> bool:
    try:
        for verb in _PROCEDURES:
            client.procedure(_procedure(verb))
    except NotInCatalog:
        return False
    return True


class VoltdbShelf(Shelf):
    """A page is kept in parts that fit a column. Only its last part is not full."""

    def __init__(self, client: Client, name: str, where: str) -> None:
        self._client = client
        self._name = name
        self._where = where

    def _call(self, verb: str, *parameters: Any) -> pl.DataFrame:
        return self._client.call(_procedure(verb), *parameters)[0]

    def load(self) -> tuple[int, bytes]:
        rows = self._call("load", self._name).rows()
        return (rows[0][0], rows[0][1]) if rows else (0, b"")

    def swap(self, version: int, manifest: bytes) -> bool:
        if len(manifest) > _LARGEST_VALUE:
            raise VoltrayError(
                f"{self._where} has too many pages and partitions to list in 1 MiB; raise merge_size, or see that a "
                "job emits it"
            )
        if version:
            return bool(self._call("swap", manifest, self._name, version).item())
        try:
            self._call("create", self._name, manifest)
        except CallFailed:
            if not self.load()[0]:
                raise
            return False
        return True

    def put(self, name: str, page: bytes) -> None:
        for part, start in enumerate(range(0, len(page) + 1, _LARGEST_VALUE)):
            self._call("put", name, part, self._name, page[start : start + _LARGEST_VALUE])

    def get(self, name: str) -> bytes | None:
        parts: list[bytes] = []
        while not parts or len(parts[-1]) == _LARGEST_VALUE:
            if not len(found := self._call("get", name, len(parts))):
                return None
            parts.append(found.item())
        return b"".join(parts)

    def delete(self, names: Sequence[str]) -> None:
        replies = self._client.call_many(_procedure("delete"), [(name,) for name in names], wait=False)
        if replies.refused:
            raise CallFailed(replies.rejections[0].error)

    def names(self) -> Sequence[str]:
        return self._call("list", self._name).to_series().to_list()

    def close(self) -> None:
        self._client.close()
