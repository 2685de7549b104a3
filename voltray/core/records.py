"""The record types that users' functions receive and return."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import msgspec

Headers = Sequence[tuple[str, Any]]


class Record(msgspec.Struct):
    """A value with its envelope. One that a stage returns is written as it stands; a `None` value is a tombstone."""

    value: Any = None
    key: Any = None
    headers: Headers | None = None
    timestamp: int | None = None
    """Milliseconds since 1970."""
    topic: str | None = None
    partition: int | None = None
    offset: int | None = None
    origin: str = ""

    @property
    def id(self) -> str:
        """The stable id of the source record: the same on every replay."""
        return f"{self.origin}:{self.offset}"

    def replace(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)

    # VoltSP's accessors, so that its scripts run as they are.
    def getValue(self) -> Any:
        return self.value

    def getKey(self) -> Any:
        return self.key

    def getHeaders(self) -> Headers | None:
        return self.headers

    def getTimestamp(self) -> int | None:
        return self.timestamp

    def getTopic(self) -> str | None:
        return self.topic

    def getPartition(self) -> int | None:
        return self.partition

    def getOffset(self) -> int | None:
        return self.offset


class ProcedureRequest(msgspec.Struct):
    """A call of a VoltDB procedure. The catalog gives the parameters' types."""

    procedure: str
    parameters: Sequence[Any] = ()


class SendTo(msgspec.Struct):
    """Returned by a processor or an error handler, sends `record` to the named sink instead of down the stream."""

    sink: str
    record: Any


class DeadLetter(msgspec.Struct):
    """A record that failed, with the key and value that the source read."""

    id: str
    stage: str
    error: str
    partition: str
    position: int
    key: Any
    value: Any
    headers: Headers | None = None
