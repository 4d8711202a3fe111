"""OpenAI's own client against /v1/responses, on a tiny model with a real chat template."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from afm.core.errors import Outage
from afm.ports.requests import ListRequestsRequest
from afm_services.gateway.formats.responses.requests import ResponsesBody
from tests.support.served import CITY, INSTANT, MODEL, Trip, calls, thinking

ASKED = {"model": MODEL, "instructions": "Be brief.", "input": "Oslo or Lima?"}
QUESTION = {"role": "user", "content": [{"type": "input_text", "text": "Oslo or Lima?"}]}
TOOLS = [{"type": "function", "name": name, "parameters": CITY, "strict": True} for name in ("weather", "altitude")]
JSON = {"format": {"type": "json_object"}}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent, config={"defer_build": True})


def text_in(item):
    if item.type == "function_call":
        return item.arguments
    (part,) = getattr(item, "summary", None) or item.content
    return part.refusal if part.type == "refusal" else part.text


@pytest.fixture(params=["whole", "streamed"])
def respond(request, served):
    """Every object must fit the client's types, and a stream's deltas must spell the items of its last event."""

    async def whole(**fields):
        response = await served.client.responses.create(**ASKED | fields)
        Response.model_validate(response.to_dict())
        return response

    async def streamed(**fields):
        events = [event async for event in await served.client.responses.create(**ASKED | fields, stream=True)]
        for number, event in enumerate(events):
            assert EVENT.validate_python(event.to_dict()).sequence_number == number
        response = events[-1].response
        assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
        assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
        for index, item in enumerate(response.output):
            own = [event for event in events if getattr(event, "output_index", None) == index]
            assert (own[0].type, own[0].item.id) == ("response.output_item.added", item.id)
            assert {event.item_id for event in own[1:-1]} == {item.id}
            assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text_in(item)
        return response

    return whole if request.param == "whole" else streamed


async def test_a_tool_loop_shows_the_model_what_the_chat_route_would(served, respond):
    served.script += [thinking("Look both up.", f"Wait.\n{calls('Oslo', 'Lima')}"), "Lima is warmer.", "Lima."]
    first = await respond(tools=TOOLS)
    assert [(item.type, text_in(item)) for item in first.output] == [
        ("reasoning", "Look both up."),
        ("message", "Wait."),
        ("function_call", '{"city": "Oslo"}'),
        ("function_call", '{"city": "Lima"}'),
    ]
    assert len({item.id for item in first.output}) == 4
    made = first.output[2:]
    results = [{"type": "function_call_output", "call_id": one.call_id, "output": one.arguments} for one in made]
    last = await respond(input=[QUESTION, *first.output, *results], tools=TOOLS)
    assert (last.output_text, last.status, last.model) == ("Lima is warmer.", "completed", MODEL)
    assert (last.usage.output_tokens, last.usage.total_tokens) == (16, last.usage.input_tokens + 16)

    written = [{"id": one.call_id, "function": {"name": one.name, "arguments": one.arguments}} for one in made]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Oslo or Lima?"},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Look both up.", "tool_calls": written},
        *({"role": "tool", "tool_call_id": one.call_id, "content": one.arguments} for one in made),
    ]
    chat = await served.client.chat.completions.create(model=MODEL, messages=messages, tools=TOOLS)
    assert (served.prompts[1], last.usage.input_tokens) == (served.prompts[2], chat.usage.prompt_tokens)
    assert "Look both up." in served.prompts[1]
    counted = await served.client.responses.input_tokens.count(
        **ASKED | {"input": [QUESTION, *first.output, *results]}, tools=TOOLS
    )
    assert (counted.input_tokens, len(served.prompts)) == (last.usage.input_tokens, 3)

    await served.client.post("/feedback", body={"id": last.id, "rating": "good"}, cast_to=object)
    stored = (await served.services.requests.list_requests(ListRequestsRequest())).requests
    assert [request.id for request in stored if request.feedback] == [last.id]


async def test_options_are_honoured_and_a_reply_says_how_it_ended(served, respond):
    served.script += [
        ' {"city": "Lima"}}\n</tool_call>',
        calls("Oslo", "Lima"),
        thinking("Hm.", "Oslo."),
        "One. Two.",
        "",
    ]
    named = await respond(tools=TOOLS, tool_choice={"type": "function", "name": "altitude"})
    single = await respond(tools=TOOLS, parallel_tool_calls=False)
    assert [[item.name for item in one.output] for one in (named, single)] == [["altitude"], ["weather"]]

    summed = await respond(reasoning={"summary": "auto", "effort": "medium"}, store=False, metadata={"a": "b"})
    assert (summed.output[0].summary[0].text, summed.metadata) == ("Hm.", {"a": "b"})
    assert (summed.afm["stored"], single.afm["stored"]) == (False, True)

    cut, failed = await respond(max_output_tokens=3), await respond()
    assert (cut.output_text, cut.output[0].status, cut.status) == ("One", "incomplete", "incomplete")
    assert cut.incomplete_details.reason == "max_output_tokens"
    assert (failed.status, "without an answer" in failed.output[0].content[0].refusal) == ("incomplete", True)

    counted = await respond(top_logprobs=2, max_output_tokens=5, temperature=0, text=JSON, extra_body=INSTANT)
    tokens = counted.output[0].content[0].logprobs
    assert ("".join(token.token for token in tokens), counted.output_text[0]) == (counted.output_text, "{")
    assert max(len(token.top_logprobs) for token in tokens) == 2


async def test_the_helpers_parse_what_random_weights_write_and_raise_on_an_outage(served):
    asked = {**ASKED, "text_format": Trip, "extra_body": {**INSTANT, "seed": 1}}
    whole = await served.client.responses.parse(**asked)
    async with served.client.responses.stream(**asked) as stream:
        streamed = await stream.get_final_response()
    assert (type(whole.output_parsed), streamed.output_parsed) == (Trip, whole.output_parsed)

    served.script += [thinking("Hm.", 'Wait.\n<tool_call>\n{"name": "tides"}\n</tool_call>'), calls("Oslo")]
    async with served.client.responses.stream(**ASKED, tools=TOOLS) as stream:
        *said, call = (await stream.get_final_response()).output
    assert (list(map(text_in, said)), call.parsed_arguments) == (["Hm.", "Wait."], {"city": "Oslo"})

    served.script.append(Outage("The GPU fell off."))
    with pytest.raises(openai.APIError, match="GPU fell off"):
        async with served.client.responses.stream(**ASKED) as stream:
            await stream.until_done()
    async with served.client.responses.with_streaming_response.create(**ASKED, stream=True) as raw:
        *_, error, failed = [json.loads(line[5:]) async for line in raw.iter_lines() if line.startswith("data:")]
    assert (EVENT.validate_python(error).type, EVENT.validate_python(failed).response.status) == ("error", "failed")


async def test_each_field_is_honoured_a_hint_or_refused_by_name_before_the_model_runs(served):
    known = {*ResponsesBody.model_fields, *ResponsesBody.unsupported, *ResponsesBody.hints}
    assert set(ResponseCreateParamsStreaming.__annotations__) <= known
    unique = {"type": "json_schema", "name": "a", "schema": {"type": "array", "uniqueItems": True}}
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    for fields, said in [
        ({"previous_response_id": "resp_1"}, "previous_response_id: .* Use input for the whole conversation"),
        ({"input": [QUESTION, {"id": "rs_1"}]}, "input.1: An item_reference"),
        ({"truncation": "auto"}, "truncation: It would change"),
        ({"reasoning": {"effort": "low"}}, "reasoning.effort: Only none and medium"),
        ({"text": {"verbosity": "low"}}, "text.verbosity: "),
        ({"extra_body": {"max_tokens": 5}}, "max_tokens: Unknown field"),
        ({"text": {"format": unique}}, "text.format: it cannot be enforced"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type: Input should be"),
        ({"tools": [TOOLS[0] | {"defer_loading": True}]}, "tools.0.defer_loading: "),
        ({"tools": TOOLS * 2}, "tools: Two tools are named"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice: Use"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content.0: Only text"),
        ({"input": [QUESTION, {"type": "reasoning", "encrypted_content": "a"}]}, "input.1.encrypted_content: "),
        ({"input": [QUESTION, {"type": ["web_search_call"]}]}, "input.1.type: Only"),
        ({"input": [QUESTION, call]}, "input: A call .* has no result"),
        ({"input": [QUESTION, *[call] * 129]}, "input: tool_calls: .*at most 128"),
        ({"input": []}, "input: "),
        ({"input": 7}, "input: Must be text"),
    ]:
        with pytest.raises(openai.BadRequestError, match=said):
            await served.client.responses.create(**ASKED | fields)
    for text in ("水獺 " * 5000, "a" * 4_000_001):
        with pytest.raises(openai.BadRequestError) as too_long:
            await served.client.responses.create(model=MODEL, input=text, stream=True)
        assert (too_long.value.code, too_long.value.param) == ("context_length_exceeded", "input")
    with pytest.raises(openai.NotFoundError) as unknown:
        await served.client.responses.create(model="nobody", input="Where?")
    assert (unknown.value.code, served.prompts) == ("model_not_found", [])

    served.script.append("Lima.")
    taken = {"truncation": "disabled", "previous_response_id": None, "include": ["reasoning.encrypted_content"]}
    taken["reasoning"] = {"effort": "none"}
    reply = await served.client.responses.create(**ASKED, **taken, service_tier="auto", text=None, tools=[])
    assert (reply.output_text, "ignored" in reply.afm) == ("Lima.", False)
    assert served.prompts[0].endswith("<think>\n\n</think>\n\n")
