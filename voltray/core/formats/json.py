"""JSON, one value to a message."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from typing import Annotated, Any

import msgspec
import polars as pl

from voltray.core.batch import Batch, Data, Decoded, Rejection
from voltray.core.chunk import Indices, pick
from voltray.core.columns import to_rows
from voltray.core.context import Context
from voltray.core.errors import ConfigError
from voltray.core.formats.contract import Decode, Encode, Format
from voltray.core.isolate import each, isolate

_FLOAT32_MAX = 3.4028234663852886e38
_PYTHON_TYPES: dict[Any, Any] = {
    pl.Boolean: bool,
    pl.Float64: float,
    pl.Float32: Annotated[float, msgspec.Meta(ge=-_FLOAT32_MAX, le=_FLOAT32_MAX)],
    pl.String: str,
    pl.Categorical: str,
    pl.Enum: str,
    pl.Binary: bytes,
    pl.Date: date,
    pl.Time: time,
    pl.Datetime: datetime,
    pl.Duration: timedelta,
    pl.Decimal: Decimal,
    pl.UInt64: Annotated[int, msgspec.Meta(ge=0)],
    **{
        dtype: Annotated[int, msgspec.Meta(ge=-(2 ** (bits - 1)), le=2 ** (bits - 1) - 1)]
        for dtype, bits in ((pl.Int8, 8), (pl.Int16, 16), (pl.Int32, 32), (pl.Int64, 64))
    },
    **{
        dtype: Annotated[int, msgspec.Meta(ge=0, le=2**bits - 1)]
        for dtype, bits in ((pl.UInt8, 8), (pl.UInt16, 16), (pl.UInt32, 32))
    },
}


class JsonFormat(Format):
    """One JSON value in each message.

    With a schema, extra fields are ignored, missing ones are null, and a wrong type is a bad record. On output, NaN
    and infinity become null, times are ISO-8601, decimals are texts, and bytes are base64.
    """

    def takes_schema(self) -> bool:
        return True

    def decoder(self, schema: pl.Schema | None, context: Context) -> Decode:
        if schema is None:
            decode = msgspec.json.Decoder().decode
            return lambda messages: each(decode, messages)
        return _SchemaDecoder(schema)

    def encoder(self, context: Context) -> Encode:
        return encode_json


def _is_plain(dtype: Any) -> bool:
    """Whether msgspec's checks are all that a value needs, and Python and Polars hold it alike."""
    return bool((dtype.is_integer() and dtype != pl.UInt64) or dtype in (pl.Boolean, pl.Float64, pl.String))


def _python_type(dtype: Any) -> Any:
    if isinstance(dtype, pl.Struct):
        return _struct_type(dtype.to_schema())
    if isinstance(dtype, pl.List):
        return list[_python_type(dtype.inner) | None]  # type: ignore[misc]
    if isinstance(dtype, pl.Array):
        length = msgspec.Meta(min_length=dtype.size, max_length=dtype.size)
        return Annotated[list[_python_type(dtype.inner) | None], length]  # type: ignore[misc]
    if dtype.base_type() not in _PYTHON_TYPES:
        raise ConfigError(f"JSON cannot be read as {dtype}")
    return _PYTHON_TYPES[dtype.base_type()]


def _struct_type(schema: Any) -> type[msgspec.Struct]:
    fields = [(f"f{number}", _python_type(dtype) | None, None) for number, dtype in enumerate(schema.values())]
    names = {f"f{number}": name for number, name in enumerate(schema)}
    return msgspec.defstruct("Row", fields, rename=names, gc=False)


@cache
def _field_reader(number: int) -> Callable[[list[Any]], list[Any]]:
    # A comprehension with a fixed attribute is twice as fast as `attrgetter`. Only a number enters this source text.
    reader: Callable[[list[Any]], list[Any]] = eval(f"lambda rows: [row.f{number} for row in rows]")
    return reader


@cache
def _row_maker(width: int) -> Callable[..., list[Any]]:
    keys = "".join(f", k{number}" for number in range(width))
    pairs = ", ".join(f"k{number}: row.f{number}" for number in range(width))
    maker: Callable[..., list[Any]] = eval(f"lambda rows{keys}: [{{{pairs}}} for row in rows]")
    return maker


def _for_polars(value: Any, dtype: Any) -> Any:
    if value is None:
        return None
    if isinstance(dtype, pl.Struct):
        pairs = zip(dtype.fields, msgspec.structs.astuple(value), strict=True)
        return {field.name: _for_polars(item, field.dtype) for field, item in pairs}
    if isinstance(dtype, pl.List | pl.Array):
        inner = dtype.inner
        return value if _is_plain(inner) or inner == pl.Float32 else [_for_polars(item, inner) for item in value]
    if isinstance(dtype, pl.Datetime):
        instant = value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)
        return instant if dtype.time_zone else instant.replace(tzinfo=None)
    if isinstance(dtype, pl.Decimal) and not (value.is_finite() and value.normalize().as_tuple()[2] >= -dtype.scale):
        raise ValueError(f"{value} does not fit {dtype}")
    return value


class _Structs(Decoded):
    """Checked records, of which a stage pays only for the columns that it reads and the rows that it keeps."""

    def __init__(self, structs: list[Any], schema: pl.Schema) -> None:
        self._structs = structs
        self._schema = schema

    def __len__(self) -> int:
        return len(self._structs)

    def take(self, rows: Indices) -> _Structs:
        return _Structs(pick(self._structs, rows), self._schema)

    def to_rows(self) -> list[Any]:
        if all(map(_is_plain, self._schema.values())):
            return _row_maker(len(self._schema))(self._structs, *self._schema)
        return to_rows(self.to_frame(None))

    def to_frame(self, names: Sequence[str] | None) -> pl.DataFrame:
        columns = []
        for number, (name, dtype) in enumerate(self._schema.items()):
            if names is None or name in names:
                values = _field_reader(number)(self._structs)
                if not _is_plain(dtype):
                    values = [_for_polars(value, dtype) for value in values]
                columns.append(pl.Series(name, values, dtype=dtype))
        return pl.DataFrame(columns, height=len(self))


class _SchemaDecoder:
    """Decodes message by message: joined into lines, a blank or two-line message would shift its neighbours."""

    def __init__(self, schema: pl.Schema) -> None:
        self._schema = schema
        self._decode = msgspec.json.Decoder(_struct_type(schema)).decode
        self._plain = all(map(_is_plain, schema.values()))

    def __call__(self, messages: list[bytes]) -> tuple[Data, list[Rejection]]:
        structs, rejections = each(self._decode, messages)
        decoded = _Structs(structs, self._schema)
        if self._plain or not structs:
            return decoded, rejections
        # Other types can still fail to fit their columns, which must show now and not in some later stage.
        good = Batch.of(messages).without([rejection.row for rejection in rejections]).with_data(decoded)
        result = isolate(lambda batch: batch.with_data(batch.frame()), good)
        rejections += [Rejection(int(piece.chunk_rows()[0]), errors[0].error) for piece, errors in result.rejected]
        frame = result.batches[0].frame() if result.batches else pl.DataFrame(schema=self._schema)
        return frame, sorted(rejections, key=lambda rejection: rejection.row)


def _numpy_as_python(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


encode_json_value: Callable[[Any], bytes] = msgspec.json.Encoder(enc_hook=_numpy_as_python).encode


def _encodes_alike(dtype: Any) -> bool:
    """Whether Polars writes this type as msgspec does."""
    if isinstance(dtype, pl.List | pl.Array):
        return _encodes_alike(dtype.inner)
    if isinstance(dtype, pl.Struct):
        return all(_encodes_alike(field.dtype) for field in dtype.fields)
    return bool(dtype.is_numeric() or dtype in (pl.Boolean, pl.String, pl.Date, pl.Null))


def _iso_text(column: pl.Series, zone: str) -> pl.Series:
    # Formatting is slow, and times such as a window's bounds repeat.
    distinct = column.unique()
    texts = distinct.dt.to_string(f"%Y-%m-%dT%H:%M:%S%.6f{zone}").str.replace(".000000", "", literal=True)
    return column.replace_strict(distinct, texts, return_dtype=pl.String)


def encode_json(batch: Batch) -> list[bytes] | pl.Series:
    if batch.columnar:
        columns = []
        for column in batch.frame():
            dtype = column.dtype
            if isinstance(dtype, pl.Datetime) and dtype.time_zone in (None, "UTC"):
                column = _iso_text(column, "Z" if dtype.time_zone else "")
            elif not _encodes_alike(dtype):
                break
            columns.append(column)
        else:
            if columns:
                return pl.DataFrame(columns).to_struct().struct.json_encode().cast(pl.Binary)
    return list(map(encode_json_value, batch.rows()))
