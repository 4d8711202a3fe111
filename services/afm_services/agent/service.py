"""Answers a product's request with the version that a reference names at that moment, or that its route picks."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace

from afm.agent.asking import as_stream_response, check_schemas, options_for, prompt_count, response_to
from afm.agent.loop import EpisodeOptions, Event, run_episode
from afm.agent.notebook import Notebook
from afm.agent.offered_tools import with_offered_tools
from afm.agent.prompt import prompt_for
from afm.agent.telemetry import EpisodeTelemetry
from afm.agent.toolbox import Toolbox
from afm.client.policy_resolver import PolicyResolver
from afm.core.concurrency import as_stream, gather_or_cancel
from afm.core.cost import Usage, usage_of
from afm.core.errors import Conflict, NotFound, Outage
from afm.core.habits import Habits
from afm.core.memory import RECALL, REMEMBER
from afm.core.offload import offloaded
from afm.core.records import CHAT, DEFAULT_PROJECT, PRODUCTION, WEB, seed_of
from afm.core.trajectory import StopReason, Trajectory
from afm.ports.agent import (
    AskRequest,
    AskResponse,
    AskStreamRequest,
    AskStreamResponse,
    ListModelsRequest,
    SendFeedbackRequest,
    ServedModel,
)
from afm.ports.notes import canary_name
from afm.ports.policy import Policy
from afm.ports.reward import CheckVerifierRequest, ChooseRequest, ChooseResponse, Selection
from afm.ports.routes import Route
from afm.ports.services import Services
from afm.ports.store import GetArtifactRequest, Kind, ListVersionsRequest, ResolveModelRequest
from afm.runtime.access.caller import ACTOR
from afm.runtime.settings import Settings
from afm.text.code_fences import fenced_blocks
from afm_services.agent.request_log import RequestLog
from afm_services.agent.router import Router
from afm_services.agent.traffic_split import Listener, answer_by_route


class AgentService:
    def __init__(self, services: Services, settings: Settings) -> None:
        self._services = services
        self._prices = settings.prices
        self.policies = PolicyResolver(services, settings.chat_models)
        self._router = Router(services)
        self._request_log = RequestLog(services.requests, settings.store_requests)
        self._own_project, self._own_model = settings.agent_project, settings.agent_model

    async def ask(self, request: AskRequest) -> AskResponse:
        return await self._answer(request, None)

    def ask_stream(self, request: AskStreamRequest) -> AsyncIterator[AskStreamResponse]:
        async def answer(send: Callable[[AskStreamResponse], None]) -> AskStreamResponse:
            return AskStreamResponse(
                result=await self._answer(request.ask, lambda event: send(as_stream_response(event)))
            )

        return as_stream(answer)

    async def list_models(self, request: ListModelsRequest) -> list[ServedModel]:
        served = []
        for version in await self._services.store.list_versions(ListVersionsRequest(project=request.project)):
            names = [version.model] * (PRODUCTION in version.aliases)
            names += [*(f"{version.model}@{alias}" for alias in version.aliases), version.reference]
            served += [ServedModel(name=name, created=version.created) for name in names]
        return served + [ServedModel(name=name) for name in self.policies.chat_names]

    async def send_feedback(self, request: SendFeedbackRequest) -> None:
        try:
            await self._request_log.put_feedback(request)
        except (NotFound, Conflict):
            if not self._own_model or request.project != DEFAULT_PROJECT or ACTOR.get().project:
                raise
            # A request that named neither a project nor a model was stored with this service's own.
            await self._request_log.put_feedback(request.model_copy(update={"project": self._own_project}))

    async def aclose(self) -> None:
        await self._router.aclose()
        await self.policies.aclose()

    async def _answer(self, request: AskRequest, on_event: Listener | None) -> AskResponse:
        if self._own_model and not request.model and request.project in (DEFAULT_PROJECT, self._own_project):
            ACTOR.get().require(self._own_project)
            request = request.model_copy(update={"project": self._own_project, "model": self._own_model})
        await self._check(request)
        if not request.model:
            only = await self._services.store.resolve_model(ResolveModelRequest(project=request.project))
            request = request.model_copy(update={"model": only.model})
        route = None if request.model.startswith(CHAT) else await self._router.route_of(request.project, request.model)
        if request.count_only:
            return await self._count(request, route)
        notebook = Notebook()

        async def run(name: str, policy: Policy, listener: Listener | None) -> AskResponse:
            nonlocal notebook
            reply, notebook = await self._run_episodes(request, name, policy, listener, _canary_of(route, name))
            return reply

        if route is None:
            reply = await run(*await self.policies.find(request.project, request.model), on_event)
        else:
            reply = await answer_by_route(route, self._router, run, on_event)
        # Only the episode that the user gets leaves notes. If the store fails, so does the request, and not its model.
        await notebook.save(self._services.notes, request.project)
        return await self._request_log.keep(request, reply)

    async def _count(self, request: AskRequest, route: Route | None) -> AskResponse:
        """A count is no traffic of a canary's."""

        async def count(name: str, policy: Policy) -> AskResponse:
            return await prompt_count(request, name, policy, await self._habits_for(request, policy))

        if route is None:
            return await count(*await self.policies.find(request.project, request.model))
        async with self._router.policy_of(route.project, route.main) as policy:
            return await count(f"{route.model}:{route.main.version}", policy)

    async def _habits_for(self, request: AskRequest, policy: Policy) -> Habits:
        names = request.tools.names if request.tools else None
        return await with_offered_tools(policy.habits, names, self._services.tools)

    async def _run_episodes(
        self, request: AskRequest, name: str, policy: Policy, on_event: Listener | None, canary: str
    ) -> tuple[AskResponse, Notebook]:
        habits, conversation = await self._habits_for(request, policy), request.conversation
        tools = Toolbox(self._services, habits.tools, request.project, corpus=request.corpus or None)
        options = options_for(request, policy, EpisodeOptions(habits=habits, shorten=True, prices=self._prices))
        options = replace(options, prompt=await prompt_for(conversation, policy, habits))
        # Of several samples only the chosen one is streamed, so their events are held back.
        held: list[list[Event]] = [[] for _ in range(request.samples)]
        listeners = [events.append if on_event and request.samples > 1 else on_event for events in held]
        user = request.user if request.user.strip() else ""
        if user and {REMEMBER, RECALL}.intersection(habits.tools.offered, habits.tools.built_in):
            ACTOR.get().require_notes_of(user)
        is_kept = bool(user) and request.store is not False
        notebooks = [Notebook(user=user, canary=canary, is_kept=is_kept) for _ in range(request.samples)]

        async def run(seed: int | None, listener: Listener | None, notebook: Notebook) -> Trajectory:
            own_tools, own_options = replace(tools, notebook=notebook), replace(options, seed=seed, on_event=listener)
            telemetry = EpisodeTelemetry("serve", request.project, name, self._prices)
            with telemetry.episode(conversation.question) as ended:
                return ended(await run_episode(conversation, policy, own_tools, own_options))

        trajectories = await gather_or_cancel(map(run, _seeds(request), listeners, notebooks))
        usage = sum((usage_of(trajectory, self._prices) for trajectory in trajectories), Usage())
        # An outage may have taken the only answer, and then the others' failures do not speak for the model.
        if not any(trajectory.answer for trajectory in trajectories):
            for trajectory in trajectories:
                if trajectory.stop_reason is StopReason.OUTAGE:
                    raise Outage(trajectory.stop_detail)
        choice = await self._choose(request, trajectories, usage)
        chosen = trajectories[choice.index]
        if on_event:
            for event in held[choice.index]:
                on_event(event)
        reply = await response_to(request, name, policy, chosen, usage + Usage(full_cost=choice.cost))
        reply = reply.model_copy(update={"candidates": tuple(trajectory.answer for trajectory in trajectories)})
        return reply, notebooks[choice.index]

    async def _check(self, request: AskRequest) -> None:
        """These are the caller's mistakes. Met later, they would pass for outages, and cost money first."""
        if request.corpus not in ("", WEB):
            wanted = GetArtifactRequest(project=request.project, kind=Kind.CORPUS, reference=request.corpus)
            await self._services.store.get_artifact(wanted)
        await check_schemas(request, request.model.startswith(CHAT))
        if request.selection is Selection.JUDGE and request.samples > 1:
            await self._services.reward.check_verifier(CheckVerifierRequest(verifier="judge"))

    async def _choose(self, request: AskRequest, trajectories: Sequence[Trajectory], usage: Usage) -> ChooseResponse:
        answers = [trajectory.answer for trajectory in trajectories if trajectory.answer]
        if len(trajectories) == 1 or not answers:
            return ChooseResponse()
        return await self._services.reward.choose(
            ChooseRequest(
                project=request.project,
                question=request.conversation.question,
                candidates=tuple(trajectory.answer for trajectory in trajectories),
                selection=request.selection,
                verifier=await offloaded(sum(map(len, answers)), _verifier_for, answers),
                max_cost=None if request.max_cost is None else max(0, request.max_cost - usage.full_cost),
            )
        )


def _canary_of(route: Route | None, version: str) -> str:
    if route and route.canary and version == f"{route.model}:{route.canary.version}":
        return canary_name(route.model, route.alias, route.canary.version)
    return ""


def _seeds(request: AskRequest) -> list[int | None]:
    further = range(1, request.samples)
    return [request.seed, *(None if request.seed is None else seed_of(request.seed, number) for number in further)]


def _verifier_for(answers: Sequence[str]) -> str:
    """The verifier whose idea of equal answers a vote goes by."""
    if any(map(fenced_blocks, answers)):
        return "code"
    return "math" if all("\\boxed" in answer for answer in answers) else "exact"
