import asyncio
from unittest.mock import Mock

from afm.client.connection import open_channel
from afm.runtime.grpc.contracts import CONTRACTS
from afm.runtime.grpc.server import Server
from afm.runtime.settings import Settings
from afm_services.gateway import health
from afm_services.gateway.health import ServiceHealth


async def test_callers_share_a_round_of_checks_for_a_second_even_if_the_first_one_leaves(monkeypatch):
    clock = Mock(monotonic=lambda: 0)
    monkeypatch.setattr(health, "time", clock)
    server = Server()
    await server.start()
    await server.report("sandbox", serving=True)
    try:
        async with open_channel(server.address, Settings()) as channel:
            services = ServiceHealth(dict.fromkeys(CONTRACTS, channel))
            leaving, staying = (asyncio.create_task(services.by_contract()) for _ in range(2))
            await asyncio.sleep(0)
            leaving.cancel()
            assert await staying == dict.fromkeys(CONTRACTS, False) | {"sandbox": True}

            await server.report("sandbox", serving=False)
            assert (await services.by_contract())["sandbox"]
            clock.monotonic = lambda: 1
            assert not (await services.by_contract())["sandbox"]
    finally:
        await server.stop(0)
