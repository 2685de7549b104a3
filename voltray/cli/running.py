"""The `run` and `check` commands."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Annotated

import typer

from voltray.cli.flags import Licence, Properties, SecureFile
from voltray.cli.loading import load_pipeline
from voltray.cli.observing import LogFormat, Logs, MetricsHost, MetricsPort, Progress, StallTimeout
from voltray.core.guarantees import drawing
from voltray.observability.logs import log_to_stderr

Target = Annotated[
    str | None,
    typer.Argument(
        help="A Python or YAML file, module:name or module.Class. By default the configuration's className."
    ),
]
ConfigFile = Annotated[Path | None, typer.Option("--config", "-c", help="A YAML configuration file.")]


def run(
    target: Target = None,
    config: ConfigFile = None,
    secure: SecureFile = None,
    properties: Properties = None,
    licence: Licence = None,
    parallelism: Annotated[
        int | None, typer.Option("--parallelism", "-p", min=1, help="The most source actors. By default 4 per CPU.")
    ] = None,
    min_parallelism: Annotated[
        int | None, typer.Option(min=1, help="Follow the load, between this and --parallelism.")
    ] = None,
    source_cpus: Annotated[
        float | None, typer.Option(help="What each source actor holds on a cluster: 0.1, or 1 with --min-parallelism.")
    ] = None,
    placement_timeout: Annotated[str, typer.Option(help="How long an actor may wait for room on a cluster.")] = "10m",
    address: Annotated[
        str | None, typer.Option(help="A Ray cluster to join. By default this machine's; else Ray is embedded.")
    ] = None,
    stop_timeout: Annotated[str, typer.Option(help="How long a stop request may take to drain.")] = "30s",
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = None,
    stall_timeout: StallTimeout = "30s",
    progress: Progress = True,
    log_format: Logs = LogFormat.text,
    debug: Annotated[bool, typer.Option("--debug", help="Log in detail.")] = False,
) -> None:
    """Run a pipeline until its input ends, or until Ctrl-C or SIGTERM has drained it."""
    log_to_stderr(logging.DEBUG if debug else logging.INFO, as_json=log_format is LogFormat.json)
    pipeline = load_pipeline(target, config, secure, properties)
    parallelism = parallelism or pipeline.config.get("voltsp.parallelism", 0) or None
    pipeline.execute(
        parallelism=parallelism,
        min_parallelism=min_parallelism,
        source_cpus=source_cpus,
        placement_timeout=placement_timeout,
        address=address,
        stop_timeout=stop_timeout,
        metrics_port=metrics_port,
        metrics_host=metrics_host,
        stall_timeout=stall_timeout,
        progress=progress,
    )


def check(
    target: Target = None,
    config: ConfigFile = None,
    secure: SecureFile = None,
    properties: Properties = None,
    licence: Licence = None,
) -> None:
    """Validate a pipeline, and draw its plan with each sink's guarantee. Connects to nothing."""
    log_to_stderr(logging.INFO)
    print(drawing(load_pipeline(target, config, secure, properties).plan()))
