"""The agent loop in an environment: what the model is shown is what SFT would train it on."""

import json

import pytest

from afm.agent import loop
from afm.agent.dialects.a2fm import call_block
from afm.agent.dialects.blocks import block
from afm.agent.environment import EpisodeEnvironment
from afm.agent.loop import EpisodeOptions, run_episode
from afm.agent.rendering import Renderer
from afm.agent.toolbox import Toolbox
from afm.core.messages import LEFT_OUT
from afm.core.tasks import Task
from afm.core.trajectory import Author, Mode, StopReason
from afm.recipe.rl import RlSpec
from afm.sdk import Environment, tool
from afm_trainers.core.episodes import run_task
from afm_trainers.core.scoring import EpisodeScorer
from afm_trainers.rl.rewards import rewards_of
from tests.support.chat import instant
from tests.support.chat_models import ScriptedChatPolicy
from tests.support.environments import installed, observations, task_in
from tests.support.models import PLAN

pytestmark = pytest.mark.usefixtures("sample_environments")

REFUND = task_in("customer", question="I want a refund.", metadata={"order": 4})


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


async def episode_of(services, task, policy, **options):
    scorer = EpisodeScorer(services.reward, "default", "", "exact")
    return await run_task(task, policy, Toolbox(services, policy.habits.tools), scorer, EpisodeOptions(**options))


def tokens_of(branches):
    """Up to each branch's last sampled token, with who wrote each."""
    return [
        [
            (token % ScriptedChatPolicy.SAMPLED, segment.author is Author.MODEL)
            for segment in branch.segments
            for token in segment.token_ids
        ]
        for branch in branches
    ]


def assert_trained_as_shown(episode, policy):
    rendered = Renderer(policy.habits, policy.tokenizer, policy.template).branches(
        episode.conversation, episode.given_messages
    )
    assert tokens_of(episode.branches) == tokens_of(rendered)


async def test_a_task_without_an_environment_gives_the_same_tokens_and_never_calls_the_service(services, monkeypatch):
    monkeypatch.setattr(services.environment, "run_episode", None)
    task, turns = Task(id="a", question="Who?", answers=["Ann"]), (calling("none"), "Ann")
    scored = await episode_of(services, task, policy := ScriptedChatPolicy(*turns))
    plain = await run_episode(
        "Who?", ScriptedChatPolicy(*turns), Toolbox(services, policy.habits.tools), EpisodeOptions()
    )
    assert (scored.score, scored.segments) == (1, plain.segments)
    assert not {"environment", "attachments"} & scored.model_dump().keys()
    assert "environment" not in task.model_dump()


async def test_a_users_next_message_is_appended_to_the_sampled_tokens(services):
    policy = ScriptedChatPolicy("Which order?", calling("refund", order=4), "Refunded.", template="qwen2_5")
    episode = await episode_of(services, REFUND, policy)

    assert observations(episode) == ["I want a refund.", "It is 4.", "Done."]
    assert (episode.score, episode.answer, episode.mode, episode.well_formed) == (1, "Refunded.", Mode.AGENTIC, True)
    assert len(episode.branches) == 1
    assert_trained_as_shown(episode, policy)


async def test_a_template_that_drops_earlier_thinking_starts_a_branch_at_the_users_message(services):
    policy = ScriptedChatPolicy("<think>\nAsk.\n</think>\n\nWhich order?", "<think>\nNo.\n</think>\n\nSorry.")
    episode = await episode_of(services, REFUND, policy)
    assert len(episode.branches) == 2
    assert_trained_as_shown(episode, policy)


async def test_each_reply_in_a_tag_dialect_chooses_its_own_mode(services):
    turns = instant("Which order?"), PLAN + call_block("refund", order=4), block("answer", "Refunded.")
    episode = await episode_of(services, REFUND, ScriptedChatPolicy(*turns, dialect="a2fm", tools={"offered": []}))

    assert (episode.score, episode.mode, episode.well_formed, len(episode.branches)) == (1, Mode.AGENTIC, True, 2)
    assert all(text in episode.segments[0].text for text in ("refund: Refunds an order.", "Which order?", "It is 4."))


class Shelves(Environment):
    @tool
    async def web_search(self, title: str):
        """Finds a book."""
        return title

    async def score(self, answer):
        return 1


@pytest.mark.parametrize(("dialect", "tag"), [("web", "<web_search>"), ("mhqa", "<wiki_search>")])
async def test_rules_for_a_built_in_tool_spare_an_environments_tool_of_that_name(services, tmp_path, dialect, tag):
    titles = ["Emma", "Emma", "Kim", "Nana", "Ulysses"]
    turns = [*(calling("web_search", title=title) for title in titles), block("answer", "Found.")]
    with installed(tmp_path, shelves=Shelves):
        episode = await episode_of(
            services, task_in("shelves", question="Look."), ScriptedChatPolicy(*turns, dialect=dialect)
        )
    assert (observations(episode)[1:], episode.score) == (titles, 1)
    assert (tag in episode.segments[0].text, "web_search: Finds a book." in episode.segments[0].text) == (False, True)


async def test_a_forced_mode_that_forbids_calls_holds_for_every_reply(services):
    policy = ScriptedChatPolicy("Which order?", calling("refund", order=4), template="qwen2_5")
    assert (await episode_of(services, REFUND, policy, forced_mode=Mode.INSTANT)).stop_reason is StopReason.BAD_FORMAT


async def test_a_conversation_that_never_ends_reaches_the_limit_on_steps(services):
    episode = await episode_of(services, REFUND, policy := ScriptedChatPolicy("What?", limits={"steps": 8}))
    assert (episode.stop_reason, len(policy.requests)) == (StopReason.STEP_LIMIT, 8)


async def test_an_observation_replaces_the_one_before_it_and_an_error_does_not(services):
    turns = [calling("add", amount=amount) for amount in (1, -1, 1, 2)]
    policy = ScriptedChatPolicy(*turns, template="qwen2_5")
    episode = await episode_of(services, task_in("tally", {"latestOnly": True}, seed=2), policy)

    shown = ["".join(segment.text for segment in request.context) for request in policy.requests]
    assert [[total for total in range(4) if f"Total: {total}" in text] for text in shown] == [[0], [1], [1], [2]]
    assert all("Reach 4." in text for text in shown)
    assert LEFT_OUT in shown[-1]
    assert (episode.score, episode.question, len(episode.branches)) == (1, "Reach 4.", 3)
    assert_trained_as_shown(episode, policy)


@pytest.mark.parametrize(
    ("owner", "limit", "detail"),
    [
        (EpisodeEnvironment, "max_earlier_tokens", "earlier branches"),
        (loop, "MAX_CONVERSATION_CHARACTERS", "A conversation"),
    ],
)
async def test_an_episode_ends_before_it_is_too_large_to_store(services, monkeypatch, owner, limit, detail):
    monkeypatch.setattr(owner, limit, 100)
    policy = ScriptedChatPolicy(calling("add", amount=0), template="qwen2_5")
    episode = await episode_of(services, task_in("tally", {"latestOnly": True}), policy)
    assert (episode.stop_reason, detail in episode.stop_detail) == (StopReason.TOKEN_LIMIT, True)


async def test_only_a_repeated_call_of_a_tool_without_state_is_penalised(services):
    episode = await episode_of(services, task_in("tally"), ScriptedChatPolicy(*[calling("add", amount=1)] * 2))
    spec = RlSpec(reward={"repetition_penalty": 0.25})
    assert rewards_of([episode, episode.model_copy(update={"environment": ""})], spec, 1000) == [1, 0.75]


async def test_a_turns_calls_run_in_order_until_the_episode_ends(services):
    policy = ScriptedChatPolicy("\n".join(calling("add", amount=amount) for amount in (1, 2, 3)))
    episode = await episode_of(services, task_in("tally", seed=1), policy)
    assert observations(episode)[1:] == [
        "Total: 1",
        "Total: 3",
        "Error: The episode had ended, so this call was not run.",
    ]
    assert (episode.score, episode.pending_calls) == (1, ())
