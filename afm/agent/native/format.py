"""Messages in a checkpoint's own chat template, and its replies as messages."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from afm.agent.dialects.base import ParsedTurn, Round, ToolResult
from afm.agent.formats import Escape, NextContext, Piece, TurnStart
from afm.agent.native.call_syntax import BARE_JSON, CHANNELS, MISTRAL
from afm.agent.native.replies import PREFILL_MARK, THINKING_TAGS, Reply, split_reply, split_thinking, without_unfinished
from afm.agent.native.roles import fitted_roles
from afm.agent.native.stand_ins import PLAIN_TEMPLATE
from afm.agent.native.template_traits import (
    PROBE_TOOL,
    is_thinking_open,
    markup_escaper,
    reply_traits,
    role_traits,
    with_thinking_closed,
)
from afm.agent.toolbox import BUILT_IN_DESCRIPTIONS
from afm.agent.transcript import results_of
from afm.core.habits import Habits
from afm.core.messages import (
    MAX_CALLS_PER_MESSAGE,
    Message,
    Role,
    ToolCall,
    ToolDescription,
    is_json_object,
    without_replaced,
)
from afm.core.openai_format import call_id, write_tools
from afm.core.trajectory import Author, Mode
from afm.text.chat_template import ChatTemplate
from afm.text.escaping import escaped_json

TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", *sum(THINKING_TAGS, ()))
_CALL_MARK, _THOUGHT_MARK = "afm_end_of_calls", "afm_thought"
_QUESTION = {"role": "user", "content": "?"}


class NativeFormat:
    def __init__(
        self, habits: Habits, template: ChatTemplate | None, escape: Escape, caller_tools: Sequence[ToolDescription]
    ) -> None:
        self._habits = habits
        self._traits = traits = reply_traits(template or PLAIN_TEMPLATE)
        self._roles = role_traits(traits.template)
        self.stop_strings = tuple(dict.fromkeys(filter(None, (self._roles.answer_end, traits.call_end))))
        escape_markup = markup_escaper(traits.template, (*TAGS, *traits.syntax.markup, *self.stop_strings))
        self._escape = lru_cache(maxsize=None)(lambda text: escape_markup(escape(text)))
        own = {tool.name: tool for tool in (*BUILT_IN_DESCRIPTIONS, *habits.own_tools)}
        offered = {name: own[name] for name in habits.tools.offered if name in own}
        self.tools = tuple((offered | {tool.name: tool for tool in caller_tools}).values())
        written = write_tools(self.tools)
        self._schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in written}
        self._shown_tools: list[dict[str, Any]] = escaped_json(written, self._escape)

    @property
    def thinks(self) -> bool:
        return self._traits.thinking_start is not None

    @property
    def thinking_ends(self) -> tuple[str, ...]:
        if self._traits.syntax is CHANNELS:
            return ("<|end|>",)
        return tuple(closing for opening, closing in THINKING_TAGS if opening in (self._traits.thinking_start or ""))

    def prompt(self, messages: Sequence[Message]) -> str:
        return self._before_reply(self._one_call_a_turn(messages))

    def start(self, mode: Mode | None) -> TurnStart:
        traits = self._traits
        if mode is None:
            return TurnStart(traits.usual_start, traits.usual_start)
        if mode is Mode.AGENTIC:
            return self.call_start("")
        words = self._habits.forced_prefixes[mode]
        if mode is Mode.REASONING:
            text = (traits.thinking_start or "") + words
            return TurnStart(text, text)
        # Most templates let a call stand where the answer starts, so words are needed to rule one out.
        needs_words = self.tools and traits.syntax is not CHANNELS
        return TurnStart(traits.answer_start + (words if needs_words else ""), traits.answer_start)

    def call_start(self, tool: str) -> TurnStart:
        """Forces a call of this tool, or of any if the name is empty."""
        text = self._traits.named_call_start.replace(PROBE_TOOL, tool) if tool else self._traits.call_start
        return TurnStart(text, ("<|python_tag|>" if self._traits.syntax is BARE_JSON else "") + text)

    def answer_start(self, reasoning: str) -> str:
        """Leads up to an answer that follows this thinking."""
        text = self._reply_text(Message(role=Role.ASSISTANT, reasoning=reasoning, content=_CALL_MARK))
        return text.rpartition(_CALL_MARK)[0].rstrip(" ")

    def prefilled_start(self, prefill: str) -> TurnStart:
        start = self._reply_text(Message(role=Role.ASSISTANT, content=_CALL_MARK)).rpartition(_CALL_MARK)[0]
        return TurnStart(start + self._escape(prefill), start + PREFILL_MARK, prefill=prefill)

    @property
    def can_call_without_thinking(self) -> bool:
        """Whether the text that closes the thinking is the same before a call as before the answer."""
        return self._traits.syntax is not CHANNELS

    def start_with_thinking(self) -> TurnStart:
        text = self._traits.thinking_start or ""
        return TurnStart(text, text)

    def start_without_thinking(self) -> TurnStart:
        return TurnStart(self._traits.answer_start, self._traits.answer_start)

    def after_thinking(self, written: str) -> TurnStart:
        """Closes the thinking as the template does, from wherever the model has left off."""
        closing = self.answer_start(_THOUGHT_MARK).partition(_THOUGHT_MARK)[2]
        end = next((end for end in self.thinking_ends if end in written), None)
        return TurnStart(closing.partition(end)[2] if end else closing)

    def read_turn(self, text: str) -> ParsedTurn:
        reply = split_reply(self._without_end(text), self._traits.syntax, bool(self.tools))
        if not reply.calls:
            return self.turn_of(reply.reasoning, reply.content, ())
        calls = tuple(islice(self._traits.syntax.read(reply.calls, self._schemas), MAX_CALLS_PER_MESSAGE + 1))
        if len(calls) > (most := MAX_CALLS_PER_MESSAGE if self._traits.takes_parallel_calls else 1):
            calls = (calls[0].model_copy(update={"error": f"Too many calls: make at most {most} in a turn."}),)
        return self.turn_of(reply.reasoning, reply.content, calls)

    def turn_of(self, reasoning: str, content: str, calls: Round) -> ParsedTurn:
        mode = Mode.AGENTIC if calls else Mode.REASONING if reasoning else Mode.INSTANT
        return ParsedTurn(mode, calls, None if calls else content, content=content, reasoning=reasoning)

    def read_so_far(self, text: str) -> Reply:
        """The thinking and the content of an unfinished turn, as far as no further text can change them."""
        markers = (*TAGS, self._traits.syntax.opening, "<|end|>", "<|python_tag|>", *self.stop_strings)
        whole = without_unfinished(self._without_end(text), markers)
        reply = split_reply(whole, self._traits.syntax, bool(self.tools))
        may_be_call = self.tools and self._traits.syntax is BARE_JSON and reply.content.startswith("{")
        return Reply(reply.reasoning, "" if may_be_call else reply.content)

    def settle_calls(self, calls: Round, earlier: Sequence[Round], in_a_row: int) -> Round:
        return calls

    def text_of(self, call: ToolCall, result: ToolResult) -> str:
        return result.text

    def after_results(self, messages: Sequence[Message], results: Sequence[str]) -> NextContext:
        return self._after(messages, results_of(messages[-1].tool_calls, results))

    def after_reply(self, messages: Sequence[Message], said: Message) -> NextContext:
        return self._after(messages, [said])

    def appended(self, messages: Sequence[Message], said: Sequence[Message], unclosed: str | None) -> str | None:
        """The turn itself is never rendered again. Marks stand in for it, to find what the template puts after it."""
        *earlier, turn = messages
        marked = Message(role=Role.ASSISTANT, reasoning=turn.reasoning and _THOUGHT_MARK, content=_CALL_MARK)
        if turn.tool_calls:
            *calls, last = (ToolCall(name=call.name, arguments_json="{}", id=call.id) for call in turn.tool_calls)
            marked_calls = (*calls, last.model_copy(update={"arguments_json": json.dumps({"mark": _CALL_MARK})}))
            marked = marked.model_copy(update={"content": "", "tool_calls": marked_calls})
        end = self._traits.call_end if turn.tool_calls else self._roles.answer_end
        before, after = self.prompt(earlier), self.prompt([*earlier, marked, *said])
        written, _, rest = after[len(before) :].partition(_CALL_MARK)
        keeps_thinking = not (turn.reasoning and self.thinks) or _THOUGHT_MARK in written
        if not (after.startswith(before) and keeps_thinking and end in rest):
            return None
        return rest.partition(end)[2] if unclosed is None else self._escape(unclosed) + rest

    def _after(self, messages: Sequence[Message], said: Sequence[Message]) -> NextContext:
        if (text := self.appended(messages, said, None)) is not None:
            return NextContext(text)
        return NextContext(self.prompt([*messages, *said]), is_new_branch=True)

    def replies(self, messages: Sequence[Message], first: int) -> Iterator[tuple[str, list[Piece]]]:
        given = self._one_call_a_turn(messages[:first])
        turns, usual = self._one_call_a_turn(messages), self._traits.usual_start
        done = sum(message.role is Role.ASSISTANT for message in given)
        replies = [index for index, message in enumerate(turns) if message.role is Role.ASSISTANT]
        for index in replies[done:]:
            if not any(message.role is Role.USER for message in turns[:index]):
                continue  # A greeting is part of the prompt: no model is ever asked to write one.
            text = self._reply_text(turns[index])
            forced = usual if text.startswith(usual) or is_thinking_open(usual) else ""
            yield (
                self._before_reply(turns[:index]),
                [(Author.FORCED, forced), (Author.MODEL, text.removeprefix(forced))],
            )

    def with_instructions(self, messages: Sequence[Message]) -> list[Message]:
        if not self._habits.instructions:
            return list(messages)
        has_system = messages[0].role is Role.SYSTEM
        content = "\n\n".join([self._habits.instructions, *([messages[0].content] if has_system else [])])
        return [Message(role=Role.SYSTEM, content=content), *messages[has_system:]]

    def reply_text(self, message: Message) -> str:
        """As the model would have written it, but for the token that ends it."""
        return self._without_end(self._reply_text(message))

    def _reply_text(self, message: Message) -> str:
        before = self._traits.before_reply([_QUESTION], self._shown_tools)
        whole = self._traits.template.render([_QUESTION, self._written(message)], self._shown_tools, for_reply=False)
        end = self._traits.call_end if message.tool_calls else self._roles.answer_end
        text = whole[len(before) :] if whole.startswith(before) else whole.rpartition(before[-16:])[2]
        text = with_thinking_closed(text, self._traits.usual_start, self._escape(message.reasoning))
        return (text.partition(end)[0] if end else text) + end

    def _without_end(self, text: str) -> str:
        for end in self.stop_strings:
            text = text.partition(end)[0]
        return text

    def _before_reply(self, messages: Sequence[Message]) -> str:
        fitted = fitted_roles(self.with_instructions(without_replaced(messages)), self._roles)
        return self._traits.before_reply([self._written(message) for message in fitted], self._shown_tools)

    def _one_call_a_turn(self, messages: Sequence[Message]) -> list[Message]:
        """Puts results in the order of their calls, and parts parallel calls where the template has none."""
        ordered: list[Message] = []
        for index, message in enumerate(messages):
            if message.role is Role.TOOL:
                continue
            following = messages[index + 1 : index + 1 + len(message.tool_calls)]
            by_id = {result.tool_call_id: result for result in following}
            answered = [call for call in message.tool_calls if call.id in by_id]
            results = {call.id: by_id[call.id].model_copy(update={"name": call.name}) for call in answered}
            if self._traits.takes_parallel_calls or len(message.tool_calls) < 2:
                ordered += [message, *results.values()]
                continue
            for number, call in enumerate(message.tool_calls):
                turn = Message(role=Role.ASSISTANT) if number else message
                ordered.append(turn.model_copy(update={"tool_calls": (call,)}))
                if call.id not in results:
                    break  # What would follow depends on a result that the conversation lacks.
                ordered.append(results[call.id])
        return ordered

    def _written(self, message: Message) -> dict[str, Any]:
        content, reasoning = message.content, message.reasoning
        if message.role is Role.ASSISTANT and not reasoning and self.thinks:  # As a server with no parser logs it.
            reasoning, content = split_thinking(content) if "</think>" in content else ("", content)
        if self._traits.syntax is CHANNELS and message.tool_calls:  # It has one place for both.
            content, reasoning = "", "\n\n".join(filter(None, (reasoning, content)))
        optional = {
            "reasoning_content": self._escape(reasoning),
            "thinking": self._escape(reasoning),
            "name": self._escape(message.name),
            "tool_call_id": message.tool_call_id and self._id(message.tool_call_id),
            "tool_calls": [self._written_call(call) for call in message.tool_calls],
        }
        given = {key: value for key, value in optional.items() if value}
        return {"role": message.role.value, "content": self._escape(content), **given}

    def _written_call(self, call: ToolCall) -> dict[str, Any]:
        is_readable = not call.error or is_json_object(call.arguments_json)
        arguments = escaped_json(
            json.loads(call.arguments_json) if is_readable else {"text": call.arguments_json}, self._escape
        )
        if self._traits.arguments_as_text:
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": self._escape(call.name or "unknown"), "arguments": arguments}
        return {"id": self._id(call.id), "type": "function", "function": function}

    def _id(self, given: str) -> str:
        is_taken = self._traits.syntax is not MISTRAL or re.fullmatch("[A-Za-z0-9]{9}", given)
        return self._escape(given) if is_taken else call_id(given)
