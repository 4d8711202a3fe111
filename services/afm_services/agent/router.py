"""Caches the store's routes. Only the first request waits for them, and they stay in use while the store is down."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from afm.client.served_policy import ServedPolicy
from afm.core.errors import AfmError
from afm.core.lru_cache import AsyncLruCache
from afm.core.records import PRODUCTION
from afm.ports.policy import Policy
from afm.ports.routes import ListRoutesRequest, Route, Target
from afm.ports.services import Services
from afm_services.agent.traffic_counter import TrafficCounter
from afm_services.agent.version_pods import VersionPods

SYNC_SECONDS = 1.0
_STORE_SECONDS = 4
_CACHED_TOKENIZERS = 8

logger = logging.getLogger(__name__)


class Router:
    def __init__(self, services: Services) -> None:
        self.traffic_counter = TrafficCounter(services.routes)
        self._services = services
        self._shared = AsyncLruCache(partial(ServedPolicy.load, services.model), _CACHED_TOKENIZERS)
        self._routes: dict[tuple[str, str], Route] = {}
        """By project and reference."""
        self._is_canary: dict[str, bool] = {}
        """For each address in a route, whether it is only a canary's."""
        self._pods: dict[str, VersionPods] = {}
        self._starting = asyncio.Lock()
        self._syncing: asyncio.Task[None] | None = None

    async def route_of(self, project: str, reference: str) -> Route | None:
        """For NAME:VERSION, one that leads to just that version and counts nothing."""
        if self._syncing is None:
            async with self._starting:
                if self._syncing is None:
                    await self._read_routes()
                    self._syncing = asyncio.create_task(self._sync_forever())
        return self._routes.get((project, reference))

    @asynccontextmanager
    async def policy_of(self, project: str, target: Target) -> AsyncIterator[Policy]:
        """It works until the block ends, whatever becomes of the route."""
        if not target.address:
            yield await self._shared.get(project, target.checkpoint)
            return
        if target.address not in self._pods:
            self._pods[target.address] = VersionPods(target.address, self._services.model)
        pods = self._pods[target.address]
        pods.is_canary = self._is_canary.get(target.address, False)
        pods.episodes += 1
        try:
            yield await pods.policies.get(project, target.checkpoint)
        finally:
            pods.episodes -= 1

    async def aclose(self) -> None:
        if self._syncing:
            self._syncing.cancel()
            await asyncio.wait([self._syncing])
        try:
            async with asyncio.timeout(_STORE_SECONDS):
                await self.traffic_counter.report()
        except (AfmError, TimeoutError) as error:
            logger.warning("The last counts of traffic are lost: %r", error)
        for pods in self._pods.values():
            await pods.aclose()

    async def _sync_forever(self) -> None:
        failing = False
        while True:
            await asyncio.sleep(SYNC_SECONDS)
            try:
                async with asyncio.timeout(_STORE_SECONDS):
                    await self._read_routes()
                async with asyncio.timeout(_STORE_SECONDS):
                    await self.traffic_counter.report()
                failing = False
            except Exception as error:  # noqa: BLE001  If this task ended, the routes would never change again.
                if not failing:
                    logger.warning("The last routes stay in use until the store answers: %r", error)
                failing = True
            for address, pods in list(self._pods.items()):
                if address not in self._is_canary and not pods.episodes:
                    await self._pods.pop(address).aclose()

    async def _read_routes(self) -> None:
        listed = await self._services.routes.list_routes(ListRoutesRequest())
        self._routes = {(route.project, name): own for route in listed for name, own in _references(route).items()}
        self._is_canary = {route.canary.address: True for route in listed if route.canary}
        self._is_canary |= {route.main.address: False for route in listed}
        for address, pods in self._pods.items():
            pods.is_canary = self._is_canary.get(address, False)


def _references(route: Route) -> dict[str, Route]:
    names = [f"{route.model}@{route.alias}", *[route.model] * (route.alias == PRODUCTION)]
    return dict.fromkeys(names, route) | {
        f"{route.model}:{target.version}": Route(project=route.project, model=route.model, main=target)
        for target in route.targets
        if target.address
    }
