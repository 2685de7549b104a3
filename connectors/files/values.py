"""Option types of the file connectors."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import ByteSize, PlainValidator, TypeAdapter, WithJsonSchema


def full_path(value: Any) -> Path:
    """Made absolute in the driver, since an actor has a working folder of its own."""
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise ValueError("give a path")
    return Path(value).expanduser().absolute()


def _size(value: Any) -> int:
    if (size := int(TypeAdapter(ByteSize).validate_python(value))) <= 0:
        raise ValueError("a size is more than zero")
    return size


FullPath = Annotated[Path | str, PlainValidator(full_path), WithJsonSchema({"type": "string"})]
Size = Annotated[int | str, PlainValidator(_size), WithJsonSchema({"type": ["integer", "string"]})]
"""A number of bytes, or a text such as "64MiB"."""
