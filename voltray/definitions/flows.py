"""A flow: processors, and then where the stream goes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pydantic.alias_generators import to_camel, to_snake

from voltray import sinks
from voltray.builder.streams import Stream
from voltray.configuration.documents import Block, Place, each_item
from voltray.configuration.resolving import load, options_from, settings_of
from voltray.core.errors import ConfigError, suggestion
from voltray.core.windows.definition import AT_WINDOW_END
from voltray.definitions.reading import Reading, mark, one_kind
from voltray.definitions.steps import add_step, condition
from voltray.definitions.windows import VOLTSP_WINDOWS, add_voltsp_window

ENDINGS = ("sink", "emitter", "branches", "routes")
FLOW_KEYS = ("processors", *ENDINGS)


def add_flow(reading: Reading, stream: Stream[Any], flow: Block) -> None:
    for item, place in each_item(flow.get("processors"), flow.places.get("processors", flow.place)):
        stream = add_step(reading, stream, item, place)
    earlier = len(reading.problems)
    endings = [key for key in flow if key in ENDINGS]
    if not endings:
        reading.problems.append(
            f'{flow.place}: the stream goes nowhere; end it with "sink", or {", ".join(ENDINGS[1:])}'
        )
    for key in endings:
        with reading.at(flow.places[key]):
            _end(reading, stream, key, flow[key], flow.places[key])
    if len(reading.problems) > earlier:
        _abandon(stream)


def _abandon(stream: Stream[Any]) -> None:
    """Keeps the plan from complaining again of a stream whose end was faulty."""
    stream.terminate_with_sink(sinks.blackhole())


def _end(reading: Reading, stream: Stream[Any], key: str, value: Any, place: Place) -> None:
    if key == "branches":
        for branch in _flows(reading, value, place, key):
            add_flow(reading, stream, branch)
    elif key == "routes":
        _add_routes(reading, stream, _flows(reading, value, place, key, "when"))
    elif key == "emitter" or (isinstance(value, Block) and value.keys() & {*VOLTSP_WINDOWS, "triggers"}):
        _add_emitter(reading, stream, value, place)
    else:
        stream.terminate_with_sink(reading.sink(value, place))


def _flows(reading: Reading, value: Any, place: Place, key: str, *further_keys: str) -> list[Block]:
    flows = [flow for flow, _ in each_item(value, place)]
    if not flows or not all(isinstance(flow, Block) for flow in flows):
        raise ValueError(f'"{key}" is a list; each item has {", ".join([*further_keys, "processors"])} and a sink')
    for flow in flows:
        reading.allow_only(flow, (*further_keys, *FLOW_KEYS), f'an item of "{key}"')
    return flows


def _add_routes(reading: Reading, rest: Stream[Any], routes: list[Block]) -> None:
    *conditional, last = routes
    if "when" in last:
        conditional.append(last)
        reading.problems.append(
            f'{last.place}: the last route takes what the others leave, so it has no "when"; '
            'to drop those records, add "- sink: blackhole"'
        )
    for route in conditional:
        matching = rest
        with reading.at(route.places.get("when", route.place), "when"):
            if "when" not in route:
                raise ValueError("every route but the last needs one")
            before = rest
            matching, rest = rest.split(condition(reading, route["when"], route.places["when"], "split"))
            mark(before, route.places["when"])
        add_flow(reading, matching, route)
    if "when" not in last:
        add_flow(reading, rest, last)


def _add_emitter(reading: Reading, stream: Stream[Any], value: Any, place: Place) -> None:
    kind, block = one_kind("emitter", value.without("triggers") if isinstance(value, Block) else value, place)
    settings = settings_of(block, kind)
    holders = [each for each in (value, settings) if isinstance(each, Block) and "triggers" in each]
    if len(holders) != 1:
        raise ValueError('an emitter needs one list of "triggers"; each has a trigger, processors and a sink')
    flows = _flows(reading, holders[0]["triggers"], holders[0].places["triggers"], "triggers", "trigger")
    streams = _triggered_streams(reading, stream, kind, settings.without("triggers"))
    for flow in flows:
        after = Stream[Any](reading.pipeline, [])
        with reading.at(flow.places.get("trigger", flow.place)):
            after = streams(flow.get("trigger"))
        add_flow(reading, after, flow)


def _triggered_streams(
    reading: Reading, stream: Stream[Any], kind: str, settings: Block
) -> Callable[[Any], Stream[Any]]:
    """A function from a trigger, as it was written, to its stream."""
    with reading.at(settings.place, kind):
        if kind in VOLTSP_WINDOWS:
            results = add_voltsp_window(reading, stream, kind, settings)
            mark(stream, settings.place)
            return lambda trigger: {AT_WINDOW_END: results}[_trigger(trigger, (AT_WINDOW_END,))]
        model = _emitter_model(kind, settings.place)
        emitting = stream.terminate_with_emitter(options_from(model, settings))
        return lambda trigger: emitting.emit(_trigger(trigger, model.triggers))
    return lambda trigger: stream


def _emitter_model(kind: str, place: Place) -> Any:
    try:
        return load("emitter", kind, place)
    except ConfigError:
        if "window" not in str(kind):
            raise
        raise ConfigError(f'{place}: there is no emitter "{kind}"{suggestion(kind, VOLTSP_WINDOWS)}') from None


def _trigger(written: Any, triggers: tuple[str, ...]) -> str:
    if written is None and len(triggers) == 1:
        return triggers[0]
    # VoltSP names a trigger alone, or after its Java class.
    short = str(written).rpartition("#")[2].rpartition(".")[2]
    name = AT_WINDOW_END if short == "atEndOfWindow" else to_snake(short)
    if name not in triggers:
        raise ValueError(f'there is no trigger "{short}"{suggestion(short, map(to_camel, triggers))}')
    return name
