"""Columns to tensors and back, a whole batch at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from voltray.core.errors import ConfigError

Tensor = NDArray[Any]
_ELEMENTS: dict[str, tuple[Any, Any]] = {
    "tensor(float)": (np.float32, pl.Float32),
    "tensor(float16)": (np.float16, pl.Float32),
    "tensor(double)": (np.float64, pl.Float64),
    "tensor(bool)": (np.bool_, pl.Boolean),
    "tensor(string)": (object, pl.String),
    **{f"tensor(int{bits})": (f"int{bits}", getattr(pl, f"Int{bits}")) for bits in (8, 16, 32, 64)},
    **{f"tensor(uint{bits})": (f"uint{bits}", getattr(pl, f"UInt{bits}")) for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Port:
    """An input or output of a model. The first dimension is the batch; `None` is a dimension of any size."""

    name: str
    element: str
    shape: tuple[int | None, ...]

    @classmethod
    def of(cls, declared: Any) -> Port:
        if declared.type not in _ELEMENTS:
            hint = "; export the model without ZipMap, or leave it out of outputs" if "map" in declared.type else ""
            raise ConfigError(f'"{declared.name}" is a {declared.type}, which no column can stand for{hint}')
        return cls(
            declared.name, declared.type, tuple(size if isinstance(size, int) else None for size in declared.shape)
        )

    @property
    def dtype(self) -> Any:
        return _ELEMENTS[self.element][0]

    @property
    def width(self) -> int | None:
        """The values for one record, if that is fixed."""
        sizes = [size for size in self.shape[1:] if size is not None]
        return math.prod(sizes) if self.shape and len(sizes) == len(self.shape) - 1 else None

    def __str__(self) -> str:
        return f'"{self.name}", a {self.element} of shape [{", ".join(str(size or "any") for size in self.shape)}]'


def to_tensor(frame: pl.DataFrame, columns: Sequence[str], port: Port) -> Tensor:
    """The columns side by side. Raises if any record does not fit."""
    blocks = [_block(frame[name], port) for name in columns]
    rows = frame.height
    tensor = blocks[0] if len(blocks) == 1 else np.concatenate([block.reshape(rows, -1) for block in blocks], axis=1)
    wanted, found = port.shape[1:], tensor.shape[1:]
    if port.width is not None and len(found) <= 1 and math.prod(found) == port.width:
        return tensor.reshape(rows, *(size or 0 for size in wanted))
    if not found and len(wanted) == 1:
        tensor, found = tensor.reshape(rows, 1), (1,)
    if port.shape and (
        len(found) != len(wanted) or any(a not in (None, b) for a, b in zip(wanted, found, strict=True))
    ):
        raise ValueError(f"{', '.join(columns)} of shape {list(found) or [1]} does not fit the model's input {port}")
    return tensor


def _block(column: pl.Series, port: Port) -> Tensor:
    name, shape = column.name, [len(column)]
    while isinstance(column.dtype, pl.List | pl.Array) and not column.has_nulls():
        lengths = column.list.len() if isinstance(column.dtype, pl.List) else column.arr.len()
        if not lengths[0] or (lengths != lengths[0]).any():
            raise ValueError(f'"{name}" holds an empty list, or lists of several lengths')
        shape.append(lengths[0])
        column = pl.Series(column.to_arrow().flatten())
    if column.has_nulls():
        raise ValueError(f'"{name}" holds a null, which the model cannot take')
    target = _ELEMENTS[port.element][1]
    is_text = column.dtype in (pl.String, pl.Categorical, pl.Enum)
    is_number = column.dtype.is_numeric() or column.dtype == pl.Boolean
    if not (is_text if target == pl.String else is_number):
        raise TypeError(f'"{name}" is {column.dtype}, and the model\'s input is {port}')
    values = column.cast(target)
    if is_number and not target.is_float() and column.dtype != target and (values.cast(column.dtype) != column).any():
        raise ValueError(f'"{name}" holds a value that the model\'s input {port} would change')
    return values.to_numpy().astype(port.dtype, copy=False).reshape(shape)


def to_column(tensor: Tensor, lengths: NDArray[np.int64] | None = None) -> pl.Series:
    """A value or nested list for each row of the tensor; with `lengths`, a list of that many rows for each record."""
    flat = tensor.reshape(-1)
    values = pa.array(flat.astype(np.float32) if flat.dtype == np.float16 else flat)
    for depth in range(tensor.ndim - 1, 0, -1):
        offsets = np.arange(math.prod(tensor.shape[:depth]) + 1) * tensor.shape[depth]
        values = pa.LargeListArray.from_arrays(offsets, values)
    if lengths is not None:
        values = pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), values)
    # Polars frees memory on threads of its own. Freeing NumPy's needs the GIL, which can deadlock with pickling.
    return pl.Series(values.copy_to(pa.default_cpu_memory_manager()))
