"""Where the others are: the replica that has a rollout, and the gateway at which its program calls."""

import asyncio
import ssl
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextvars import Context
from http import HTTPStatus
from typing import Any

import aiohttp
import grpc

from afm.client.connection import open_channel, services_on
from afm.client.credentials import Credentials
from afm.client.retries import retry_outages
from afm.core.errors import NotFound, Outage
from afm.ports.rollouts import RolloutAccess, Rollouts
from afm.runtime.access.rollout_keys import NO_SUCH_ROLLOUT, RolloutKey, new_rollout_key, read_rollout_key
from afm.runtime.http.errors import ProviderError
from afm.runtime.http.session import as_provider_error, open_session
from afm.runtime.settings import Settings

_KEPT_CHANNELS = 256
_CHECK_SECONDS = 60
_WATCH_SECONDS = 0.5
"""OpenAI's and Anthropic's clients try for longer than this, so an outage that defeats them is seen."""
_UNAVAILABLE = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)


class Replicas:
    def __init__(self, own_address: str, settings: Settings) -> None:
        self._own_address, self._settings = own_address, settings
        self._others: OrderedDict[str, tuple[grpc.aio.Channel, Rollouts]] = OrderedDict()

    def new_key(self, rollout: str) -> str:
        return new_rollout_key(RolloutKey(rollout, self._own_address), self._settings.service_key)

    async def other_with(self, secret: str) -> Rollouts | None:
        """None if the key is one of this process's own."""
        if not (key := read_rollout_key(secret, self._settings.service_key)):
            raise NotFound(NO_SUCH_ROLLOUT)
        if key.address == self._own_address:
            return None
        if key.address not in self._others:
            channel = open_channel(key.address, self._settings)
            self._others[key.address] = channel, services_on(channel, Credentials.of(self._settings)).rollouts
        self._others.move_to_end(key.address)
        other = self._others[key.address][1]
        if len(self._others) > _KEPT_CHANNELS:
            await self._others.popitem(last=False)[1][0].close()
        return other

    async def aclose(self) -> None:
        while self._others:
            await self._others.popitem()[1][0].close()


class Gateway:
    """A call that cannot connect leaves no trace, and its program may hide that. So this tries the way itself."""

    def __init__(self, url: Callable[[], Awaitable[str]], settings: Settings) -> None:
        self.url = url
        self._settings = settings
        self._session: aiohttp.ClientSession | None = None
        self._tls: dict[str, Any] = {}
        self._watched: set[str] = set()
        self._outages: dict[str, str] = {}
        self._watching: asyncio.Task[None] | None = None

    def watch(self, access: RolloutAccess) -> None:
        """Until it is forgotten. One probe at a time serves all of the rollouts."""
        self._watched.add(access.id)
        if not self._watching or self._watching.done():
            # In a context of its own, so that it keeps nothing of the caller who happened to come first.
            self._watching = asyncio.create_task(self._watch(), context=Context())

    def forget(self, access: RolloutAccess) -> None:
        self._watched.discard(access.id)
        self._outages.pop(access.id, None)

    async def check(self, access: RolloutAccess) -> None:
        """Raises Outage unless a call with this key gets through, and could have while it was watched."""

        async def call() -> None:
            try:
                status = await self._status(f"{access.url}/v1/models", {"authorization": f"Bearer {access.key}"})
                if status != HTTPStatus.OK:
                    raise ProviderError(f"its status is {status}")
            except ProviderError as error:
                raise Outage(f"The gateway at {await self.url()} does not take the rollout's calls: {error}") from None

        await retry_outages(call, seconds=0.5)
        if earlier := self._outages.get(access.id):
            raise Outage(f"The gateway at {await self.url()} took no calls for a part of the rollout: {earlier}")

    async def aclose(self) -> None:
        if self._watching:
            self._watching.cancel()
            await asyncio.gather(self._watching, return_exceptions=True)
        if self._session:
            await self._session.close()

    async def _watch(self) -> None:
        """It asks for the front page, which needs no key and touches no rollout."""
        await asyncio.sleep(_WATCH_SECONDS)
        while self._watched:
            try:
                if (status := await self._status(await self.url(), {})) in _UNAVAILABLE:
                    raise ProviderError(f"its status was {status}")
            except ProviderError as error:
                self._outages = dict.fromkeys(self._watched, str(error))
            await asyncio.sleep(_WATCH_SECONDS)

    async def _status(self, url: str, headers: dict[str, str]) -> int:
        if not self._session:
            self._session = open_session(proxied=False)
            if url.startswith("https:"):
                self._tls = self._tls_options()
        with as_provider_error(_CHECK_SECONDS):
            timeout = aiohttp.ClientTimeout(_CHECK_SECONDS)
            async with self._session.get(url, headers=headers, timeout=timeout, **self._tls) as got:
                await got.read()
        return got.status

    def _tls_options(self) -> dict[str, Any]:
        context = ssl.create_default_context()
        if self._settings.tls_ca_file:
            context.load_verify_locations(self._settings.tls_ca_file)
        return {"ssl": context, "server_hostname": self._settings.tls_name or None}
