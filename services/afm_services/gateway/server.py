"""Runs the gateway on the caller's event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import grpc
import uvicorn

from afm.errors import Conflict
from afm_services.gateway.app import build_app


class _GuestServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The process that hosts the gateway decides when it stops."""
        yield


@asynccontextmanager
async def serve_gateway(grpc_address: str, port: int, host: str = "127.0.0.1") -> AsyncIterator[str]:
    """Yields the gateway's URL."""
    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        raise Conflict(f"Cannot listen on {host}:{port}: {error.strerror}") from None
    async with grpc.aio.insecure_channel(grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        config = uvicorn.Config(build_app(channel), log_config=None, lifespan="off", timeout_graceful_shutdown=5)
        server = _GuestServer(config)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://{host}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving
