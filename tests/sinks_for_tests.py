"""Sinks that misbehave on request."""

import time
from pathlib import Path
from typing import Any

from voltray.core.batch import Rejection
from voltray.core.destinations import Sink, Writer
from voltray.core.errors import Outage


class CallbackSink(Sink):
    """Calls `write` with each batch's rows. It runs in the driver, so the function may share state with the test."""

    in_driver = True

    write: Any

    def __getstate__(self):
        return super().__getstate__() | {"__dict__": {"write": None}}

    def open(self, context):
        return CallbackWriter(self.write)


class CallbackWriter(Writer):
    def __init__(self, write):
        self._write = write

    def write(self, batch):
        return self._write(batch.rows())


def refusing(bad, kept):
    """A sink that refuses for good the records for which `bad` is true."""

    def write(rows):
        kept.extend(row for row in rows if not bad(row))
        return [Rejection(number, "refused") for number, row in enumerate(rows) if bad(row)]

    return CallbackSink(write=write)


class GatedSink(Sink):
    """Appends records to the file `lines`, in an actor. It is down for a record that the file `blocked` names."""

    folder: Path
    seconds_per_record: float = 0

    def open(self, context):
        return CallbackWriter(self._append)

    def _append(self, rows):
        for row in rows:
            text = str(row)[:40]
            if (self.folder / "blocked").exists() and text in (self.folder / "blocked").read_text().split():
                raise Outage("the gate is shut")
            time.sleep(self.seconds_per_record)
            with (self.folder / "lines").open("a") as file:
                file.write(f"{text}\n")

    def block(self, *records):
        (self.folder / "blocked").write_text(" ".join(records))

    def lines(self):
        return (self.folder / "lines").read_text().split() if (self.folder / "lines").exists() else []
