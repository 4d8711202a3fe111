"""Wires every service into this process. They reach one another over gRPC, as they would across pods."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing

from afm.client.artifacts import Artifacts
from afm.client.connection import connect
from afm.errors import Outage
from afm.runtime.scratch import Scratch
from afm.runtime.server import Server
from afm.runtime.settings import Settings
from afm_services.agent.service import AgentService
from afm_services.crawl.service import CrawlService
from afm_services.model.service import EmbeddedModels
from afm_services.reward.service import Verifiers
from afm_services.sandbox.service import JailSandbox
from afm_services.search.service import SearchService
from afm_services.store.service import EmbeddedStore
from afm_services.upstream.caller import open_outside


@asynccontextmanager
async def embedded_services(
    settings: Settings, scratch: Scratch, port: int = 0, *, probe: bool = False
) -> AsyncIterator[str]:
    """Yields their address, which is on loopback. With `probe`, the sandbox is healthy only if a snippet runs."""
    # Callers come in by the outer server. It stops first, while its running calls still reach the inner one.
    inner, outer = Server(), Server(port)
    async with (
        connect(inner.address) as services,
        open_outside(settings, services.store) as outside,
        aclosing(JailSandbox(settings, scratch)) as sandbox,
        aclosing(CrawlService(services.search, outside)) as crawl,
        aclosing(Verifiers(services.sandbox, outside)) as reward,
    ):
        artifacts = Artifacts(services.store, scratch, settings.home / "cache")
        with closing(EmbeddedStore(settings.home, scratch)) as store:
            implementations = {
                "store": store,
                "model": EmbeddedModels(artifacts, settings),
                "agent": AgentService(services, settings.prices),
                "search": SearchService(artifacts, outside),
                "crawl": crawl,
                "sandbox": sandbox,
                "reward": reward,
            }
            down = ("sandbox",) if probe and not await _starts(sandbox) else ()
            for server in (inner, outer):
                for name, implementation in implementations.items():
                    server.add(name, implementation, serving=name not in down)
                await server.start()
            try:
                yield outer.address
            finally:
                await outer.stop(settings.stop_grace_seconds)
                await inner.stop(0)


async def _starts(sandbox: JailSandbox) -> bool:
    try:
        await sandbox.check()
    except Outage:
        return False
    return True
