"""Only the time that a policy causes counts against it, and a service that hangs is an outage."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from afm.agent.dialects.a2fm import call_block
from afm.agent.dialects.base import ToolResult
from afm.agent.dialects.blocks import block
from afm.agent.loop import EpisodeOptions, run_episode
from afm.agent.toolbox import Toolbox
from afm.core.concurrency import map_bounded
from afm.core.habits import ToolHabits, ToolName
from afm.core.trajectory import StopReason, Verdict
from afm.ports.reward import ScoreRequest
from afm.ports.sandbox import ExecuteRequest
from afm_trainers.rl.advantages import RolloutGroup
from afm_trainers.rl.batches import RolloutBatch
from afm_trainers.rl.metrics import batch_metrics
from tests.support.models import PLAN, ScriptedPolicy

ANSWER = block("answer", "Oban")
SEARCH = call_block(ToolName.SEARCH, query="otter")


def code(text):
    return call_block(ToolName.CODE, code=text)


def run_one(policy, tools, **options):
    return run_episode("Where?", policy, tools, EpisodeOptions(**options))


class InstantTools:
    def check(self, call):
        return call

    async def result_of(self, call):
        return ToolResult("Oban.", code_seconds=0.15 if call.name == ToolName.CODE else 0)


async def test_2048_episodes_on_8_slots_end_as_they_do_one_at_a_time():
    scripts = [
        [PLAN + SEARCH, ANSWER],
        [PLAN + SEARCH, *[SEARCH] * 4, ANSWER],
        [PLAN + SEARCH, block("answer", "Perth")],
        [PLAN + code("slow()"), code("slow()"), ANSWER],
    ]
    slots, waits = asyncio.Semaphore(8), []

    class Queued(ScriptedPolicy):
        async def write_turn(self, request):
            asked = time.monotonic()
            async with slots:
                waits.append(time.monotonic() - asked)
                await asyncio.sleep(0.002)
                return await super().write_turn(request)

    async def ending(script):
        played = await run_one(Queued(*script, seconds=0.25), InstantTools())
        return played.stop_reason, played.answer

    alone = await map_bounded(ending, scripts, 1)
    assert alone == [*[(StopReason.ANSWERED, town) for town in ("Oban", "Oban", "Perth")], (StopReason.TIME_LIMIT, "")]
    assert await map_bounded(ending, scripts * 512, 2048) == alone * 512
    assert max(waits) > 0.25


async def test_a_steps_metrics_have_the_share_that_timed_out():
    scripts = [[PLAN + code("slow()")], *[[PLAN + SEARCH, ANSWER]] * 3]
    played = [await run_one(ScriptedPolicy(*script, seconds=0.25), InstantTools()) for script in scripts]
    rollouts = [one.model_copy(update={"verdict": Verdict.WRONG}) for one in played]
    group = RolloutGroup(rollouts, [0] * 4, [0] * 4)
    assert batch_metrics(RolloutBatch(1, [group], [group], seconds=1))["timed_out_share"] == 0.25


async def test_a_stalled_event_loop_ends_no_episode():
    async def stalled():
        time.sleep(0.6)
        await asyncio.sleep(0.01)
        return PLAN + SEARCH

    assert (await run_one(ScriptedPolicy(stalled, ANSWER, seconds=0.3), InstantTools())).answer == "Oban"


async def test_a_snippet_is_charged_for_its_run_and_not_for_the_queue(start):
    tools = Toolbox(await start(sandbox_workers=1, sandbox_queue=3), ToolHabits())
    short, endless = (code(f"import time; time.sleep({seconds})") for seconds in (0.3, 1000))
    policies = [ScriptedPolicy(PLAN + call, ANSWER, seconds=1.5) for call in [endless, *[short] * 5]]
    await run_one(ScriptedPolicy(PLAN + code("1"), ANSWER), tools)
    played = await asyncio.gather(*(run_one(policy, tools) for policy in policies))
    assert [one.stop_reason for one in played] == [StopReason.TIME_LIMIT, *[StopReason.ANSWERED] * 5]


async def test_the_code_verifier_waits_for_room_in_the_sandbox(start):
    reward = (await start(sandbox_workers=1, sandbox_queue=0)).reward
    case = ScoreRequest(verifier="code", prediction="print(input())", answers=['{"inputs": ["1"], "outputs": ["1"]}'])
    assert [scored.score for scored in await asyncio.gather(*map(reward.score, [case] * 3))] == [1] * 3


@pytest.mark.parametrize("mode", ["warm", "fresh"])
async def test_a_snippet_is_not_charged_for_its_wait_for_a_core(start, mode):
    crowded = """
import os, time
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
began = time.monotonic()
os.fork(), os.fork()
while time.monotonic() < began + 2.5:
    pass
"""
    sandbox = (await start(sandbox_mode=mode, sandbox_seconds=2, sandbox_workers=1)).sandbox
    result = await sandbox.execute(ExecuteRequest(code=crowded))
    assert (result.status, result.stderr) == ("ok", "")


@pytest.mark.parametrize("call", [SEARCH, code("1")])
async def test_a_tool_that_hangs_is_an_outage(call, monkeypatch):
    monkeypatch.setattr("afm.agent.loop._JAIL_START_SECONDS", 0)
    hung = SimpleNamespace(search=lambda request: asyncio.Future(), execute=lambda request: asyncio.Future())
    tools = Toolbox(SimpleNamespace(search=hung, sandbox=hung), ToolHabits())
    played = await run_one(ScriptedPolicy(PLAN + call, seconds=0.1), tools)
    assert (played.stop_reason, "no reply in" in played.stop_detail) == (StopReason.OUTAGE, True)


async def test_a_callers_own_deadline_is_an_outage():
    played = await run_one(ScriptedPolicy(asyncio.Future), None, wall_seconds=0.05)
    assert played.stop_reason is StopReason.OUTAGE
