"""How a caller steers a turn's start: after the assistant's own answer, with a prefill, or with a limit on thinking."""

import pytest

from afm.agent.dialects.a2fm import call_block
from afm.agent.dialects.blocks import block
from afm.agent.rendering import Renderer
from afm.core.errors import InvalidInput
from afm.core.openai_format import read_conversation
from afm.core.trajectory import Author, Mode, StopReason
from tests.support.chat_models import ScriptedChatPolicy
from tests.support.models import PLAN
from tests.unit.afm.agent.test_conversations import (
    ASKED,
    HISTORY,
    SCHEMA,
    TOOLS,
    after_its_result,
    episode_of,
    shown,
    streamed,
)

PLAIN = read_conversation(HISTORY)
CALL = '<tool_call>\n{"name": "refund", "arguments": {}}\n</tool_call>'


def written(episode):
    return [(segment.author, segment.text) for segment in episode.segments[1:]]


@pytest.mark.parametrize(
    ("template", "between"),
    [
        ("qwen2_5", "<|im_end|>\n<|im_start|>assistant\n"),
        ("gemma", "<end_of_turn>\n<start_of_turn>user\n<end_of_turn>\n<start_of_turn>model\n"),  # Roles alternate.
    ],
)
async def test_a_reply_can_follow_the_assistants_own_answer(template, between):
    policy = ScriptedChatPolicy("Anyone there?", template=template)
    episode = await episode_of(policy, read_conversation(HISTORY[:3]))
    assert (episode.answer, shown(policy.requests[0]).partition("Which order?")[2]) == ("Anyone there?", between)


async def test_in_a_tag_dialect_that_reply_is_one_of_its_own_when_it_goes_on_and_when_it_is_trained():
    policy = ScriptedChatPolicy(PLAN + call_block("refund"), block("answer", "Done."), dialect="a2fm")
    first = await episode_of(policy, read_conversation(HISTORY[:3], TOOLS))
    await episode_of(policy, after_its_result(first, "Paid."))
    opening, later = map(shown, policy.requests)
    assert opening.endswith("</answer><|im_end|>\n<|im_start|>assistant\n")
    assert later.startswith(opening + PLAN)
    (branch,) = Renderer(policy.habits, policy.tokenizer, policy.template).branches(first.conversation, 3)
    assert later.startswith("".join(segment.text for segment in branch.segments))


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1", "glm4moe", "gptoss"])
async def test_a_prefill_starts_the_answer_as_it_is_trained_and_no_stop_string_is_found_in_it(template):
    policy, events = ScriptedChatPolicy("\n7\n``` and more", template=template), []
    episode = await episode_of(policy, PLAIN, prefill="```json", stop=("```",), on_event=events.append)
    assert (episode.answer, episode.mode, streamed(events, "content")) == ("```json\n7", Mode.INSTANT, "\n7")
    assert [author for author, _ in written(episode)] == [Author.FORCED, Author.MODEL]
    (branch,) = Renderer(policy.habits, policy.tokenizer, policy.template).branches(episode.conversation, 4)
    assert "".join(segment.text for segment in branch.segments).startswith(shown(policy.requests[0]) + "\n7")
    assert "```" in policy.requests[0].stop


async def test_a_prefill_is_text_whatever_it_spells_and_may_be_followed_by_a_call_or_by_nothing():
    prefill = "<think><tool_call><|im_end|>"
    policy = ScriptedChatPolicy(f" Wait.\n{CALL}", "")
    calling, silent = [await episode_of(policy, prefill=prefill) for _ in range(2)]
    assert shown(policy.requests[0]).endswith("</think>\n\n< think>< tool_call>< |im_end|>")
    assert (calling.messages[-1].content, calling.pending_calls[0].name) == (f"{prefill} Wait.", "refund")
    assert (silent.answer, silent.stop_reason) == (prefill, StopReason.ANSWERED)


@pytest.mark.parametrize(("template", "forced"), [("qwen3", ["<think>\n\n</think>\n\n"]), ("qwen2_5", [])])
async def test_a_model_that_may_not_think_can_still_call(template, forced):
    episode = await episode_of(ScriptedChatPolicy(CALL, template=template), max_thinking_tokens=0)
    assert [text for author, text in written(episode) if author is Author.FORCED] == forced
    assert episode.pending_calls[0].name == "refund"


@pytest.mark.parametrize(
    ("thought", "closing"), [("Hm.\n</think>", "\n\n"), ("Hm. And so on, and on", "\n</think>\n\n")]
)
@pytest.mark.parametrize(("then", "mode"), [("Paid.", Mode.REASONING), (CALL, Mode.AGENTIC)])
async def test_thinking_is_closed_at_its_limit_and_the_turn_goes_on(thought, closing, then, mode):
    policy, events = ScriptedChatPolicy(thought, then), []
    episode = await episode_of(policy, max_thinking_tokens=13, on_event=events.append)
    assert [text for _, text in written(episode)] == ["<think>\n", thought[:13], closing, then]
    assert (episode.stop_reason, episode.mode, "</think>" in policy.requests[0].stop) == ("answered", mode, True)
    assert streamed(events, "reasoning") == episode.messages[-1].reasoning == thought[:13].split("\n")[0]


@pytest.mark.parametrize(("question", "free"), [(PLAIN, []), (ASKED, ["Paid."])])
async def test_an_answer_under_a_schema_follows_the_thinking_that_was_closed(question, free):
    policy = ScriptedChatPolicy("Hm. And so on", *free, "{}")
    episode = await episode_of(policy, question, max_thinking_tokens=3, json_schema=SCHEMA)
    assert shown(policy.requests[-1]).endswith("assistant\n<think>\nHm.\n</think>\n\n")
    assert (episode.answer, episode.mode, policy.requests[-1].json_schema) == ("{}", Mode.REASONING, SCHEMA)


@pytest.mark.parametrize(
    ("model", "options", "problem"),
    [
        ({}, {"prefill": "It is "}, "white space"),
        ({}, {"prefill": "{", "json_schema": SCHEMA}, "cannot be given"),
        ({}, {"prefill": "It", "tool_choice": "required"}, "cannot be given"),
        ({"dialect": "a2fm"}, {"prefill": "It"}, "prefill: Only a checkpoint in the native"),
        ({"dialect": "a2fm"}, {"max_thinking_tokens": 0}, "max_thinking_tokens: Only a checkpoint in the native"),
        ({"template": "gptoss"}, {"max_thinking_tokens": 0}, "template cannot be held"),
    ],
)
async def test_what_cannot_be_honoured_is_refused(model, options, problem):
    with pytest.raises(InvalidInput, match=problem):
        await episode_of(ScriptedChatPolicy("", **model), **options)
