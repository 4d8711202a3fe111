"""The console's routes for asking a served model a question, with a streamed answer."""

import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import StreamingResponse

from afm.agent.dialects import ALL_TAGS
from afm.core.errors import AfmError
from afm.core.records import validated
from afm.ports.agent import AskRequest, AskStreamRequest, AskStreamResponse, ListModelsRequest
from afm_services.gateway.endpoints import RequestBody, RouteContext

_NOT_SHOWN: Any = {"segment": {"token_ids", "logprobs"}, "result": {"trajectory": {"segments", "earlier_branches"}}}


class AskBody(RequestBody):
    ask: dict[str, Any]
    """Fields of AskRequest."""


async def list_served(body: RequestBody, endpoints: RouteContext) -> object:
    served = await endpoints.services.agent.list_models(ListModelsRequest(project=endpoints.project))
    return {"models": [model.name for model in served], "tags": ALL_TAGS}


async def ask(body: AskBody, endpoints: RouteContext) -> object:
    """One JSON line for each event. The last has a `result` or an `error`."""
    request = validated(AskRequest, {**body.ask, "project": endpoints.project})
    events = endpoints.services.agent.ask_stream(AskStreamRequest(ask=request))
    first = await anext(events)  # Until it comes, a failure can still be a status.
    return StreamingResponse(_lines(first, events), media_type="application/x-ndjson")


async def _lines(first: AskStreamResponse, rest: AsyncIterator[AskStreamResponse]) -> AsyncIterator[str]:
    event: AskStreamResponse | None = first
    try:
        while event:
            yield event.model_dump_json(exclude=_NOT_SHOWN, exclude_none=True) + "\n"
            event = await anext(rest, None)
    except AfmError as error:
        yield json.dumps({"error": str(error)}) + "\n"
