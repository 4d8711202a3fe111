"""A model client for the pods that serve one version."""

import logging
from collections.abc import AsyncIterator
from functools import partial
from typing import cast

from afm.client.connection import open_channel, services_on
from afm.client.served_policy import ServedPolicy
from afm.core.errors import Exhausted, Outage
from afm.core.lru_cache import AsyncLruCache
from afm.ports.model import (
    DescribeModelRequest,
    DescribeModelResponse,
    GenerateRequest,
    GenerateResponse,
    GenerateStreamRequest,
    GenerateStreamResponse,
    Model,
)

logger = logging.getLogger(__name__)


class VersionPods:
    """A turn that they cannot take goes to the shared model service, for the same checkpoint.

    So an episode outlives its pods, and stays on its version.
    """

    def __init__(self, address: str, shared: Model) -> None:
        self.episodes = 0
        self.is_canary = False
        """A canary's pods have no fallback, which would hide their errors."""
        self.policies = AsyncLruCache(partial(ServedPolicy.load, cast(Model, self)), 1)
        self._address = address
        self._channel = open_channel(address)
        self._own, self._shared = services_on(self._channel).model, shared
        self._failing = False

    async def describe_model(self, request: DescribeModelRequest) -> DescribeModelResponse:
        try:
            return await self._own.describe_model(request)
        except Outage as outage:
            self._raise_unless_fallback_allowed(outage)
        return await self._shared.describe_model(request)

    async def generate(self, request: GenerateRequest) -> GenerateResponse:
        try:
            result = await self._own.generate(request)
        except Outage as outage:
            self._raise_unless_fallback_allowed(outage)
            return await self._shared.generate(request)
        self._failing = False
        return result

    async def generate_stream(self, request: GenerateStreamRequest) -> AsyncIterator[GenerateStreamResponse]:
        has_begun = False
        try:
            async for piece in self._own.generate_stream(request):
                has_begun, self._failing = True, False
                yield piece
        except Outage as outage:
            if has_begun:
                raise
            self._raise_unless_fallback_allowed(outage)
            async for piece in self._shared.generate_stream(request):
                yield piece

    async def aclose(self) -> None:
        await self._channel.close()

    def _raise_unless_fallback_allowed(self, outage: Outage) -> None:
        # A full queue is the pods' own answer: passed on, their load would swamp what others share.
        if self.is_canary or isinstance(outage, Exhausted):
            raise outage
        if not self._failing:
            logger.warning("The shared model service stands in for %s: %s", self._address, outage)
        self._failing = True
