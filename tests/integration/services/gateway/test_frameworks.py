"""Agent frameworks with their default settings, inside rollouts. They are slow to import, so each test has its own."""

from contextlib import asynccontextmanager

import pytest

from afm.agent.loop import EpisodeOptions
from afm.agent.toolbox import Toolbox
from afm.client.rollout import open_rollout
from afm.core.rollouts import RolloutLimits
from tests.support.chat_models import ScriptedChatPolicy
from tests.support.rollouts import calling, ids_of, sampled_texts
from tests.support.served import thinking

QUESTION = "Where is it warm?"
TURNS = [thinking(f"Try {number}.", f"Wait.\n{calling(f'City {number}', 'Oslo')}") for number in range(3)] + ["Lima"]


def weather(city: str, days: float) -> str:
    """Of a city."""
    return f"Sun in {city}."


@pytest.fixture
def one_branch(services):
    """Gives a rollout's variables, and checks that the program's calls were one branch, with the sampler's ids."""

    @asynccontextmanager
    async def rollout_variables():
        policy = ScriptedChatPolicy(*TURNS, template="qwen3")
        tools = Toolbox(services, policy.habits.tools, "default")
        async with open_rollout(policy, tools, EpisodeOptions(), RolloutLimits(), trains=True) as rollout:
            yield rollout.variables
            trajectory = await rollout.close("Lima")
        assert (sampled_texts(trajectory), trajectory.well_formed, rollout.refusal) == ([TURNS], True, "")
        assert ids_of(trajectory.segments[:-1]) == ids_of(policy.requests[-1].context)
        assert "Sun in City 2." in trajectory.text

    return rollout_variables


def openai_options(variables):
    return {"base_url": variables["OPENAI_BASE_URL"], "api_key": variables["OPENAI_API_KEY"]}


def anthropic_options(variables):
    return {"base_url": variables["ANTHROPIC_BASE_URL"], "api_key": variables["ANTHROPIC_API_KEY"]}


@pytest.mark.parametrize(("use_responses", "stream"), [(True, False), (True, True), (False, False)])
async def test_the_openai_agents_sdk(one_branch, use_responses, stream):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    agent = agents.Agent(name="Guide", instructions="Be brief.", tools=[agents.function_tool(weather)])
    # The SDK's own client is shared, and would keep connections of an earlier test's event loop.
    async with one_branch() as variables, openai.AsyncOpenAI(**openai_options(variables)) as client:
        provider = agents.OpenAIProvider(openai_client=client, use_responses=use_responses)
        config = agents.RunConfig(model_provider=provider)
        if stream:
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, QUESTION, run_config=config)
        assert result.final_output == "Lima"


@pytest.mark.parametrize("stream", [False, True])
async def test_anthropics_tool_runner(one_branch, stream):
    import anthropic

    @anthropic.beta_async_tool(name="weather")
    async def tool(city: str, days: float) -> str:
        return weather(city, days)

    async with one_branch() as variables, anthropic.AsyncAnthropic(**anthropic_options(variables)) as client:
        asked = {"model": "theirs", "messages": [{"role": "user", "content": QUESTION}]}
        assert (await client.messages.count_tokens(**asked)).input_tokens > len(QUESTION)
        runner = client.beta.messages.tool_runner(**asked, max_tokens=1000, tools=[tool], stream=stream)
        assert (await runner.until_done()).content[0].text == "Lima"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["responses", "messages"])
async def test_langchains_clients(one_branch, route, stream):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    async with one_branch() as variables:
        if route == "responses":
            model = ChatOpenAI(model="theirs", use_responses_api=True, streaming=stream, **openai_options(variables))
        else:
            thinks = {"type": "adaptive"}
            model = ChatAnthropic(model="theirs", thinking=thinks, streaming=stream, **anthropic_options(variables))
        model, messages = model.bind_tools([function := tool(weather)]), [("system", "Be brief."), ("user", QUESTION)]
        while (reply := await model.ainvoke(messages)).tool_calls:
            messages += [reply, *map(function.invoke, reply.tool_calls)]
        assert (reply.text, reply.usage_metadata["output_tokens"]) == ("Lima", 5)
        assert reply.usage_metadata["input_tokens"] > len(QUESTION)


async def test_a_tag_dialects_episode_comes_as_reasoning_and_extends_when_it_is_sent_back(services):
    import openai

    call = '{"name": "weather", "arguments": {"city": "Lima"}}'
    opening = (
        f"<classification>\nagentic_agent\n</classification>\n<plan>\nAsk.\n</plan>\n<tool_call>\n{call}\n</tool_call>"
    )
    policy = ScriptedChatPolicy(opening, "<answer>\nLima\n</answer>", dialect="a2fm")
    tools = Toolbox(services, policy.habits.tools, "default")
    async with (
        open_rollout(policy, tools, EpisodeOptions(), RolloutLimits()) as rollout,
        openai.AsyncOpenAI(**openai_options(rollout.variables)) as client,
    ):
        asked = {"model": "theirs", "tools": [{"type": "function", "name": "weather"}]}
        items = [{"role": "user", "content": QUESTION}]
        async with client.responses.stream(**asked, input=items) as stream:
            episode, made = (await stream.get_final_response()).output
        items += [episode, made, {"type": "function_call_output", "call_id": made.call_id, "output": "Sun."}]
        answer = (await client.responses.create(**asked, input=items)).output_text
        trajectory = await rollout.close(answer)
    assert (episode.content[0].text, answer, len(trajectory.branches)) == (opening, "Lima", 1)
