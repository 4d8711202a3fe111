"""A part that is down, a role that is too low and keys that go unchecked are each named, with what to do."""

import asyncio
import socket

import pytest
from typer.testing import CliRunner

from afm import sdk
from afm.client.connection import connect
from afm.core.errors import Forbidden, Outage
from afm.ports.access import ListKeysRequest
from afm.ports.agent import AskRequest, AskStreamRequest
from afm.ports.reward import ScoreRequest
from afm.runtime.settings.access import AccessSettings
from afm_cli.host import serving as hosting
from afm_cli.main import app
from tests.support.command import afm_here
from tests.support.runs import serving
from tests.support.saved_homes import SAVED, unpack
from tests.support.with_keys import bearer, platform_with_keys

SCORING = ScoreRequest(answers=["a"])


@pytest.fixture
def nobody():
    """An address that refuses connections."""
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{deaf.getsockname()[1]}"


def down(service, address):
    return (
        f"The {service} service at {address} does not answer. Start it with `afm serve {service}` or `afm up`, "
        "or check the address and whether it takes TLS"
    )


async def test_a_model_that_is_down_is_named_once_to_every_kind_of_caller(tmp_path, nobody, monkeypatch):
    async with platform_with_keys(unpack(SAVED[-1], tmp_path), addresses={"model": nobody}) as keyed:
        secret, said = (await keyed.key("caller", "default")).secret, []
        async with sdk.AsyncClient(keyed.address, api_key=secret) as client:
            for asking in (client.ask("Why?"), anext(client.stream("Why?"))):
                with pytest.raises(Outage) as failure:
                    await asking
                said.append(str(failure.value))

        chat = {"model": "quickstart", "messages": [{"role": "user", "content": "Why?"}]}
        reply = await keyed.http.post("/v1/chat/completions", json=chat, headers=bearer(secret))
        said.append(reply.json()["error"]["message"])
        reply = await keyed.http.post("/console/api/ask", json={"ask": {"question": "Why?"}}, headers=bearer(secret))
        said.append(reply.json()["detail"])

        monkeypatch.setenv("AFM_ADDRESS", keyed.address)
        monkeypatch.setenv("AFM_API_KEY", secret)
        with pytest.raises(Outage) as failure:
            await asyncio.to_thread(afm_here, "ask", "Why?", "--home", tmp_path / "laptop")
    assert [*said, str(failure.value)] == [down("model", nobody)] * 5


async def test_the_part_that_was_dialled_is_named(nobody):
    with sdk.Client(nobody) as client, pytest.raises(Outage) as failure:
        client.models()
    assert str(failure.value) == down("agent", nobody)
    async with connect(nobody) as services:
        with pytest.raises(Outage) as failure:
            await services.access.list_keys(ListKeysRequest())
    assert str(failure.value) == down("store", nobody)


async def test_a_wrong_server_failed_tls_and_one_that_stops_are_told_apart():
    class Reward:
        entered = asyncio.Event()

        async def score(self, request):
            self.entered.set()
            await asyncio.Event().wait()

        async def check_verifier(self, request):
            raise NotImplementedError

        choose = check_verifier

    async with serving(reward=Reward()) as (server, services):
        with pytest.raises(Outage, match=f"^The server at {server.address} has no afm.v1.AgentService/AskStream"):
            await anext(services.agent.ask_stream(AskStreamRequest(ask=AskRequest(question="Why?"))))
        async with connect(server.address, settings=AccessSettings(tls_name="afm.test")) as by_tls:
            with pytest.raises(Outage, match="TLS failed"):
                await by_tls.reward.score(SCORING)
        running = asyncio.create_task(services.reward.score(SCORING))
        await Reward.entered.wait()
        await server.stop(0)
        with pytest.raises(Outage, match=f"^The reward service at {server.address} (stopped|does not answer)"):
            await running


async def test_a_refusal_names_the_role_for_the_whole_action(tmp_path, monkeypatch):
    commands = {
        ("rollback", "m"): "promoter",
        ("promote", "m:1"): "promoter",
        ("promote", "m:1", "--override", "So."): "promoter",
        ("models",): "trainer",
        ("audit",): "admin",
        ("requests", "delete", "--older-than", "0s"): "admin",
    }
    async with platform_with_keys(tmp_path / "site") as keyed:
        monkeypatch.setenv("AFM_ADDRESS", keyed.address)
        monkeypatch.setenv("AFM_API_KEY", (await keyed.key("caller", "default")).secret)
        for words, role in commands.items():
            with pytest.raises(Forbidden, match=f"takes the role {role}, and this key's is caller.*--role {role}"):
                await asyncio.to_thread(afm_here, *words, "--home", tmp_path / "laptop")
        monkeypatch.setenv("AFM_API_KEY", (await keyed.key("promoter", "red")).secret)
        with pytest.raises(Forbidden, match="project"):
            await asyncio.to_thread(afm_here, "rollback", "m", "--home", tmp_path / "laptop")


def test_afm_up_says_when_it_does_not_check_the_keys_that_were_made(tmp_path, monkeypatch):
    create, while_up = ["keys", "create", "shop", "--project", "red", "--home", str(tmp_path)], []

    async def make_a_key_and_stop(ready_line):
        while_up.append((await asyncio.to_thread(CliRunner().invoke, app, create)).stderr)

    def up():
        words = ["up", "--host", "127.0.0.1", "--grpc-port", "0", "--http-port", "0", "--home", str(tmp_path)]
        return CliRunner().invoke(app, words, catch_exceptions=False).stderr

    monkeypatch.setattr(hosting, "_until_stopped", make_a_key_and_stop)
    said = [up(), up()]
    monkeypatch.setenv("AFM_SERVICE_KEY", "s" * 24)
    said.append(up())
    assert ["Keys are not checked" in text for text in said] == [False, True, False]
    assert ["Keys are not checked" in text for text in while_up] == [True, True, False]
