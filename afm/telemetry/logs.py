"""Logs as one JSON object to a line, with the ids of the trace that wrote it."""

import json
import logging
import sys
from datetime import UTC, datetime

from afm.telemetry.spans import current_span

_OWN_PACKAGES = ("afm", "afm_cli", "afm_operator", "afm_services", "afm_trainers")


class _JsonFormatter(logging.Formatter):
    def __init__(self, component: str) -> None:
        super().__init__()
        self._component = component

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "component": self._component,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "afm_fields", {}),
        }
        if span := current_span():
            line |= {"trace_id": span.trace_id, "span_id": span.span_id}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def is_logging_json() -> bool:
    return any(isinstance(handler.formatter, _JsonFormatter) for handler in logging.root.handlers)


def log_as_json(component: str) -> None:
    """For the rest of the process's life, so that its last words are JSON too."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(component))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for package in _OWN_PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
    logging.captureWarnings(capture=True)
    sys.excepthook = lambda *error: logging.getLogger("afm").critical("%r", error[1], exc_info=error)
