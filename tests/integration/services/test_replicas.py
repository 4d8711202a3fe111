"""What a service needs to be one pod among several."""

import asyncio
import os
import subprocess
from contextlib import AsyncExitStack

import pytest
from pydantic import SecretStr

from afm.client.connection import connect, open_channel
from afm.core.errors import InvalidInput, Outage
from afm.core.trajectory import Verdict
from afm.ports.reward import ScoreRequest, ScoreResponse
from afm.runtime.files.scratch import Scratch
from afm.runtime.grpc.server import READY, Server, is_serving
from afm.runtime.settings import load_settings
from afm_cli.host import embedded
from afm_cli.host.doctor import _check_remote_service
from afm_services.sandbox.service import SandboxService
from afm_services.store.startup import wait_for_store
from tests.support.command import AFM
from tests.support.postgres import free_port
from tests.support.workers import until

REQUEST = ScoreRequest(prediction="a", answers=["a"])


class Replica:
    def __init__(self):
        self.calls, self.released = 0, asyncio.Event()

    async def score(self, request):
        self.calls += 1
        if request.prediction == "slow":
            await self.released.wait()
        return ScoreResponse(verdict=Verdict.CORRECT)

    choose = check_verifier = score


async def test_calls_take_turns_and_none_fails_as_connections_end():
    async with AsyncExitStack() as stack:
        replicas, addresses = [Replica(), Replica()], []
        for replica in replicas:
            server = Server(connection_seconds=0.1)
            server.add("reward", replica)
            await server.start()
            stack.push_async_callback(server.stop, 0)
            addresses.append(server.address)
        services = await stack.enter_async_context(connect(f"ipv4:{','.join(addresses)}"))
        slow = asyncio.create_task(services.reward.score(ScoreRequest(prediction="slow", answers=["a"])))

        # A connection that has only ever been opened is ended too, which is what makes a client look again.

        async with open_channel(addresses[0]) as idle:
            await idle.channel_ready()
            ended = asyncio.create_task(idle.wait_for_state_change(idle.get_state()))
            for _ in range(30):
                await asyncio.gather(*(services.reward.score(REQUEST) for _ in range(10)), asyncio.sleep(0.01))
            await asyncio.wait_for(ended, 30)

        assert min(replica.calls for replica in replicas) > 60
        assert sum(replica.calls for replica in replicas) == 301
        for replica in replicas:
            replica.released.set()
        assert (await slow).verdict is Verdict.CORRECT


async def test_the_sandbox_is_ready_only_while_its_jail_works(settings, monkeypatch):
    async def broken(self, request):
        raise Outage("nsjail cannot start")

    monkeypatch.setattr(embedded, "_SANDBOX_CHECK_SECONDS", 0.05)
    with Scratch.under(settings.home) as scratch:
        hosted = embedded.embedded_services(settings, scratch, offered=["sandbox"], probe=True)
        async with hosted as address, open_channel(address) as channel:
            assert await is_serving(channel, READY, 30)
            assert (await _check_remote_service("sandbox", address, settings)).ok
            assert not (await _check_remote_service("search", address, settings)).ok
            monkeypatch.setattr(SandboxService, "execute", broken)
            while await is_serving(channel, READY, 30):
                await asyncio.sleep(0.02)
            assert await is_serving(channel, "", 30)
            assert not (await _check_remote_service("sandbox", address, settings)).ok


async def test_a_store_waits_for_its_database(settings, postgres, database_url):
    settings, said = settings.model_copy(update={"database_url": SecretStr(database_url)}), []
    with postgres.stopped():
        with pytest.raises(Outage, match="Cannot use PostgreSQL"):
            await wait_for_store(settings, said.append, 0)
        waiting = asyncio.create_task(wait_for_store(settings, said.append))
        await until(lambda: said)
    await waiting
    assert len(said) == 1


async def test_a_worker_is_ready_once_it_has_its_broker(tmp_path, valkey):
    port = free_port()
    command = [*AFM, "worker", "--health-port", str(port), "--home", str(tmp_path)]
    with subprocess.Popen(command, env=os.environ | {"AFM_BROKER_URL": valkey.url}) as process:
        try:
            async with open_channel(f"127.0.0.1:{port}") as channel:
                while not await is_serving(channel, READY, 30):
                    assert process.poll() is None
                    await asyncio.sleep(0.1)
        finally:
            process.terminate()
    assert process.returncode == 0


def test_a_blank_address_is_unset_and_a_host_is_an_ip_address(monkeypatch):
    monkeypatch.setenv("AFM_ADDRESSES__MODEL", "")
    monkeypatch.setenv("AFM_ADDRESSES__STORE", "dns:///store.:50052")
    assert load_settings().addresses == {"store": "dns:///store.:50052"}
    with pytest.raises(InvalidInput, match="AFM_HOST"):
        load_settings(host="everywhere")
