"""Finds the gateway at which programs call their rollouts, or starts one when the first rollout is opened."""

import asyncio
import socket
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from contextvars import Context
from functools import cache
from ipaddress import ip_address

from afm.runtime.grpc.server import address_of
from afm.runtime.settings import Settings


class RolloutGateway:
    def __init__(self, grpc_address: str, settings: Settings, running: Awaitable[str] | None) -> None:
        self._grpc_address, self._settings, self._running = grpc_address, settings, running
        self._finding: asyncio.Task[str] | None = None
        self._stack = AsyncExitStack()

    async def url(self) -> str:
        if self._settings.gateway_url:
            return self._settings.gateway_url
        # In a context of its own, so that it keeps nothing of the caller who happened to come first.
        self._finding = self._finding or asyncio.create_task(self._find(), context=Context())
        return await asyncio.shield(self._finding)

    async def aclose(self) -> None:
        if self._finding:
            self._finding.cancel()
            await asyncio.gather(self._finding, return_exceptions=True)
        await self._stack.aclose()

    async def _find(self) -> str:
        from afm_services.gateway.server import serve_gateway

        if self._running:
            url = await self._running
        else:
            own = serve_gateway(self._grpc_address, 0, self._settings, only_rollouts=True)
            url = await self._stack.enter_async_context(own)
        scheme, _, address = url.partition("://")
        return f"{scheme}://{reachable(address)}"


def reachable(address: str) -> str:
    """A server that listens on every address is reached at that of the machine's name, which in a pod is the pod's."""
    host, _, port = address.rpartition(":")
    listening = ip_address(host.strip("[]"))
    return address_of(_own_host(listening.version), int(port)) if listening.is_unspecified else address


@cache
def _own_host(version: int) -> str:
    family, loopback = (socket.AF_INET, "127.0.0.1") if version == 4 else (socket.AF_INET6, "::1")
    with suppress(socket.gaierror):
        return str(socket.getaddrinfo(socket.gethostname(), None, family)[0][4][0])
    return loopback
