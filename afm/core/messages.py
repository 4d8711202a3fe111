"""Conversations: messages in four roles, the tool calls in them, and the tools that a caller offers."""

import json
from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from afm.core.records import MAX_TEXT_CHARACTERS, TOOL_ID, Label, Prose, Record, is_empty

MAX_MESSAGES = 10_000
MAX_CALLS_PER_MESSAGE = 128
MAX_CALLER_TOOLS = 128
MAX_CONVERSATION_CHARACTERS = 4 * MAX_TEXT_CHARACTERS
MAX_JSON_NESTING = 64
LEFT_OUT = "[This result is left out.]"
SUMMARISE = "summarise_context"
SUMMARISED = "Your summary has replaced what came before it. Go on."  # Stored messages are read by these words.
TOO_LONG = f"A conversation holds at most {MAX_CONVERSATION_CHARACTERS:,} characters"

ToolId = Annotated[str, Field(pattern=TOOL_ID, max_length=128)]

_write_strictly = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False).encode


class Role(StrEnum):
    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


class ToolDescription(Record):
    name: ToolId
    description: str = Field(default="", max_length=20_000)
    parameters_json: str = Field(default="{}", min_length=1, max_length=100_000)
    strict: bool | None = Field(default=None, exclude_if=lambda strict: strict is None)
    """Whether a call must fit the parameters. False is kept, so a log is written back as it was."""


class ToolCall(Record):
    name: Prose = ""
    arguments_json: Prose = ""
    error: Prose = ""
    """Why the call was not run."""
    id: Label = Field(default="", exclude_if=is_empty)
    """What a tool message names to say that it is this call's result."""


class Message(Record):
    role: Role
    content: Prose = ""
    reasoning: Prose = Field(default="", exclude_if=is_empty)
    """What the assistant thought before it wrote the content or the calls."""
    tool_calls: tuple[ToolCall, ...] = Field(default=(), max_length=MAX_CALLS_PER_MESSAGE, exclude_if=is_empty)
    tool_call_id: Label = Field(default="", exclude_if=is_empty)
    name: Label = Field(default="", exclude_if=is_empty)
    """The speaker's name, or the tool's. The model sees it only if its chat template shows it."""
    transient: bool = Field(default=False, exclude_if=is_empty)
    """Whether it is an observation that the model is shown only until a later transient message replaces it."""

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role is not Role.ASSISTANT and (self.tool_calls or self.reasoning):
            raise ValueError(f"Only an assistant message has tool calls or reasoning, and this is a {self.role} one")
        if (self.role is Role.TOOL) != bool(self.tool_call_id):
            raise ValueError("A tool message needs the tool_call_id of its call, and no other message has one")
        if self.transient and self.role not in (Role.USER, Role.TOOL):
            raise ValueError("Only a user message or a tool's result can be transient")
        return self

    @property
    def is_answer(self) -> bool:
        return self.role is Role.ASSISTANT and not self.tool_calls

    @property
    def characters(self) -> int:
        total = len(self.content) + len(self.reasoning)
        for call in self.tool_calls:
            total += len(call.name) + len(call.arguments_json)
        return total


def is_json_object(text: str) -> bool:
    """Whether it is one that nests at most MAX_JSON_NESTING deep."""
    try:
        level = [json.loads(text)]
        _write_strictly(level).encode()  # No NaN, and no half of a surrogate pair.
    except (ValueError, RecursionError):
        return False
    if not isinstance(level[0], dict):
        return False
    if text.count("{") + text.count("[") <= MAX_JSON_NESTING:
        return True
    for _ in range(MAX_JSON_NESTING):
        inner = (one for part in level for one in (part.values() if isinstance(part, dict) else part))
        if not (level := [one for one in inner if isinstance(one, dict | list)]):
            return True
    return False


def _in_order(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Each call's result follows it before anyone speaks again. The last calls may still be waiting for theirs."""
    if sum(message.characters for message in messages) > MAX_CONVERSATION_CHARACTERS:
        raise ValueError(TOO_LONG)
    waiting: list[str] = []
    for number, message in enumerate(messages, 1):
        if message.role is Role.TOOL:
            if message.tool_call_id not in waiting:
                raise ValueError(f"Message {number} is a tool's result, but no call before it is waiting for one")
            waiting.remove(message.tool_call_id)
            continue
        if waiting:
            raise ValueError(f"Message {number} comes before the result of the call {waiting[0]!r}")
        waiting = [call.id for call in message.tool_calls]
        if not all(waiting) or len(set(waiting)) < len(waiting):
            raise ValueError(f"Each call of message {number} needs an id of its own")
        if not all(call.error or (call.name and is_json_object(call.arguments_json)) for call in message.tool_calls):
            raise ValueError(
                f"Each call of message {number} needs a name, and arguments that are a JSON object "
                f"nested at most {MAX_JSON_NESTING} deep"
            )
    if messages and not any(message.role is Role.USER for message in messages):
        raise ValueError("A conversation needs a user message")
    return messages


def _distinct_and_described(tools: tuple[ToolDescription, ...]) -> tuple[ToolDescription, ...]:
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise ValueError(f"Two tools are named {name}")
    for tool in tools:
        if not is_json_object(tool.parameters_json):
            raise ValueError(f"The parameters of {tool.name} must be a JSON object, at most {MAX_JSON_NESTING} deep")
    return tools


Messages = Annotated[tuple[Message, ...], Field(max_length=MAX_MESSAGES), AfterValidator(_in_order)]
CallerTools = Annotated[
    tuple[ToolDescription, ...], Field(max_length=MAX_CALLER_TOOLS), AfterValidator(_distinct_and_described)
]


def question_in(messages: Sequence[Message]) -> str:
    """The last user message that says anything, which stands for a conversation in lists and reports."""
    said = [one for one in messages if one.role is Role.USER and one.content.strip()]
    lasting = [one for one in said if not one.transient] or said
    return lasting[-1].content[:MAX_TEXT_CHARACTERS] if lasting else ""


def last_summary(messages: Sequence[Message]) -> int | None:
    """The index of the last message with a summary that took effect."""
    confirmed: set[str] = set()
    for index in reversed(range(len(messages))):
        message = messages[index]
        if message.role is Role.TOOL:
            if message.content == SUMMARISED:
                confirmed.add(message.tool_call_id)
        elif confirmed:
            if any(call.name == SUMMARISE and call.id in confirmed for call in message.tool_calls):
                return index
            confirmed.clear()
    return None


def kept_by_summary(messages: Sequence[Message]) -> list[Message]:
    """Of the messages before a summary: the system's, the user's first and latest, and the latest observation."""
    asked = [index for index, one in enumerate(messages) if one.role is Role.USER and not one.transient]
    ends = (*asked[:1], *asked[-1:])
    kept = [one for index, one in enumerate(messages) if one.role is Role.SYSTEM or index in ends]
    seen = [one for one in messages if one.transient][-1:]
    return kept + [Message(role=Role.USER, content=one.content, transient=True) for one in seen]


def without_replaced(messages: Sequence[Message]) -> Sequence[Message]:
    """As the model is shown them, in training and in serving alike.

    A summary stands for what came before it. Of the transient messages only the last is shown, and it joins a user
    message just before it.
    """
    if (at := last_summary(messages)) is not None:
        summary = Message(role=Role.ASSISTANT, tool_calls=messages[at].tool_calls)
        messages = [*kept_by_summary(messages[:at]), summary, *messages[at + 1 :]]
    if (last := max((index for index, one in enumerate(messages) if one.transient), default=None)) is None:
        return messages
    shown: list[Message] = []
    for index, message in enumerate(messages):
        is_replaced = message.transient and index < last
        if not (message.transient and message.role is Role.USER and shown and shown[-1].role is Role.USER):
            shown.append(message.model_copy(update={"content": LEFT_OUT}) if is_replaced else message)
        elif not is_replaced:
            shown[-1] = shown[-1].model_copy(update={"content": f"{shown[-1].content}\n\n{message.content}"})
    return shown


def why_no_reply_is_due(messages: Sequence[Message]) -> str:
    """Empty if it is the assistant's turn."""
    if messages and messages[-1].is_answer:
        return "The last message is the assistant's, so there is nothing to reply to"
    return why_no_reply_can_follow(messages)


def why_no_reply_can_follow(messages: Sequence[Message]) -> str:
    """Empty unless a call waits for its result. A reply can follow an answer, as when one agent hands on to another."""
    last = next((message for message in reversed(messages) if message.role is not Role.TOOL), None)
    if last is None or not last.tool_calls:
        return ""
    is_answered = all(message.role is Role.TOOL for message in messages[-len(last.tool_calls) :])
    return "" if is_answered else "A call of the last assistant message has no result"


class Conversation(Record):
    messages: Annotated[Messages, Field(min_length=1)]
    tools: CallerTools = ()
    """The caller's own. The agent loop does not run them: it hands their calls back."""

    @classmethod
    def of(cls, question: "str | Conversation") -> "Conversation":
        if isinstance(question, Conversation):
            return question
        return cls.model_construct(messages=(Message(role=Role.USER, content=question),), tools=())

    @property
    def question(self) -> str:
        return self.messages[0].content if self.is_bare else question_in(self.messages)

    @property
    def is_bare(self) -> bool:
        """Whether it is one question and nothing else."""
        return len(self.messages) == 1 and not self.tools

    @property
    def characters(self) -> int:
        described = sum(len(tool.description) + len(tool.parameters_json) for tool in self.tools)
        return described + sum(message.characters for message in self.messages)
