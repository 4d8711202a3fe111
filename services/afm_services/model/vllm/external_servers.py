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
        self._asking: asyncio.Task[None] | None = None
        self._asked = 0.0

    async def replicas_of(self, name: str) -> list[Replica]:
        """From their latest lists, which are renewed in the background. Only an unlisted name has to wait."""
        if not self._serving(name) or time.monotonic() - self._asked > _FRESH_SECONDS:
            if self._asking is None or self._asking.done():
                self._asking, self._asked = asyncio.create_task(self._ask_all()), time.monotonic()
            if not self._serving(name):
                await asyncio.shield(self._asking)
        if replicas := self._serving(name):
            return replicas
        troubles = "".join(f"; {found}" for found in self._served if isinstance(found, ProviderError))
        raise Outage(f"No server of AFM_VLLM_URLS was started with --served-model-name {name}{troubles}")

    async def aclose(self) -> None:
        if self._asking:
            self._asking.cancel()

    def _serving(self, name: str) -> list[Replica]:
        listed = zip(self._replicas, self._served, strict=True)
        return [replica for replica, names in listed if isinstance(names, set) and name in names]

    async def _ask_all(self) -> None:
        async def ask(replica: Replica) -> set[str] | ProviderError:
            try:
                return await replica.served_names()
            except ProviderError as trouble:
                return trouble

        self._served = await asyncio.gather(*map(ask, self._replicas))
