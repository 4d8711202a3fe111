"""What every POST route shares: a bounded JSON body in, and JSON or a named error out."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, get_type_hints

import pydantic_core
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from pydantic import ConfigDict

from afm.errors import Conflict, Exhausted, InvalidInput, NotFound, Outage
from afm.ports.services import Services
from afm.records import Record, checked
from afm.runtime.settings import Settings

MAX_BODY_BYTES = 8 * 2**20
MAX_REQUESTS = 4096
DEADLINE_SECONDS = 500

_STATUSES = {
    InvalidInput: HTTPStatus.UNPROCESSABLE_ENTITY,
    NotFound: HTTPStatus.NOT_FOUND,
    Conflict: HTTPStatus.CONFLICT,
    Exhausted: HTTPStatus.TOO_MANY_REQUESTS,
    Outage: HTTPStatus.SERVICE_UNAVAILABLE,
}

Route = Callable[[Any, "Backend"], Awaitable[object]]


class Body(Record):
    """The authors' clients send fields that their servers do not use."""

    model_config = ConfigDict(extra="ignore")


@dataclass
class Backend:
    services: Services
    settings: Settings
    _in_flight: int = 0

    @property
    def scope(self) -> dict[str, Any]:
        return {"project": self.settings.gateway_project, "run": self.settings.gateway_run}

    def endpoint(self, route: Route) -> Callable[[Request], Awaitable[Response]]:
        """`route` takes a `body`, whose annotation says how to check it."""
        body_type = get_type_hints(route)["body"]

        async def answer(request: Request) -> Response:
            # Browsers name the page that sends a POST. Any site that the user visits could otherwise run code here.
            if "origin" in request.headers:
                return _refusal(HTTPStatus.FORBIDDEN, "Requests from web pages are refused")
            if self._in_flight >= MAX_REQUESTS:
                return _refusal(HTTPStatus.TOO_MANY_REQUESTS, f"{MAX_REQUESTS:,} requests are in flight")
            self._in_flight += 1
            try:
                async with asyncio.timeout(DEADLINE_SECONDS):
                    return await self._answer(request, lambda values: route(checked(body_type, values), self))
            except TimeoutError:
                return _refusal(HTTPStatus.GATEWAY_TIMEOUT, "The request ran past its time limit")
            finally:
                self._in_flight -= 1

        return answer

    async def _answer(self, request: Request, handle: Callable[[Any], Awaitable[object]]) -> Response:
        data = bytearray()
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                return _refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The body is over {MAX_BODY_BYTES // 2**20} MiB")
        try:
            values = pydantic_core.from_json(data)
        except ValueError as error:
            return _refusal(HTTPStatus.BAD_REQUEST, f"The body is not valid JSON: {error}")
        return JSONResponse(await handle(values))


async def with_envelope(observe: Awaitable[object]) -> dict[str, object]:
    """The reply of /crawl_page and /code_exec, whose clients look for the server's failure in the body."""
    started = time.monotonic()
    try:
        reply = {"success": True, "obs": await observe, "error_message": None}
    except (Outage, NotFound, Conflict) as error:
        reply = {"success": False, "obs": "", "error_message": str(error)}
    return {**reply, "processing_time": time.monotonic() - started}


async def error_reply(request: Request, error: Exception) -> Response:
    statuses = (status for error_type, status in _STATUSES.items() if isinstance(error, error_type))
    return _refusal(next(statuses, HTTPStatus.INTERNAL_SERVER_ERROR), str(error))


def _refusal(status: HTTPStatus, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status)
