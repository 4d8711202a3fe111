"""The body of a request for a response, and the request to the agent service that it stands for."""

import re
from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from afm.core.errors import InvalidInput
from afm.core.messages import MAX_CALLER_TOOLS, Message, Role
from afm.ports.agent import AskRequest
from afm_services.gateway.formats.effort import Effort, read_effort
from afm_services.gateway.formats.requests import (
    ModelBody,
    Options,
    conversation_of,
    message_at,
    schema_text,
    text_of,
)

_WHOLE_INPUT = "input for the whole conversation: no response is kept to go on from"
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "access_programs": (),
    "background": (False,),
    "background_options": (),
    "context_management": (),
    "conversation": (),
    "max_tool_calls": (),
    "moderation": (),
    "previous_response_id": (),
    "prompt": (),
    "storage_routing": (),
    "truncation": ("disabled",),
}
_INSTEAD = {"conversation": _WHOLE_INPUT, "previous_response_id": _WHOLE_INPUT, "prompt": "instructions"}
_OWN_NAMES = {
    "messages": "input",
    "json_schema": "text.format",
    "caller_tools": "tools",
    "max_thinking_tokens": "reasoning.effort",
}
_ROLES = {"system": Role.SYSTEM, "developer": Role.SYSTEM, "user": Role.USER, "assistant": Role.ASSISTANT}
_TEXT_PARTS = ("input_text", "output_text", "refusal", "text")
_FIRST_ITEM_ID = re.compile(r"(rs|msg|fc)_[0-9a-f]{32}0000")
"""As `ResponseWriter` names the first item of a response."""


class _Function(Options):
    type: Literal["function"]
    name: str
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool | None = None
    allowed_callers: tuple[Literal["direct"], ...] = Field(default=(), exclude=True)
    defer_loading: Literal[False] = Field(default=False, exclude=True)


class _Format(Options):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError("Give schema with the type json_schema, and with no other")
        return self

    @property
    def schema_text(self) -> str:
        return schema_text({"type": "object"} if self.type == "json_object" else self.definition)


class _Text(Options):
    format: _Format = Field(default_factory=_Format)
    verbosity: str | None = Field(default=None, exclude=True)


class _Reasoning(Options):
    effort: str | None = None
    summary: Literal["auto", "detailed"] | None = None
    context: Literal["auto"] = "auto"
    mode: Literal["standard"] = "standard"


class _CacheOptions(Options):
    comparison_response_id: Any = None
    mode: Any = None
    ttl: Any = None
    prewarm: Literal[False] = False


class ResponsesBody(ModelBody):
    unsupported = _UNSUPPORTED
    instead = _INSTEAD
    hints = (
        "image",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "stream_options",
    )
    own_names = _OWN_NAMES

    input: Any
    instructions: str | None = None
    tools: list[_Function] = Field(default_factory=list, max_length=MAX_CALLER_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _Text = Field(default_factory=_Text)
    reasoning: _Reasoning = Field(default_factory=_Reasoning)
    include: list[str] = Field(default_factory=list)
    top_logprobs: int | None = None
    max_output_tokens: int | None = None
    metadata: dict[str, str] = Field(default_factory=dict)
    prompt_cache_options: _CacheOptions | None = None
    user: str = ""
    store: bool | None = None

    @property
    def logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    @property
    def effort(self) -> Effort:
        names = ("reasoning.effort", "text.verbosity")
        return read_effort(self.model, self.reasoning.effort, self.text.verbosity, names)


def ask_request(body: ResponsesBody, project: str, response_id: str | None) -> AskRequest:
    """Without an id there is no response to write, and the tokens are only counted."""
    return body.ask_request(
        conversation_of(_pieces(body), body.tools),
        project=project,
        id=response_id,
        count_only=response_id is None,
        user=body.user,
        store=body.store,
        tool_choice=_tool_choice(body.tool_choice),
        json_schema=body.text.format.schema_text,
        top_logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        max_output_tokens=body.max_output_tokens,
        max_thinking_tokens=body.effort.max_thinking_tokens,
    )


def _pieces(body: ResponsesBody) -> Iterator[Message | None]:
    if body.instructions:
        yield Message(role=Role.SYSTEM, content=body.instructions)
    if isinstance(body.input, str):
        yield Message(role=Role.USER, content=body.input)
    elif isinstance(body.input, list) and body.input:
        for index, item in enumerate(body.input):
            piece = _piece(item, f"input.{index}")
            if isinstance(item.get("id"), str) and _FIRST_ITEM_ID.fullmatch(item["id"]):
                yield None  # Nothing else tells a response's call from one that belongs to the message before it.
            yield piece
    else:
        raise InvalidInput("input: Must be text, or a list of one or more items")


def _piece(item: object, place: str) -> Message:
    """The ids and statuses of items that come back, and what clients add to them, say nothing to the model."""
    if not isinstance(item, dict):
        raise InvalidInput(f"{place}: Must be an object")
    match item.get("type") or ("message" if "role" in item or "id" not in item else "item_reference"), item:
        case "message", {"role": str(role)} if role in _ROLES:
            return message_at(
                place, _ROLES[role], content=text_of(item.get("content"), f"{place}.content", _TEXT_PARTS)
            )
        case "message", _:
            raise InvalidInput(f"{place}.role: Use one of {', '.join(_ROLES)}")
        case "reasoning", _:
            return message_at(place, Role.ASSISTANT, reasoning=_thinking_in(item, place))
        case "function_call", {"call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
            call = {"id": call_id, "name": name, "arguments_json": arguments or "{}"}
            return message_at(place, Role.ASSISTANT, tool_calls=[call])
        case "function_call", _:
            raise InvalidInput(f"{place}: A function_call needs call_id, name and arguments, each as text")
        case "function_call_output", {"call_id": str(call_id)} if call_id:
            output = text_of(item.get("output"), f"{place}.output", _TEXT_PARTS)
            return message_at(place, Role.TOOL, content=output, tool_call_id=call_id)
        case "function_call_output", _:
            raise InvalidInput(f"{place}.call_id: Must name the call")
        case "item_reference", _:
            raise InvalidInput(f"{place}: An item_reference is not supported. Use {_WHOLE_INPUT}")
    raise InvalidInput(f"{place}.type: Only message, reasoning, function_call and function_call_output are supported")


def _thinking_in(item: dict[str, Any], place: str) -> str:
    text = text_of(item.get("content") or [], f"{place}.content", ("reasoning_text",))
    text = text or text_of(item.get("summary") or [], f"{place}.summary", ("summary_text",))
    if item.get("encrypted_content") and not text:
        raise InvalidInput(
            f"{place}.encrypted_content: Another provider's reasoning cannot be read. Leave the item out"
        )
    return text


def _tool_choice(given: object) -> str:
    match given:
        case "auto" | "none" | "required":
            return str(given)
        case {"type": "function", "name": str(name)} if name:
            return f"function:{name}"
    raise InvalidInput("tool_choice: Use auto, none or required, or name one function")
