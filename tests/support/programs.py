"""Plays tasks with tests/support/own_agent.py, and stands in for the large model behind it."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from afm.agent.loop import EpisodeOptions
from afm.agent.toolbox import Toolbox
from afm.core.tasks import Task
from afm.recipe.program import ProgramSpec
from afm.runtime.settings import Settings
from afm_trainers.core.episodes import run_task
from afm_trainers.core.programs.program import open_program
from afm_trainers.core.scoring import EpisodeScorer
from tests.support.chat_models import ScriptedChatPolicy
from tests.support.stand_ins import reply

AGENT = Path(__file__).with_name("own_agent.py")
COMMAND = (sys.executable, "-S", "-P", str(AGENT))


def task_to(do="reply", answers=("4",), **metadata):
    return Task(id="sum", question="What is 2+2?", answers=answers, metadata={"do": do, **metadata})


@asynccontextmanager
async def player(services, *turns, policy=None, settings=None, **spec):
    """Yields a function that plays a task. All of its episodes are one run's."""
    spec = ProgramSpec(**{"command": None if "url" in spec else COMMAND} | spec)
    async with open_program(spec, "default", services, settings or Settings()) as program:

        async def play(task):
            model = policy or ScriptedChatPolicy(*turns or ["4"])
            tools = Toolbox(services, model.habits.tools)
            scorer = EpisodeScorer(services.reward, "default", "", "exact")
            return await run_task(task, model, tools, scorer, EpisodeOptions(), program=program)

        yield play


async def play_with(services, task, *turns, **more):
    async with player(services, *turns, **more) as play:
        return await play(task)


async def until_ended(pids):
    """A process that nobody has reaped has ended too."""
    async with asyncio.timeout(60):
        for pid in pids:
            try:
                while Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z":
                    await asyncio.sleep(0.02)
            except (FileNotFoundError, ProcessLookupError):
                continue


async def large_model(request):
    """Plays both of the agents. Each call reads 500 tokens and writes 20."""
    messages = (await request.json())["messages"]
    system, question, last = messages[0]["content"], messages[-1]["content"], messages[-1]
    if last["role"] == "tool":
        message = {"content": last["content"].split()[-1] if system == "You manage." else f"It is {last['content']}"}
    elif system in ("You manage.", "You calculate."):
        terms = question.split()[-1].rstrip("?")
        name, arguments = ("run_python", {"code": f"print({terms})"})
        if system == "You manage.":
            name, arguments = "ask_calculator", {"request": f"Add up {terms}"}
        call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        message = {"content": None, "tool_calls": [call]}
    else:
        message = {"content": "4"}
    choice = {"message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    return reply(200, {"choices": [choice], "usage": {"prompt_tokens": 500, "completion_tokens": 20}})
