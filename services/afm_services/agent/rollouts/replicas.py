"""Where the others are: the replica that has a rollout, and the gateway at which its program calls."""

import ssl
from collections import OrderedDict
from collections.abc import Awaitable, Callable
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
    def __init__(self, url: Callable[[], Awaitable[str]], settings: Settings) -> None:
        self.url = url
        self._settings = settings
        self._session: aiohttp.ClientSession | None = None
        self._tls: dict[str, Any] = {}

    async def check(self, access: RolloutAccess) -> None:
        """Raises Outage unless a call with this key gets through."""
        if not self._session:
            self._session = open_session(proxied=False)
            if access.url.startswith("https:"):
                self._tls = self._tls_options()
        session, headers = self._session, {"authorization": f"Bearer {access.key}"}

        async def call() -> None:
            try:
                with as_provider_error(_CHECK_SECONDS):
                    timeout = aiohttp.ClientTimeout(_CHECK_SECONDS)
                    async with session.get(
                        f"{access.url}/v1/models", headers=headers, timeout=timeout, **self._tls
                    ) as got:
                        await got.read()
                if got.status != HTTPStatus.OK:
                    raise ProviderError(f"its status is {got.status}")
            except ProviderError as error:
                raise Outage(f"The gateway at {await self.url()} does not take the rollout's calls: {error}") from None

        await retry_outages(call, seconds=0.5)

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    def _tls_options(self) -> dict[str, Any]:
        context = ssl.create_default_context()
        if self._settings.tls_ca_file:
            context.load_verify_locations(self._settings.tls_ca_file)
        return {"ssl": context, "server_hostname": self._settings.tls_name or None}
