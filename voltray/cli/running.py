"""The `run` and `check` commands."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Annotated

import typer

from voltray.cli.loading import load_pipeline
from voltray.core.context import log
from voltray.core.guarantees import drawing
from voltray.job import log_to_stderr

Target = Annotated[
    str | None,
    typer.Argument(help="A Python file, module:name or module.Class. By default the configuration's className."),
]
ConfigFile = Annotated[Path | None, typer.Option("--config", "-c", help="A YAML configuration file.")]


def run(
    target: Target = None,
    config: ConfigFile = None,
    parallelism: Annotated[
        int | None, typer.Option("--parallelism", "-p", min=1, help="The most source actors. By default 4 per CPU.")
    ] = None,
    address: Annotated[str | None, typer.Option(help="A Ray cluster to join. By default Ray is embedded.")] = None,
    stop_timeout: Annotated[str, typer.Option(help="How long a stop request may take to drain.")] = "30s",
    debug: Annotated[bool, typer.Option("--debug", help="Log in detail.")] = False,
) -> None:
    """Run a pipeline until its input ends, or until Ctrl-C or SIGTERM has drained it."""
    log_to_stderr(logging.DEBUG if debug else logging.INFO)
    report = load_pipeline(target, config).execute(parallelism=parallelism, address=address, stop_timeout=stop_timeout)
    log.info("read %d records and wrote %d in %.1f s", report.records_read, report.records_written, report.seconds)


def check(target: Target = None, config: ConfigFile = None) -> None:
    """Validate a pipeline, and draw its plan with each sink's guarantee. Connects to nothing."""
    print(drawing(load_pipeline(target, config).plan()))
