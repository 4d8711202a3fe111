"""Wires the services into this process. They reach one another over gRPC, as they would across pods.

A service is imported only if it runs here, so a pod that runs one starts quickly.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from typing import Any, get_args

from afm.client.artifacts import ArtifactClient
from afm.client.connection import connect
from afm.core.errors import Exhausted, InvalidInput, Outage
from afm.ports.services import Services
from afm.runtime.files.scratch import Scratch
from afm.runtime.grpc.authorizer import Authorizer
from afm.runtime.grpc.contracts import CONTRACTS, contracts_of
from afm.runtime.grpc.server import Server
from afm.runtime.grpc.tls import server_credentials
from afm.runtime.settings import ServiceName, Settings
from afm.telemetry.metrics import SANDBOX_READY
from afm_cli.host.rollout_gateway import RolloutGateway, reachable

_SANDBOX_CHECK_SECONDS = 30

logger = logging.getLogger(__name__)


@asynccontextmanager
async def embedded_services(
    settings: Settings,
    scratch: Scratch,
    port: int = 0,
    *,
    offered: Collection[str] = CONTRACTS,
    probe: bool = False,
    prepare: Callable[[Services], Awaitable[None]] | None = None,
    connection_seconds: float | None = None,
    health_port: int | None = None,
    gateway_url: Awaitable[str] | None = None,
) -> AsyncIterator[str]:
    """Yields the address, at AFM_HOST, of the offered services. Calls to one that runs elsewhere are passed on.

    With `probe`, the sandbox is healthy only while snippets run. `prepare` runs before any call is taken.
    `gateway_url` is a future, for that of a gateway which the caller is about to start.
    """
    authorizer, tls = _authorizer_for(settings, offered), server_credentials(settings)
    # Callers come in by the outer server. It stops first, while its running calls still reach the inner one.
    inner = Server(authorizer=authorizer, tls=tls)
    outer = Server(port, settings.host, connection_seconds, authorizer=authorizer, tls=tls, health_port=health_port)
    at_once = {name: limit for service, limit in settings.calls_at_once.items() for name in contracts_of(service)}
    at_once.pop("rollouts", None)  # Each is a call for as long as it is open, and they have a limit of their own.
    async with AsyncExitStack() as stack:
        services = await stack.enter_async_context(connect(inner.address, settings.addresses, settings))
        if authorizer:
            authorizer.use_access_service(services.access)
        own = await _build_services(services, settings, scratch, stack)
        gateway = RolloutGateway(outer.address, settings, gateway_url)
        if "agent" in own:
            from afm_services.agent.rollouts.service import RolloutService

            own_address = reachable(outer.address)
            own["rollouts"] = RolloutService(services, own["agent"].policies, settings, own_address, gateway.url)
        for name, implementation in own.items():
            inner.add(name, implementation)
        for name in offered:
            outer.add(name, own[name] if name in own else getattr(services, name), at_once.get(name))
        if probe and "sandbox" in offered and "sandbox" in own:
            await stack.enter_async_context(_probing_sandbox(own["sandbox"].check, outer))
        await inner.start()
        try:
            if prepare:
                await prepare(services)
            await outer.start()
            yield outer.address
        finally:
            await gateway.aclose()
            await outer.stop(settings.stop_grace_seconds)
            if "agent" in own:
                await own["rollouts"].aclose()
                await own["agent"].aclose()  # While it can still send its last counts to the store.
            if authorizer:
                await authorizer.aclose()
            await inner.stop(0)


def _authorizer_for(settings: Settings, offered: Collection[str]) -> Authorizer | None:
    if not settings.needs_keys:
        return None
    if not (settings.service_key or (settings.sandbox_key and set(offered) == {"sandbox"})):
        raise InvalidInput(
            f"Services at {settings.host} need keys. Give all of them and their workers one AFM_SERVICE_KEY, "
            "or set AFM_OPEN_ACCESS=true to let anyone call them"
        )
    return Authorizer(settings)


async def _build_services(
    services: Services, settings: Settings, scratch: Scratch, stack: AsyncExitStack
) -> dict[str, Any]:
    """The services that have no address elsewhere, by the name of their contract."""
    wanted = set(get_args(ServiceName)).difference(settings.addresses)
    artifacts = ArtifactClient.of(services.store, scratch, settings)
    built: dict[str, Any] = {}

    async def add_closing(name: str, service: Any) -> None:
        built[name] = await stack.enter_async_context(aclosing(service))

    if wanted & {"search", "crawl", "reward", "tools", "environment"}:
        from afm_services.upstream.caller import open_upstream_clients

        upstream = await stack.enter_async_context(open_upstream_clients(settings, services.store))
    if "store" in wanted:
        from afm_services.search.index import CorpusFiles, relevance
        from afm_services.store.access.service import AccessService
        from afm_services.store.ledger.service import LedgerService
        from afm_services.store.records.attempts import RunService
        from afm_services.store.records.metrics import MetricsService
        from afm_services.store.records.notes import NoteService
        from afm_services.store.records.requests import RequestService
        from afm_services.store.records.routes import RouteService
        from afm_services.store.service import StoreService
        from afm_services.store.upkeep.erasure.eraser import Eraser

        store = stack.enter_context(closing(StoreService(settings)))
        built |= {"store": store, "ledger": LedgerService(store.database), "metrics": MetricsService(store.database)}
        built["runs"] = RunService(store.database, store.storage_of)
        built["notes"] = NoteService(store.database, relevance)
        built["routes"] = RouteService(store.database)
        await add_closing("access", AccessService(store.database, settings.admin_key, settings.oidc_issuers))
        built["requests"] = RequestService(
            store.database, Eraser(store.database, store.storage_of, settings, scratch, CorpusFiles()).erase
        )
    if "search" in wanted:
        from afm_services.search.service import SearchService

        built["search"] = SearchService(artifacts, upstream)
    if "model" in wanted:
        from afm_services.model.service import ModelService

        await add_closing("model", ModelService(artifacts, settings))
    if "agent" in wanted:
        from afm_services.agent.service import AgentService

        await add_closing("agent", AgentService(services, settings))
    if "crawl" in wanted:
        from afm_services.crawl.service import CrawlService

        await add_closing("crawl", CrawlService(services.search, upstream))
    if "sandbox" in wanted:
        from afm_services.sandbox.service import SandboxService

        await add_closing("sandbox", SandboxService(settings, scratch))
    if "reward" in wanted:
        from afm_services.reward.service import RewardService

        await add_closing("reward", RewardService(services.sandbox, upstream))
    if "tools" in wanted:
        from afm_services.tools.service import ToolService

        await add_closing("tools", ToolService(upstream))
    if "environment" in wanted:
        from afm_services.environment.service import EnvironmentService

        await add_closing("environment", EnvironmentService(services, upstream, scratch))
    return built


@asynccontextmanager
async def _probing_sandbox(run_snippet: Callable[[], Awaitable[None]], server: Server) -> AsyncIterator[None]:
    """Keeps the sandbox's health status up to date, and logs each new cause of failure."""

    async def check(known_problem: str) -> str:
        problem = ""
        try:
            await run_snippet()
        except Exhausted:
            problem = known_problem  # A full queue says nothing about the jail.
        except Outage as outage:
            if (problem := str(outage)) != known_problem:
                logger.warning("The sandbox is not ready: %s", problem)
        SANDBOX_READY.record(not problem)
        await server.report("sandbox", serving=not problem)
        return problem

    async def watch(problem: str) -> None:
        while True:
            await asyncio.sleep(_SANDBOX_CHECK_SECONDS)
            problem = await check(problem)

    watcher = asyncio.create_task(watch(await check("")))
    try:
        yield
    finally:
        watcher.cancel()
        await asyncio.wait([watcher])
