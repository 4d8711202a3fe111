"""The patterns that the frameworks' own guides teach, inside rollouts: handoffs, agents as tools, and sessions."""

import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from afm.agent.loop import EpisodeOptions
from afm.agent.toolbox import Toolbox
from afm.client.rollout import open_rollout
from afm.core.rollouts import RolloutLimits
from tests.support.chat_models import ScriptedChatPolicy
from tests.support.rollouts import sampled_texts
from tests.support.served import Trip

QUESTION = "Where is it warm?"
TRIP = '{"city": "Lima", "by_train": false}'


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def weather(city: str) -> str:
    """Of a city."""
    return f"Sun in {city}."


WEATHER = call("weather", city="Lima")


@pytest.fixture
def playing(services):
    """Once the block has ended, `branches` has the numbers of the turns that each branch trains on."""

    @asynccontextmanager
    async def play(*turns, template="qwen2_5"):
        import openai

        policy = ScriptedChatPolicy(*turns, template=template)
        tools = Toolbox(services, policy.habits.tools, "default")
        async with (
            open_rollout(policy, tools, EpisodeOptions(), RolloutLimits(), trains=True) as rollout,
            openai.AsyncOpenAI(base_url=f"{rollout.url}/v1", api_key=rollout.key) as client,
        ):
            yield (played := SimpleNamespace(openai=client, rollout=rollout))
            trajectory = await rollout.close("Lima")
        assert (trajectory.stop_reason, rollout.refusal) == ("answered", "")
        played.branches = [[turns.index(text) for text in texts] for texts in sampled_texts(trajectory)]
        played.prompts = ["".join(segment.text for segment in request.context) for request in policy.requests]

    return play


@pytest.fixture
def agents():
    import agents

    agents.set_tracing_disabled(True)
    return agents


async def run(agents, played, agent, given=QUESTION, use_responses=True, **config):
    provider = agents.OpenAIProvider(openai_client=played.openai, use_responses=use_responses)
    return await agents.Runner.run(agent, given, run_config=agents.RunConfig(model_provider=provider, **config))


@pytest.mark.parametrize("use_responses", [True, False])
@pytest.mark.parametrize("history", ["whole", "without tools", "nested", "summarised"])
async def test_an_agent_goes_on_from_a_handoff_in_a_branch_of_its_own(agents, playing, history, use_responses):
    from agents.extensions import handoff_filters

    config = {
        "whole": {},
        "without tools": {"handoff_input_filter": handoff_filters.remove_all_tools},
        "nested": {"nest_handoff_history": True},
        "summarised": {"nest_handoff_history": True, "handoff_history_mapper": agents.default_handoff_history_mapper},
    }[history]
    guide = agents.Agent(name="Guide", instructions="Guide them.", tools=[agents.function_tool(weather)])
    triage = agents.Agent(name="Triage", instructions="Hand on.", handoffs=[guide])
    async with playing(f"One moment.\n{call('transfer_to_guide')}", WEATHER, "Lima") as played:
        result = await run(agents, played, triage, use_responses=use_responses, **config)
    # For Chat Completions, the SDK itself moves the guide's call into the message of the triage that precedes it.
    own = [[1], [2]] if history == "without tools" and not use_responses else [[1, 2]]
    assert (result.last_agent, result.final_output, played.branches) == (guide, "Lima", [[0], *own])
    assert all(text in played.prompts[1] for text in ("Guide them.", QUESTION, "One moment."))


async def test_an_agent_as_a_tool_is_a_branch_and_its_caller_goes_on_to_a_typed_output_and_a_next_turn(agents, playing):
    guide = agents.Agent(name="Guide", instructions="Guide them.", output_type=Trip)
    manager = agents.Agent(name="Manager", tools=[guide.as_tool("ask_guide", "Knows places.")])
    async with playing(call("ask_guide", input="Where?"), TRIP, "Lima", "By air.") as played:
        first = await run(agents, played, manager)
        second = await run(agents, played, manager, [*first.to_input_list(), {"role": "user", "content": "How?"}])
    assert (first.new_items[1].output, second.final_output) == (Trip(city="Lima", by_train=False), "By air.")
    assert played.branches == [[], [0, 2, 3]]  # What a schema has constrained is not trained on.


@pytest.mark.parametrize("use_responses", [True, False])
async def test_the_sdks_settings_for_openais_models_leave_the_prompt_as_it_is_served(agents, playing, use_responses):
    async with playing("Lima", template="qwen3") as played:
        for model in (None, "gpt-5", "ours:1", agents.OpenAIResponsesModel("ours:1", played.openai)):
            await run(agents, played, agents.Agent(name="Guide", model=model), use_responses=use_responses)
            await run(agents, played, agents.Agent(name="Guide"), use_responses=use_responses, model=model)
        defaults = {"reasoning": {"effort": "none"}, "text": {"verbosity": "low"}}
        reply = await played.openai.responses.create(model="gpt-5.5", input=QUESTION, **defaults)
    assert (len(set(played.prompts)), reply.afm["ignored"]) == (1, ["reasoning.effort", "text.verbosity"])


async def test_a_session_is_streamed_and_goes_on_in_one_branch(agents, playing):
    guide, session = agents.Agent(name="Guide", tools=[agents.function_tool(weather)]), agents.SQLiteSession("trip")
    async with playing(WEATHER, "Lima", "By air.") as played:
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=played.openai))
        for question in (QUESTION, "How?"):
            result = agents.Runner.run_streamed(guide, question, session=session, run_config=config)
            assert [event async for event in result.stream_events()]
    session.close()
    assert (result.final_output, played.branches) == ("By air.", [[0, 1, 2]])


async def test_a_prefilled_reply_that_is_sent_back_whole_stays_on_its_branch(playing):
    import anthropic

    async with (
        playing(" Lima</city>", " Peru", "Yes.") as played,
        anthropic.AsyncAnthropic(base_url=played.rollout.url, api_key=played.rollout.key) as client,
    ):
        messages = []
        for question, prefill in ((QUESTION, "<city>"), ("In which country?", "In"), ("Really?", "")):
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": prefill}]
            reply = await client.messages.create(model="theirs", max_tokens=100, messages=messages)
            messages[-1]["content"] += reply.content[0].text
    assert ([one["content"] for one in messages[1::2]], played.branches) == (
        ["<city> Lima</city>", "In Peru", "Yes."],
        [[0, 1, 2]],
    )
