"""Stream processing in plain Python on Ray, with no checkpoints to look after."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from polars import col, lit, when

    from voltray import agg, emitters, metrics, processors, resources, sinks, sources, stores, windows
    from voltray.builder.pipeline import Pipeline
    from voltray.builder.streams import Stream
    from voltray.core.errors import BadRecord, ConfigError, Outage, VoltrayError
    from voltray.core.records import DeadLetter, ProcedureRequest, Record, SendTo
    from voltray.core.security import Auth, OAuth, Ssl
    from voltray.engine.status import ExecutionReport
    from voltray.job import Job

__all__ = [
    "Auth",
    "BadRecord",
    "ConfigError",
    "DeadLetter",
    "ExecutionReport",
    "Job",
    "OAuth",
    "Outage",
    "Pipeline",
    "ProcedureRequest",
    "Record",
    "SendTo",
    "Ssl",
    "Stream",
    "VoltrayError",
    "agg",
    "col",
    "emitters",
    "lit",
    "metrics",
    "processors",
    "resources",
    "sinks",
    "sources",
    "stores",
    "when",
    "windows",
]

# Names load on first use: an actor must set Polars' thread count before anything imports Polars.
_HOMES = {
    **dict.fromkeys(["col", "lit", "when"], "polars"),
    **dict.fromkeys(["BadRecord", "ConfigError", "Outage", "VoltrayError"], "voltray.core.errors"),
    **dict.fromkeys(["DeadLetter", "ProcedureRequest", "Record", "SendTo"], "voltray.core.records"),
    **dict.fromkeys(["Auth", "OAuth", "Ssl"], "voltray.core.security"),
    "ExecutionReport": "voltray.engine.status",
    "Job": "voltray.job",
    "Pipeline": "voltray.builder.pipeline",
    "Stream": "voltray.builder.streams",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'voltray' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name) if name in _HOMES else import_module(f"voltray.{name}")
