"""The options of the file and single-file sinks."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import polars as pl
from pydantic import AliasChoices, Field, model_validator

from voltray.connectors.files.csv import CsvFormat
from voltray.connectors.files.csv_writing import RowEncoder
from voltray.connectors.files.line_writing import LineEncoder
from voltray.connectors.files.parquet import ParquetFormat
from voltray.connectors.files.values import FullPath, Size
from voltray.connectors.files.writers import FolderWriter, SingleFileWriter
from voltray.core.batch import Batch
from voltray.core.context import Context
from voltray.core.destinations import Sink, Writer
from voltray.core.formats.contract import FormatChoice, chosen
from voltray.core.options import REQUIRED
from voltray.core.values import AnyCase, Duration


class FileOptions(Sink):
    format: FormatChoice | None = Field(default=None, description="By default text and bytes as they are, else JSON.")
    delimiter: str = Field(
        default="\n", description="Follows each record that does not end in it. CSV and Parquet have their own."
    )
    compression: Annotated[Literal["gzip", "none"], AnyCase] = Field(
        default="none", description="For text. Parquet's is an option of its format."
    )

    @model_validator(mode="after")
    def _suits_files(self) -> Self:
        if isinstance(self.format, ParquetFormat):
            if self.compression != "none":
                raise ValueError('Parquet compresses by itself: use format={"parquet": {"compression": "gzip"}}')
        elif self.format and not chosen(self.format).fits_lines:
            raise ValueError(f"the format {chosen(self.format).kind()} is for messages, and cannot be written as lines")
        if isinstance(self.format, CsvFormat) and self.delimiter != "\n":
            raise ValueError('delimiter ends a record; for what parts cells, use format={"csv": {"separator": ";"}}')
        return self

    def encoder(self, context: Context) -> Callable[[Batch], Batch]:
        if isinstance(self.format, ParquetFormat):
            return _as_columns
        if isinstance(self.format, CsvFormat):
            return RowEncoder(self.format).cells
        return LineEncoder(self.format, self.delimiter, context)


def _has_no_fields(dtype: Any) -> bool:
    if isinstance(dtype, pl.Struct):
        return not dtype.fields or any(_has_no_fields(field.dtype) for field in dtype.fields)
    return isinstance(dtype, pl.List | pl.Array) and _has_no_fields(dtype.inner)


def _as_columns(batch: Batch) -> Batch:
    frame = batch.values().frame()
    if _has_no_fields(pl.Struct(frame.schema)):
        raise TypeError("Parquet cannot hold an object with no fields")
    return batch.with_data(frame)


class FileSink(FileOptions):
    """Write new files into a folder, one at a time for each actor. No file that was there is changed.

    Delivery is at least once: a record is on disk before it is acknowledged, and a replay writes it again.
    """

    dir_path: FullPath = Field(
        default=REQUIRED,
        kw_only=False,
        validation_alias=AliasChoices("dirPath", "path"),
        description="The folder, on each machine where an actor writes. It is made if need be.",
    )
    prefix: str | None = Field(default=None, description="How the files' names begin; by default the pipeline's name.")
    roll_size: Size = Field(
        default="256MiB", description="Start a new file rather than pass this size; for Parquet, before compression."
    )
    roll_interval: Duration | None = Field(
        default=None, description='Finish a file this long after its first record. For Parquet the default is "5m".'
    )

    def open(self, context: Context) -> Writer:
        return FolderWriter(self, context)


class SingleFileSink(FileOptions):
    """Write every record to one file on the driver's machine.

    Delivery is at least once: a record is on disk before it is acknowledged, and a replay writes it again.
    """

    in_driver = True

    path: FullPath = Field(
        default=REQUIRED,
        kw_only=False,
        description='The file. A name that ends in ".gz" is compressed, and one in ".parquet" needs no format.',
    )
    overwrite: bool = Field(default=False, description="Begin each run with an empty file, instead of adding to it.")

    @model_validator(mode="after")
    def _follows_name(self) -> Self:
        suffixes = [suffix.lower() for suffix in Path(self.path).suffixes]
        if suffixes[-1:] == [".gz"]:
            self.compression = "gzip"
        if self.format is None and suffixes[-1:] == [".parquet"]:
            self.format = ParquetFormat.model_validate({})
        if self.format is None and ".csv" in suffixes[-2:]:
            raise ValueError('for a .csv file give format="csv", or format="lines" if the records are finished rows')
        return self

    def open(self, context: Context) -> Writer:
        return SingleFileWriter(self, context)
