"""The metrics and spans of gRPC calls, and the trace header that a client sends."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from afm.runtime.grpc.contracts import Method
from afm.telemetry import metrics, spans
from afm.telemetry.metrics import CALL_SECONDS, CALLS, OPEN_CALLS

_UNRECORDED = nullcontext()
_SERVER_ERRORS = {"UNKNOWN", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS"}
_NEARLY_DUE_SECONDS = 0.05  # The caller's clock for a deadline runs a little ahead of the server's.


def served_call(method: Method, context: Any) -> AbstractContextManager[object]:
    return _recorded(method, context) if metrics.sink or spans.start else _UNRECORDED


def trace_metadata() -> tuple[tuple[str, str], ...]:
    return ((spans.TRACEPARENT, header),) if (header := spans.traceparent()) else ()


@contextmanager
def _recorded(method: Method, context: Any) -> Iterator[None]:
    name = method.descriptor.name
    service = method.descriptor.containing_service.name.removesuffix("Service").lower()
    # Only a question starts a trace, or every poll of the store would be one.
    traceparent = dict(context.invocation_metadata()).get(spans.TRACEPARENT, "" if name.startswith("Ask") else None)
    attributes = {"rpc.system.name": "grpc", "rpc.method": method.path[1:]}
    code, started = "OK", time.perf_counter()
    OPEN_CALLS.record(1, service)
    with spans.span(method.path[1:], "SERVER", attributes, traceparent) as span:
        try:
            yield
        except BaseException as error:
            code = _code_of(error, context)
            raise
        finally:
            OPEN_CALLS.record(-1, service)
            CALLS.record(1, service, name, code)
            CALL_SECONDS.record(time.perf_counter() - started, service, name)
            if span:
                span.note({"rpc.status_code": code})
                if code in _SERVER_ERRORS:
                    span.fail(code)


def _code_of(error: BaseException, context: Any) -> str:
    if given := getattr(context.code(), "name", ""):
        return given
    if not isinstance(error, asyncio.CancelledError):
        return "UNKNOWN"
    left = context.time_remaining()
    return "DEADLINE_EXCEEDED" if left is not None and left < _NEARLY_DUE_SECONDS else "CANCELLED"
