"""The items of a `processors` list."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import polars as pl

from voltray.builder.streams import OwnActors, Stream
from voltray.configuration.documents import Block, Place, located
from voltray.configuration.resolving import load, options_from, settings_of
from voltray.configuration.scripts import INSTEAD_OF_JAVA, SCRIPT_KEYS, language_of
from voltray.configuration.sql import sql_expression
from voltray.core import registry
from voltray.core.context import Context, log
from voltray.core.errors import ConfigError, VoltrayError, suggestion, summary
from voltray.core.expressions import require_row_wise
from voltray.core.processors.frames import ExpressionProcessor, LookupProcessor
from voltray.core.processors.functions import FunctionProcessor
from voltray.core.sources import Assignment, Source
from voltray.core.stages import Processor
from voltray.definitions import windows
from voltray.definitions.reading import Reading, mark, one_kind

VERBS = (
    "filter", "select", "withColumns", "withId", "python", "javascript", "flatMap", "processBatches", "lookup", "window"
)  # fmt: skip
STEP_KEYS = ("name", *OwnActors.__annotations__)
"""What may stand beside a processor's kind."""

_TABLE_FORMATS = ("csv", "jsonl", "parquet")
_ROWS_AT_ONCE = 100_000


def add_step(reading: Reading, stream: Stream[Any], item: Any, place: Place) -> Stream[Any]:
    """The stream after a processor. A faulty one is noted and left out, so that what follows is still checked."""
    with reading.at(place):
        beside = {key: reading.expand(item[key]) for key in STEP_KEYS if isinstance(item, Block) and key in item}
        kind, block = one_kind("processor", item.without(*STEP_KEYS) if beside else item, place)
        with reading.at(block.places[kind], kind):
            after = _step(reading, stream, kind, block, beside)
            mark(stream, block.places[kind])
            return after
    return stream


def _step(reading: Reading, stream: Stream[Any], kind: str, block: Block, beside: dict[str, Any]) -> Stream[Any]:
    value, place = block[kind], block.places[kind]
    if "name" in beside:
        beside["name"] = str(beside["name"])
    if beside and kind in ("window", "select", "withColumns", "withId", *windows.VOLTSP_WINDOWS):
        raise ValueError(f'it takes no "{next(iter(beside))}"')
    match kind:
        case "window":
            return windows.add_window(reading, stream, settings_of(block, kind))
        case "select" | "withColumns":
            columns = _columns(reading, value, place)
            return stream.select(*columns) if kind == "select" else stream.with_columns(*columns)
        case "withId":
            return stream.with_id(reading.expand(value) or "id")
        case "processBatches":
            return stream.process_batches(reading.scripts.python(_python_only(value, place), place), **beside)
        case "filter":
            processor = condition(reading, value, place, "filter")
        case "flatMap":
            processor = _script(reading, *language_of(value, place, "javascript"), "flat_map")
        case "python" | "javascript" | "java":
            processor = _script(reading, kind, value, place, "map")
        case "lookup":
            processor = _lookup(reading, settings_of(block, kind))
        case _ if kind in windows.VOLTSP_WINDOWS:
            return windows.add_voltsp_window(reading, stream, kind, settings_of(block, kind))
        case _:
            processor = options_from(_installed(kind, place), settings_of(block, kind))
    return stream.process_with(processor, **beside)


def _installed(kind: str, place: Place) -> Any:
    try:
        return load("processor", kind, place)
    except ConfigError as error:
        if "there is no" not in str(error):
            raise
        hint = suggestion(str(kind), [*VERBS, *registry.installed("processor")])
        raise ConfigError(f'{place}: there is no processor "{kind}"{hint}') from None


def _python_only(value: Any, place: Place) -> Any:
    language, code, _ = language_of(value, place, "python")
    if language != "python":
        raise ValueError("only a Python function can take a frame")
    return code


def condition(reading: Reading, value: Any, place: Place, use: Literal["filter", "split"]) -> Any:
    """The processor that tests each record."""
    language, code, place = language_of(value, place, "sql")
    if language == "sql":
        return ExpressionProcessor([require_row_wise(sql_expression(reading.expand(code)))], use=use)
    return _script(reading, language, code, place, use)


def _script(reading: Reading, language: str, code: Any, place: Place, use: str) -> Processor:
    if language in ("java", "sql"):
        raise ValueError(INSTEAD_OF_JAVA if language == "java" else "this takes a function, and not SQL")
    options = Block(place)
    if isinstance(code, Block):
        idle = ("timeoutMs", "timeout") if language == "python" else ("timeoutMs",)
        for key in code.keys() & idle:
            reason = "a Python function is never interrupted" if language == "python" else "use timeout"
            log.warning('%s: "%s" has no effect: %s', code.places[key], key, reason)
        own = ("concurrency",) if language == "python" else ("timeout",)
        known = (*SCRIPT_KEYS, *idle, *own)
        reading.allow_only(code, known, f'processor "{language}"')
        options, code = code.without(*code.keys() - own), code.without(*code.keys() - SCRIPT_KEYS)
    options.put("use", use, place)
    if language == "python":
        function = reading.scripts.python(code, place)
        _require_one_parameter(function)
        options.put("function", function, place)
        return options_from(FunctionProcessor, options)
    options.put("script", reading.scripts.javascript(code, place), place)
    return options_from(load("processor", "javascript", place), options)  # type: ignore[no-any-return]


def _require_one_parameter(function: Callable[..., Any]) -> None:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise ValueError(f"the function must take one record, and it takes {inspect.signature(function)}") from None
    except ValueError:  # Some built-ins have no signature.
        return


def _columns(reading: Reading, value: Any, place: Place) -> list[pl.Expr]:
    columns: dict[str, pl.Expr] = {}
    listed = list(reading.listed(value, place))
    if not listed:
        raise ValueError('give columns, as in "auction, price * 2 AS double"')
    for name, text, here in listed:
        with reading.at(here):
            language, code, _ = language_of(text, here, "sql")
            if language != "sql":
                raise ValueError("a column is an SQL expression; for a function, use a python or javascript processor")
            column = require_row_wise(sql_expression(reading.expand(code)))
            column = column if name is None else column.alias(name)
            name = column.meta.output_name(raise_if_undetermined=False) or "*"
            if name in columns:
                raise ValueError(f'two columns would be named "{name}"; name one, as in "... AS other"')
            columns[name] = column
    return list(columns.values()) or [pl.all()]


def _lookup(reading: Reading, settings: Block) -> Processor:
    table, place = settings.get("table"), settings.places.get("table", settings.place)
    if isinstance(table, str):
        path = Path(place.file).parent / reading.expand(table)
        if path.suffix[1:].lower() not in _TABLE_FORMATS:
            raise ValueError(f"a table is a list of rows, or a file that ends in .{', .'.join(_TABLE_FORMATS)}")
        table = located({"file": {"path": str(path), "format": path.suffix[1:]}}, place)
    if isinstance(table, Block) and list(table) == ["file"]:
        source = reading.checked(reading.connector("source", table, place))
        try:
            settings["table"] = _read_all(source)
        except VoltrayError as error:
            raise ValueError(str(error)) from None
    return options_from(LookupProcessor, settings)


def _read_all(source: Source) -> pl.DataFrame:
    """Through the file source, so that a table is read just as any other file is."""
    context = Context(stage="lookup")
    coordinator = source.coordinate(context, 1, exclusive=False)
    files = coordinator.partitions() or []
    starts = {file: bookmark.position for file, bookmark in coordinator.load(files).items()}
    decoder = source.decoder(context)
    frames: list[pl.DataFrame] = []
    with (
        closing(coordinator),
        closing(source.open(Assignment(starts, coordinator.for_reader(files)), context)) as reader,
    ):
        while len(reader.ended()) < len(files):
            for result in map(decoder.decode, filter(len, reader.read(_ROWS_AT_ONCE, 0))):
                for batch, (first, *_) in result.rejected:
                    raise ValueError(f"row {batch.ids()[first.row]} of the table is bad: {summary(first.error)}")
                frames += (batch.frame() for batch in result.batches)
    if not frames:
        raise ValueError("the table has no rows")
    return pl.concat(frames, how="diagonal_relaxed")
