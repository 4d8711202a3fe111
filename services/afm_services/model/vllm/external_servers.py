"""vLLM servers that someone else runs. Each serves checkpoints under their ids."""

import asyncio
import time
from collections.abc import Sequence

from afm.core.errors import Outage
from afm.runtime.http.errors import ProviderError
from afm_services.model.vllm.replica import Replica

_FRESH_SECONDS = 5


class ExternalServers:
    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._replicas = replicas
        self._served: list[set[str] | ProviderError] = [set() for _ in replicas]
        self._refreshing: asyncio.Task[None] | None = None
        self._refreshed_at = 0.0

    async def replicas_of(self, name: str) -> list[Replica]:
        """From their latest lists, which are renewed in the background. Only an unlisted name has to wait."""
        if not self._serving(name) or time.monotonic() - self._refreshed_at > _FRESH_SECONDS:
            if self._refreshing is None or self._refreshing.done():
                self._refreshing, self._refreshed_at = asyncio.create_task(self._refresh()), time.monotonic()
            if not self._serving(name):
                await asyncio.shield(self._refreshing)
        if replicas := self._serving(name):
            return replicas
        errors = "".join(f"; {found}" for found in self._served if isinstance(found, ProviderError))
        raise Outage(f"No server of AFM_VLLM_URLS was started with --served-model-name {name}{errors}")

    async def aclose(self) -> None:
        if self._refreshing:
            self._refreshing.cancel()

    def _serving(self, name: str) -> list[Replica]:
        listed = zip(self._replicas, self._served, strict=True)
        return [replica for replica, names in listed if isinstance(names, set) and name in names]

    async def _refresh(self) -> None:
        async def ask(replica: Replica) -> set[str] | ProviderError:
            try:
                return await replica.served_names()
            except ProviderError as error:
                return error

        self._served = await asyncio.gather(*map(ask, self._replicas))
