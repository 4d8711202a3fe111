"""Finds a fault of a program's set-up before anything has been spent."""

import asyncio

from afm.agent.loop import EpisodeOptions
from afm.agent.toolbox import Toolbox
from afm.client.scripted_policy import ScriptedActions
from afm.core.concurrency import until_first_ends
from afm.core.errors import Outage
from afm.core.tasks import Task
from afm.core.trajectory import StopReason
from afm.ports.environment import Action
from afm.ports.services import Services
from afm.recipe.program import ProgramSpec
from afm.runtime.settings import Settings
from afm_trainers.core.episodes import run_task
from afm_trainers.core.programs.program import NO_CALL, open_program
from afm_trainers.core.scoring import EpisodeScorer


async def try_program(
    spec: ProgramSpec, task: Task, scorer: EpisodeScorer, services: Services, settings: Settings
) -> None:
    """Runs it up to its first call, which no model answers. Raises what a real episode would have raised by then."""
    has_called, policy = asyncio.Event(), ScriptedActions()

    async def never_reply() -> Action:
        has_called.set()
        return await asyncio.Future[Action]()

    policy.next_action = never_reply
    tools = Toolbox(services, policy.habits.tools, scorer.project, scorer.run)

    async def play() -> None:
        async with open_program(spec, scorer.project, services, settings) as program:
            ended = await run_task(task, policy, tools, scorer, EpisodeOptions(), program=program)
        if ended.stop_reason is StopReason.OUTAGE and not ended.stop_detail.startswith(NO_CALL):
            raise Outage(f"The agent's program could not be tried: {ended.stop_detail}")

    await until_first_ends(play(), has_called.wait())
