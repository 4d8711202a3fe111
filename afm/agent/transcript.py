"""An episode as messages, whatever dialect it was written in."""

import re
from collections.abc import Iterable, Sequence

from afm.agent.dialects import tag_dialect_named
from afm.agent.dialects.blocks import BlockParser
from afm.core.messages import Message, Role, ToolCall
from afm.core.openai_format import call_id
from afm.core.trajectory import Author, Mode, Trajectory

_THOUGHTS = ("reasoning", "think", "plan", "summary", "reflection", "suggested_answer", "double_check")
_BLOCKS = BlockParser(*_THOUGHTS, "tool_call", "code", "answer")
_RESULTS = BlockParser("tool_response", "observation")
_RESULT_HEADING = re.compile(r"(?:^|\n)Results for tool call \d+:\n?")


def mode_of(messages: Sequence[Message]) -> Mode:
    if any(message.tool_calls for message in messages):
        return Mode.AGENTIC
    return Mode.REASONING if any(message.reasoning for message in messages) else Mode.INSTANT


def results_of(calls: Iterable[ToolCall], texts: Iterable[str]) -> list[Message]:
    pairs = zip(calls, texts, strict=True)
    return [Message(role=Role.TOOL, content=text, tool_call_id=call.id) for call, text in pairs]


def with_ids(calls: Iterable[ToolCall], place: int) -> tuple[ToolCall, ...]:
    """`place` counts the messages before them, so no two calls of a conversation share an id."""
    return tuple(
        call.model_copy(update={"id": call_id(place, number, call.name, call.arguments_json)})
        for number, call in enumerate(calls)
    )


def thoughts_in(tagged_text: str) -> str:
    return "\n\n".join(body for name, body in _BLOCKS.read(tagged_text)[0] if name in _THOUGHTS)


def messages_of(trajectory: Trajectory) -> tuple[Message, ...]:
    """Those of a bare question in a tag dialect are read from its segments."""
    if trajectory.messages:
        return trajectory.messages
    messages, ran = [Message(role=Role.USER, content=trajectory.question)], list(trajectory.tool_calls)
    if not trajectory.segments:
        return (*messages, *([Message(role=Role.ASSISTANT, content=trajectory.answer)] if trajectory.answer else []))
    dialect = tag_dialect_named(trajectory.dialect or "a2fm")
    for segment in trajectory.segments:
        if segment.author is Author.MODEL:
            turn = dialect.read_turn(segment.text)
            calls, ran = with_ids(ran[: len(turn.calls)] or turn.calls, len(messages)), ran[len(turn.calls) :]
            content, reasoning = turn.answer or "", thoughts_in(segment.text)
            messages.append(Message(role=Role.ASSISTANT, content=content, reasoning=reasoning, tool_calls=calls))
        elif segment.author is Author.TOOL and (calls := messages[-1].tool_calls):
            whole = "".join(body for _, body in _RESULTS.read(segment.text)[0])
            texts = _RESULT_HEADING.split(whole)[1:]
            # Results that the dialect does not number cannot be told apart, so the first call gets them all.
            messages += results_of(calls, texts if len(texts) == len(calls) else [whole, *[""] * (len(calls) - 1)])
    return tuple(messages)
