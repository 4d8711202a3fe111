"""Anthropic's own client against /v1/messages, on a tiny model with a real chat template."""

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from anthropic.types.message_create_params import MessageCreateParamsStreaming

from afm.core.errors import Outage
from afm.ports.access import Role
from afm.ports.requests import ListRequestsRequest
from afm_services.gateway.formats.messages.requests import MessagesBody
from tests.support.served import CITY, INSTANT, MODEL, Trip, calls, thinking
from tests.support.with_keys import platform_with_keys

QUESTION = {"role": "user", "content": "Oslo or Lima?"}
COUNTED = {"model": MODEL, "system": [{"type": "text", "text": "Be brief."}], "messages": [QUESTION]}
ASKED = {**COUNTED, "max_tokens": 1000}
TOOLS = [
    {"name": name, "input_schema": CITY, "cache_control": {"type": "ephemeral"}} for name in ("weather", "altitude")
]


@pytest.fixture
async def client(served):
    async with anthropic.AsyncAnthropic(base_url=served.url, api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def create(request, client):
    """A stream is put together by the client's own helper."""

    async def whole(**fields):
        message = await client.messages.create(**ASKED | fields)
        Message.model_validate(message.to_dict())
        return message

    async def streamed(**fields):
        async with client.messages.stream(**ASKED | fields) as stream:
            return await stream.get_final_message()

    return whole if request.param == "whole" else streamed


async def test_a_tool_loop_shows_the_model_what_the_chat_route_would(served, client, create):
    served.script += [thinking("Look both up.", f"Wait.\n{calls('Oslo', 'Lima')}"), "Lima is warmer.", "Lima."]
    first = await create(tools=TOOLS, thinking={"type": "adaptive"})
    thought, said, oslo, lima = first.content
    assert (thought.thinking, bool(thought.signature), said.text) == ("Look both up.", True, "Wait.")
    assert (oslo.input, lima.input, first.stop_reason) == ({"city": "Oslo"}, {"city": "Lima"}, "tool_use")
    results = [
        {"type": "tool_result", "tool_use_id": oslo.id, "content": "No signal.", "is_error": True},
        {"type": "tool_result", "tool_use_id": lima.id, "content": [{"type": "text", "text": "24 C"}]},
        {"type": "text", "text": "Well?"},
    ]
    history = [QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    last = await create(messages=history, tools=TOOLS, metadata={"user_id": "ann"})
    assert (last.content[0].text, last.stop_reason, last.usage.output_tokens) == ("Lima is warmer.", "end_turn", 16)

    written = [{"id": one.id, "function": {"name": one.name, "arguments": one.input}} for one in (oslo, lima)]
    messages = [
        {"role": "system", "content": "Be brief."},
        QUESTION,
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Look both up.", "tool_calls": written},
        {"role": "tool", "tool_call_id": oslo.id, "content": "Error: No signal."},
        {"role": "tool", "tool_call_id": lima.id, "content": "24 C"},
        {"role": "user", "content": "Well?"},
    ]
    chat = await served.client.chat.completions.create(model=MODEL, messages=messages, tools=TOOLS)
    assert (served.prompts[1], last.usage.input_tokens) == (served.prompts[2], chat.usage.prompt_tokens)

    counted = await client.messages.count_tokens(**COUNTED | {"messages": history}, tools=TOOLS)
    so_far = await client.messages.count_tokens(**COUNTED | {"messages": history[:2]}, tools=TOOLS)
    assert (so_far.input_tokens < counted.input_tokens == last.usage.input_tokens, len(served.prompts)) == (True, 3)

    await served.client.post("/feedback", body={"id": last.id, "rating": "good"}, cast_to=object)
    stored = (await served.services.requests.list_requests(ListRequestsRequest())).requests
    assert ([(one.id, one.user) for one in stored if one.feedback], len(stored)) == ([(last.id, "ann")], 3)
    assert "Look both up." in [message.reasoning for message in stored[1].messages]


async def test_options_are_honoured_and_a_reply_says_how_it_ended(served, create):
    served.script += [' {"city": "Lima"}}\n</tool_call>', calls("Oslo", "Lima"), "Lima."]
    named = await create(tools=TOOLS, tool_choice={"type": "tool", "name": "altitude"})
    single = await create(tools=TOOLS, tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert [[block.name for block in one.content] for one in (named, single)] == [["altitude"], ["weather"]]
    await create(tools=TOOLS, tool_choice={"type": "none"})
    assert "altitude" not in served.prompts[-1]

    served.script += ["One. Two. Three.", thinking("One. Two.", "One."), "One. Two.", ""]
    stops = {"stop_sequences": ["Three", "Two"]}
    replies = [await create(**more) for more in (stops, stops, {"max_tokens": 3}, {})]
    assert [([block.text for block in one.content], one.stop_reason, one.stop_sequence) for one in replies] == [
        (["One."], "stop_sequence", "Two"),
        (["One."], "end_turn", None),
        (["One"], "max_tokens", None),
        ([], "refusal", None),
    ]
    assert "without an answer" in replies[-1].stop_details.explanation


async def test_a_prefilled_reply_has_only_what_follows_the_prefill(served, create):
    served.script += [" Lima. It is far.", " Lima, I think.", ""]
    begun = {"messages": [QUESTION, {"role": "assistant", "content": "Hm. It is"}]}
    replies = [await create(**begun, **more) for more in ({"stop_sequences": ["."]}, {"max_tokens": 3}, {})]
    assert [([block.text for block in one.content], one.stop_reason, one.stop_sequence) for one in replies] == [
        ([" Lima"], "stop_sequence", "."),
        ([" Li"], "max_tokens", None),
        ([], "end_turn", None),
    ]
    assert served.prompts[0].endswith("<|im_start|>assistant\n<think>\n\n</think>\n\nHm. It is")


async def test_thinking_is_held_to_its_budget_or_turned_off(served, create):
    served.script += ["Oslo is cold, and", "Lima.", "Lima."]
    thought, said = (await create(thinking={"type": "enabled", "budget_tokens": 12})).content
    await create(thinking={"type": "disabled"})
    assert (thought.thinking, said.text) == ("Oslo is cold", "Lima.")
    assert [prompt.rpartition("assistant\n")[2] for prompt in served.prompts] == [
        "<think>\n",
        "<think>\nOslo is cold\n</think>\n\n",
        "<think>\n\n</think>\n\n",
    ]


async def test_events_fit_the_clients_types_its_helpers_parse_and_an_outage_raises(served, client):
    served.script.append(thinking("Hm.", f"Wait.\n{calls('Oslo')}"))
    events = await client.messages.create(**ASKED, tools=TOOLS, stream=True)
    check = pydantic.TypeAdapter(RawMessageStreamEvent).validate_python
    *_, ending, stop = [check(event.to_dict()) async for event in events]
    assert (ending.afm["mode"], stop.type) == ("agentic", "message_stop")

    asked = {**ASKED, "output_format": Trip, "extra_body": {**INSTANT, "seed": 1}}
    whole = await client.messages.parse(**asked)
    async with client.messages.stream(**asked) as stream:
        streamed = await stream.get_final_message()
    assert (type(whole.parsed_output), streamed.parsed_output) == (Trip, whole.parsed_output)

    served.script.append(Outage("The GPU fell off."))
    with pytest.raises(anthropic.APIStatusError, match=r"GPU fell off.*api_error"):
        async with client.messages.stream(**ASKED) as stream:
            await stream.until_done()


async def test_each_field_is_honoured_a_hint_or_refused_by_name_before_the_model_runs(served, client):
    known = {*MessagesBody.model_fields, *MessagesBody.unsupported, *MessagesBody.hints}
    assert set(MessageCreateParamsStreaming.__annotations__) - known == {"user_profile_id", "workspace_id"}  # Headers.
    unique = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}

    def saying(*blocks, role="user"):
        return {"messages": [QUESTION, {"role": role, "content": list(blocks)}]}

    for fields, said in [
        ({"extra_body": {"top_k": 5}}, "top_k: It would change"),
        ({"extra_body": {"thread": {"type": "create"}}}, "thread: No thread is kept"),
        ({"extra_body": {"stop": ["a"]}}, "stop: Unknown field"),
        ({"output_config": {"effort": "low"}}, "output_config.effort: "),
        ({"output_config": {"format": unique}}, "output_config.format: it cannot be enforced"),
        ({"stop_sequences": list("abcde")}, "stop_sequences: .*at most 4"),
        ({"max_tokens": 0}, "max_tokens: "),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type: Input should be"),
        ({"tools": [TOOLS[0] | {"input_examples": [{}]}]}, "tools.0.input_examples: Unknown field"),
        ({"tool_choice": {"type": "any"}}, "tool_choice: There is no tool"),
        (saying({"type": "image", "source": {}}), "messages.1.content.0: Only these blocks"),
        (saying({"type": "redacted_thinking", "data": "a"}, role="assistant"), "messages.1.content.0: Only these"),
        (saying({"type": "tool_result", "tool_use_id": "a"}), "no call before it"),
        (saying({"type": "text", "text": "It is "}, role="assistant"), "messages: .* cannot end with white space"),
        (saying({"type": "thinking", "thinking": "Hm."}, role="assistant"), "messages: .* not with thinking"),
        ({"thinking": {"type": "adaptive", "budget_tokens": 5}}, "thinking: Give budget_tokens only"),
        (saying({"type": "text", "text": "水獺 " * 5000}), "prompt is too long"),
    ]:
        with pytest.raises(anthropic.BadRequestError, match=said) as refused:
            await client.messages.create(**ASKED | fields)
        assert ErrorResponse.model_validate(refused.value.body).error.type == "invalid_request_error"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        await client.messages.create(**ASKED | {"model": "nobody"})
    with pytest.raises(anthropic.APIStatusError, match="request_too_large"):
        await client.messages.create(**ASKED | saying(*[{}] * 100_000))
    assert (served.prompts, [model.id async for model in client.models.list()]) == ([], [MODEL])


async def test_a_key_comes_in_anthropics_header_and_is_held_to_its_rate(tmp_path):
    async with platform_with_keys(tmp_path) as keyed:
        secret, types = (await keyed.key(Role.CALLER, calls_per_minute=1)).secret, []
        for key in ("afm_unknown", secret, secret):
            reply = await keyed.http.post("/v1/messages", json=ASKED, headers={"x-api-key": key})
            types.append((reply.status_code, reply.json()["error"]["type"]))
    assert types == [(401, "authentication_error"), (404, "not_found_error"), (429, "rate_limit_error")]
