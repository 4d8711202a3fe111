"""Counts, times and traces the gateway's requests."""

import time
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from afm.telemetry import metrics, spans
from afm.telemetry.metrics import REQUEST_SECONDS, REQUESTS

_UNKNOWN_ROUTE = "(unknown)"


class TelemetryMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (metrics.sink or spans.start):
            await self._watch(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _watch(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, status, started = _route_of(scope), HTTPStatus.INTERNAL_SERVER_ERROR.value, time.perf_counter()
        # Probes and pages are no work worth a trace.
        traceparent = Headers(scope=scope).get(spans.TRACEPARENT, "") if scope["method"] == "POST" else None
        attributes = {"http.request.method": "POST", "http.route": route, "url.scheme": scope["scheme"]}
        with spans.span(f"POST {route}", "SERVER", attributes, traceparent) as span:

            async def send_and_note(message: Message) -> None:
                nonlocal status
                if message["type"] == "http.response.start":
                    status = int(message["status"])
                    if span:
                        message["headers"] = [*message.get("headers", ()), (b"x-trace-id", span.trace_id.encode())]
                await send(message)

            try:
                await self._app(scope, receive, send_and_note)
            finally:
                REQUESTS.record(1, route, str(status))
                REQUEST_SECONDS.record(time.perf_counter() - started, route)
                if span:
                    span.note({"http.response.status_code": status})
                    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                        span.fail(str(status))


def _route_of(scope: Scope) -> str:
    """Its pattern, never the path, which a caller may make up. It is known even if the request is refused unrouted."""
    matching = (route for route in scope["app"].routes if route.matches(scope)[0] is not Match.NONE)
    return getattr(next(matching, None), "path", _UNKNOWN_ROUTE)
