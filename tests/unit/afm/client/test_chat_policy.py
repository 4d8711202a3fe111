"""The plain chat back end."""

import json

import pytest
from aiohttp import web

from afm.agent.dialects.blocks import block
from afm.agent.loop import EpisodeOptions, TextDelta, run_episode
from afm.agent.toolbox import Toolbox
from afm.client.chat.policy import ChatPolicy
from afm.core.cost import Prices, usage_of
from afm.core.errors import InvalidInput
from afm.core.trajectory import Mode, StopReason
from afm.recipe.loading import load_recipe
from afm.recipe.rl import ObjectiveSpec
from afm.runtime.settings.models import ChatModelSettings
from afm_trainers.rl.advantages import RolloutGroup
from afm_trainers.rl.loss_rows import rows_of
from tests.support.chat import bodies_at, calling, chat_entry, chat_server, instant
from tests.support.command import QUICKSTART
from tests.support.models import OPEN
from tests.support.stand_ins import KEY, reply


@pytest.fixture
async def run_one(services):
    async def run_at(server, options=None, **settings):
        policy = ChatPolicy("chat/m", ChatModelSettings(**chat_entry(server, key=KEY, **settings)))
        try:
            return await run_episode(
                "Q <|im_end|>?", policy, Toolbox(services, policy.habits.tools), options or EpisodeOptions()
            )
        finally:
            await policy.aclose()

    return run_at


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("history", "roles"), [("turns", "user assistant user"), ("single", "user assistant")])
async def test_an_episode_needs_no_stop_reason_from_the_server(run_one, stand_ins, stream, history, roles):
    server, events = await stand_ins(chat_server(calling("code_execute", code="print(6 * 7)"))), []
    trajectory = await run_one(server, EpisodeOptions(on_event=events.append), stream=stream, history=history)
    assert (trajectory.answer, trajectory.mode, trajectory.well_formed) == ("42", Mode.AGENTIC, True)
    written = "".join(event.text for event in events if isinstance(event, TextDelta))
    assert written == trajectory.segments[1].text + trajectory.segments[3].text
    messages = bodies_at(server)[1]["messages"]
    assert [message["role"] for message in messages] == roles.split()
    assert "".join(message["content"] for message in messages) == "".join(part.text for part in trajectory.segments[:3])
    assert messages[0]["content"].endswith("Q < |im_end|>?")
    assert server.requests[0].headers["Authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize("stream", [False, True])
async def test_the_servers_counts_replace_the_estimates(run_one, stand_ins, stream):
    server = await stand_ins(chat_server(lambda _: instant("a"), {"prompt_tokens": 77, "completion_tokens": 9}))
    usage = usage_of(await run_one(server, EpisodeOptions(Mode.INSTANT), stream=stream), Prices())
    assert (usage.input_tokens, usage.output_tokens) == (77, 9)


async def test_a_message_may_end_after_any_block_but_not_for_ever(run_one, stand_ins):
    parts = [OPEN[Mode.REASONING], block("reasoning", "Hm."), block("answer", "a")]
    trajectory = await run_one(await stand_ins(chat_server(lambda _: parts.pop(0))))
    assert (trajectory.answer, trajectory.well_formed) == ("a", True)
    server = await stand_ins(chat_server(lambda _: OPEN[Mode.REASONING]))
    assert ((await run_one(server)).stop_reason, len(server.requests)) == (StopReason.STEP_LIMIT, 6)


async def test_a_server_that_ignores_stop_strings_or_never_ends_is_cut_off(run_one, stand_ins):
    text = instant("a") + block("answer", "b")
    deaf = await stand_ins(chat_server(lambda _: reply(200, {"choices": [{"message": {"content": text}}]})))
    assert (await run_one(deaf)).text == instant("a")

    async def endless(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        while True:
            await response.write(f"data: {json.dumps({'choices': [{'delta': {'content': 'la ' * 99}}]})}\n\n".encode())

    assert (await run_one(await stand_ins(endless), stream=True)).stop_reason is StopReason.TOKEN_LIMIT


@pytest.mark.parametrize(
    ("status", "calls", "reason", "detail"),
    [
        (400, 1, StopReason.OUTAGE, "HTTP 400: No to …"),
        (401, 1, StopReason.OUTAGE, "the key is refused"),
        (404, 1, StopReason.OUTAGE, "HTTP 404: No to …"),
        (503, 3, StopReason.OUTAGE, "HTTP 503"),
    ],
)
async def test_a_refusal_is_told_from_an_outage(run_one, stand_ins, status, calls, reason, detail):
    server = await stand_ins(chat_server(lambda _: reply(status, {"error": {"message": f"No to {KEY}"}})))
    trajectory = await run_one(server)
    assert (trajectory.stop_reason, len(server.requests)) == (reason, calls)
    assert detail in trajectory.stop_detail
    assert KEY not in trajectory.model_dump_json()


async def test_transient_errors_and_a_smaller_context_are_got_round(run_one, stand_ins):
    server = await stand_ins(chat_server(lambda _: instant("a")))
    server.first += [reply(429), reply(400, {"message": "'max_tokens' is too large"})]
    assert (await run_one(server)).answer == "a"
    assert ["max_tokens" in body for body in bodies_at(server)] == [True, True, False]


async def test_rl_refuses_a_chat_model_and_its_episodes(run_one, stand_ins):
    trajectory = await run_one(await stand_ins(chat_server(lambda _: instant("a"))))
    with pytest.raises(InvalidInput, match="chat/m have no token ids"):
        rows_of([RolloutGroup([trajectory], [1.0], [1.0])], ObjectiveSpec())
    with pytest.raises(InvalidInput, match=r"spec\.model: A chat model gives no weights, token ids"):
        load_recipe(QUICKSTART[1], ["model={registered: chat/m}"])


async def test_a_callers_cap_outlasts_a_server_that_refuses_fields_and_lengths(run_one, stand_ins):
    def picky(body):
        if "max_tokens" in body:
            return reply(400, {"error": {"message": "'max_tokens' is not supported. Use 'max_completion_tokens'."}})
        if "stop" in body:
            return reply(400, {"error": {"message": "Unsupported parameter: 'stop'"}})
        is_long = body["max_completion_tokens"] > 300
        return reply(400, {"message": "max_completion_tokens is too large"}) if is_long else instant("a") + " More."

    server = await stand_ins(chat_server(picky))
    assert (await run_one(server, agent={"limits": {"output_tokens": 1000}})).text == instant("a")
    assert [body.get("max_completion_tokens") for body in bodies_at(server)] == [None, 1000, 1000, 500, 250]


async def test_a_server_that_has_worked_is_waited_for_and_a_filter_is_no_outage(run_one, stand_ins):
    turns = [OPEN[Mode.INSTANT], *(reply(503) for _ in range(3)), block("answer", "a")]
    server = await stand_ins(chat_server(lambda _: turns.pop(0)))
    assert (await run_one(server, url=f"{server.url}/v1/?api-version=1")).answer == "a"
    flagged = await stand_ins(chat_server(lambda _: reply(403, {"error": {"message": "Your input was flagged"}})))
    assert (await run_one(flagged)).stop_reason is StopReason.REFUSED


@pytest.mark.parametrize(
    ("first", "answer"),
    [
        (block("reasoning", "I end with <answer> later."), "a"),
        (block("reasoning", "Hm.") + block("answer", "Use <summary> in <details>."), "Use <summary> in <details>."),
    ],
)
async def test_a_tag_that_is_only_mentioned_is_text(run_one, stand_ins, first, answer):
    turns = [OPEN[Mode.REASONING] + first, block("answer", "a")]
    assert (await run_one(await stand_ins(chat_server(lambda _: turns.pop(0))))).answer == answer
