"""The HTTP application: health, the routes to a model, and those of AFM's and A²FM's tool servers."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

import grpc
from fastapi import FastAPI, Request, Response, status
from fastapi.exception_handlers import http_exception_handler
from starlette.exceptions import HTTPException

from afm.client.connection import services_on
from afm.client.credentials import FORWARDING
from afm.core.errors import AfmError, NotFound
from afm.ports.search import DescribeWebSearchRequest
from afm.runtime.grpc.contracts import LONG_CALL_SECONDS
from afm.runtime.grpc.server import is_serving
from afm.runtime.settings import Settings
from afm_services.gateway.admission import AdmissionMiddleware
from afm_services.gateway.console import add_console
from afm_services.gateway.endpoints import Handler, RouteContext, error_reply
from afm_services.gateway.health import HEALTH_DEADLINE_SECONDS, ServiceHealth
from afm_services.gateway.rollouts import ROLLOUT
from afm_services.gateway.routes import chat as chat_routes
from afm_services.gateway.routes import code, crawl, messages, responses
from afm_services.gateway.routes import feedback as feedback_route
from afm_services.gateway.routes import search as search_routes
from afm_services.gateway.telemetry import TelemetryMiddleware

MODEL_ROUTES: dict[str, Handler] = {
    "/v1/chat/completions": chat_routes.chat_completions,
    "/v1/responses": responses.responses,
    "/v1/responses/input_tokens": responses.input_tokens,
    "/v1/messages": messages.messages,
    "/v1/messages/count_tokens": messages.count_tokens,
}
"""Each answers for the served models, and under a rollout's URL for that rollout."""


def build_rollout_app(channels: Mapping[str, grpc.aio.Channel], settings: Settings) -> FastAPI:
    """With no route but those of rollouts."""
    return _app_for(RouteContext(services_on(channels, FORWARDING), settings))


def build_app(own: grpc.aio.Channel, channels: Mapping[str, grpc.aio.Channel], settings: Settings) -> FastAPI:
    """`own` leads to this process's gRPC server, and `channels` to each contract."""
    services = services_on(channels, FORWARDING)
    endpoints = RouteContext(services, settings)
    app = _app_for(endpoints)
    routes: dict[str, Handler] = {
        "search": search_routes.search,
        "retrieve": search_routes.retrieve,
        "crawl_page": crawl.crawl_page,
        "code_exec": code.code_exec,
    }
    for name, route in routes.items():
        app.add_route(f"/{name}", endpoints.endpoint(route), methods=["POST"])
    _add_model_routes(app, "", endpoints)
    app.add_route("/v1/feedback", endpoints.endpoint(feedback_route.feedback), methods=["POST"])
    add_console(app, endpoints)
    service_health = ServiceHealth(channels)

    async def cache_stats() -> dict[str, float]:
        searches = hits = 0
        with suppress(AfmError, TimeoutError):  # As when the request has no key that may see them.
            async with asyncio.timeout(HEALTH_DEADLINE_SECONDS):
                web = await services.search.describe_web_search(DescribeWebSearchRequest())
            searches, hits = web.searches, web.cache_hits
        return {"total_requests": searches, "cache_hits": hits, "hit_rate": 100 * hits / (searches or 1)}

    @app.get("/health")
    async def health(response: Response) -> dict[str, object]:
        """200 while the gRPC server takes calls. A machine without nsjail is healthy, and shows its sandbox as down."""
        ready, serving, cache = await asyncio.gather(
            is_serving(own, "", HEALTH_DEADLINE_SECONDS), service_health.by_contract(), cache_stats()
        )
        response.status_code = status.HTTP_200_OK if ready else status.HTTP_503_SERVICE_UNAVAILABLE
        return {
            "status": "healthy" if ready else "unavailable",
            "timestamp": time.time(),
            "services": serving,
            "cache_stats": cache,
        }

    @app.get("/")
    async def index() -> dict[str, object]:
        return {"message": app.title, "endpoints": {name: f"/{name}" for name in (*routes, "health")}}

    return app


def _app_for(endpoints: RouteContext) -> FastAPI:
    app = FastAPI(title="afm-platform", docs_url=None, redoc_url=None, openapi_url=None)
    app.add_exception_handler(AfmError, error_reply)
    app.add_exception_handler(HTTPException, _no_route)
    _add_model_routes(app, "/rollouts/{rollout}", endpoints)
    app.add_middleware(AdmissionMiddleware, endpoints.services, endpoints.settings)
    app.add_middleware(TelemetryMiddleware)  # Added last, it is outermost, and sees what the others refuse.
    return app


def _add_model_routes(app: FastAPI, prefix: str, endpoints: RouteContext) -> None:
    for path, route in MODEL_ROUTES.items():
        app.add_route(prefix + path, endpoints.endpoint(route, LONG_CALL_SECONDS), methods=["POST"])

    @app.get(prefix + "/v1/models")
    async def models() -> dict[str, object]:
        return await chat_routes.list_models(endpoints)

    @app.get(prefix + "/v1/models/{name:path}")
    async def model(name: str) -> dict[str, object]:
        return await chat_routes.retrieve_model(name, endpoints)


async def _no_route(request: Request, error: Exception) -> Response:
    """A program that wants more of a rollout than its model, such as embeddings, is told why it gets none."""
    assert isinstance(error, HTTPException)
    if not ROLLOUT.get():
        return await http_exception_handler(request, error)
    wanted = f"{request.method} /{'/'.join(request.url.path.split('/')[3:])}"[:200]
    return await error_reply(request, NotFound(f"A rollout has no route {wanted}. It has: {', '.join(MODEL_ROUTES)}"))
