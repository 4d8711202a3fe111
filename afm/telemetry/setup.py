"""Turns on the metrics, traces and JSON logs that a process's settings ask for."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version

from afm.core.extras import require_extra
from afm.telemetry.logs import log_as_json
from afm.telemetry.metrics import PROCESS
from afm.telemetry.settings import TelemetrySettings

logger = logging.getLogger(__name__)


@contextmanager
def telemetry(settings: TelemetrySettings, component: str) -> Iterator[None]:
    """Leaving sends the spans that still wait."""
    is_traced = settings.traces_url or settings.log_format == "json"
    if not (is_traced or settings.metrics_port):
        yield
        return
    require_extra("services")
    from afm.telemetry.otlp import tracing
    from afm.telemetry.prometheus import serving_metrics

    if settings.log_format == "json":
        log_as_json(component)
    release = version("afm-platform")
    with ExitStack() as stack:
        if settings.metrics_port:
            try:
                stack.enter_context(serving_metrics(settings.metrics_host, settings.metrics_port))
                PROCESS.record(1, component, release)
            except OSError as error:  # As for a second command in a pod, whose work matters more than its metrics.
                logger.warning("No metrics are served: AFM_METRICS_PORT %d: %s", settings.metrics_port, error.strerror)
        if is_traced:
            stack.enter_context(tracing(settings, component, release))
        yield


def without_metrics_port(settings: TelemetrySettings) -> TelemetrySettings:
    """For a process that shares its variables with the one that serves the metrics."""
    return settings.model_copy(update={"metrics_port": None})
