"""What the standard OTEL_* variables ask for. The exporters read the rest themselves."""

from __future__ import annotations

import os

from voltray.core.errors import ConfigError, suggestion
from voltray.core.tracing import Sampling

_PROTOCOLS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_RATIOS = {"always_on": 1.0, "always_off": 0.0, "traceidratio": None}


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _unknown(name: str, valid: list[str]) -> ConfigError:
    return ConfigError(f'{name} cannot be "{_variable(name)}"{suggestion(_variable(name), valid)}')


def exporter_name(signal: str) -> str | None:
    """The entry point of the exporter for "traces" or "metrics". None until one is asked for."""
    signal = signal.upper()
    named = _variable("OTEL_EXPORTER_OTLP_ENDPOINT") or _variable(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
    chosen = _variable(f"OTEL_{signal}_EXPORTER") or ("otlp" if named else "none")
    if _variable("OTEL_SDK_DISABLED") == "true" or chosen in ("none", "prometheus"):
        return None
    if chosen != "otlp":
        raise _unknown(f"OTEL_{signal}_EXPORTER", ["otlp", "none"])
    for name in (f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"):
        if protocol := _variable(name):
            if protocol not in _PROTOCOLS:
                raise _unknown(name, list(_PROTOCOLS))
            return _PROTOCOLS[protocol]
    return _PROTOCOLS["http/protobuf"]


def sampling() -> Sampling:
    if not (sampler := _variable("OTEL_TRACES_SAMPLER")):
        return Sampling()
    root = sampler.removeprefix("parentbased_")
    if root not in _RATIOS:
        raise _unknown("OTEL_TRACES_SAMPLER", [prefix + name for name in _RATIOS for prefix in ("", "parentbased_")])
    ratio = _RATIOS[root]
    return Sampling(_ratio() if ratio is None else ratio, follows_parents=sampler != "always_off")


def _ratio() -> float:
    text = _variable("OTEL_TRACES_SAMPLER_ARG") or "1"
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise ConfigError(f'OTEL_TRACES_SAMPLER_ARG must be a number from 0 to 1, not "{text}"')
