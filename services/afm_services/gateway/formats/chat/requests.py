"""The body of a chat completion, and the requests to the agent service that it stands for."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from afm.core.errors import InvalidInput
from afm.core.messages import MAX_CONVERSATION_CHARACTERS, MAX_MESSAGES, Conversation
from afm.core.openai_format import read_conversation
from afm.core.records import seed_of
from afm.ports.agent import MAX_SAMPLES, AskRequest
from afm_services.gateway.endpoints import RequestBody
from afm_services.gateway.formats.chat.smolagents import with_calls_read_back
from afm_services.gateway.formats.effort import Effort, read_effort
from afm_services.gateway.formats.requests import ModelBody, place_of_missing_user, schema_text

UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "function_call": ("none", "auto"),
    "functions": (),
    "logit_bias": (),
    "modalities": (["text"],),
    "moderation": (),
    "web_search_options": (),
    # Those of other servers that speak this API.
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "allowed_token_ids": (),
    "bad_words": (),
    "best_of": (1,),
    "chat_template": (),
    "chat_template_kwargs": (),
    "continue_final_message": (False,),
    "documents": (),
    "echo": (False,),
    "enable_thinking": (),
    "grammar": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "ignore_eos": (False,),
    "include_stop_str_in_output": (False,),
    "logits_processors": (),
    "min_p": (0,),
    "min_tokens": (0,),
    "prompt_logprobs": (),
    "reasoning": (),
    "repeat_penalty": (1,),
    "repetition_penalty": (1,),
    "stop_token_ids": (),
    "structured_outputs": (),
    "thinking": (),
    "thinking_token_budget": (),
    "top_k": (0, -1),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
}
_INSTEAD = {
    "function_call": "tool_choice",
    "functions": "tools",
    "web_search_options": "afm.tools",
    **dict.fromkeys(("enable_thinking", "reasoning", "thinking"), "reasoning_effort or afm.mode"),
    **dict.fromkeys(("guided_json", "structured_outputs"), "response_format"),
}
_OWN_NAMES = {
    "json_schema": "response_format",
    "caller_tools": "tools",
    "max_output_tokens": "max_tokens",
    "max_thinking_tokens": "reasoning_effort",
}


class _StreamOptions(RequestBody):
    include_usage: bool = False


class _NamedSchema(RequestBody):
    definition: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(RequestBody):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("Give json_schema with the type json_schema, and with no other")
        return self

    @property
    def schema_text(self) -> str:
        definition = self.json_schema.definition if self.json_schema else {"type": "object"}
        return schema_text(None if self.type == "text" else definition)


class ChatBody(ModelBody):
    """Fields that are neither here nor in UNSUPPORTED are hints, such as `metadata` and `service_tier`."""

    model_config = RequestBody.model_config
    unsupported = UNSUPPORTED
    instead = _INSTEAD
    own_names = _OWN_NAMES

    messages: list[Any] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    response_format: _ResponseFormat | None = None
    stop: str | list[str] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stream_options: _StreamOptions | None = None
    n: int | None = Field(default=None, ge=1, le=MAX_SAMPLES)
    user: str | None = None
    store: bool | None = None
    reasoning_effort: Any = None
    verbosity: Any = None

    @property
    def effort(self) -> Effort:
        return read_effort(self.model, self.reasoning_effort, self.verbosity, ("reasoning_effort", "verbosity"))


def ask_requests(body: ChatBody, project: str, completion_id: str) -> list[AskRequest]:
    """One for each choice. They share `max_cost` equally, and the first has the completion's own id and seed."""
    count = body.n or 1
    if count > 1 and count * (body.afm.samples or 1) > MAX_SAMPLES:
        raise InvalidInput(f"n: Together with afm.samples, it may ask for at most {MAX_SAMPLES} episodes")
    if body.top_logprobs and not body.logprobs:
        raise InvalidInput("top_logprobs: Set logprobs to true as well")
    conversation = _conversation_in(body)
    items = sum(1 + len(message.tool_calls) for message in conversation.messages)
    if count > 1 and (count * conversation.characters > MAX_CONVERSATION_CHARACTERS or count * items > MAX_MESSAGES):
        raise InvalidInput(
            f"n: Each choice reads the conversation, and together they may read {MAX_MESSAGES:,} messages and calls, "
            f"and {MAX_CONVERSATION_CHARACTERS:,} characters"
        )
    first = body.ask_request(
        conversation,
        project=project,
        id=completion_id,
        user=body.user or "",
        store=body.store,
        tool_choice=_tool_choice(body.tool_choice),
        json_schema=body.response_format.schema_text if body.response_format else "",
        stop=list(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop or [])),
        top_logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        max_cost=None if body.afm.max_cost is None else body.afm.max_cost / count,
        max_output_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        max_thinking_tokens=body.effort.max_thinking_tokens,
    )

    def further(index: int) -> AskRequest:
        seed = None if first.seed is None else seed_of(first.seed, "choice", index)
        return first.model_copy(update={"id": f"{completion_id}-{index}", "seed": seed})

    return [first, *map(further, range(1, count))]


def _conversation_in(body: ChatBody) -> Conversation:
    messages = list(body.messages)
    if (at := place_of_missing_user([isinstance(one, dict) and one.get("role") for one in messages])) is not None:
        messages.insert(at, {"role": "user"})
    conversation = read_conversation(messages, body.tools)
    return with_calls_read_back(conversation) if conversation.tools else conversation


def _tool_choice(given: object) -> str:
    match given:
        case None:
            return "auto"
        case "auto" | "none" | "required":
            return str(given)
        case {"type": "function", "function": {"name": str(name)}} if name:
            return f"function:{name}"
    raise InvalidInput("tool_choice: Use auto, none or required, or name one function")
