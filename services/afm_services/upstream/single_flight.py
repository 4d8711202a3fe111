"""Gets each reply once: from the cache, or from one call that all who want it at that moment share.

Callers in one process share a task. Replicas agree through a short lease in the cache. A failure reaches those who
waited for it, and is not kept. A cache that fails is bypassed for a while: that costs calls, not answers.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from afm.core.errors import Exhausted, Outage
from afm_services.upstream.cache import Cache

_LEASE_SECONDS = 30
_POLL_SECONDS = 0.05
_CACHE_COOLDOWN_SECONDS = 10

logger = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")
Fetch = Callable[[], Awaitable[tuple[bytes, float]]]
"""Gives a reply, and how many seconds it may be kept."""


@dataclass
class _Flight:
    task: "asyncio.Task[bytes]"
    waiting: int = 0


class SingleFlightCache:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._flights: dict[str, _Flight] = {}
        self._bypassed_until = 0.0

    async def get(self, key: str, fetch: Fetch) -> bytes:
        while True:
            flight = self._flights.get(key)
            leads = flight is None or flight.task.done()
            if flight is None or leads:
                flight = self._flights[key] = _Flight(asyncio.create_task(self._obtain(key, fetch)))
            flight.waiting += 1
            try:
                return await asyncio.shield(flight.task)
            except Exhausted:
                if leads:  # Else it was the leader's budget, and this caller may have one of its own.
                    raise
            finally:
                flight.waiting -= 1
                if not flight.waiting:
                    flight.task.cancel()
                    if self._flights.get(key) is flight:
                        del self._flights[key]

    async def _obtain(self, key: str, fetch: Fetch) -> bytes:
        lease = f"{key}:lease"
        while (reply := await self._use(None, self._cache.get, key)) is None:
            if await self._use(True, self._cache.add, lease, b"", _LEASE_SECONDS):
                try:
                    # The last holder may have finished between the look and the lease.
                    return await self._use(None, self._cache.get, key) or await self._fetch_and_keep(key, fetch)
                finally:
                    await self._use(None, self._cache.drop, lease)
            await asyncio.sleep(_POLL_SECONDS)
        return reply

    async def _fetch_and_keep(self, key: str, fetch: Fetch) -> bytes:
        reply, seconds = await fetch()
        if seconds:
            await self._use(False, self._cache.add, key, reply, seconds)
        return reply

    async def _use(self, otherwise: ResultT, command: Callable[..., Awaitable[ResultT]], *arguments: Any) -> ResultT:
        if time.monotonic() >= self._bypassed_until:
            try:
                return await command(*arguments)
            except Outage as outage:
                if time.monotonic() >= self._bypassed_until:
                    logger.warning("Going on without the cache for %d seconds. %s", _CACHE_COOLDOWN_SECONDS, outage)
                    self._bypassed_until = time.monotonic() + _CACHE_COOLDOWN_SECONDS
        return otherwise
