"""/v1/chat/completions and /v1/models, as OpenAI's clients expect them."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence

from afm.core.concurrency import as_stream, gather_or_cancel
from afm.core.offload import offloaded
from afm.ports.agent import AskResponse, AskStreamRequest, AskStreamResponse, ListModelsRequest
from afm_services.gateway.endpoints import ModelNotFound, RouteContext, from_body, openai_error
from afm_services.gateway.formats.chat import replies
from afm_services.gateway.formats.chat.replies import ChoiceStream
from afm_services.gateway.formats.chat.requests import ChatBody, ask_requests
from afm_services.gateway.formats.replies import Json, ReplyOptions
from afm_services.gateway.routes.answering import errors_in_terms_of, event_stream, logprob_count

_DONE = "data: [DONE]\n\n"


async def chat_completions(body: ChatBody, endpoints: RouteContext) -> object:
    with errors_in_terms_of(body):
        return await _complete(body, endpoints)


async def list_models(endpoints: RouteContext) -> Json:
    project = endpoints.project
    models = [
        {"id": model.name, "object": "model", "created": int(model.created.timestamp()) if model.created else 0}
        for model in await endpoints.agent.list_models(ListModelsRequest(project=project))
    ]
    return {"object": "list", "data": [{**model, "owned_by": project} for model in models]}


async def retrieve_model(name: str, endpoints: RouteContext) -> Json:
    models: list[Json] = (await list_models(endpoints))["data"]
    for model in models:
        if model["id"] == name:
            return model
    raise ModelNotFound(f"Project {endpoints.project!r} serves no model {name[:512]!r}")


async def _complete(body: ChatBody, endpoints: RouteContext) -> object:
    agent, completion_id = endpoints.agent, f"chatcmpl-{uuid.uuid4().hex}"
    requests = await from_body(ask_requests, body, endpoints.project, completion_id)
    head = {"id": completion_id, "created": int(time.time()), "model": body.model}
    options = ReplyOptions(
        logprobs=bool(body.logprobs),
        parallel_calls=body.parallel_tool_calls is not False,
        tool_results=endpoints.settings.gateway_shows_tool_results,
        ignored=body.effort.ignored,
    )
    if not body.stream:
        results = await gather_or_cancel(map(agent.ask, requests))
        return head | await offloaded(sum(map(logprob_count, results)), replies.completion, results, options)

    def spelled(chunk: Json) -> str:
        return _data({**head, "object": "chat.completion.chunk", **chunk})

    async def send_events(send: Callable[[str], None]) -> str:
        episodes = [agent.ask_stream(AskStreamRequest(ask=request)) for request in requests]
        last = await _send_chunks(episodes, options, lambda chunk: send(spelled(chunk)))
        return (spelled(last) if body.stream_options and body.stream_options.include_usage else "") + _DONE

    return await event_stream(body, as_stream(send_events), lambda error: _data(openai_error(error)) + _DONE)


async def _send_chunks(
    episodes: Sequence[AsyncIterator[AskStreamResponse]], options: ReplyOptions, send: Callable[[Json], None]
) -> Json:
    """Sends the chunks of all choices as they come, and returns the one with the usage."""
    choices = [ChoiceStream(index, len(episodes), options) for index in range(len(episodes))]
    unopened = iter(choices)

    async def follow(choice: ChoiceStream, events: AsyncIterator[AskStreamResponse]) -> AskResponse:
        async for event in events:
            for piece in choice.pieces(event):
                for one in unopened:  # OpenAI's client fails unless the choices first appear in order.
                    send({"choices": [one.opening()]})
                ending = replies.outcome([event.result], options) if event.result and piece["finish_reason"] else {}
                send({"choices": [piece], **ending})
        assert event.result is not None
        return event.result

    results = await gather_or_cancel(map(follow, choices, episodes))
    return {"choices": [], "usage": replies.usage(results), **replies.outcome(results, options)}


def _data(event: Json) -> str:
    return f"data: {json.dumps(event)}\n\n"
