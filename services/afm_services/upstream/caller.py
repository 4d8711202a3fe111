"""Makes one request's external calls: through its recording, then the cache, and charged to its run."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

from afm.client.recordings import recorded
from afm.core.records import RecordT, digest_of
from afm.core.upstream import Spending, Upstream, UpstreamRequest
from afm.ports.store import ChargeRunRequest, Store
from afm.runtime.settings import Settings
from afm_services.upstream.cache import key_prefix, open_cache
from afm_services.upstream.http import ProviderHttp
from afm_services.upstream.single_flight import SingleFlightCache


@dataclass(frozen=True)
class UpstreamClients:
    """One for each process."""

    settings: Settings
    store: Store
    cache: SingleFlightCache
    http: ProviderHttp

    def caller_of(self, request: UpstreamRequest) -> "UpstreamCaller":
        return UpstreamCaller(self, request.project, request.run, request.upstream.within(self.settings.upstream))


@asynccontextmanager
async def open_upstream_clients(settings: Settings, store: Store) -> AsyncIterator[UpstreamClients]:
    cache = open_cache(settings)
    try:
        async with aclosing(ProviderHttp()) as http:
            yield UpstreamClients(settings, store, SingleFlightCache(cache), http)
    finally:
        await cache.close()


@dataclass
class UpstreamCaller:
    clients: UpstreamClients
    project: str
    run: str
    terms: Upstream
    spent_dollars: float = 0.0

    async def recorded(
        self, reply_type: type[RecordT], call: tuple[object, ...], produce: Callable[[], Awaitable[RecordT]]
    ) -> RecordT:
        return await recorded(self.clients.store, self.project, self.terms, reply_type, call, produce)

    async def cached(
        self,
        reply_type: type[RecordT],
        call: tuple[object, ...],
        fetch: Callable[[], Awaitable[RecordT]],
        keep_for: Callable[[RecordT], float] = lambda reply: float("inf"),
    ) -> RecordT:
        async def fetch_bytes() -> tuple[bytes, float]:
            reply = await fetch()
            return reply.model_dump_json().encode(), min(keep_for(reply), self.clients.settings.cache_seconds)

        key = f"{key_prefix(self.project)}{call[0]}:{digest_of(*call)}"
        return reply_type.model_validate_json(await self.clients.cache.get(key, fetch_bytes))

    async def reserve(self, dollars: float) -> None:
        """Charges one call at its highest price before it is made, so that calls in flight cannot overdraw."""
        await self._charge(Spending(calls=1, dollars=dollars), self.terms)

    async def refund(self, calls: int, dollars: float) -> None:
        if calls or dollars:
            await self._charge(Spending(calls=-calls, dollars=-dollars), Upstream())

    async def _charge(self, amount: Spending, budget: Upstream) -> None:
        request = ChargeRunRequest(
            project=self.project,
            run=self.run,
            amount=amount,
            max_calls=budget.max_calls,
            max_dollars=budget.max_dollars,
        )
        await self.clients.store.charge_run(request)
        self.spent_dollars += amount.dollars
