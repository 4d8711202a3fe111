"""The page of Prometheus metrics."""

from collections.abc import Iterator

from afm.telemetry.metrics import METRICS
from infra.reference.markdown import code, table


def metrics_page() -> Iterator[str]:
    yield "# Metrics"
    yield (
        "This page lists every Prometheus metric that the platform exports, for writing queries, dashboards and "
        "alerts.\n[Monitoring](../operating/monitoring.md) says how to collect them. "
        "Each process also exports the standard `process_*` metrics."
    )
    rows = (
        [code(one.name), one.kind.replace("level", "gauge"), ", ".join(map(code, one.labels)), one.help]
        for one in METRICS.values()
    )
    yield table(["Metric", "Type", "Labels", "Description"], rows)
