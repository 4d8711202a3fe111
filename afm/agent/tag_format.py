"""Conversations in a tag dialect.

Users and the system speak in the chat template's own roles. All that the assistant does between two of their messages,
with the results of its calls, is one reply, written in the dialect's tags.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby

from afm.agent.dialects import tag_dialect_named
from afm.agent.dialects.base import ParsedTurn, Round, ToolResult
from afm.agent.dialects.blocks import block
from afm.agent.formats import Escape, NextContext, Piece, TurnStart
from afm.agent.native.roles import fitted_roles
from afm.agent.native.stand_ins import PLAIN_ROLES
from afm.agent.native.template_traits import markup_escaper, role_traits
from afm.agent.transcript import mode_of
from afm.core.habits import Framing, Habits
from afm.core.messages import Message, Role, ToolCall, ToolDescription, is_json_object, without_replaced
from afm.core.trajectory import Author, Mode
from afm.text.chat_template import ChatTemplate

_USUAL_PLAN = "Call the tools that this needs."
_DESCRIBED_BELOW = ""  # Stands for tools that the dialect has no words for.


class TagFormat:
    def __init__(
        self, habits: Habits, template: ChatTemplate | None, escape: Escape, caller_tools: Sequence[ToolDescription]
    ) -> None:
        self.dialect = dialect = tag_dialect_named(habits.dialect)
        self._template = template or PLAIN_ROLES
        escape_markers = markup_escaper(self._template)
        self._escape: Escape = lambda text: escape_markers(escape(text))
        self._habits = habits
        if caller_tools:
            described = {tool.name: tool for tool in (*habits.own_tools, *caller_tools)}
            are_usual = habits.instructions == dialect.instructions(habits.tools.offered)
            # One that takes a built-in tool's place is described once, in its own words.
            unreplaced = [name for name in habits.tools.offered if name not in described]
            instructions = dialect.instructions([*unreplaced, _DESCRIBED_BELOW])
            changes = {"own_tools": tuple(described.values()), **({"instructions": instructions} if are_usual else {})}
            self._habits = habits.model_copy(update=changes)

    def prompt(self, messages: Sequence[Message]) -> str:
        closed, unfinished = self.spelled(messages)
        if len(messages) - _open_length(messages) == 1:
            start = self._habits.prompt(messages[0].content, self._escape)
        else:
            fitted = fitted_roles(closed, role_traits(self._template))
            written = [{"role": message.role.value, "content": message.content} for message in fitted]
            start = self._template.render(written, for_reply=True)
        return start + "".join(text for _, text in unfinished)

    def spelled(self, messages: Sequence[Message]) -> tuple[list[Message], list[Piece]]:
        """The messages before the reply that is due, and what the assistant has already done in that reply."""
        messages = without_replaced(messages)
        end = len(messages) - _open_length(messages)
        closed: list[Message] = []
        unframed, is_first = self._habits.model_copy(update={"framing": Framing(after="")}), True
        for is_reply, run in groupby(messages[:end], _is_part_of_reply):
            if is_reply:
                text = "".join(text for _, text in self._pieces(list(run)))
                closed.append(Message(role=Role.ASSISTANT, content=text))
                continue
            for message in run:
                if is_first and message.role is Role.USER:
                    content, is_first = unframed.prompt(message.content, self._escape), False
                else:
                    content = self._escape(message.content)
                closed.append(Message(role=message.role, content=content))
        return closed, self._pieces(messages[end:])

    def start(self, mode: Mode | None) -> TurnStart:
        return TurnStart(self._habits.forced_prefixes[mode] if mode else "")

    def call_start(self, tool: str, is_first_turn: bool) -> TurnStart:
        """Forces a call of this tool, or of any if the name is empty."""
        call = '<tool_call>\n{"name":' + (f' "{tool}", "arguments":' if tool else "")
        opening = self._habits.forced_prefixes[Mode.AGENTIC] + block("plan", _USUAL_PLAN) + "\n"
        text = (opening if is_first_turn else "") + call
        return TurnStart(text, text)

    def read_turn(self, text: str) -> ParsedTurn:
        return self.dialect.read_turn(text)

    def settle_calls(self, calls: Round, earlier: Sequence[Round], in_a_row: int) -> Round:
        return self.dialect.settle_calls(calls, earlier, in_a_row)

    def text_of(self, call: ToolCall, result: ToolResult) -> str:
        return self.dialect.text_of(call, result)

    def after_results(self, messages: Sequence[Message], results: Sequence[str]) -> NextContext:
        return NextContext(self.dialect.render_results([self._escape(text) for text in results]))

    def after_reply(self, messages: Sequence[Message], said: Message) -> NextContext:
        """An earlier reply is shown in the chat template's own role, so each has a branch, as it has in SFT."""
        return NextContext(self.prompt([*messages, said]), is_new_branch=True)

    def appended(self, messages: Sequence[Message], said: Sequence[Message], unclosed: str | None) -> str | None:
        if unclosed is not None or any(message.role is not Role.TOOL for message in said):
            return None
        return self.after_results(messages, [message.content for message in said]).text

    def replies(self, messages: Sequence[Message], first: int) -> Iterator[tuple[str, list[Piece]]]:
        end = 0
        for is_reply, group in groupby(messages, _is_part_of_reply):
            start, end = end, end + len(run := list(group))
            is_asked = any(message.role is Role.USER for message in messages[:start])
            if is_reply and is_asked and end > first:
                given = max(start, first)
                begun = given - _open_length(messages[:given])
                pieces = self._pieces(messages[begun:end])[len(self._pieces(messages[begun:given])) :]
                if run[-1].is_answer:
                    pieces[-1] = (Author.MODEL, pieces[-1][1] + role_traits(self._template).answer_end)
                yield self.prompt(messages[:given]), pieces

    def _pieces(self, reply: Sequence[Message]) -> list[Piece]:
        pieces: list[Piece] = []
        mode = mode_of(reply)
        for index, message in enumerate(reply):
            if message.role is Role.ASSISTANT:
                pieces.append((Author.MODEL, self._turn_text(message, mode, is_first=not index)))
                following = reply[index + 1 : index + 1 + len(message.tool_calls)]
                if by_id := {result.tool_call_id: result.content for result in following}:
                    texts = [self._escape(by_id.get(call.id, "")) for call in message.tool_calls]
                    pieces.append((Author.TOOL, self.dialect.render_results(texts)))
        return pieces

    def _turn_text(self, message: Message, mode: Mode, is_first: bool) -> str:
        escape, has_modes = self._escape, Mode.INSTANT in self._habits.forced_prefixes
        notes = escape("\n\n".join(filter(None, (message.reasoning, message.content if message.tool_calls else ""))))
        if is_first and mode is Mode.AGENTIC:
            blocks = [block("plan", notes or _USUAL_PLAN)]
        else:
            tag = "think" if not has_modes else "summary" if mode is Mode.AGENTIC else "reasoning"
            blocks = [block(tag, notes)] if notes else []
        if message.tool_calls:
            blocks.append(block("tool_call", "\n".join(escape(_call_text(call)) for call in message.tool_calls)))
        else:
            blocks.append(block("answer", escape(message.content)))
        return (self._habits.forced_prefixes.get(mode, "") if is_first else "") + "\n".join(blocks)


def _is_part_of_reply(message: Message) -> bool:
    return message.role in (Role.ASSISTANT, Role.TOOL)


def _open_length(messages: Sequence[Message]) -> int:
    """How many of the last messages belong to a reply that goes on. An answer ends one."""
    return next(count for count, one in enumerate(reversed(messages)) if one.is_answer or not _is_part_of_reply(one))


def _call_text(call: ToolCall) -> str:
    if not is_json_object(call.arguments_json):
        return call.arguments_json
    return json.dumps({"name": call.name, "arguments": json.loads(call.arguments_json)}, ensure_ascii=False)
