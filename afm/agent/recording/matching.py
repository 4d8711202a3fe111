"""Recognises a conversation that a client sends back, whatever the client has changed that says nothing.

Clients drop thinking, rename calls, parse and write their arguments again, reorder results, and add or remove space.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from afm.core.messages import Conversation, Message, Role, ToolCall


class Digests(NamedTuple):
    whole: bytes
    before_reply: bytes | None
    """Of the tools and of what precedes the assistant's last message, if there is one."""
    reply_index: int


def digests_of(conversation: Conversation) -> Digests:
    tools = sorted((tool.name, tool.description, _canonical(tool.parameters_json)) for tool in conversation.tools)
    digest, before_reply, reply_index = hashlib.sha256(json.dumps(tools).encode()), None, 0
    for index, message in enumerate(in_call_order(conversation.messages)):
        if message.role is Role.ASSISTANT:
            before_reply, reply_index = digest.digest(), index
            said: object = (message.content.strip(), _calls_in(message))
        else:
            said = (message.content, "" if message.role is Role.TOOL else message.name)
        digest.update(json.dumps((message.role, said)).encode())
    return Digests(digest.digest(), before_reply, reply_index)


def in_call_order(messages: Sequence[Message]) -> list[Message]:
    """With each turn's results in the order of its calls."""
    ordered = list(messages)
    for index, message in enumerate(messages):
        if len(message.tool_calls) > 1:
            places = {call.id: place for place, call in enumerate(message.tool_calls)}
            results = slice(index + 1, index + 1 + len(places))
            ordered[results] = sorted(messages[results], key=lambda result: places[result.tool_call_id])
    return ordered


def is_same_reply(sent_back: Message, reply: Message) -> bool:
    return sent_back.content.strip() == reply.content.strip() and _calls_in(sent_back) == _calls_in(reply)


def text_after(start: str, text: str) -> str | None:
    """What the text has beyond this start, or None if it starts otherwise. White space is not compared."""
    at = 0
    for word in start.split():
        while text[at : at + 1].isspace():
            at += 1
        if not text.startswith(word, at):
            return None
        at += len(word)
    return text[at:]


def _calls_in(message: Message) -> list[tuple[str, str]]:
    return [_call(call) for call in message.tool_calls]


def _call(call: ToolCall) -> tuple[str, str]:
    return call.name, call.arguments_json if call.error else _canonical(call.arguments_json)


def _canonical(json_text: str) -> str:
    return json.dumps(json.loads(json_text, parse_float=_number), sort_keys=True)


def _number(text: str) -> float:
    """JavaScript writes 1.0 as 1."""
    return int(value) if (value := float(text)).is_integer() else value
