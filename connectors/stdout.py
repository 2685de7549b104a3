"""A sink that prints."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from pydantic import Field

from voltray.core.batch import Batch
from voltray.core.context import Context
from voltray.core.destinations import Sink, Writer
from voltray.core.errors import VoltrayError
from voltray.core.formats.contract import FormatChoice
from voltray.core.formats.plain import as_list, encoder_for


class StdoutSink(Sink):
    """Write each record as a line of the driver's standard output. A restart of an actor may repeat some."""

    in_driver = True

    format: FormatChoice | None = Field(default=None, description="By default text and bytes as they are, else JSON.")

    def encoder(self, context: Context) -> Callable[[Batch], Batch]:
        encode = encoder_for(self.format, context)
        return lambda batch: batch.with_data(as_list(encode(batch.values())))

    def open(self, context: Context) -> Writer:
        return _StdoutWriter()


class _StdoutWriter(Writer):
    def write(self, batch: Batch) -> None:
        lines = b"".join([line if line.endswith(b"\n") else line + b"\n" for line in batch.rows()])
        try:
            if hasattr(sys.stdout, "buffer"):
                sys.stdout.flush()
                sys.stdout.buffer.write(lines)
            else:  # A notebook's output takes only text.
                sys.stdout.write(lines.decode(errors="backslashreplace"))
            sys.stdout.flush()
        except BrokenPipeError:
            # Otherwise Python fails on the same pipe again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise VoltrayError("standard output has been closed, so the pipeline stops") from None
