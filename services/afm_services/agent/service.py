"""Answers a product's question with the version that a reference names at that moment."""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import partial

from afm.agent import EpisodeOptions, Event, run_episode
from afm.client.policy import ServedPolicy
from afm.cost import Prices, usage_of
from afm.errors import Outage
from afm.ports.agent import AskRequest, AskResponse, AskStreamRequest, AskStreamResponse
from afm.ports.services import Services
from afm.ports.store import GetArtifactRequest, Kind, ResolveModelRequest
from afm.runtime.loading import LoadedCache
from afm.tools import Toolbox
from afm.trajectory import Mode, Segment, StopReason

_KEPT_TOKENIZERS = 8


class AgentService:
    def __init__(self, services: Services, prices: Prices) -> None:
        self._services = services
        self._prices = prices
        self._policies = LoadedCache(partial(ServedPolicy.load, services.model), _KEPT_TOKENIZERS)

    async def ask(self, request: AskRequest) -> AskResponse:
        return await self._answer(request, lambda event: None)

    async def ask_stream(self, request: AskStreamRequest) -> AsyncIterator[AskStreamResponse]:
        events: asyncio.Queue[Event | None] = asyncio.Queue()
        answering = asyncio.create_task(self._answer(request.ask, events.put_nowait))
        answering.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while (event := await events.get()) is not None:
                if isinstance(event, Mode):
                    yield AskStreamResponse(mode=event)
                elif isinstance(event, Segment):
                    yield AskStreamResponse(segment=event)
                else:
                    yield AskStreamResponse(tool_call=event)
            yield AskStreamResponse(result=await answering)
        finally:
            answering.cancel()

    async def _answer(self, request: AskRequest, on_event: Callable[[Event], None]) -> AskResponse:
        store, project = self._services.store, request.project
        version = await store.resolve_model(ResolveModelRequest(project=project, reference=request.model))
        if request.corpus:  # A misspelt corpus is the caller's mistake; met during the episode it would be an outage.
            await store.get_artifact(GetArtifactRequest(project=project, kind=Kind.CORPUS, reference=request.corpus))
        policy = await self._policies.get(project, version.checkpoint)
        tools = Toolbox(self._services, policy.habits.tools, project, corpus=request.corpus)
        options = EpisodeOptions(request.mode, request.sampling, request.seed, on_event)
        trajectory = await run_episode(request.question, policy, tools, options)
        if trajectory.stop_reason is StopReason.OUTAGE:
            raise Outage(trajectory.stop_detail)
        return AskResponse(
            answer=trajectory.answer,
            mode=trajectory.mode,
            stop_reason=trajectory.stop_reason,
            model=version.reference,
            usage=usage_of(trajectory, self._prices),
            trajectory=trajectory,
        )
