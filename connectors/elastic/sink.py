"""The Elasticsearch sink's options."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Self

from pydantic import AliasChoices, Field, model_validator

from voltray.connectors.elastic.actions import Encoder, checked_index
from voltray.connectors.elastic.client import Client, ElasticConnection
from voltray.connectors.elastic.writer import BulkWriter
from voltray.core.batch import Batch
from voltray.core.context import Context
from voltray.core.destinations import Sink, Writer
from voltray.core.expressions import Selector
from voltray.core.options import REQUIRED


class ElasticSink(ElasticConnection, Sink):
    """Index records as documents in Elasticsearch 7 or 8. A retry or a replay makes no duplicates.

    A document's id is the record's stable id. With `id`, a record replaces the document of that id, and a tombstone
    deletes the one that its key names.
    """

    index_name: Selector = Field(
        default=REQUIRED,
        kw_only=False,
        validation_alias=AliasChoices("indexName", "index"),
        description="The index, alias or data stream; or an expression or a function that gives each record's.",
    )
    id: Selector | None = Field(default=None, description="A column, an expression or a function that gives the id.")
    delete_when: Selector | None = Field(
        default=None, description="True for the records that stand for a deletion. It needs id."
    )
    data_stream: bool = Field(default=False, description="Only append. A document whose id exists counts as delivered.")
    cache_size_bytes: int = Field(
        default=5 * 2**20, gt=0, description="The most bytes in a bulk request, unless one document has more."
    )
    request_parameters: Mapping[str, str | int | bool] = Field(
        default={}, description="Query parameters of the bulk requests, such as pipeline or refresh."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.delete_when is not None and (self.id is None or self.data_stream):
            raise ValueError("delete_when needs id, and cannot delete from a data stream")
        if "filter_path" in self.request_parameters:
            raise ValueError("filter_path cannot be set: the sink needs each document's result")
        if isinstance(self.index_name, str) and not self.index_name.startswith(("<", ".")):
            checked_index(self.index_name)
        return self

    def deletes(self) -> bool:
        return self.id is not None and not self.data_stream

    def check(self, context: Context) -> None:
        # A user who may only write is answered 403 here, which still shows that the login is good.
        with closing(Client(self)) as client:
            client.request("GET", "/")

    def encoder(self, context: Context) -> Callable[[Batch], Batch]:
        return Encoder(self, context)

    def open(self, context: Context) -> Writer:
        return BulkWriter(self, context)
