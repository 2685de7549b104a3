"""The options and steps that the procedure sink and the procedure emitter share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import polars as pl
from pydantic import AliasChoices, Field

from voltray.connectors.voltdb.client import Client
from voltray.connectors.voltdb.delivery import Replies
from voltray.connectors.voltdb.resource import UsesVoltdb
from voltray.connectors.voltdb.shapes import transposed
from voltray.core.batch import Batch, Result
from voltray.core.columns import as_mapping, to_series
from voltray.core.context import Context
from voltray.core.errors import ConfigError
from voltray.core.expressions import Selection
from voltray.core.isolate import each
from voltray.core.records import ProcedureRequest, Record

Parameters = Sequence[str | pl.Expr] | Callable[[Any], Any] | str
_NEEDS_ORDER = 'a record\'s fields have no order to rely on; name them, as in parameters=["card", "amount"]'


class CallsProcedure(UsesVoltdb):
    procedure: str | None = Field(
        default=None,
        kw_only=False,
        validation_alias=AliasChoices("procedure", "procedureName"),
        description="The procedure, for records that are not each a ProcedureRequest.",
    )
    parameters: Parameters | None = Field(
        default=None,
        validation_alias=AliasChoices("parameters", "requestMapper", "paramsMapper"),
        description="Column names or expressions, in order; or a function from a record to parameters or a request.",
    )

    def client(self, context: Context) -> Client:
        return Client(self.database(), context, [self.procedure] if self.procedure else [])

    def check(self, context: Context) -> None:
        with self.client(context) as client:
            client.connect()
            if self.procedure and not self.procedure.startswith("@"):
                wanted = len(client.procedure(self.procedure).slots)
                if (given := selectors(self.parameters)) is not None and len(given) != wanted:
                    raise ConfigError(f"{self.procedure} takes {wanted} parameters, and {len(given)} are listed")


def selectors(parameters: Parameters | None) -> Sequence[str | pl.Expr] | None:
    if isinstance(parameters, str):
        return [name.strip() for name in parameters.split(",")]
    return None if parameters is None or callable(parameters) else parameters


class Requests:
    """Turns records into calls. Run it under `isolate`.

    The batch that comes out has the procedure as its note, and a frame of parameters. Where records differ too much for
    that, it has no note, and holds a `ProcedureRequest` for each.
    """

    def __init__(self, procedure: str | None, parameters: Parameters | None) -> None:
        self._procedure = procedure
        self._function = parameters if callable(parameters) else None
        listed = selectors(parameters)
        self._selection = None if listed is None else Selection({str(place): one for place, one in enumerate(listed)})

    def __call__(self, batch: Batch) -> Batch | Result:
        if self._selection or (batch.columnar and not self._function and self._procedure):
            if not self._procedure:
                raise ConfigError("with a list of parameters, name the procedure too")
            return batch.with_data(self._selection.frame(batch) if self._selection else batch.frame(), self._procedure)
        result = Result()
        if self._function:
            batch = _applied(self._function, batch, result)
        kinds = set(map(type, batch.rows()))
        if self._procedure and kinds <= {tuple, list}:
            result.add(_as_columns(batch, self._procedure, batch.rows()))
            return result
        if kinds != {ProcedureRequest} or not set(map(type, map(_parameters_of, batch.rows()))) <= {tuple, list}:
            batch = _applied(self._request, batch, result)
        names = set(map(attrgetter("procedure"), batch.rows()))
        if not all(isinstance(name, str) for name in names):
            raise TypeError("a request must name its procedure with a text")
        if len(names) == 1:
            batch = _as_columns(batch, names.pop(), list(map(_parameters_of, batch.rows())))
        result.add(batch)
        return result

    def _request(self, record: Any) -> ProcedureRequest:
        if type(record) is Record:
            record = record.value
        if isinstance(record, Mapping) and "parameters" in record and "procedureName" in record:
            record = ProcedureRequest(record["procedureName"], record["parameters"])
        if isinstance(record, ProcedureRequest):
            return ProcedureRequest(record.procedure, in_order(record.parameters))
        if not self._procedure:
            raise TypeError(
                f"no procedure is named, so a record must be a ProcedureRequest, not {type(record).__name__}"
            )
        return ProcedureRequest(self._procedure, in_order(record))


_parameters_of = attrgetter("parameters")


def in_order(value: Any) -> Sequence[Any]:
    if isinstance(value, tuple | list):
        return tuple(value)
    fields = as_mapping(value)
    if isinstance(value, Mapping) and len(fields) > 1:
        raise TypeError(_NEEDS_ORDER)
    return list(fields.values())


def _applied(function: Callable[[Any], Any], batch: Batch, result: Result) -> Batch:
    values, rejections = each(function, batch.rows())
    result.add(Result(rejected=[(batch, rejections)]))
    return batch.without([rejection.row for rejection in rejections]).with_data(values)


def _as_columns(batch: Batch, procedure: str, rows: list[Any]) -> Batch:
    if (frame := frame_of(rows)) is not None:
        return batch.with_data(frame, procedure)
    return batch.with_data([ProcedureRequest(procedure, row) for row in rows])


def frame_of(rows: list[Any]) -> pl.DataFrame | None:
    """Sequences as columns, if those can hold them unchanged. Columns cross to another actor far more cheaply."""
    widths = set(map(len, rows))
    if len(widths) != 1 or widths == {0}:
        return None
    return columns_of({str(place): values for place, values in enumerate(transposed(rows, widths.pop()))})


def columns_of(columns: Mapping[str, Any]) -> pl.DataFrame | None:
    series = []
    for name, values in columns.items():
        try:
            series.append(made := to_series(name, values))
        except Exception:
            return None
        # Among floats an integer becomes one, and so would read "1.0" as text.
        if made.dtype == pl.Float64 and int in set(map(type, values)):
            return None
        if made.null_count() and made.null_count() != sum(value is None for value in values):
            return None
    return pl.DataFrame(series)


def call(client: Client, calls: Batch, procedure: str | None, replayed: bool) -> Replies:
    """Make the calls that `Requests` prepared."""
    if procedure:
        return client.call_many(procedure, calls.frame(), replayed=replayed)
    return client.call_each(calls.rows(), replayed=replayed)
