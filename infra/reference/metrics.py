from collections.abc import Iterator

from afm.telemetry.metrics import METRICS
from infra.reference.markdown import code, table


def metrics_page() -> Iterator[str]:
    yield "# Metrics"
    yield (
        "[Monitoring](../operating/monitoring.md) says how to collect them. "
        "Each process also has the usual `process_*` ones."
    )
    rows = (
        [code(one.name), one.kind.replace("level", "gauge"), ", ".join(map(code, one.labels)), one.help]
        for one in METRICS.values()
    )
    yield table(["Metric", "Type", "Labels", ""], rows)
