"""Runs the gateway on the caller's event loop."""

import asyncio
import math
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn

from afm.client.connection import open_channel, services_on
from afm.errors import Conflict
from afm.runtime.settings import Settings
from afm_services.gateway.app import build_app


class _GuestServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The process that hosts the gateway decides when it stops."""
        yield


@asynccontextmanager
async def serve_gateway(
    grpc_address: str, port: int, settings: Settings, host: str = "127.0.0.1"
) -> AsyncIterator[str]:
    """Yields the gateway's URL."""
    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        raise Conflict(f"Cannot listen on {host}:{port}: {error.strerror}") from None
    async with open_channel(grpc_address) as channel:
        app = build_app(channel, services_on(channel), settings)
        grace = math.ceil(settings.stop_grace_seconds)
        server = _GuestServer(uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=grace))
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://{host}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving
