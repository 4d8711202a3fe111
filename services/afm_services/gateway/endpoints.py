"""What every POST route shares: a bounded JSON body in, and JSON or a named error out."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar, get_type_hints

import pydantic_core
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from pydantic import ConfigDict
from starlette.requests import ClientDisconnect

from afm.core.concurrency import in_thread
from afm.core.errors import AfmError, Conflict, Exhausted, Forbidden, InvalidInput, NotFound, Outage, Unauthenticated
from afm.core.records import Record, validated
from afm.ports.agent import Agent
from afm.ports.rollouts import FailureKind
from afm.ports.services import Services
from afm.runtime.grpc.contracts import decode_off_loop
from afm.runtime.settings import Settings
from afm_services.gateway.rollouts import ROLLOUT, RolloutAgent

MAX_BODY_BYTES = 8 * 2**20
MAX_BODY_VALUES = 100_000
MAX_OBJECT_KEYS = 10_000
DEADLINE_SECONDS = 500
CLIENT_LEFT = 499
"""nginx's status for a request that its client gave up. Only the metrics see it."""

PROJECT = ContextVar("project", default="")
"""The one that the running request names in a header, or else its key's."""

_BODY_BYTES = ContextVar("body_bytes", default=0)
_QUICK_BODY_BYTES = 16 * 1024

_STATUSES = {
    InvalidInput: HTTPStatus.UNPROCESSABLE_ENTITY,
    Unauthenticated: HTTPStatus.UNAUTHORIZED,
    Forbidden: HTTPStatus.FORBIDDEN,
    NotFound: HTTPStatus.NOT_FOUND,
    Conflict: HTTPStatus.CONFLICT,
    Exhausted: HTTPStatus.TOO_MANY_REQUESTS,
    Outage: HTTPStatus.SERVICE_UNAVAILABLE,
}
_HEADERS = {HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"}, HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"}}

Handler = Callable[[Any, "RouteContext"], Awaitable[object]]
ResultT = TypeVar("ResultT")


class ContextLengthExceeded(InvalidInput):
    """OpenAI's clients know it by its code, and then shorten the conversation."""


class ThreadUnsupported(InvalidInput):
    """Anthropic's tool runner knows it by its code, and then sends whole conversations. So it is no failed call."""


class ModelNotFound(NotFound):
    """The project serves no model of this name."""


_CODES: dict[type[Exception], str] = {
    ContextLengthExceeded: "context_length_exceeded",
    ModelNotFound: "model_not_found",
}
_ANTHROPIC_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.GATEWAY_TIMEOUT: "timeout_error",
}


class RequestBody(Record):
    """The authors' clients send fields that their servers do not use."""

    model_config = ConfigDict(extra="ignore")


@dataclass(frozen=True)
class RouteContext:
    services: Services
    """They are called with the running request's key."""
    settings: Settings

    @property
    def agent(self) -> Agent | RolloutAgent:
        """What answers a route to a model: the rollout whose key the running request bears, or the served models."""
        return ROLLOUT.get() or self.services.agent

    @property
    def project(self) -> str:
        return PROJECT.get() or self.settings.gateway_project

    @property
    def scope(self) -> dict[str, Any]:
        return {"project": self.project, "run": self.settings.gateway_run}

    def endpoint(self, route: Handler, seconds: float = DEADLINE_SECONDS) -> Callable[[Request], Awaitable[Response]]:
        """`route` takes a `body`, whose annotation says how to check it."""
        body_type = get_type_hints(route)["body"]

        async def serve(data: bytes) -> Response:
            _BODY_BYTES.set(len(data))
            reply = await route(await decode_off_loop(partial(_parsed, body_type), data), self)
            if isinstance(reply, Response):
                return reply
            return Response(pydantic_core.to_json(reply, inf_nan_mode="null"), media_type="application/json")

        async def answer(request: Request) -> Response:
            try:
                async with asyncio.timeout(seconds):
                    return await _while_connected(request, serve(await _body_of(request)))
            except ClientDisconnect:
                return Response(status_code=CLIENT_LEFT)
            except TimeoutError:
                raise _HttpError("The request ran past its time limit", HTTPStatus.GATEWAY_TIMEOUT) from None

        return answer


async def from_body(read: Callable[..., ResultT], *arguments: object) -> ResultT:
    """For work that grows with the running request's body. With a small one, a thread would cost more than the work."""
    return read(*arguments) if _BODY_BYTES.get() <= _QUICK_BODY_BYTES else await in_thread(read, *arguments)


class _HttpError(AfmError):
    def __init__(self, detail: str, status: HTTPStatus) -> None:
        super().__init__(detail)
        self.status = status


async def _body_of(request: Request) -> bytes:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise _HttpError(f"The body is over {MAX_BODY_BYTES // 2**20} MiB", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    return bytes(data)


def _parsed(body_type: type[Record], data: bytes) -> Record:
    if _has_too_many_values(data):
        raise _HttpError(f"The body has over {MAX_BODY_VALUES:,} JSON values", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    try:
        values = pydantic_core.from_json(data)
    except ValueError as error:
        raise _HttpError(f"The body is not valid JSON: {error}", HTTPStatus.BAD_REQUEST) from None
    _require_small_objects(values)
    return validated(body_type, values)


def _require_small_objects(body: object) -> None:
    """Validation stops at a list's first bad item, but makes an error for every unknown key."""
    waiting = [body]
    while waiting:
        if isinstance(value := waiting.pop(), list):
            waiting += value
        elif isinstance(value, dict):
            if len(value) > MAX_OBJECT_KEYS:
                raise _HttpError(f"An object has over {MAX_OBJECT_KEYS:,} keys", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
            waiting += value.values()


def _has_too_many_values(data: bytes) -> bool:
    """Found without parsing. Each value but the outermost follows a comma or an opening bracket outside any string."""
    most_quotes = 4 * MAX_BODY_VALUES  # Those of a value and of its key.
    pieces = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', most_quotes + 1)
    syntax = b"0".join(pieces[::2]).translate(None, b" \t\r\n")
    values = sum(map(syntax.count, (b",", b"[", b"{"))) - syntax.count(b"[]") - syntax.count(b"{}")
    return values > MAX_BODY_VALUES or len(pieces) > most_quotes + 1


async def _while_connected(request: Request, work: Awaitable[Response]) -> Response:
    """Once its body is read, all that a request can still receive is word that its caller has gone."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else Response(status_code=CLIENT_LEFT)
    finally:
        working.cancel()
        leaving.cancel()


async def with_envelope(observe: Awaitable[object]) -> dict[str, object]:
    """The reply of /crawl_page and /code_exec, whose clients look for the server's failure in the body."""
    started = time.monotonic()
    try:
        reply = {"success": True, "obs": await observe, "error_message": None}
    except (Outage, NotFound, Conflict) as error:
        reply = {"success": False, "obs": "", "error_message": str(error)}
    return {**reply, "processing_time": time.monotonic() - started}


async def error_reply(request: Request, error: Exception) -> Response:
    """In Anthropic's form for its routes, in OpenAI's for the others to a model, and else in the authors' servers'."""
    status = _status_of(error)
    if (rollout := ROLLOUT.get()) and not isinstance(error, ThreadUnsupported):
        is_ours = isinstance(error, Outage) or status >= HTTPStatus.INTERNAL_SERVER_ERROR
        await rollout.report(FailureKind.OUTAGE if is_ours else FailureKind.INVALID, error)
    if request.url.path.startswith(("/v1/", "/rollouts/")):
        status = HTTPStatus.BAD_REQUEST if isinstance(error, InvalidInput) else status
        spelled = anthropic_error if "/v1/messages" in request.url.path else openai_error
        return JSONResponse(spelled(error), status, _HEADERS.get(status))
    return JSONResponse({"detail": str(error)}, status, _HEADERS.get(status))


def openai_error(error: Exception) -> dict[str, Any]:
    kind = "server_error" if isinstance(error, Outage) else "invalid_request_error"
    code = _CODES.get(type(error))
    param = "model" if isinstance(error, ModelNotFound) else code and str(error).partition(":")[0]
    return {"error": {"message": str(error), "type": kind, "param": param, "code": code}}


def anthropic_error(error: Exception) -> dict[str, Any]:
    status = _status_of(error)
    usual = "api_error" if status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    # Anthropic's API has no code for this one, so clients know it by its words.
    message = f"prompt is too long: {error}" if isinstance(error, ContextLengthExceeded) else str(error)
    code = {"details": {"error_code": "thread_unsupported_request"}} if isinstance(error, ThreadUnsupported) else {}
    return {"type": "error", "error": {"type": _ANTHROPIC_TYPES.get(status, usual), "message": message, **code}}


def _status_of(error: Exception) -> HTTPStatus:
    statuses = (status for error_type, status in _STATUSES.items() if isinstance(error, error_type))
    return error.status if isinstance(error, _HttpError) else next(statuses, HTTPStatus.INTERNAL_SERVER_ERROR)
