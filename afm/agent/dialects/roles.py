"""What the three Chain-of-Agents dialects share: a tag for each role and tool, one action a turn, and no modes."""

import json
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import ClassVar

from afm.agent.dialects.base import ParsedTurn, Round, ToolResult
from afm.agent.dialects.blocks import BlockParser, ContextNotes, block
from afm.agent.dialects.tool_calls import read_calls
from afm.core.habits import ToolName
from afm.core.trajectory import Mode, Segment, ToolCall, model_text

START, TOOL = "start", "tool"

_WHAT_REPEATS: dict[str, str] = {ToolName.SEARCH: "query", ToolName.CRAWL: "url"}


def call_of(tool: ToolName, **arguments: str) -> ToolCall:
    return ToolCall(name=tool.value, arguments_json=json.dumps(arguments, ensure_ascii=False))


class RoleDialect:
    order: ClassVar[Mapping[str, Sequence[str]]]
    """What may follow each role, START and any TOOL. `think` may stand anywhere."""
    tool_tags: ClassVar[Mapping[str, ToolName]]
    preamble: ClassVar[str]
    tool_descriptions: ClassVar[Mapping[str, str]]
    longest_streak: ClassVar[int | None] = None
    """How often one tool may be used in a row, with no plan or reflection between."""
    reminder: ClassVar[str] = "You have made this call before, and its result is above. Try something else."

    def __init__(self) -> None:
        self._actions = (*self.tool_tags, "tool_call")
        roles = [role for role in self.order if role not in (START, TOOL)]
        self._blocks = BlockParser("think", *roles, *self._actions, "observation", "answer")
        self.tags = self._blocks.tags
        self.stop_strings = tuple(f"</{name}>" for name in (*self._actions, "answer"))

    def read_action(self, tag: str, body: str) -> Round:
        return (call_of(self.tool_tags[tag], query=body),)

    def instructions(self, tools: Sequence[str]) -> str:
        described = [self.tool_descriptions[tool] for tool in tools if tool in self.tool_descriptions]
        return "\n".join([self.preamble, *(described or ["See below." if tools else "None."])])

    def forced_prefixes(self, rationales: Mapping[Mode, str]) -> dict[Mode, str]:
        return {Mode.AGENTIC: ""}

    def read_turn(self, text: str) -> ParsedTurn:
        plans_or_reflects = False
        for name, body in self._blocks.read(text)[0]:
            plans_or_reflects = plans_or_reflects or name in ("plan", "reflection")
            if name == "answer":
                return ParsedTurn(Mode.AGENTIC, answer=body)
            if name in self._actions:
                return ParsedTurn(Mode.AGENTIC, calls=self._calls_in(name, body), plans_or_reflects=plans_or_reflects)
        return ParsedTurn(Mode.AGENTIC, plans_or_reflects=plans_or_reflects)

    def settle_calls(self, calls: Round, earlier: Sequence[Round], in_a_row: int) -> Round:
        """A team's own tool is never held to repeat itself: its answer may have changed."""
        made = {_identity(call) for calls in earlier for call in calls if not call.error}
        settled = []
        for call in calls:
            if not call.error and call.name in self.tool_tags.values():
                call = call.model_copy(update={"error": self.reminder}) if _identity(call) in made else call
                made.add(_identity(call))
            settled.append(call)
        return tuple(settled)

    def text_of(self, call: ToolCall, result: ToolResult) -> str:
        return call.error if call.error == self.reminder else result.text

    def render_results(self, escaped_results: Sequence[str]) -> str:
        return "\n{}\n\n".format(block("observation", "\n\n".join(escaped_results)))

    def notes_in(self, text: str) -> ContextNotes:
        return self._blocks.notes_in(text, essential=("plan",), optional="reflection")

    def is_well_formed(self, mode: Mode, segments: Sequence[Segment]) -> bool:
        blocks, balanced = self._blocks.read(model_text(segments))
        if not balanced or not all(body for _, body in blocks):
            return False
        steps = [START, *(TOOL if name in self._actions else name for name, _ in blocks if name != "think")]
        in_order = steps[-1] == "answer" and all(now in self.order.get(last, ()) for last, now in pairwise(steps))
        calls = (call for name, body in blocks if name in self._actions for call in self._calls_in(name, body))
        return in_order and not any(call.error for call in calls)

    def _calls_in(self, tag: str, body: str) -> Round:
        return read_calls(body) if tag == "tool_call" else self.read_action(tag, body)


def _identity(call: ToolCall) -> tuple[str, str]:
    key = _WHAT_REPEATS.get(call.name)
    return call.name, str(json.loads(call.arguments_json).get(key)) if key else call.arguments_json
