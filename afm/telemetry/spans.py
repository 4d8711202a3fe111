"""Spans, and the trace that the running code belongs to. OpenTelemetry is imported only if it is turned on.

The process's global provider is left alone: under it, libraries would add spans that quote queries and errors.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

TRACEPARENT = "traceparent"

SpanKindName = Literal["INTERNAL", "SERVER", "CLIENT"]
Attributes = Mapping[str, str | float | tuple[str, ...] | None]


class Span:
    """One that is not sampled still has its ids, for logs and for the services that it calls."""

    def __init__(self, inner: Any, failed_status: Any, *, takes_content: bool) -> None:
        self.inner = inner
        self.takes_content = takes_content and inner.is_recording()
        self.is_open = True
        self._failed_status = failed_status

    @property
    def trace_id(self) -> str:
        return f"{self.inner.get_span_context().trace_id:032x}"

    @property
    def span_id(self) -> str:
        return f"{self.inner.get_span_context().span_id:016x}"

    def note(self, attributes: Attributes) -> None:
        if self.inner.is_recording():
            self.inner.set_attributes({name: value for name, value in attributes.items() if value is not None})

    def fail(self, error_type: str) -> None:
        """With no message, since one may quote a question."""
        self.inner.set_attribute("error.type", error_type)
        self.inner.set_status(self._failed_status)


start: Callable[[str, SpanKindName, Span | str], Span] | None = None
"""Given a name, a kind, and the parent or a caller's `traceparent`."""

_current: ContextVar[Span | None] = ContextVar("span", default=None)


def current_span() -> Span | None:
    """A task that a request started, and that has outlived it, is no longer part of its trace."""
    found = _current.get()
    return found if found and found.is_open else None


@contextmanager
def span(
    name: str, kind: SpanKindName, attributes: Attributes, traceparent: str | None = None
) -> Iterator[Span | None]:
    """Outside a trace there is none, unless `traceparent` is given. One that is blank or malformed starts a trace."""
    if start is None or (parent := current_span() or traceparent) is None:
        yield None
        return
    opened = start(name, kind, parent)
    opened.note(attributes)
    token = _current.set(opened)
    try:
        yield opened
    except Exception as error:
        if kind != "SERVER":  # A server's span goes by the status of its reply.
            opened.fail(type(error).__name__)
        raise
    finally:
        opened.is_open = False
        opened.inner.end()
        _current.reset(token)


def traceparent() -> str:
    """The W3C header of the running span, which may be that of a program that calls the SDK. Blank if there is none."""
    if own := current_span():
        context = own.inner.get_span_context()
    elif callers := getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None):
        context = callers().get_span_context()
    else:
        return ""
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}" if context.is_valid else ""
