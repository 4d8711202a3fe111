"""Runs the gateway on the caller's event loop."""

import asyncio
import math
import socket
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn

from afm.client.connection import open_channel, open_channels
from afm.core.errors import Conflict
from afm.ports.access import MAX_TOKEN_CHARACTERS
from afm.runtime.grpc.server import address_of
from afm.runtime.settings import Settings
from afm_services.gateway.app import build_app, build_rollout_app
from afm_services.gateway.connections import TimedConnection

# The event loop waits this long for a computing thread after each system call, and one health check makes hundreds.
# Python's own 5 ms would add up to seconds.
_SWITCH_SECONDS = 0.0005


class _EmbeddedServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The process that hosts the gateway decides when it stops."""
        yield

    async def drain_connections(self) -> None:
        """Closing a keep-alive connection could lose a request on its way, so each is closed by its next reply."""
        self.config.encoded_headers.append((b"connection", b"close"))
        for _ in range(10 * (self.config.timeout_keep_alive + 2)):
            if not self.server_state.connections:
                return
            await asyncio.sleep(0.1)


@asynccontextmanager
async def serve_gateway(
    grpc_address: str, port: int, settings: Settings, *, is_replica: bool = False, only_rollouts: bool = False
) -> AsyncIterator[str]:
    """Yields the gateway's URL, at AFM_HOST. A replica lets its callers move to the others before it stops."""
    host = settings.host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise Conflict(f"Cannot listen on {address_of(host, port)}: {error.strerror}") from None
    async with (
        open_channel(grpc_address, settings) as channel,
        open_channels(grpc_address, settings.addresses, settings) as channels,
    ):
        config = uvicorn.Config(
            build_rollout_app(channels, settings) if only_rollouts else build_app(channel, channels, settings),
            log_config=None,
            lifespan="off",
            http=TimedConnection,
            h11_max_incomplete_event_size=2 * MAX_TOKEN_CHARACTERS,
            ws="none",
            timeout_graceful_shutdown=math.ceil(settings.stop_grace_seconds),
            ssl_certfile=settings.tls_cert_file,
            ssl_keyfile=settings.tls_key_file,
        )
        server, usual_switch = _EmbeddedServer(config), sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"{'https' if config.is_ssl else 'http'}://{address_of(host, listener.getsockname()[1])}"
        finally:
            if is_replica:
                await server.drain_connections()
            server.should_exit = True
            await serving
            sys.setswitchinterval(usual_switch)
