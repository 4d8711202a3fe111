"""The body of a request for a message, and the request to the agent service that it stands for."""

import json
from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from afm.core.errors import InvalidInput
from afm.core.messages import MAX_CALLER_TOOLS, MAX_MESSAGES, Message, Role
from afm.ports.agent import AskRequest
from afm_services.gateway.endpoints import ThreadUnsupported
from afm_services.gateway.formats.requests import ModelBody, Options, conversation_of, message_at, schema_text, text_of

_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "compaction": (),
    "container": (),
    "context_management": (),
    "fallbacks": (),
    "inference_geo": ("global",),
    "mcp_servers": (),
    "output_format": (),
    "top_k": (0, -1),
}
_INSTEAD = {"mcp_servers": "afm.tools", "output_format": "output_config.format"}
_OWN_NAMES = {
    "caller_tools": "tools",
    "json_schema": "output_config.format",
    "max_output_tokens": "max_tokens",
    "max_thinking_tokens": "thinking",
    "prefill": "messages",
    "stop": "stop_sequences",
    "user": "metadata.user_id",
}


class _Tool(Options):
    kind: Literal["custom"] = Field(default="custom", alias="type")
    name: str
    description: str = ""
    input_schema: dict[str, Any]
    strict: bool | None = None
    allowed_callers: tuple[Literal["direct"], ...] = ()
    defer_loading: Literal[False] = False
    cache_control: Any = None
    eager_input_streaming: Any = None


class _ToolChoice(Options):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _names_its_tool(self) -> Self:
        if (self.type == "tool") != bool(self.name):
            raise ValueError("Give name with the type tool, and with no other")
        return self

    @property
    def text(self) -> str:
        return {"any": "required", "tool": f"function:{self.name}"}.get(self.type, self.type)


class _Thinking(Options):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=1)
    display: Literal["summarized", "omitted"] = "summarized"

    @model_validator(mode="after")
    def _budget_is_for_enabled(self) -> Self:
        if self.budget_tokens and self.type != "enabled":
            raise ValueError("Give budget_tokens only with the type enabled")
        return self

    @property
    def max_tokens(self) -> int | None:
        return 0 if self.type == "disabled" else self.budget_tokens


class _Format(Options):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Options):
    format: _Format | None = None
    effort: Literal["high"] = "high"
    """Anthropic's default."""


class _Metadata(Options):
    user_id: str = ""


class _Message(Options):
    role: Literal["user", "assistant", "system"]
    content: Any


class MessagesBody(ModelBody):
    unsupported = _UNSUPPORTED
    instead = _INSTEAD
    hints = ("cache_control", "diagnostics", "service_tier", "speed")
    own_names = _OWN_NAMES

    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Any = ""
    tools: list[_Tool] = Field(default_factory=list, max_length=MAX_CALLER_TOOLS)
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    stop_sequences: list[str] = Field(default_factory=list)
    max_tokens: int | None = None
    metadata: _Metadata = Field(default_factory=_Metadata)
    store: bool | None = None
    thread: Any = None

    @property
    def shows_thinking(self) -> bool:
        """Only if asked, since programs that do not ask take the first block for the answer."""
        return self.thinking is not None and self.thinking.type != "disabled" and self.thinking.display != "omitted"


def ask_request(body: MessagesBody, project: str, message_id: str | None) -> AskRequest:
    """Without an id there is no message to write, and the tokens are only counted."""
    if body.thread is not None:
        raise ThreadUnsupported("thread: No thread is kept. Send the whole conversation in messages")
    answer_format = body.output_config.format
    conversation, prefill = conversation_of(_pieces(body), body.tools), ""
    if message_id and (last := conversation.messages[-1]).is_answer:
        if last.reasoning:
            raise InvalidInput("messages: A reply can be prefilled with text, and not with thinking")
        conversation, prefill = conversation.model_copy(update={"messages": conversation.messages[:-1]}), last.content
    return body.ask_request(
        conversation,
        project=project,
        id=message_id,
        count_only=message_id is None,
        user=body.metadata.user_id,
        store=body.store,
        tool_choice=body.tool_choice.text,
        json_schema=schema_text(answer_format.definition if answer_format else None),
        stop=body.stop_sequences,
        max_output_tokens=body.max_tokens,
        prefill=prefill,
        max_thinking_tokens=body.thinking.max_tokens if body.thinking else None,
    )


def _pieces(body: MessagesBody) -> Iterator[Message]:
    if system := text_of(body.system, "system", ("text",)):
        yield Message(role=Role.SYSTEM, content=system)
    for index, message in enumerate(body.messages):
        role, place = Role(message.role), f"messages.{index}.content"
        if not isinstance(message.content, list):
            yield Message(role=role, content=text_of(message.content, place, ("text",)))
            continue
        pieces = [_piece(block, role, f"{place}.{number}") for number, block in enumerate(message.content)]
        if role is Role.ASSISTANT:
            yield from pieces or [Message(role=role)]
            continue
        yield from (piece for piece in pieces if piece.role is Role.TOOL)
        texts = [piece.content for piece in pieces if piece.role is role]
        if texts or not pieces:
            yield Message(role=role, content="\n".join(texts))


def _piece(block: object, role: Role, place: str) -> Message:
    """Signatures, citations, marks for a cache and what clients add to a block say nothing to the model."""
    match role, block:
        case _, {"type": "text", "text": str(text)}:
            return Message(role=role, content=text)
        case Role.ASSISTANT, {"type": "thinking", "thinking": str(text)}:
            return Message(role=role, reasoning=text)
        case Role.ASSISTANT, {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
            call = {"id": call_id, "name": name, "arguments_json": json.dumps(arguments, ensure_ascii=False)}
            return message_at(place, role, tool_calls=[call])
        case Role.USER, {"type": "tool_result", "tool_use_id": str(call_id), **rest} if call_id:
            text = text_of("" if rest.get("content") is None else rest["content"], f"{place}.content", ("text",))
            is_unmarked = rest.get("is_error") and not text.startswith("Error")
            return message_at(place, Role.TOOL, content=f"Error: {text}" if is_unmarked else text, tool_call_id=call_id)
    blocks = {
        Role.ASSISTANT: "text, thinking, and tool_use with an id, a name and an object as its input",
        Role.USER: "text, and tool_result with a tool_use_id",
    }
    raise InvalidInput(f"{place}: Only these blocks are supported for the role {role}: {blocks.get(role, 'text')}")
