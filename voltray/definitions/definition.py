"""The top level of a YAML definition."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from voltray import sinks, sources
from voltray.builder.pipeline import Pipeline
from voltray.configuration import Configuration
from voltray.configuration.documents import Block, read_document
from voltray.configuration.resolving import listed_resources, options_from, settings_of
from voltray.core.context import log
from voltray.core.errors import ConfigError, suggestion
from voltray.definitions.flows import FLOW_KEYS, add_flow
from voltray.definitions.reading import Reading

TOP_KEYS = ("$schema", "version", "name", "resources", "source", *FLOW_KEYS, "sinks", "onError", "logging")
ERROR_KEYS = ("deadLetter", "skip", "handler")
LEVELS = {
    **dict.fromkeys(["ALL", "TRACE", "DEBUG"], logging.DEBUG),
    "INFO": logging.INFO,
    **dict.fromkeys(["WARN", "WARNING"], logging.WARNING),
    "ERROR": logging.ERROR,
    **dict.fromkeys(["FATAL", "OFF"], logging.CRITICAL),
}
_LINE = re.compile(r"(.*?):(\d+):")


def load_definition(file: str | Path, config: Configuration | str | Path | Mapping[str, Any] | None = None) -> Pipeline:
    """The pipeline that a YAML file defines. This runs the top level of its scripts, as importing a module would.

    Raises:
        ConfigError: with every problem, if the definition's own structure has any. Otherwise `plan` checks the options.
    """
    document = read_document(file)
    if "source" not in document and document.keys() & {"className", "streaming"}:
        raise ConfigError(f"{file} is a configuration file, not a pipeline: give it with -c")
    if not document:
        raise ConfigError(f'{file} defines no pipeline; it needs at least a "source" and a "sink"')
    reading = Reading(Pipeline(Path(file).stem, config))
    # As in Compose files, keys that begin with "x-" are a place for anchors.
    reading.allow_only(
        document.without(*(key for key in document if str(key).startswith("x-"))), TOP_KEYS, "a pipeline"
    )
    for key, read in _SECTIONS.items():
        if key in document:
            with reading.at(document.places[key]):
                read(reading, document)
    source = None
    with reading.at(document.places.get("source", document.place)):
        if "source" not in document:
            raise ValueError('a pipeline needs a "source"')
        source = reading.connector("source", document["source"], document.places["source"])
    add_flow(reading, reading.pipeline.consume_from_source(source or sources.collection([])), document)
    if reading.problems:
        try:
            reading.pipeline.plan()
        except ConfigError as error:
            # Those without a line follow from the parts that were left out.
            reading.problems += (each for each in error.args if _LINE.match(each) and (source or "source" not in each))
        raise ConfigError(*sorted(dict.fromkeys(reading.problems), key=_file_and_line))
    return reading.pipeline


def _file_and_line(problem: str) -> tuple[str, int]:
    found = _LINE.match(problem)
    return (found[1], int(found[2])) if found else ("", 0)


def _version(reading: Reading, document: Block) -> None:
    if document["version"] not in (1, "1", "1.0"):
        raise ValueError('"version" must be 1')


def _name(reading: Reading, document: Block) -> None:
    name = reading.expand(document["name"])
    if not isinstance(name, str | int):
        raise ValueError('"name" must be text')
    reading.pipeline.with_name(str(name))


def _resources(reading: Reading, document: Block) -> None:
    for name, model, settings in listed_resources(document, reading.problems):
        reading.pipeline.configure_resource(name, options_from(model, settings) if model else None)


def _named_sinks(reading: Reading, document: Block) -> None:
    named = settings_of(document, "sinks")
    for name, value in named.items():
        sink = sinks.blackhole()
        with reading.at(named.places[name]):
            sink = reading.connector("sink", value, named.places[name])
        reading.sinks[str(name)] = sink
        reading.pipeline.add_named_sink(str(name), sink)


def _on_error(reading: Reading, document: Block) -> None:
    if document["onError"] == "skip":
        reading.pipeline.on_error(skip=True)
        return
    policy = settings_of(document, "onError")
    reading.allow_only(policy, ERROR_KEYS, '"onError"')
    if not policy.keys() <= set(ERROR_KEYS):
        return
    skip = str(reading.expand(policy.get("skip", False))).lower() in ("true", "yes")
    if skip == bool(policy.keys() - {"skip"}):
        raise ValueError('"onError" takes either "skip: true", or a deadLetter and/or a handler')
    dead_letter, handler = None, None
    with reading.at(policy.places.get("deadLetter", policy.place), "deadLetter"):
        dead_letter = (
            reading.sink(policy["deadLetter"], policy.places["deadLetter"]) if "deadLetter" in policy else None
        )
    with reading.at(policy.places.get("handler", policy.place), "handler"):
        handler = reading.scripts.function(policy["handler"], policy.places["handler"]) if "handler" in policy else None
    reading.pipeline.on_error(dead_letter=dead_letter, handler=handler, skip=not (dead_letter or handler))


def _logging(reading: Reading, document: Block) -> None:
    settings = settings_of(document, "logging")
    reading.allow_only(settings, ("globalLevel", "loggers"), '"logging"')
    loggers = settings_of(settings, "loggers") if "loggers" in settings else Block()
    levels = [(log.name, settings, "globalLevel")] if "globalLevel" in settings else []
    debugging = log.level == logging.DEBUG
    for name, block, key in [*levels, *((str(name), loggers, name) for name in loggers)]:
        with reading.at(block.places[key]):
            level = str(reading.expand(block[key])).upper()
            if level not in LEVELS:
                raise ValueError(f'there is no level "{level}"{suggestion(level, LEVELS)}')
            if name.startswith(("org.", "com.", "io.")):
                log.warning('%s: "%s" has no effect: it is a Java logger; ours is "voltray"', block.places[key], name)
            elif not (debugging and name == log.name):  # --debug wins.
                logging.getLogger(name).setLevel(LEVELS[level])


_SECTIONS = {
    "version": _version,
    "name": _name,
    "resources": _resources,
    "sinks": _named_sinks,
    "onError": _on_error,
    "logging": _logging,
}
