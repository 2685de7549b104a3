"""The `schema` option: what fields records have."""

from __future__ import annotations

import dataclasses
import types
import typing
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any

import msgspec
import polars as pl
from pydantic import PlainValidator, WithJsonSchema

from voltray.core.errors import suggestion

_UTC_TIME = pl.Datetime("us", "UTC")
_TYPES_BY_NAME: dict[str, Any] = {
    **{
        str(dtype).lower(): dtype
        for dtype in (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64)
    },
    **{str(dtype).lower(): dtype for dtype in (pl.Float32, pl.Float64, pl.String, pl.Boolean, pl.Binary, pl.Date)},
    "int": pl.Int64,
    "float": pl.Float64,
    "str": pl.String,
    "bool": pl.Boolean,
    "bytes": pl.Binary,
    "time": pl.Time,
    "datetime": _UTC_TIME,
    "decimal": pl.Decimal(38, 12),
}


def to_schema(described: Any) -> pl.Schema:
    """Read a mapping, an Arrow schema, a dataclass or a msgspec `Struct`."""
    if _is_record_class(described):
        described = typing.get_type_hints(described)
    if isinstance(described, Mapping):
        return pl.Schema({name: _column_type(kind) for name, kind in described.items()})
    if hasattr(described, "__arrow_c_schema__"):
        return pl.Schema(described)
    raise ValueError("a schema is a mapping of names to types, an Arrow schema, a dataclass or a msgspec Struct")


def _is_record_class(kind: Any) -> bool:
    return isinstance(kind, type) and (dataclasses.is_dataclass(kind) or issubclass(kind, msgspec.Struct))


def _column_type(kind: Any) -> Any:
    if isinstance(kind, str):
        if kind.lower() not in _TYPES_BY_NAME:
            raise ValueError(f'there is no type "{kind}"{suggestion(kind, _TYPES_BY_NAME)}')
        return _TYPES_BY_NAME[kind.lower()]
    if kind is datetime or kind is pl.Datetime:
        return _UTC_TIME
    if kind is pl.Categorical:
        return pl.Categorical()
    if kind is Decimal:
        return _TYPES_BY_NAME["decimal"]
    if isinstance(kind, Mapping) or _is_record_class(kind):
        return pl.Struct(to_schema(kind))
    if isinstance(kind, list) and len(kind) == 1:
        return pl.List(_column_type(kind[0]))
    inner = [each for each in typing.get_args(kind) if each is not types.NoneType]
    if len(inner) == 1:
        return pl.List(_column_type(inner[0])) if typing.get_origin(kind) is list else _column_type(inner[0])
    try:
        return pl.Schema({"column": kind})["column"]
    except TypeError:
        raise ValueError(f"{kind!r} is not a column type") from None


Schema = Annotated[Any, PlainValidator(to_schema), WithJsonSchema({"type": "object"})]
