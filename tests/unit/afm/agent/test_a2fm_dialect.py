import json
import random

import pytest

from afm.agent.dialects.a2fm import A2fmDialect
from afm.agent.dialects.blocks import block
from afm.agent.dialects.tool_calls import read_calls
from afm.core.trajectory import Author, Mode, Segment
from afm.text.escaping import Escaper
from tests.support.models import OPEN, PLAN

CALL = block("tool_call", '{"name": "web_search", "arguments": {"query": "x"}}')
ANSWER = block("answer", "42")


@pytest.mark.parametrize(
    "text",
    [
        "{'id': 1, 'name': 'web_search', 'arguments': {'query': 'a'}}\n"
        "{'id': 2, 'name': 'web_search', 'arguments': {'query': 'b'}}",
        '{"name": "web_search", "arguments": {"query": "a"}}{"name": "web_search", "arguments": {"query": "b"}}',
        '[{"name": "web_search", "arguments": {"query": "a"}}, {"arguments": {"query": "b"}, "name": "web_search"}]',
        "Here's two:\n```json\n{'name': 'web_search', 'arguments': {'query': 'a',},},\n"
        "{'name': \"web_search\", 'arguments': {'query': 'b'}}```",
    ],
)
def test_calls_are_read_in_every_spelling(text):
    assert [(call.name, json.loads(call.arguments_json)) for call in read_calls(text)] == [
        ("web_search", {"query": "a"}),
        ("web_search", {"query": "b"}),
    ]


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_code_with_braces_quotes_and_indents_is_kept_as_it_is(write):
    code = "d = {'id': \"}\"}\nif d:\n    print('''{''', \"\\\\\")"
    (call,) = read_calls(write({"name": "code_execute", "arguments": {"code": code}}))
    assert json.loads(call.arguments_json) == {"code": code}


@pytest.mark.parametrize(
    "broken",
    [
        "{oops}",
        "{1, 2}",
        '{"name": "x"}',
        '{"name": 1, "arguments": {}}',
        '{"name": "x", "arguments": {"q": "\\ud800"}}',
        "{'name': 'x', 'arguments': {'q': open('f')}}",
        "{'name': 'x', 'arguments': {'q': b'x'}}",
        '{"name": "x", "arguments": {"q": ' + "[" * 5000 + "]" * 5000 + "}}",
    ],
    ids=range(8),
)
def test_a_malformed_call_keeps_its_slot(broken):
    good = '{"name": "a", "arguments": {}}'
    assert [bool(call.error) for call in read_calls(good + broken + good)] == [False, True, False]


def test_only_ten_calls_of_a_block_are_run():
    assert [bool(call.error) for call in read_calls('{"name": "a", "arguments": {}}' * 500)] == [False] * 10 + [True]


def test_rubbish_never_raises():
    chance = random.Random(0)
    pieces = [*A2fmDialect.tags, *"{}[]()'\"\\:,\n", '"name"', '"arguments"', "'''", "default_agent", "1e999", "\0"]
    for _ in range(3000):
        text = "".join(chance.choices(pieces, k=chance.randrange(30)))
        turn = A2fmDialect().read_turn(text)
        assert not (turn.calls and turn.answer)
        assert read_calls(text)


@pytest.mark.parametrize(
    ("label", "mode"),
    [
        ("default_agent", Mode.INSTANT),
        ("instant_agent", Mode.INSTANT),
        ("Reasoning", Mode.REASONING),
        ("toolcalling_agent", Mode.AGENTIC),
        ("agentic_agent", Mode.AGENTIC),
        ("other", None),
    ],
)
def test_mode_labels(label, mode):
    assert A2fmDialect().read_turn(block("classification", label)).mode is mode


def test_characters_after_the_closing_tag_are_tolerated():
    assert A2fmDialect().read_turn(ANSWER + ".\n").answer == "42"


@pytest.mark.parametrize(
    ("mode", "text", "expected"),
    [
        (Mode.INSTANT, OPEN[Mode.INSTANT] + ANSWER, True),
        (Mode.INSTANT, OPEN[Mode.INSTANT] + block("answer", "word " * 301), False),
        (Mode.INSTANT, OPEN[Mode.INSTANT] + block("reasoning", "Hm.") + ANSWER, False),
        (Mode.REASONING, OPEN[Mode.REASONING] + block("reasoning", "Hm.") + ANSWER, True),
        (Mode.REASONING, OPEN[Mode.REASONING] + ANSWER, False),
        (Mode.REASONING, OPEN[Mode.REASONING] + block("reasoning", "") + ANSWER, False),
        (Mode.REASONING, OPEN[Mode.REASONING] + block("reasoning", "</plan>") + ANSWER, False),
        (Mode.AGENTIC, PLAN + CALL + block("summary", "So far.") + "Think." + CALL + ANSWER, True),
        (Mode.AGENTIC, PLAN + CALL.replace('"x"', '"<answer>"') + ANSWER, True),
        (Mode.AGENTIC, OPEN[Mode.AGENTIC] + CALL + ANSWER, False),
        (Mode.AGENTIC, PLAN + ANSWER, False),
        (Mode.AGENTIC, PLAN + CALL + block("plan", "Again.") + CALL + ANSWER, False),
        (Mode.AGENTIC, PLAN + block("tool_call", "{oops}") + ANSWER, False),
        (Mode.AGENTIC, PLAN + CALL + block("tool_response", "Made up.") + ANSWER, False),
    ],
    ids=range(14),
)
def test_format_check(mode, text, expected):
    assert A2fmDialect().is_well_formed(mode, [Segment(author=Author.MODEL, text=text)]) is expected


def test_escaping_breaks_every_reserved_string_and_nothing_else():
    escape = Escaper(["</answer>", "<|end|>", "[INST]"])
    assert escape("a<b <</ANSWER><|end|>[INST] [x]") == "a<b << /ANSWER>< |end|>[ INST] [x]"
