"""/v1/chat/completions and /v1/models, as OpenAI's clients expect them."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any, Literal

from fastapi.responses import StreamingResponse
from pydantic import Field

from afm.core.errors import AfmError, InvalidInput
from afm.core.records import Record, validated
from afm.core.trajectory import Author, SamplingChanges, StopReason
from afm.ports.agent import AskRequest, AskResponse, AskStreamRequest, AskStreamResponse, ListModelsRequest
from afm_services.gateway.endpoints import RequestBody, RouteContext, error_body

MAX_MESSAGES = 10_000

_LIMITS = (StopReason.TOKEN_LIMIT, StopReason.STEP_LIMIT, StopReason.TIME_LIMIT, StopReason.COST_LIMIT)


class _ContentPart(RequestBody):
    type: Literal["text"]
    text: str


class _ChatMessage(RequestBody):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_ContentPart] | None = None

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""


class _StreamOptions(RequestBody):
    include_usage: bool = False


class _AfmOptions(Record):
    """The fields of AskRequest that OpenAI's request has no place for."""

    mode: str | None = None
    corpus: str | None = None
    tools: list[str] | None = None
    max_cost: float | None = None
    samples: int | None = None
    selection: str | None = None


class ChatBody(RequestBody, SamplingChanges):
    model_config = RequestBody.model_config

    model: str = ""
    messages: list[_ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    seed: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: int | None = None
    user: str | None = None
    store: bool | None = None
    tools: list[object] | None = None
    afm: _AfmOptions = Field(default_factory=_AfmOptions)


async def chat_completions(body: ChatBody, endpoints: RouteContext) -> object:
    request, agent = _as_request(body, endpoints.project), endpoints.services.agent
    head = {"id": request.id, "created": int(time.time()), "model": body.model}
    if body.stream:
        events = agent.ask_stream(AskStreamRequest(ask=request))
        first = await anext(events)  # Until it comes, a failure can still be a status.
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        return StreamingResponse(_event_stream(first, events, head, with_usage), media_type="text/event-stream")
    result = await agent.ask(request)
    message = {"role": "assistant", "content": result.answer, "reasoning_content": result.trajectory.text}
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(result)}
    return {**head, "object": "chat.completion", "choices": [choice], "usage": _usage(result), **_outcome(result)}


async def list_models(endpoints: RouteContext) -> dict[str, object]:
    project = endpoints.project
    models = [
        {"id": model.name, "object": "model", "created": int(model.created.timestamp()) if model.created else 0}
        for model in await endpoints.services.agent.list_models(ListModelsRequest(project=project))
    ]
    return {"object": "list", "data": [{**model, "owned_by": project} for model in models]}


def _as_request(body: ChatBody, project: str) -> AskRequest:
    if body.tools:
        raise InvalidInput("tools: the model calls tools on the server, not the caller's. Name them in afm.tools")
    if body.n not in (None, 1):
        raise InvalidInput("n: there is one choice. To have it picked from several, set afm.samples")
    if body.messages[-1].role != "user":
        raise InvalidInput("messages: the last must be the user's")
    *earlier, last = body.messages
    history = "".join(f"{message.role.title()}: {message.text}\n\n" for message in earlier if message.text)
    fields = {
        **body.afm.model_dump(exclude_none=True),
        "project": project,
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "user": body.user or "",
        "store": body.store,
        "question": f"{history}User: {last.text}" if history else last.text,
        "model": body.model,
        "sampling": body.model_dump(include=set(SamplingChanges.model_fields)),
        "seed": None if body.seed is None else body.seed % 2**64,
        "tools": None if body.afm.tools is None else {"names": body.afm.tools},
        "max_output_tokens": body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
    }
    return validated(AskRequest, fields)


async def _event_stream(
    first: AskStreamResponse, rest: AsyncIterator[AskStreamResponse], head: dict[str, Any], with_usage: bool
) -> AsyncIterator[str]:
    def chunk(delta: dict[str, str] | None, finish_reason: str | None = None, **more: object) -> str:
        choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        return f"data: {json.dumps({**head, 'object': 'chat.completion.chunk', 'choices': choices, **more})}\n\n"

    yield chunk({"role": "assistant", "content": ""})
    event: AskStreamResponse | None = first
    try:
        while event:
            if result := event.result:
                yield chunk({"content": result.answer})
                yield chunk({}, _finish_reason(result), **_outcome(result))
                if with_usage:
                    yield chunk(None, None, usage=_usage(result), **_outcome(result))
            elif event.text:
                yield chunk({"reasoning_content": event.text})
            elif event.segment and event.segment.author is not Author.MODEL:
                yield chunk({"reasoning_content": event.segment.text})
            event = await anext(rest, None)
    except AfmError as error:
        yield f"data: {json.dumps(error_body(error))}\n\n"
    yield "data: [DONE]\n\n"


def _finish_reason(result: AskResponse) -> str:
    return "length" if result.stop_reason in _LIMITS else "stop"


def _usage(result: AskResponse) -> dict[str, int]:
    read, written = result.usage.input_tokens, result.usage.output_tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _outcome(result: AskResponse) -> dict[str, Any]:
    own = result.model_dump(mode="json", include={"mode", "stop_reason", "sources", "candidates", "usage"})
    return {
        "model": result.model,
        "afm": {**own, "stop_detail": result.trajectory.stop_detail, "stored": bool(result.id)},
    }
