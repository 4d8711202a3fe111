"""Finds which services work, for the health route."""

import asyncio
import time
from collections.abc import Mapping

import grpc

from afm.runtime.grpc.contracts import CONTRACTS
from afm.runtime.grpc.server import is_serving

HEALTH_DEADLINE_SECONDS = 2
_ROUND_SECONDS = 1


class ServiceHealth:
    """Anyone may ask, with no key, and a round calls every contract. So all callers share one round a second."""

    def __init__(self, channels: Mapping[str, grpc.aio.Channel]) -> None:
        self._channels = channels
        self._round: asyncio.Future[list[bool]] | None = None
        self._outdated_at = 0.0

    async def by_contract(self) -> dict[str, bool]:
        if self._round is None or (self._round.done() and time.monotonic() >= self._outdated_at):
            self._outdated_at = time.monotonic() + _ROUND_SECONDS
            self._round = asyncio.gather(*map(self._is_serving, CONTRACTS))
        return dict(zip(CONTRACTS, await asyncio.shield(self._round), strict=True))

    async def _is_serving(self, name: str) -> bool:
        return await is_serving(self._channels[name], CONTRACTS[name].full_name, HEALTH_DEADLINE_SECONDS)
