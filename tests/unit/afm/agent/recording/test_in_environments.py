"""A program's calls in an environment, whose tools run within them and whose state they all share."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest

from afm.agent.dialects.blocks import block
from afm.agent.loop import EpisodeOptions, run_episode
from afm.agent.recording import recorder as recorder_module
from afm.agent.toolbox import Toolbox
from afm.client.environment import RemoteEnvironment
from afm.core.errors import Forbidden, Outage
from afm.core.openai_format import write_message
from afm.core.trajectory import StopReason
from afm.sdk import Environment, tool
from tests.support.environments import installed, observations, task_in
from tests.support.recording import Model, Program, said
from tests.support.rollouts import TOOLS, sampled_texts
from tests.support.sample_environments import Tally

pytestmark = pytest.mark.usefixtures("sample_environments")

TALLY = task_in("tally", seed=3)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


ADD = call("add", amount=1)


@pytest.fixture
async def opened(services):
    async with AsyncExitStack() as stack:
        yield lambda task, model: stack.enter_async_context(
            RemoteEnvironment.open(task, Toolbox(services, model.habits.tools))
        )


async def program_in(opened, task, model, **limits):
    return Program(model, environment=await opened(task, model), **limits)


class Shelves(Environment):
    @tool
    async def web_search(self, title: str):
        """Finds a book."""
        await asyncio.sleep(0.3 * (title == "Slow"))
        return title

    async def score(self, answer):
        return 1


@pytest.mark.parametrize(
    ("task", "turns", "agent"),
    [
        (TALLY, [ADD, call("add", amount=4), "Never sampled"], {}),
        (TALLY, [ADD, call("add", amount=4)], {"limits": {"steps": 2}}),
        (
            task_in("shelves", question="Look."),
            [call("web_search", title="Slow"), "Found."],
            {"limits": {"seconds": 0.05}},
        ),
        (
            task_in("shelves", question="Look."),
            [*[call("web_search", title="Emma")] * 5, block("answer", "Found.")],
            {"dialect": "web"},
        ),
    ],
    ids=["it ends the episode", "in the last step", "its own time limit", "a built-in tool's name"],
)
async def test_a_call_is_the_episode_that_the_agent_loop_plays(opened, tmp_path, task, turns, agent):
    with installed(tmp_path, shelves=Shelves, tally=Tally):
        environment = await opened(task, model := Model(*turns, **agent))
        ours = await run_episode(environment.conversation, model, environment, EpisodeOptions())
        program = await program_in(opened, task, Model(*turns, **agent))
        await program.ask(list(map(write_message, environment.conversation.messages)), None)
    theirs = program.end()
    fields = {"segments", "messages", "tools", "tool_calls", "stop_reason", "well_formed", "environment"}
    assert theirs.model_dump(include=fields) == ours.model_dump(include=fields)
    assert (theirs.stop_reason, any(one.error for one in theirs.tool_calls)) == (StopReason.ANSWERED, False)


@pytest.mark.parametrize("then", ["calls again", StopReason.CRASHED, StopReason.TIME_LIMIT])
async def test_once_the_environment_has_ended_the_episode_nothing_makes_it_wrong(opened, then):
    program = await program_in(opened, TALLY, model := Model(call("add", amount=5)), calls=1)
    assert not (await program.ask())["content"]
    if then == "calls again":
        with pytest.raises(Forbidden):
            await program.ask(said("Well?"))
    trajectory = program.end(then)
    assert (trajectory.stop_reason, trajectory.well_formed, len(model.requests)) == (StopReason.ANSWERED, True, 1)
    assert [(one.reply.role, one.reply.content) for one in program.recorder.calls] == [("assistant", "")]


async def test_a_programs_tool_takes_the_place_of_the_environments_of_that_name(opened):
    program = await program_in(opened, TALLY, Model(ADD))
    reply = await program.ask(tools=[*TOOLS, {"name": "add", "description": "The program's."}])
    trajectory = program.end()
    assert reply["tool_calls"][0]["function"]["name"] == "add"
    assert [one.name for one in trajectory.tools] == ["misbehave", "weather", "add"]
    assert trajectory.program_tools == ("weather", "add")


async def test_a_choice_of_no_tool_withholds_only_the_programs(opened):
    program = await program_in(opened, TALLY, Model(ADD, "Done."))
    await program.ask(tool_choice="none")
    trajectory = program.end()
    assert ([one.name for one in trajectory.tools], observations(trajectory)[-1]) == (["add", "misbehave"], "Total: 1")


async def test_one_call_is_given_only_the_room_that_the_record_has_left(opened, monkeypatch):
    monkeypatch.setattr(recorder_module, "MAX_RECORDED_TOKENS", 10_000)
    model = Model("Ready.", call("add", amount=0))
    program = await program_in(opened, task_in("tally", {"latestOnly": True}), model)
    await program.ask(said("Ready? " * 700))
    await program.ask()
    trajectory = program.end()
    sizes = [sum(segment.size for segment in branch.segments) for branch in trajectory.branches]
    assert trajectory.stop_reason is StopReason.TOKEN_LIMIT
    assert sum(sizes[:-2]) <= 10_000 < sum(sizes[:-1])


@pytest.mark.parametrize(("first", "reason"), [(ADD, StopReason.OUTAGE), (call("none"), StopReason.ANSWERED)])
@pytest.mark.parametrize("lost", ["to an outage", "to a time-out", "on the way back"])
async def test_a_retry_makes_a_call_good_only_if_that_had_not_acted(opened, first, reason, lost):
    second = {"to an outage": Outage("Down"), "to a time-out": asyncio.Event(), "on the way back": "Lost."}[lost]
    program = await program_in(opened, TALLY, model := Model(first, second, "Done."))
    asked = await program.start(retries=0)
    while len(model.script) > 1:
        await asyncio.sleep(0.01)
    if lost == "to a time-out":
        asked.cancel()
    await asyncio.gather(asked, return_exceptions=True)
    await asyncio.gather(program.ask(retries=1), return_exceptions=True)
    assert program.end().stop_reason is reason


@pytest.mark.parametrize(
    ("ending", "reason"), [(StopReason.ANSWERED, StopReason.OUTAGE), (StopReason.CRASHED, StopReason.CRASHED)]
)
async def test_actions_that_the_record_lacks_earn_no_score_and_excuse_no_crash(opened, ending, reason):
    program = await program_in(opened, TALLY, model := Model(ADD, asyncio.Event(), "Nonsense"))
    slower = await program.start(said("Add."))
    while len(model.script) > 1:
        await asyncio.sleep(0.01)
    await program.ask(said("Say something."))
    slower.cancel()
    await asyncio.wait([slower])
    assert program.end(ending).stop_reason is reason


async def test_calls_that_are_repeated_on_purpose_act_on_one_state_and_are_all_recorded(opened):
    program = await program_in(opened, TALLY, Model(ADD, "One.", ADD, "Two."))
    for _ in range(2):
        await program.ask(retries=0)
    trajectory = program.end()
    assert (trajectory.stop_reason, sampled_texts(trajectory)) == ("answered", [[ADD, "One."], [ADD, "Two."]])
    assert observations(trajectory)[-1] == "Total: 2"
