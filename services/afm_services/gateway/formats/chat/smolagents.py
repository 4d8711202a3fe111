"""Reads back the calls that smolagents' ToolCallingAgent returns as text.

Left as text, they would show the model its own turns in a format that it must not write, and no request would extend
the one before it.
"""

import ast
import json
from itertools import pairwise

from afm.core.messages import Conversation, Message, Role, ToolCall, is_json_object

# A call is parsed as Python, which takes hundreds of bytes for each character. One past either limit stays text.
MAX_CALL_CHARACTERS = 20_000
MAX_READ_CHARACTERS = 200_000

_CALLS, _RESULT = "Calling tools:\n", "Observation:\n"


def with_calls_read_back(conversation: Conversation) -> Conversation:
    """A turn of several calls stays text, since their results come joined, with nothing that tells them apart."""
    messages, room = list(conversation.messages), MAX_READ_CHARACTERS
    for index, (turn, result) in enumerate(pairwise(conversation.messages)):
        if not (turn.is_answer and result.role is Role.USER and result.content.startswith(_RESULT)):
            continue
        said, heading, written = turn.content.partition(_CALLS)
        if not heading or len(written) > min(room, MAX_CALL_CHARACTERS):
            continue
        room -= len(written)
        if call := _only_call_in(written):
            messages[index] = turn.model_copy(update={"content": said.strip(), "tool_calls": (call,)})
            messages[index + 1] = Message(role=Role.TOOL, content=result.content, tool_call_id=call.id)
    return conversation.model_copy(update={"messages": tuple(messages)})


def _only_call_in(written: str) -> ToolCall | None:
    try:
        match ast.literal_eval(written):
            case [{"id": str(call_id), "function": {"name": str(name), "arguments": dict(given)}}] if call_id and name:
                arguments = json.dumps(given, ensure_ascii=False)
                return ToolCall(id=call_id, name=name, arguments_json=arguments) if is_json_object(arguments) else None
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # The last is the parser's, for nesting.
        pass
    return None
