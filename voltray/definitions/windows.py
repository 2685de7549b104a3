"""Windows: our `window` processor, and VoltSP's window emitters, which are rewritten to it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any

import polars as pl
from pydantic import TypeAdapter, ValidationError

from voltray import agg
from voltray.builder.graph import unused_name
from voltray.builder.streams import Stream
from voltray.configuration.documents import Block, Items, Place, each_item, located
from voltray.configuration.resolving import options_from, settings_of
from voltray.configuration.scripts import is_code
from voltray.configuration.sql import split_at_commas, sql_expression
from voltray.core.context import log
from voltray.core.errors import ConfigError, suggestion
from voltray.core.expressions import Selector
from voltray.core.windows.aggregates import Aggregate
from voltray.core.windows.shapes import CountWindow, SessionWindow, SlidingWindow, TumblingWindow, Window
from voltray.definitions.reading import Reading

SHAPES: dict[str, type[Window]] = {
    "tumbling": TumblingWindow,
    "sliding": SlidingWindow,
    "session": SessionWindow,
    "count": CountWindow,
}
WINDOW_KEYS = (*SHAPES, "keyBy", "aggregate", "store", "durable")

_AGGREGATES = {
    name: function
    for name, function in inspect.getmembers(agg, inspect.isfunction)
    if function.__module__ == agg.__name__ and name != "custom"
} | {"avg": agg.mean, "stddev": agg.std, "array_agg": agg.collect, "distinct": agg.distinct_count}
_CALL = re.compile(r"(\w+)\s*(?:\(\s*(distinct\s+)?(.*)\))?(?:\s+as\s+\"?(\w+)\"?)?", re.IGNORECASE | re.DOTALL)


def add_window(reading: Reading, stream: Stream[Any], block: Block) -> Stream[Any]:
    earlier = len(reading.problems)
    reading.allow_only(block, WINDOW_KEYS, "a window")
    shapes = [key for key in block if key in SHAPES]
    if len(shapes) != 1:
        raise ValueError(f"a window has one of {', '.join(SHAPES)}")
    window = store = None
    with reading.at(block.place):
        window = reading.checked(_shape(reading, block, shapes[0]))
    if block.get("store") is not None:
        with reading.at(block.places["store"]):
            store = reading.checked(reading.connector("store", block["store"], block.places["store"]))
    keys = dict(_unique(_keys(reading, block)))
    aggregates = dict(_unique(_aggregates(reading, block)))
    try:
        durable = TypeAdapter(bool).validate_python(reading.expand(block.get("durable", True)))
    except ValidationError:
        raise ConfigError(f'{block.places["durable"]}: "durable" is true or false') from None
    if window is None or len(reading.problems) > earlier:
        raise ConfigError  # With no problem of its own: it only leaves the window out.
    if reserved := aggregates.keys() & {"store", "durable"}:
        raise ValueError(f'an aggregate cannot be named "{reserved.pop()}"')
    return stream.key_by(**keys).window(window).aggregate(store=store, durable=durable, **aggregates)


def _shape(reading: Reading, block: Block, shape: str) -> Window:
    model, value, place = SHAPES[shape], block[shape], block.places[shape]
    if not isinstance(value, Block):
        first = next(name for name, field in model.model_fields.items() if field.kw_only is False)
        return options_from(model, located({} if value is None else {first: value}, place))
    settings = value.without()
    if "time" in settings:
        with reading.at(settings.places["time"], "time"):
            settings["time"] = _selector(reading, settings["time"], settings.places["time"])
    if isinstance(late := settings.get("late"), Block):
        settings["late"] = "drop"
        with reading.at(settings.places["late"], "late"):
            settings["late"] = reading.pipeline.graph.side_sink(reading.sink(late, settings.places["late"]), "late")
    return options_from(model, settings)


def _selector(reading: Reading, value: Any, place: Place) -> Selector:
    selector = reading.scripts.selector(value, place)
    # A name, unlike an expression, can be part of the fingerprint that a restart checks.
    return selector.meta.output_name() if isinstance(selector, pl.Expr) and selector.meta.is_column() else selector


def _unique(pairs: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    names = [name for name, _ in pairs]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f'results would have two fields named "{name}"; name one, as in "... AS other"')
    return pairs


def _keys(reading: Reading, block: Block) -> list[tuple[str, Selector]]:
    keys = []
    for name, value, place in reading.listed(block.get("keyBy"), block.places.get("keyBy", block.place)):
        with reading.at(place, "keyBy"):
            key = _selector(reading, value, place)
            own_name = key.meta.output_name(raise_if_undetermined=False) if isinstance(key, pl.Expr) else key
            keys.append((name or (own_name if isinstance(own_name, str) else "key"), key))
    return keys


def _aggregates(reading: Reading, block: Block) -> list[tuple[str, Aggregate]]:
    if not block.get("aggregate"):
        raise ValueError('a window needs "aggregate", as in "count(*) AS n, sum(price) AS total"')
    aggregates = []
    for name, value, place in reading.listed(block["aggregate"], block.places["aggregate"]):
        with reading.at(place, "aggregate"):
            alias, aggregate = _aggregate(reading.expand(value["sql"] if is_code(value) and "sql" in value else value))
            aggregates.append((name or alias or aggregate.default_name(), aggregate))
    return aggregates


def _aggregate(text: Any) -> tuple[str | None, Aggregate]:
    one_call = 'an aggregate is one call, like "sum(price * quantity)"; compute with results in a later select'
    call = _CALL.fullmatch(text.strip()) if isinstance(text, str) else None
    if not call:
        raise ValueError(one_call)
    name, distinct, inside, alias = call[1].lower(), call[2], call[3] or "", call[4]
    if name not in _AGGREGATES:
        raise ValueError(f'there is no aggregate "{name}"{suggestion(name, _AGGREGATES)}')
    if distinct and name != "count":
        raise ValueError("only count takes DISTINCT")
    try:
        texts = [] if inside.strip() == "*" else split_at_commas(inside)
    except ValueError:
        raise ValueError(one_call) from None
    function: Callable[..., Aggregate] = agg.distinct_count if distinct else _AGGREGATES[name]
    signature = inspect.signature(function)
    try:
        given = signature.bind(*texts).arguments
        counts = {key: int(given[key]) for key in given if signature.parameters[key].annotation == "int"}
    except (TypeError, ValueError):
        raise ValueError(f"it is written {name}({', '.join(signature.parameters)})") from None
    return alias, function(**{key: counts[key] if key in counts else sql_expression(given[key]) for key in given})


VOLTSP_WINDOWS = {
    "tumbling-count-window": "count",
    "tumbling-time-window": "tumbling",
    "sliding-window": "sliding",
    "session-window": "session",
    "volt-tumbling-count-window": "count",
    "volt-tumbling-time-window": "tumbling",
}
_SHAPE_OPTIONS = {
    "maxEventsPerWindow": "size",
    "windowSpan": "size",
    "slideBy": "slide",
    "eventTimeSupplier": "time",
    "eventTimeExtractor": "time",
    "delayWindowClose": "grace",
}
_KEY_OPTIONS = ("keyExtractor", "partitionKeyExtractor")
_CLIENT_OPTIONS = ("voltClientResource", "voltClientResourceRef")
_IDLE_OPTIONS = {
    "batchSize": "partial aggregates are written a batch at a time",
    "flushInterval": "nothing waits for a batch to fill",
    "watermarkStrategy": "a partition's watermark is its latest time less delayWindowClose",
}
VOLTSP_WINDOW_KEYS = (
    *_SHAPE_OPTIONS, *_KEY_OPTIONS, *_CLIENT_OPTIONS, *_IDLE_OPTIONS, "timeConfig", "aggregateDefinition"
)  # fmt: skip


def add_voltsp_window(reading: Reading, stream: Stream[Any], kind: str, theirs: Block) -> Stream[Any]:
    """Our own options, such as `late` and `store`, may stand among VoltSP's."""
    ours, shape = Block(theirs.place), Block(theirs.place)
    ours.put(VOLTSP_WINDOWS[kind], shape, theirs.place)
    names = _SHAPE_OPTIONS | ({"idleTimeout": "gap"} if kind == "session-window" else {})
    timing = settings_of(theirs, "timeConfig") if "timeConfig" in theirs else Block()
    model = SHAPES[VOLTSP_WINDOWS[kind]]
    for block, renamed in ((theirs.without("timeConfig"), names), (timing, _SHAPE_OPTIONS)):
        for key, value in block.items():
            place = block.places[key]
            if key in _IDLE_OPTIONS:
                log.warning('%s: "%s" has no effect: %s', place, key, _IDLE_OPTIONS[key])
            elif key in _KEY_OPTIONS:
                ours.put("keyBy", located({"key": value}, place), place)
            elif key in _CLIENT_OPTIONS:
                name = unused_name(reading.pipeline.graph.name, reading.window_names)
                reading.window_names.add(name)
                ours.put("store", located({"voltdb": {"resource": value, "name": name}}, place), place)
            elif key == "aggregateDefinition":
                ours.put("aggregate", _listed_types(reading, settings_of(block, key)), place)
            elif key in WINDOW_KEYS:
                ours.put(key, value, place)
            elif key in renamed or model.by_field_name({key: None}).keys() <= model.model_fields.keys():
                shape.put(renamed.get(key, key), value, place)
            else:
                known = [*VOLTSP_WINDOW_KEYS, *model.model_fields]
                reading.problems.append(f'{place}: {kind} has no option "{key}"{suggestion(str(key), known)}')
    if kind.startswith("volt-") and "store" not in ours:
        raise ValueError('it needs "voltClientResource"')
    if "aggregate" not in ours:
        raise ValueError('it needs "aggregateDefinition"')
    return add_window(reading, stream, ours)


def _listed_types(reading: Reading, definition: Block) -> Items:
    reading.allow_only(definition, ("from", "builder"), "aggregateDefinition")
    if "from" in definition:
        log.warning('%s: "from" has no effect: fields are found by their names', definition.places["from"])
    calls = Items()
    for item, place in each_item(definition.get("builder"), definition.places.get("builder", definition.place)):
        if isinstance(item, Block):
            reading.allow_only(item, ("type", "field", "name"), "an aggregate")
            call = f"{item.get('type')}({item['field']})" if "field" in item else item.get("type")
            item = located({item["name"]: call}, place) if "name" in item else call
        calls.put(item, place)
    return calls
