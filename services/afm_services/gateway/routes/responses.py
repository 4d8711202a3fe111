"""/v1/responses and its count of tokens, as OpenAI's clients expect them."""

import uuid

from afm_services.gateway.endpoints import RouteContext, from_body
from afm_services.gateway.formats.replies import ReplyOptions
from afm_services.gateway.formats.responses.replies import ResponseWriter
from afm_services.gateway.formats.responses.requests import ResponsesBody, ask_request
from afm_services.gateway.routes.answering import answer_in_blocks, errors_in_terms_of


async def responses(body: ResponsesBody, endpoints: RouteContext) -> object:
    response_id = f"resp_{uuid.uuid4().hex}"
    options = ReplyOptions(
        parallel_calls=body.parallel_tool_calls,
        tool_results=endpoints.settings.gateway_shows_tool_results,
        ignored=body.effort.ignored,
    )
    with errors_in_terms_of(body):
        request = await from_body(ask_request, body, endpoints.project, response_id)
        return await answer_in_blocks(body, request, ResponseWriter(body, response_id, options), endpoints)


async def input_tokens(body: ResponsesBody, endpoints: RouteContext) -> object:
    with errors_in_terms_of(body):
        counted = await endpoints.agent.ask(await from_body(ask_request, body, endpoints.project, None))
    return {"object": "response.input_tokens", "input_tokens": counted.usage.input_tokens}
