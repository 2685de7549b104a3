"""The Parquet format, and how its files are read."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, Literal

import numpy as np
import polars as pl
import pyarrow as pa
from pydantic import Field

from voltray.connectors.files.lines import Block, Unreadable
from voltray.core.context import Context
from voltray.core.errors import ConfigError, suggestion
from voltray.core.formats.contract import Decode, Encode, Format
from voltray.core.values import AnyCase

MAGIC = b"PAR1"
_BLOCK_ROWS = 20_000
_BLOCK_BYTES = 4 * 2**20
_FILES_ONLY = "Parquet is a format of whole files: use it with the file source, or the file or single_file sink"


class ParquetFormat(Format):
    """Typed columns, for the file source and sinks. With a schema, only its columns are read."""

    fits_lines = False
    extension = ".parquet"

    compression: Annotated[Literal["snappy", "zstd", "lz4", "gzip", "none"], AnyCase] = Field(
        default="snappy", description="For writing."
    )

    def takes_schema(self) -> bool:
        return True

    def decoder(self, schema: pl.Schema | None, context: Context) -> Decode:
        raise ConfigError(_FILES_ONLY)

    def encoder(self, context: Context) -> Encode:
        raise ConfigError(_FILES_ONLY)

    def blocks(self, path: str, schema: pl.Schema | None, start: int) -> Iterator[Block]:
        """The rows, numbered from 1, from the start of the row group that holds row `start`."""
        import pyarrow.parquet as pq  # Slow to load, and the sources of lines do without it.

        try:
            with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                if missing := [name for name in schema or () if name not in file.schema_arrow.names]:
                    raise Unreadable(
                        f'it has no column "{missing[0]}"{suggestion(missing[0], file.schema_arrow.names)}'
                    )
                groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
                firsts = accumulate((group.num_rows for group in groups), initial=1)
                for index, (group, number) in enumerate(zip(groups, firsts, strict=False)):
                    if number + group.num_rows <= start or not group.num_rows:
                        continue
                    rows = min(_BLOCK_ROWS, 1 + _BLOCK_BYTES * group.num_rows // max(1, group.total_byte_size))
                    for batch in file.iter_batches(rows, [index], schema and list(schema), use_threads=False):
                        yield Block(_as_frame(batch, schema), np.arange(number, number + len(batch)))
                        number += len(batch)
        except (pa.ArrowException, pl.exceptions.PolarsError) as error:
            raise Unreadable(str(error)) from None


def _as_frame(batch: pa.RecordBatch, schema: pl.Schema | None) -> pl.DataFrame:
    if schema is None:
        return pl.DataFrame(batch)
    # Arrow refuses a cast that loses anything, where Polars would turn 1.9 into 1.
    wanted = pl.DataFrame(schema=schema).to_arrow().schema
    return pl.DataFrame(batch.select(list(schema)).cast(wanted)).cast(schema)
