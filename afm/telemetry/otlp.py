"""Makes spans with OpenTelemetry's SDK, and sends them from a thread. A collector that fails costs only its spans."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from afm.telemetry import spans
from afm.telemetry.metrics import LOST_SPANS
from afm.telemetry.settings import TelemetrySettings

MAX_WAITING_SPANS = 8192
_SEND_EVERY_MILLISECONDS = 1000
_EXPORT_TIMEOUT_SECONDS = 5


@contextmanager
def tracing(settings: TelemetrySettings, component: str, version: str) -> Iterator[None]:
    """With no collector, spans only give logs their ids."""
    resource = Resource.create({"service.name": f"afm-{component}", "service.version": version})
    share = settings.traces_share if settings.traces_url else 0
    provider = TracerProvider(ParentBasedTraceIdRatio(share), resource, shutdown_on_exit=False)
    if settings.traces_url:
        headers = {name: value.get_secret_value() for name, value in settings.traces_headers.items()}
        exporter = _LossCountingExporter(settings.traces_url, headers=headers, timeout=_EXPORT_TIMEOUT_SECONDS)
        provider.add_span_processor(BatchSpanProcessor(exporter, MAX_WAITING_SPANS, _SEND_EVERY_MILLISECONDS))
    tracer, w3c = provider.get_tracer("afm", version), TraceContextTextMapPropagator()

    def start(name: str, kind: spans.SpanKindName, parent: spans.Span | str) -> spans.Span:
        context = (
            w3c.extract({spans.TRACEPARENT: parent}) if isinstance(parent, str) else set_span_in_context(parent.inner)
        )
        inner = tracer.start_span(name, context, SpanKind[kind])
        return spans.Span(inner, StatusCode.ERROR, takes_content=settings.traces_content)

    spans.start = start
    try:
        yield
    finally:
        spans.start = None
        provider.shutdown()


class _LossCountingExporter(OTLPSpanExporter):
    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = super().export(spans)
        LOST_SPANS.record(0 if result is SpanExportResult.SUCCESS else len(spans))
        return result
