"""A gateway that goes away for a while, which a program can hide."""

import asyncio
import socket

from afm.agent.options import EpisodeOptions
from afm.agent.toolbox import Toolbox
from afm.client.rollout import open_rollout
from afm.core.rollouts import RolloutLimits
from afm.core.trajectory import StopReason
from afm.runtime.http.errors import ProviderError
from afm.runtime.settings import Settings
from afm_cli.host.platform import open_platform
from afm_services.agent.rollouts.replicas import Gateway
from afm_services.gateway.server import serve_gateway
from tests.support.chat_models import ScriptedChatPolicy


async def test_a_gateway_that_is_back_by_the_end_was_an_outage_of_the_rollouts_open_meanwhile(tmp_path, monkeypatch):
    was_missed, status_of = asyncio.Event(), Gateway._status

    async def noting_a_failure(*arguments):
        try:
            return await status_of(*arguments)
        except ProviderError:
            was_missed.set()
            raise

    monkeypatch.setattr(Gateway, "_status", noting_a_failure)
    with socket.socket() as kept:  # It keeps the port ours while no gateway listens there.
        kept.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        kept.bind(("127.0.0.1", 0))
        port, policy = kept.getsockname()[1], ScriptedChatPolicy()
        settings = Settings(home=tmp_path, gateway_url=f"http://127.0.0.1:{port}")
        async with open_platform(settings, "default") as platform, asyncio.timeout(120):
            opening = (policy, Toolbox(platform.services, policy.habits.tools), EpisodeOptions(), RolloutLimits())
            async with open_rollout(*opening) as early:
                await was_missed.wait()
                async with serve_gateway(platform.address, port, settings), open_rollout(*opening) as late:
                    hit, spared = await early.close("A guess"), await late.close("Lima")
    assert (hit.stop_reason, spared.stop_reason) == (StopReason.OUTAGE, StopReason.ANSWERED)
    assert "took no calls for a part of the rollout" in hit.stop_detail
