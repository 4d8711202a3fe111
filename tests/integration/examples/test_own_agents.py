"""The agents of examples/own-agent, as the processes that the platform starts, with their real frameworks and tools."""

import asyncio
import json
import sys

import pytest

from afm.agent.loop import EpisodeOptions
from afm.agent.native.template_traits import reply_traits
from afm.agent.toolbox import Toolbox
from afm.client.rollout import open_rollout
from afm.core.habits import Limits
from afm.core.rollouts import RolloutLimits
from afm.core.tasks import Task
from afm.core.trajectory import Author, Verdict
from afm.ports.model import FinishReason
from tests.support.chat_models import ScriptedChatPolicy, chat_template
from tests.support.command import ROOT
from tests.support.programs import play_with
from tests.support.rollouts import ids_of, sampled_texts
from tests.support.served import thinking

TASK = Task(id="trip", question="What money do I need at the end of my trip?", answers=("Lari",))
CITIES = ["Bergen", "Cusco", "Kisumu", "Osaka", "Nowhere at all", "Tartu", "São Paulo", "Kutaisi"]


def call(tool, **arguments):
    """With spacing that no chat template would give it."""
    return f'<tool_call>\n{{"name":"{tool}",  "arguments":{json.dumps(arguments, ensure_ascii=False)}}}\n</tool_call>'


def code(line):
    return f"Thought: Next.\n<code>\n{line}\n</code>"


CALLING = [
    *(thinking(f"Next is {city}.", f"Wait.\n{call('find_city', city=city)}") for city in CITIES),
    f"{call('find_country', country='Georgia')}\n{call('find_country', country='Peru')}",
    "Lari",
]
CODING = [
    *(code(f"print(find_city({city!r}))") for city in CITIES[1:]),
    code("print(find_river('Rioni'))"),  # It fails, and the model is told why.
    code("print(find_country('Georgia'))"),
    code("final_answer('Lari')"),
]


class Sampler(ScriptedChatPolicy):
    """Like an engine, it samples no end token after a stop string."""

    name = "team/atlas"  # The Agents SDK takes what precedes a slash for a provider.

    def __init__(self, turns, template):
        super().__init__(*turns, template=template, limits=Limits(context_length=32_768))
        self.samples = []

    async def write_turn(self, request):
        sample = await super().write_turn(request)
        if sample.text.endswith(tuple(request.stop)):
            cut = {"token_ids": sample.token_ids[:-1], "logprobs": sample.logprobs[:-1]}
            sample = sample.model_copy(update=cut | {"finish_reason": FinishReason.STOP_STRING})
        self.samples.append(sample)
        return sample


def assert_is_what_was_sampled(trajectory, sampler):
    """Each turn is recorded once, with the sampler's ids, and after the very ids that the sampler was given."""
    recorded = [
        (ids_of(branch.segments[:at]), segment.token_ids, segment.logprobs)
        for branch in trajectory.branches
        for at, segment in enumerate(branch.segments)
        if segment.author is Author.MODEL
    ]
    assert recorded == [
        (ids_of(request.context), sample.token_ids, sample.logprobs)
        for request, sample in zip(sampler.requests, sampler.samples, strict=True)
    ]


@pytest.mark.parametrize("framework", ["openai_agents", "langgraph", "smolagents", "anthropic"])
async def test_a_ten_turn_episode_is_one_branch_with_the_samplers_ids(services, framework):
    turns, template = (CODING, "qwen2_5") if framework == "smolagents" else (CALLING, "qwen3")
    sampler = Sampler(turns, template)
    command = [sys.executable, ROOT / "tests/support/offline.py", ROOT / f"examples/own-agent/with_{framework}.py"]
    episode = await play_with(services, TASK, policy=sampler, command=list(map(str, command)))

    assert episode.verdict is Verdict.CORRECT, episode.stop_detail
    assert (sampled_texts(episode), len(turns)) == ([turns], 10)
    assert_is_what_was_sampled(episode, sampler)
    shown = "".join(segment.text for segment in episode.segments)
    assert all(fact in shown for fact in ("Country: Brazil.", "There is no such city.", "Capital: Tbilisi."))


async def smolagents_episode(services, sampler, agent_type, tools):
    import smolagents

    toolbox = Toolbox(services, sampler.habits.tools)
    async with open_rollout(sampler, toolbox, EpisodeOptions(), RolloutLimits(calls=10), trains=True) as rollout:
        model = smolagents.OpenAIModel("any", api_base=f"{rollout.url}/v1", api_key=rollout.key)
        agent = getattr(smolagents, agent_type)(list(map(smolagents.tool, tools)), model, verbosity_level=-1)
        episode = await rollout.close(str(await asyncio.to_thread(agent.run, "Count.")))
    assert episode.answer == "3"
    assert_is_what_was_sampled(episode, sampler)
    return episode


def count_letters(word: str) -> int:
    """Counts them.

    Args:
        word: Any.
    """
    return len(word)


def calling_sampler(template, *turns):
    forced = reply_traits(chat_template(template)).call_start.rpartition("\n\n")[2]  # By tool_choice=required.
    return Sampler([one.removeprefix(forced) for one in (*turns, call("final_answer", answer="3"))], template)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
async def test_ten_turns_of_smolagents_tool_calling_agent_are_one_branch(services, template):
    sampler = calling_sampler(template, *(call("count_letters", word=word) for word in (*CITIES, 'It\'s "so"\n')))
    episode = await smolagents_episode(services, sampler, "ToolCallingAgent", [count_letters])
    assert (len(episode.branches), len(sampler.samples)) == (1, 10)
    assert [(one.role, one.content) for one in episode.messages[2:4]] == [
        ("assistant", ""),
        ("tool", "Observation:\n6"),
    ]


async def test_where_smolagents_rewrites_a_turn_a_branch_starts_and_is_still_recorded_exactly(services):
    one = call("count_letters", word="a")
    for agent_type, sampler in (
        ("ToolCallingAgent", calling_sampler("qwen2_5", f"{one}\n{one}", one)),
        ("CodeAgent", Sampler([code("print(1)"), code("final_answer(3)")], "qwen3")),  # It can think.
    ):
        episode = await smolagents_episode(services, sampler, agent_type, [count_letters])
        assert (len(episode.branches), "Calling tools:\n[{'id': " in episode.messages[2].content) == (2, True)
