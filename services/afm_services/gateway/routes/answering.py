"""What the routes to a model share: errors in the caller's terms, and a reply that is whole or a stream of events."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from contextlib import aclosing, contextmanager

from fastapi.responses import StreamingResponse

from afm.core.concurrency import as_stream
from afm.core.errors import AfmError, InvalidInput, NotFound
from afm.core.offload import offloaded
from afm.ports.agent import AskRequest, AskResponse, AskStreamRequest
from afm_services.gateway.endpoints import ModelNotFound, RouteContext
from afm_services.gateway.formats.blocks import BlockWriter
from afm_services.gateway.formats.replies import Json
from afm_services.gateway.formats.requests import ModelBody


@contextmanager
def errors_in_terms_of(body: ModelBody) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise body.in_own_terms(error) from None
    except NotFound as error:
        if body.afm.corpus or body.afm.tools:  # Then it may be one of these that is missing.
            raise
        raise ModelNotFound(str(error)) from None


async def answer_in_blocks(
    body: ModelBody, request: AskRequest, writer: BlockWriter, endpoints: RouteContext
) -> object:
    agent = endpoints.agent
    if not body.stream:
        result = await agent.ask(request)
        return await offloaded(logprob_count(result), writer.whole, result)

    def spelled(events: Iterable[Json]) -> str:
        return "".join(map(writer.spell, events))

    async def send_events(send: Callable[[str], None]) -> str:
        async for event in agent.ask_stream(AskStreamRequest(ask=request)):
            if not event.result and (text := spelled(writer.events(event))):
                send(text)
        assert event.result is not None
        return await offloaded(logprob_count(event.result), spelled, writer.events(event))

    return await event_stream(body, as_stream(send_events), lambda error: spelled(writer.fail(error)))


def logprob_count(result: AskResponse) -> int:
    return sum(1 + len(token.likeliest) for token in result.answer_tokens)


async def event_stream(
    body: ModelBody, events: AsyncGenerator[str], failure: Callable[[AfmError], str]
) -> StreamingResponse:
    """Until the first event comes, an error can still be a status. After it, `failure` spells the stream's end."""
    first = await anext(events)

    async def texts() -> AsyncIterator[str]:
        try:
            async with aclosing(events):
                yield first
                with errors_in_terms_of(body):
                    async for text in events:
                        yield text
        except AfmError as error:
            yield failure(error)

    return StreamingResponse(texts(), media_type="text/event-stream")
