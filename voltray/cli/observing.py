"""The flags that say how a run is watched."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated

import typer


class LogFormat(StrEnum):
    text = "text"
    json = "json"


MetricsPort = Annotated[
    int | None, typer.Option(min=0, max=65535, help="Serve the live view, /metrics, /healthz and /readyz on this port.")
]
MetricsHost = Annotated[str | None, typer.Option(help="The address to serve them on. By default loopback.")]
StallTimeout = Annotated[str, typer.Option(help="How long the pipeline may stand still before it is unhealthy.")]
Progress = Annotated[bool, typer.Option(help="Show a live table (log lines, if not on a terminal) and a summary.")]
Logs = Annotated[LogFormat, typer.Option(help="With json, each log line is one JSON object.")]
