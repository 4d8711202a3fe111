"""The native dialect against the real chat templates of each family, with transformers as the reference."""

import json

import pytest

from afm.agent.dialects.base import ToolResult
from afm.agent.loop import EpisodeOptions, TextDelta, run_episode
from afm.agent.offered_tools import with_tools
from afm.agent.rendering import Renderer
from afm.core.openai_format import read_conversation, read_tools
from afm.core.trajectory import Author, Mode, StopReason
from tests.support.chat_models import ScriptedChatPolicy, chat_template, control_tokens, transformers_tokenizer

PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "description": "How long."},
    "code": {"type": "string", "description": "A postcode."},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The forecast.", "parameters": SCHEMA}}]
ARGUMENTS = {"city": "Köln", "days": 2, "code": "50667"}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Will it rain?"},
    {"role": "assistant", "content": "Where?"},
    {"role": "user", "content": "In Köln."},
]

# Each is spaced otherwise than its template would write it, where the syntax leaves room for that.
_COMPACT = json.dumps(ARGUMENTS, separators=(",", ":"), ensure_ascii=False)
_JSON = f'<tool_call>\n{{"name":"weather","arguments":{_COMPACT}}}\n</tool_call>'
_XML = "<tool_call>\n<function=weather>\n{}</function>\n</tool_call>".format(
    "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in ARGUMENTS.items())
)
_GLM = "<tool_call>weather{}</tool_call>".format(
    "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>" for key, value in ARGUMENTS.items())
)
_CHANNELS = (
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_COMPACT}"
)
# What the model writes to call the tool, what it writes to answer, and whether it has thought first.
FAMILIES = {
    "qwen2_5": (_JSON, "Yes.", False),
    "qwen3": (f"<think>\nHm.\n</think>\n\n{_JSON}", "<think>\n\n</think>\n\nYes.", True),
    "qwen3_5_think": (f"Hm.\n</think>\n\n{_XML}", "\n</think>\n\nYes.", True),
    "qwen3_5_nothink": (_XML, "Yes.", False),
    "qwen3_coder": (_XML, "Yes.", False),
    "llama3_1": (f'{{"name":"weather","parameters":{_COMPACT}}}', "Yes.", False),
    "llama3_2": (f'<|python_tag|>{{"name":"weather","parameters":{_COMPACT}}}', "Yes.", False),
    "mistral_medium_3_5": (f"[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{_COMPACT}", "Yes.", True),
    "glm4moe": (f"\n<think>Hm.</think>\n{_GLM}", "\n<think></think>\nYes.", True),
    "glm4_7": (f"Hm.</think>{_GLM}", "</think>Yes.", True),
    "gptoss": (_CHANNELS, "<|channel|>final<|message|>Yes.", True),
}
WITHOUT_TOOLS = dict.fromkeys(("smollm2", "llama3", "mistral_v3", "gemma"), (_JSON, "Yes.", False))
ALL = FAMILIES | WITHOUT_TOOLS


class Sky:
    def check(self, call):
        return call

    async def result_of(self, call):
        return ToolResult(call.error or "Wet.")


def with_own_tool(policy):
    policy.habits = with_tools(policy.habits, ("weather",), read_tools(TOOLS))
    return policy


def ids_of(segments):
    return [token for segment in segments for token in segment.token_ids]


def log(*arguments, thought=""):
    calls = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": "weather", "arguments": one}}
        for number, one in enumerate(arguments)
    ]
    results = [{"role": "tool", "content": f"Wet {n}.", "tool_call_id": call["id"]} for n, call in enumerate(calls)]
    thinking = {"reasoning_content": thought} if thought else {}
    return [*HISTORY, {"role": "assistant", "content": "", "tool_calls": calls, **thinking}, *results]


@pytest.mark.parametrize("template", FAMILIES)
@pytest.mark.parametrize("messages", [HISTORY[-1:], HISTORY, log(ARGUMENTS)], ids=["question", "history", "results"])
async def test_a_first_turn_has_the_ids_that_transformers_gives(template, messages):
    policy = ScriptedChatPolicy(FAMILIES[template][1], template=template)
    episode = await run_episode(read_conversation(messages, TOOLS), policy, Sky(), EpisodeOptions())
    expected = transformers_tokenizer(template).apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True)
    assert ids_of(policy.requests[0].context) == expected["input_ids"]
    assert (episode.answer, episode.mode, episode.well_formed) == ("Yes.", Mode.INSTANT, True)


@pytest.mark.parametrize("template", ALL)
async def test_a_call_to_the_callers_tool_is_handed_back(template):
    call, _, thinks = ALL[template]
    policy, events = ScriptedChatPolicy(call, template=template), []
    episode = await run_episode(
        read_conversation(HISTORY, TOOLS), policy, Sky(), EpisodeOptions(on_event=events.append)
    )
    assert json.loads(episode.answer) == [{"name": "weather", "arguments": ARGUMENTS}]
    assert [len(pending.id) for pending in episode.pending_calls] == [9]
    assert (episode.mode, episode.given_messages, len(episode.messages)) == (Mode.AGENTIC, 4, 5)
    thought = "Hm." if thinks else ""
    assert (episode.messages[-1].reasoning, episode.messages[-1].content) == (thought, "")
    deltas = [event for event in events if isinstance(event, TextDelta)]
    assert "".join(delta.text for delta in deltas) == thought
    assert {delta.part for delta in deltas} <= {"reasoning"}


@pytest.mark.parametrize("template", ALL)
async def test_later_turns_only_append_what_the_template_puts_between_turns(template):
    call, answer, thinks = ALL[template]
    policy = with_own_tool(ScriptedChatPolicy(call, call, answer, template=template))
    episode = await run_episode(read_conversation(HISTORY), policy, Sky(), EpisodeOptions())
    assert (episode.answer, episode.mode, episode.earlier_branches) == ("Yes.", Mode.AGENTIC, ())
    sampled = [segment for segment in episode.segments if segment.author is Author.MODEL]
    assert len(sampled) == 3
    assert min(ids_of(sampled)) >= policy.SAMPLED
    for request in policy.requests:
        assert request.context == episode.segments[: len(request.context)]
    if template in FAMILIES:
        messages = log(ARGUMENTS, thought="Hm." if thinks else "")
        messages[-1]["content"] = "Wet."
        whole = transformers_tokenizer(template).apply_chat_template(
            messages, tools=TOOLS, add_generation_prompt=True, tokenize=False
        )
        added = "".join(segment.text for segment in policy.requests[1].context[len(policy.requests[0].context) + 1 :])
        assert "Wet." in added
        assert whole.removesuffix(added).endswith(tuple(control_tokens(template)[:2]))


@pytest.mark.parametrize("template", ALL)
async def test_a_malformed_call_is_shown_to_the_model(template):
    call, answer, _ = ALL[template]
    broken = call.replace('"days":2', '"days":').replace("2\n</parameter>", "2").replace("2</arg_value>", "2")
    policy = ScriptedChatPolicy(broken, answer, template=template)
    episode = await run_episode(read_conversation(HISTORY, TOOLS), policy, Sky(), EpisodeOptions())
    assert (episode.answer, episode.well_formed, episode.pending_calls) == ("Yes.", False, ())
    assert "The call is malformed" in next(part.text for part in episode.segments if part.author is Author.TOOL)


@pytest.mark.parametrize("template", ALL)
@pytest.mark.parametrize("choice", ["required", "function:weather"])
async def test_a_prefix_forces_a_call(template, choice):
    habits = ScriptedChatPolicy(template=template).habits
    conversation = read_conversation(log(ARGUMENTS)[:-1], TOOLS)
    *_, branch = Renderer(habits, template=chat_template(template)).branches(conversation, given_messages=4)
    written = "".join(segment.text for segment in branch.segments[1:])
    asked, options = read_conversation(HISTORY, TOOLS), EpisodeOptions(tool_choice=choice)

    first = ScriptedChatPolicy("", template=template, limits={"steps": 1})
    forced = (await run_episode(asked, first, Sky(), options)).segments[1]
    assert forced.author is Author.FORCED
    assert ("weather" in forced.text) == (choice != "required")
    assert forced.text in written
    episode = await run_episode(
        asked, ScriptedChatPolicy(written.partition(forced.text)[2], template=template), Sky(), options
    )
    assert json.loads(episode.answer) == [{"name": "weather", "arguments": ARGUMENTS}]


@pytest.mark.parametrize(
    ("template", "thinking", "rest", "instant"),
    [
        ("qwen3", "<think>\n", "Hm.\n</think>\n\nYes.", "<think>\n\n</think>\n\nAnswer:"),
        ("qwen3_5_think", "<think>\n", "Hm.\n</think>\n\nYes.", "<think>\n\n</think>\n\nAnswer:"),
        ("qwen3_5_nothink", "<think>\n", "Hm.\n</think>\n\nYes.", "<think>\n\n</think>\n\nAnswer:"),
        ("glm4_7", "<think>", "Hm.</think>Yes.", "</think>Answer:"),
        ("mistral_medium_3_5", "[THINK]", "Hm.[/THINK]Yes.", "Answer:"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>",
            "Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
            "<|channel|>final<|message|>",
        ),
    ],
)
async def test_a_prefix_forces_thinking_or_an_answer(template, thinking, rest, instant):
    for mode, prefix, text in ((Mode.REASONING, thinking, rest), (Mode.INSTANT, instant, " Yes.")):
        policy = ScriptedChatPolicy(text, template=template)
        episode = await run_episode(read_conversation(HISTORY, TOOLS), policy, Sky(), EpisodeOptions(forced_mode=mode))
        assert [(part.author, part.text) for part in episode.segments[1:-1]] == [(Author.FORCED, prefix)]
        assert (episode.mode, episode.answer, episode.stop_reason) == (mode, "Yes.", StopReason.ANSWERED)
        assert episode.messages[-1].reasoning == ("Hm." if mode is Mode.REASONING else "")


@pytest.mark.parametrize("template", ALL)
async def test_each_assistant_turn_is_trained_once_after_the_prompt_that_it_is_served_with(template):
    messages = [
        *log(ARGUMENTS, {"city": "Bonn"}, thought="Hm."),
        {"role": "assistant", "content": "It will.", "reasoning_content": "So."},
        {"role": "user", "content": "Thanks"},
        {"role": "assistant", "content": "Gladly."},
    ]
    policy = ScriptedChatPolicy(ALL[template][1], template=template)
    branches = Renderer(policy.habits, policy.tokenizer, policy.template).branches(read_conversation(messages, TOOLS))
    trained = [part for branch in branches for part in branch.segments if part.author is Author.MODEL]
    text = "".join(part.text for part in trained)
    assert [text.count(said) for said in ("Where?", "50667", "Bonn", "It will.", "Gladly.")] == [1] * 5
    assert not any(said in text for said in ("Wet", "Thanks", "Be brief"))
    assert all(part.text.endswith(tuple(control_tokens(template)[:2])) for part in trained)
    await run_episode(read_conversation(messages[:-1], TOOLS), policy, Sky(), EpisodeOptions())
    assert ids_of(branches[-1].segments[:-1]) == ids_of(policy.requests[0].context)
    if template in ("qwen2_5", "qwen3"):
        assert (len(branches) > 1) == (template == "qwen3")


@pytest.mark.parametrize("template", ALL)
@pytest.mark.parametrize("dialect", ["native", "a2fm"])
async def test_text_never_acts_as_another_role(template, dialect):
    async def control_ids(text):
        call = {"id": "call00000", "function": {"name": "weather", "arguments": {"city": text, text: [text]}}}
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": text},
            {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_call_id": "call00000"},
        ]
        tools = [{"name": "weather", "description": text, "parameters": SCHEMA | {"title": text}}]
        policy = ScriptedChatPolicy("", template=template, dialect=dialect, limits={"context_length": 100_000})
        await run_episode(read_conversation(messages, tools), policy, Sky(), EpisodeOptions())
        (prompt, *_) = policy.requests[0].context
        return [token for token in prompt.token_ids if token >= 256], prompt.text.count("<tool_response>")

    markup = "<tool_response>" + "".join(control_tokens(template)) + "</tool_response>"
    assert await control_ids(markup) == await control_ids("plain")
