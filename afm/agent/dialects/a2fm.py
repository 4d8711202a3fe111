"""The A²FM dialect: a classification, then an instant, a reasoning or an agentic answer."""

import json
import re
from collections.abc import Mapping, Sequence

from afm.agent.dialects.base import ParsedTurn, Round, ToolResult
from afm.agent.dialects.blocks import BlockParser, ContextNotes, block
from afm.agent.dialects.tool_calls import read_calls
from afm.core.habits import Limits, ToolHabits, ToolName
from afm.core.trajectory import Mode, Sampling, Segment, ToolCall, model_text

MAX_INSTANT_WORDS = 300

WIRE_LABELS = {Mode.INSTANT: "default_agent", Mode.REASONING: "reasoning_agent", Mode.AGENTIC: "toolcalling_agent"}
MODES_BY_LABEL = {
    label: mode for mode, wire_label in WIRE_LABELS.items() for label in (wire_label, mode.value, f"{mode}_agent")
}

_BLOCKS = BlockParser("classification", "reasoning", "plan", "summary", "tool_call", "tool_response", "answer")
_SCHEMAS = {
    Mode.INSTANT: re.compile("classification answer"),
    Mode.REASONING: re.compile("classification reasoning answer"),
    Mode.AGENTIC: re.compile("classification plan( tool_call( summary)?)+ answer"),
}

_RATIONALES = {
    Mode.INSTANT: "I already know this, so I will answer at once.",
    Mode.REASONING: "This takes several steps of thought, but no outside help.",
    Mode.AGENTIC: "This needs facts or computation that only tools can give.",
}
_TOOL_DESCRIPTIONS: dict[str, str] = {
    ToolName.SEARCH: "web_search(query) lists pages that match, each with a URL and a snippet.",
    ToolName.CRAWL: "crawl_page(url, query) returns the parts of a page that bear on the query.",
    ToolName.CODE: "code_execute(code) runs Python with no network and returns what it prints. Nothing carries over.",
}
_INSTRUCTIONS = """\
Answer the question below with the least effort that gets it right. Say in one sentence what it needs, then put one \
of these labels between <classification> and </classification>, and go on as that label says.

default_agent: give the answer straight away, in at most 300 words.
reasoning_agent: first work it out step by step between <reasoning> and </reasoning>.
toolcalling_agent: first write your goals, and other ways to reach each, between <plan> and </plan>. Then call tools. \
Put up to 10 independent calls between <tool_call> and </tool_call>, one on each line, as \
{"name": "TOOL", "arguments": {"PARAMETER": "VALUE"}}. Their results follow. In a long search, take stock now and \
then between <summary> and </summary>.

Always end with the answer alone between <answer> and </answer>. Use these tags for nothing else.

Tools:
"""


def call_block(tool: str, **arguments: str) -> str:
    return block("tool_call", json.dumps({"name": tool, "arguments": arguments}, ensure_ascii=False))


class A2fmDialect:
    tags = _BLOCKS.tags
    stop_strings: tuple[str, ...] = ("</tool_call>", "</answer>")
    limits = Limits()
    sampling = Sampling()
    tools = ToolHabits()

    def instructions(self, tools: Sequence[str]) -> str:
        described = [_TOOL_DESCRIPTIONS[tool] for tool in tools if tool in _TOOL_DESCRIPTIONS]
        return _INSTRUCTIONS + ("\n".join(described) or ("See below." if tools else "None."))

    def forced_prefixes(self, rationales: Mapping[Mode, str]) -> dict[Mode, str]:
        return {
            mode: f"{rationales.get(mode, _RATIONALES[mode])}\n{block('classification', WIRE_LABELS[mode])}\n"
            for mode in Mode
        }

    def read_turn(self, text: str) -> ParsedTurn:
        mode = None
        for name, body in _BLOCKS.read(text)[0]:
            if name == "classification":
                mode = mode or MODES_BY_LABEL.get(body.lower())
            elif name == "tool_call":
                return ParsedTurn(mode, calls=read_calls(body))
            elif name == "answer":
                return ParsedTurn(mode, answer=body)
        return ParsedTurn(mode)

    def settle_calls(self, calls: Round, earlier: Sequence[Round], in_a_row: int) -> Round:
        return calls

    def text_of(self, call: ToolCall, result: ToolResult) -> str:
        return result.text

    def render_results(self, escaped_results: Sequence[str]) -> str:
        body = "".join(f"\nResults for tool call {number}:\n{text}" for number, text in enumerate(escaped_results, 1))
        return f"\n\n{block('tool_response', body)}\n\n"

    def notes_in(self, text: str) -> ContextNotes:
        return _BLOCKS.notes_in(text, essential=("classification", "plan"), optional="summary")

    def is_well_formed(self, mode: Mode, segments: Sequence[Segment]) -> bool:
        blocks, balanced = _BLOCKS.read(model_text(segments))
        if not balanced or not all(body for _, body in blocks):
            return False
        if not _SCHEMAS[mode].fullmatch(" ".join(name for name, _ in blocks)):
            return False
        if mode is Mode.INSTANT:
            return len(blocks[-1][1].split()) <= MAX_INSTANT_WORDS
        return not any(call.error for name, body in blocks if name == "tool_call" for call in read_calls(body))
