"""JSON, one value to a message."""

from __future__ import annotations

import decimal
import gc
import io
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from itertools import chain
from types import SimpleNamespace
from typing import Annotated, Any

import msgspec
import numpy as np
import polars as pl

from voltray.core.batch import Batch, Data, Decoded, Rejection
from voltray.core.chunk import Indices, pick
from voltray.core.columns import DEEPEST_NESTING, to_rows
from voltray.core.context import Context
from voltray.core.errors import ConfigError
from voltray.core.formats.contract import Decode, Encode, Format
from voltray.core.isolate import each, isolate

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TICKS_PER_SECOND = {"ms": 10**3, "us": 10**6, "ns": 10**9}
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

    With a schema, extra fields are ignored, missing ones are null, and a wrong type is a bad record. Without one, so
    is a value nested more than 64 deep. On output, NaN and infinity become null,
    times are ISO-8601, decimals are texts, and bytes are base64.
    """

    extension = ".jsonl"

    def takes_schema(self) -> bool:
        return True

    def decoder(self, schema: pl.Schema | None, context: Context) -> Decode:
        if schema is None:
            return decode_json
        return SchemaDecoder(schema)

    def encoder(self, context: Context) -> Encode:
        return encode_json


_decode_value = msgspec.json.Decoder().decode
_TOO_DEEP = f"the JSON is nested more than {DEEPEST_NESTING} deep"


def decode_json_value(message: bytes) -> Any:
    try:
        value = _decode_value(message)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if len(message) > 2 * DEEPEST_NESTING and not is_shallow([value]):
        raise ValueError(_TOO_DEEP)
    return value


def is_shallow(level: list[Any]) -> bool:
    """Whether these values, made of dicts and lists, are within the limit on nesting."""
    for _ in range(DEEPEST_NESTING):
        # The collector lists what containers hold far faster than a loop could.
        if not (level := gc.get_referents(*level)):
            return True
    return not {dict, list} & set(map(type, level))


def decode_json(messages: list[bytes]) -> tuple[list[Any], list[Rejection]]:
    """Deeper values than the limit would decode here, and then fail to cross to another actor."""
    if max(map(len, messages), default=0) <= 2 * DEEPEST_NESTING:
        return each(_decode_value, messages)
    try:
        values = list(map(_decode_value, messages))
    except (ValueError, RecursionError):
        return each(decode_json_value, messages)
    return (values, []) if is_shallow(values) else each(decode_json_value, messages)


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
    if odd := [name for name in schema if re.search(r'["\\\x00-\x1f]', name)]:
        raise ConfigError(f"a schema cannot name the field {odd[0]!r}; read such fields without a schema")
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
    """Checks what msgspec could not: inside a struct, Polars turns a value that does not fit into null."""
    if value is None:
        return None
    if isinstance(dtype, pl.Struct):
        pairs = zip(dtype.fields, msgspec.structs.astuple(value), strict=True)
        return {field.name: _for_polars(item, field.dtype) for field, item in pairs}
    if isinstance(dtype, pl.List | pl.Array):
        inner = dtype.inner
        return value if _is_plain(inner) or inner == pl.Float32 else [_for_polars(item, inner) for item in value]
    if isinstance(dtype, pl.Decimal):
        exactly = decimal.Context(dtype.precision, traps=[decimal.Inexact, decimal.InvalidOperation])
        with suppress(ArithmeticError):
            if value.is_finite():
                return exactly.quantize(value, Decimal(1).scaleb(-dtype.scale))
    elif isinstance(dtype, pl.Datetime):
        instant = value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)
        if _is_countable(instant - _EPOCH, dtype):
            return instant if dtype.time_zone else instant.replace(tzinfo=None)
    elif isinstance(dtype, pl.Duration):
        if _is_countable(value, dtype):
            return value
    elif value in dtype.categories if isinstance(dtype, pl.Enum) else dtype != pl.UInt64 or value < 2**64:
        return value
    raise ValueError(f"{value} does not fit {dtype}")


def _is_countable(span: timedelta, dtype: Any) -> bool:
    return bool(abs(span.total_seconds()) * _TICKS_PER_SECOND[dtype.time_unit] < 2**63)


def _column(values: list[Any], dtype: Any) -> pl.Series:
    """Nested values are taken apart a level at a time, since Polars and `_for_polars` are slow on each."""
    if isinstance(dtype, pl.Struct) and dtype.fields:
        blank = SimpleNamespace(**{f"f{number}": None for number in range(len(dtype.fields))})
        rows = [blank if value is None else value for value in values]
        fields = {
            field.name: _column(_field_reader(number)(rows), field.dtype) for number, field in enumerate(dtype.fields)
        }
        column = pl.DataFrame(fields).to_struct()
    elif isinstance(dtype, pl.List):
        import pyarrow as pa

        lists = [value or () for value in values]
        items = _column(list(chain.from_iterable(lists)), dtype.inner).to_arrow(compat_level=pl.CompatLevel.newest())
        offsets = np.cumsum(np.fromiter(chain([0], map(len, lists)), np.int64))
        column = pl.Series(pa.LargeListArray.from_arrays(offsets, items)).cast(dtype)
    else:
        return pl.Series(values if _is_plain(dtype) else [_for_polars(value, dtype) for value in values], dtype=dtype)
    present = np.frombuffer(bytes([value is not None for value in values]), np.bool_)
    return column if present.all() else pl.select(pl.when(pl.Series(present)).then(column)).to_series()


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
                columns.append(_column(_field_reader(number)(self._structs), dtype).alias(name))
        return pl.DataFrame(columns, height=len(self))


class SchemaDecoder:
    """Decodes message by message: joined into lines, a blank or two-line message would shift its neighbours.

    Another format gets the same rules for a schema by giving `parse`, which turns a message into a dict.
    """

    def __init__(self, schema: pl.Schema, parse: Callable[[bytes], Any] | None = None) -> None:
        self._schema = schema
        row = _struct_type(schema)
        self._decode: Callable[[bytes], Any] = msgspec.json.Decoder(row).decode
        if parse:
            self._decode = lambda message: msgspec.convert(parse(message), row)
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


_ENCODER = msgspec.json.Encoder(enc_hook=_numpy_as_python)
encode_json_value: Callable[[Any], bytes] = _ENCODER.encode


def _encodes_alike(dtype: Any) -> bool:
    """Whether Polars writes this type as msgspec does, but for the plus sign that it gives an exponent."""
    if isinstance(dtype, pl.List | pl.Array):
        return _encodes_alike(dtype.inner)
    if isinstance(dtype, pl.Struct):
        return all(_encodes_alike(field.dtype) for field in dtype.fields)
    return bool(dtype.is_integer() or dtype in (pl.Float64, pl.Boolean, pl.String, pl.Date, pl.Null))


def iso_text(column: pl.Series) -> pl.Series:
    """Times in UTC or with no zone, as msgspec writes them."""
    zone = "Z" if column.dtype.time_zone else ""  # type: ignore[attr-defined]
    # Formatting is slow, and times such as a window's bounds repeat.
    distinct = column.unique()
    texts = distinct.dt.to_string(f"%Y-%m-%dT%H:%M:%S%.6f{zone}").str.replace(".000000", "", literal=True)
    return column.replace_strict(distinct, texts, return_dtype=pl.String)


def _as_polars_writes(batch: Batch) -> pl.DataFrame | None:
    """The batch as a frame for Polars' writer, if that gives what msgspec would."""
    if not batch.columnar:
        return None
    columns = []
    for column in batch.frame():
        dtype = column.dtype
        if isinstance(dtype, pl.Datetime) and dtype.time_zone in (None, "UTC"):
            column = iso_text(column.alias("")).alias(column.name)
        elif dtype == pl.Float32:
            column = column.cast(pl.Float64)
        elif dtype in (pl.Categorical, pl.Enum):
            column = column.cast(pl.String)
        elif not _encodes_alike(dtype):
            return None
        columns.append(column)
    return pl.DataFrame(columns) if columns else None


def encode_json(batch: Batch) -> list[bytes] | pl.Series:
    if (frame := _as_polars_writes(batch)) is None:
        return list(map(encode_json_value, batch.rows()))
    return frame.to_struct().struct.json_encode().cast(pl.Binary)


def encode_json_lines(batch: Batch) -> bytes:
    """The messages of `encode_json`, each followed by a line break."""
    if (frame := _as_polars_writes(batch)) is None:
        return _ENCODER.encode_lines(batch.rows())
    output = io.BytesIO()
    frame.write_ndjson(output)
    return output.getvalue()
