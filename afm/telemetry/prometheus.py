"""Keeps the readings, and serves them to Prometheus from a thread, which answers while the event loop is busy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import prometheus_client as prometheus

from afm.core.slow_clients import time_out_connections
from afm.telemetry import metrics
from afm.telemetry.metrics import METRICS, OPEN_LABELS, Metric, Reading

MAX_LABEL_SETS = 1000
"""Of one metric. In any further set, the labels that users choose read OTHER, so totals stay right."""
OTHER = "(other)"
_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)
_KINDS: dict[str, tuple[Any, str]] = {
    "counter": (prometheus.Counter, "inc"),
    "gauge": (prometheus.Gauge, "set"),
    "level": (prometheus.Gauge, "inc"),
    "histogram": (prometheus.Histogram, "observe"),
}


class _Family:
    def __init__(self, metric: Metric, registry: prometheus.CollectorRegistry) -> None:
        make, self._verb = _KINDS[metric.kind]
        options = {"buckets": _SECONDS} if metric.kind == "histogram" else {}
        self._names = metric.labels
        self._collector = make(metric.name, metric.help, metric.labels, registry=registry, **options)
        self._series: dict[tuple[str, ...], Callable[[float], None]] = {}

    def series(self, labels: tuple[str, ...]) -> Callable[[float], None]:
        if labels not in self._series:
            if len(self._series) >= MAX_LABEL_SETS:
                pairs = zip(self._names, labels, strict=True)
                labels = tuple(OTHER if name in OPEN_LABELS else value for name, value in pairs)
            self._series[labels] = getattr(self._collector.labels(*labels) if labels else self._collector, self._verb)
        return self._series[labels]


@contextmanager
def serving_metrics(host: str, port: int) -> Iterator[None]:
    """A metric shows from its first reading on, so that no process reports a 0 for another's work."""
    prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
    registry, families = prometheus.CollectorRegistry(), dict[str, _Family]()
    prometheus.ProcessCollector(registry=registry)

    def keep(reading: Reading) -> None:
        name, value, labels = reading
        if name not in families:
            families[name] = _Family(METRICS[name], registry)
        families[name].series(labels)(value)

    server, _ = prometheus.start_http_server(port, host, registry)
    time_out_connections(server)
    metrics.sink = keep
    try:
        yield
    finally:
        metrics.sink = None
        server.shutdown()
        server.server_close()
