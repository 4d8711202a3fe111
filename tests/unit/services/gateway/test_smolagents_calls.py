"""The calls that smolagents' ToolCallingAgent sends back as text."""

import pytest

from afm.core.openai_format import read_conversation
from afm_services.gateway.formats.chat.smolagents import MAX_CALL_CHARACTERS, MAX_READ_CHARACTERS, with_calls_read_back


def call(arguments):
    return {"id": "a", "type": "function", "function": {"name": "count", "arguments": arguments}}


def conversation(*written, result="Observation:\n1"):
    turns = (
        ({"role": "assistant", "content": f"Wait.\nCalling tools:\n{one}"}, {"role": "user", "content": result})
        for one in written
    )
    return read_conversation([{"role": "user", "content": "Count."}, *(one for turn in turns for one in turn)])


def test_calls_are_read_back_with_their_results_up_to_a_limit():
    word, most = "a" * (MAX_CALL_CHARACTERS - 200), MAX_READ_CHARACTERS // MAX_CALL_CHARACTERS
    messages = with_calls_read_back(conversation(*[[call({"word": word, "exact": True})]] * (most + 1))).messages
    assert (messages[1].content, messages[2].content) == ("Wait.", "Observation:\n1")
    assert messages[1].tool_calls[0].arguments_json == f'{{"word": "{word}", "exact": true}}'
    assert [message.role for message in messages[2::2]] == ["tool"] * most + ["user"]


@pytest.mark.parametrize(
    "written",
    [
        [call({}), call({})],
        [call("print(1)")],
        [call({"word": b"a"})],
        [call({"word": "a" * MAX_CALL_CHARACTERS})],
        [call({}) | {"id": "a" * 1000}],
        str([call({"n": 1})]).replace("1", "1e999"),
        str([call({"n": 1})]).replace("1", "len('a')"),
        "[" * 5000,
        "-" * 15_000 + "1",
        "",
    ],
    ids=range(10),
)
def test_what_is_not_one_plain_call_stays_text(written):
    given = conversation(written)
    assert with_calls_read_back(given) == given


def test_a_call_with_no_result_after_it_stays_text():
    given = conversation([call({})], result="Error:\nIt failed.")
    assert with_calls_read_back(given) == given
