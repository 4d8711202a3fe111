"""A program's episode beside its environment: which starts first, which ends it, and what the model's tokens cost."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from afm.agent.loop import EpisodeOptions
from afm.agent.toolbox import Toolbox
from afm.client.environment import RemoteEnvironment
from afm.core.cost import Prices, usage_of
from afm.core.trajectory import Author, Sampling, StopReason, Verdict
from afm.core.upstream import Upstream
from afm.recipe.program import ProgramSpec
from afm.runtime.settings import Settings
from afm_cli.host.platform import open_platform
from afm_trainers.core.episodes import run_task
from afm_trainers.core.programs import program as programs
from afm_trainers.core.scoring import EpisodeScorer
from afm_trainers.data.datasets import DataSet
from afm_trainers.pipeline import runner
from afm_trainers.pipeline.preflight import check_recipe
from afm_trainers.rl.rollouts import RolloutRequest, RolloutRunner
from tests.support.chat import chat_entry
from tests.support.chat_models import ScriptedChatPolicy
from tests.support.environments import task_in
from tests.support.programs import AGENT, COMMAND, play_with, player, task_to
from tests.support.runs import run_on
from tests.support.stand_ins import reply
from tests.support.team import write_recipe

pytestmark = pytest.mark.usefixtures("sample_environments")

SOLVES = f"<tool_call>\n{json.dumps({'name': 'add', 'arguments': {'amount': 2}})}\n</tool_call>"


def running(code):
    """A program that asks once, and then runs this code."""
    start = f"import json, os, sys; sys.path.append({str(AGENT.parent)!r}); from own_agent import ask"
    asked = "messages = json.load(sys.stdin)['messages']; said = ask(os.environ, messages)['content'] or ''"
    return [sys.executable, "-S", "-c", f"{start}\n{asked}\n{code}"]


async def play(services, program, task, policy, options):
    tools, scorer = Toolbox(services, policy.habits.tools), EpisodeScorer(services.reward, "default", "", "exact")
    return await run_task(task, policy, tools, scorer, options, program=program)


@pytest.mark.parametrize(
    ("code", "score"),
    [
        ("print(said)", 1),
        ("json.loads(said)", 1),
        ("while True: ask(os.environ, messages)", 1),
        ("print(json.dumps({'reward': 0.75}))", 0.75),
    ],
)
async def test_an_environment_that_ends_the_episode_scores_it_unless_the_program_does(services, code, score):
    policy = ScriptedChatPolicy(SOLVES, "Too long. " * 100)
    episode = await play_with(
        services, task_in("tally"), policy=policy, command=running(code), limits={"output_tokens": 200}
    )
    assert (episode.stop_reason, episode.score, len(policy.requests)) == (StopReason.ANSWERED, score, 1)


async def test_a_reward_that_the_model_wrote_beside_a_call_of_the_environments_is_none(services):
    written = '{"reward": 1}'
    turns = f"{written}\n{SOLVES.replace('2', '1')}", "Done."
    episode = await play_with(services, task_in("tally", seed=2), *turns, command=running(f"print({written!r})"))
    assert (episode.verdict, episode.score) == (Verdict.WRONG, 0.25)


async def test_an_environment_is_opened_only_once_its_program_can_start(services, monkeypatch):
    opened, most_open, open_one = set(), 0, RemoteEnvironment.open

    @asynccontextmanager
    async def counted(*arguments, **more):
        nonlocal most_open
        async with open_one(*arguments, **more) as environment:
            opened.add(environment)
            most_open = max(most_open, sum(not one.is_done for one in opened))
            yield environment

    monkeypatch.setattr(RemoteEnvironment, "open", counted)
    async with player(services, SOLVES, settings=Settings(program_processes=1)) as play_task:
        episodes = await asyncio.gather(*(play_task(task_in("tally")) for _ in range(4)))
    assert ([one.score for one in episodes], most_open) == ([1] * 4, 1)


async def test_programs_pods_leave_room_in_the_quota_for_their_environments(services, monkeypatch):
    quota, open_one = asyncio.Semaphore(3), RemoteEnvironment.open

    def within_the_quota(enter):
        @asynccontextmanager
        async def entered(*arguments, **more):
            await asyncio.sleep(0)
            async with quota, enter(*arguments, **more) as value:
                yield value

        return entered

    monkeypatch.setattr(programs, "MAX_STARTING_PODS", 2)
    monkeypatch.setattr(RemoteEnvironment, "open", within_the_quota(open_one))
    spec = ProgramSpec(command=COMMAND, image="ours")
    async with (
        programs.open_program(spec, "default", services, Settings()) as here,
        programs.open_program(spec, "default", services, Settings(programs_in_pods=True)) as in_pods,
        asyncio.timeout(120),
    ):
        program = replace(in_pods, launcher=within_the_quota(here.launcher))
        episodes = await asyncio.gather(
            *(play(services, program, task_in("tally"), ScriptedChatPolicy(SOLVES), EpisodeOptions()) for _ in range(4))
        )
    assert [one.score for one in episodes] == [1] * 4


async def test_what_is_drawn_under_a_schema_is_the_models_in_a_greedy_evaluation_and_forced_in_rl(services):
    task = task_to(fields={"response_format": {"type": "json_object"}, "temperature": 2})
    policy, greedy = ScriptedChatPolicy('{"sum": 4}', template="qwen2_5"), Sampling(temperature=0)
    rl = RolloutRunner("default", "trial", "", "", None, "exact", Upstream(), Prices(), 1, (), 1)
    async with programs.open_program(ProgramSpec(command=COMMAND), "default", services, Settings()) as program:
        evaluated = await play(services, program, task, policy, EpisodeOptions(sampling=greedy))
        trained = await rl.rollout(services, policy, RolloutRequest(task, 1, sampling=Sampling()), program)
    assert (evaluated.sampling, usage_of(evaluated, Prices()).output_tokens) == (greedy, len('{"sum": 4}') + 1)
    assert [one.segments[-1].author for one in (evaluated, trained)] == [Author.MODEL, Author.FORCED]


async def test_a_teachers_episode_that_its_environment_ends_is_kept(stand_ins, tmp_path):
    async def teach(request):
        call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"amount": 1}'}}
        return reply(200, {"choices": [{"message": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]})

    recipe = write_recipe(
        tmp_path,
        [{"question": "Reach 2.", "environment": {"name": "tally", "seed": 0}}],
        agent={"program": {"command": COMMAND}},
        distill={"team": {"model": "chat/large"}},
    )
    settings = Settings(home=tmp_path / "home", chat_models={"large": chat_entry(await stand_ins(teach))})
    async with open_platform(settings, "default") as platform:
        run = run_on(platform, command=["run", recipe])
        await runner.execute(run, await runner.plan(run, check_recipe(run.spec)))
        (row,) = (await DataSet.fetch(run.artifacts, run.artifact("distill", "dataset"))).trajectories()
    assert [one.tool_calls[0].name for one in row.messages if one.role == "assistant"] == ["add", "add"]
    assert [tool.name for tool in row.tools] == ["add", "misbehave"]
