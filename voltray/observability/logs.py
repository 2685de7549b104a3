"""Log lines on standard error, as text or JSON."""

from __future__ import annotations

import json
import logging
import sys
from datetime import UTC, datetime

from voltray.core.context import log


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": super().format(record)}
        return json.dumps(line | getattr(record, "fields", {}))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since the live table replaces it to keep lines above itself.
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


def log_to_stderr(level: int, as_json: bool = False) -> None:
    handler = _Handler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonFormatter() if as_json else text)
    for logger in (log, logging.getLogger("opentelemetry")):
        logger.handlers = [handler]
    log.setLevel(level)


def logs_json() -> bool:
    return any(isinstance(handler.formatter, _JsonFormatter) for handler in log.handlers)


def report_failure(error: Exception) -> None:
    """The last words of a command."""
    if logs_json():
        log.error("%s", error)
    else:
        print(error, file=sys.stderr)
