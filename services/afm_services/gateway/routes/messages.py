"""/v1/messages and its count of tokens, as Anthropic's clients expect them."""

import uuid

from afm_services.gateway.endpoints import RouteContext, from_body
from afm_services.gateway.formats.messages.replies import MessageWriter
from afm_services.gateway.formats.messages.requests import MessagesBody, ask_request
from afm_services.gateway.formats.replies import ReplyOptions
from afm_services.gateway.routes.answering import answer_in_blocks, errors_in_terms_of


async def messages(body: MessagesBody, endpoints: RouteContext) -> object:
    message_id = f"msg_{uuid.uuid4().hex}"
    with errors_in_terms_of(body):
        request = await from_body(ask_request, body, endpoints.project, message_id)
        options = ReplyOptions(
            parallel_calls=not body.tool_choice.disable_parallel_tool_use,
            tool_results=endpoints.settings.gateway_shows_tool_results,
            prefill=request.prefill,
        )
        return await answer_in_blocks(body, request, MessageWriter(body, message_id, options), endpoints)


async def count_tokens(body: MessagesBody, endpoints: RouteContext) -> object:
    with errors_in_terms_of(body):
        request = await from_body(ask_request, body, endpoints.project, None)
        return {"input_tokens": (await endpoints.agent.ask(request)).usage.input_tokens}
