"""Rollouts of served models, for callers who run the program themselves. This process holds them, as a stage would."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from afm.agent.offered_tools import with_offered_tools
from afm.agent.options import EpisodeOptions
from afm.agent.toolbox import Toolbox
from afm.client.policy_resolver import PolicyResolver
from afm.client.retries import retry_outages
from afm.client.rollout import Rollout, open_rollout
from afm.core.cost import Prices
from afm.core.errors import AfmError, NotFound
from afm.core.records import CHAT
from afm.core.trajectory import Sampling, StopReason, Trajectory, Verdict
from afm.ports.access import ChargeKeyRequest
from afm.ports.rollouts import ROLLOUT_STAGE, FinishRolloutRequest, OpenRolloutRequest, RolloutAccess
from afm.ports.services import Services
from afm.ports.store import PutTrajectoriesRequest, ResolveModelRequest
from afm.runtime.access.caller import ACTOR

FINISH_SECONDS = 600
"""How long a rollout that a limit has ended waits for its reward. It is then stored without one."""

logger = logging.getLogger(__name__)


@dataclass
class _OpenRollout:
    request: OpenRolloutRequest
    rollout: Rollout
    stack: AsyncExitStack
    payer: str
    """The id of the API key that has yet to pay for the tokens."""
    expiry: asyncio.Task[None] = field(init=False)
    finishing: asyncio.Lock = field(default_factory=asyncio.Lock)


class ServedRollouts:
    def __init__(self, services: Services, policies: PolicyResolver, prices: Prices) -> None:
        self._services, self._policies, self._prices = services, policies, prices
        self._open: dict[str, _OpenRollout] = {}
        """By key."""

    async def open(self, request: OpenRolloutRequest) -> RolloutAccess:
        services, project = self._services, request.project
        model = request.model or (await services.store.resolve_model(ResolveModelRequest(project=project))).reference
        name, policy = await self._policies.find(project, model)
        habits = await with_offered_tools(policy.habits, None, services.tools)
        sampling = None if request.temperature is None else Sampling(temperature=request.temperature)
        options = EpisodeOptions(
            sampling=sampling, seed=request.seed, habits=habits, max_cost=request.max_cost, prices=self._prices
        )
        tools = Toolbox(services, habits.tools, project, request.run).with_notes(())
        opening = open_rollout(
            policy, tools, options, request.limits, question=request.question, trains=bool(sampling), model=name
        )
        stack, actor = AsyncExitStack(), ACTOR.get()
        rollout = await stack.enter_async_context(opening)
        # A chat model's calls are external ones, and the store charges the key for each.
        payer = actor.key if actor.project and not name.startswith(CHAT) else ""
        opened = self._open[rollout.key] = _OpenRollout(request, rollout, stack, payer)
        opened.expiry = asyncio.create_task(self._expire(opened))
        return rollout.access

    async def finish(self, request: FinishRolloutRequest) -> Trajectory:
        """If the store fails, the rollout is kept, and may be finished again."""
        opened = self._open.get(request.key)
        if not opened or opened.request.project != request.project:
            raise NotFound("No open rollout has this key. It was finished, or it ran out of time and was stored")
        trajectory = await self._store(opened, request)
        opened.expiry.cancel()
        return trajectory

    async def aclose(self) -> None:
        while self._open:
            opened = self._open.popitem()[1]
            opened.expiry.cancel()
            await opened.stack.aclose()

    async def _expire(self, opened: _OpenRollout) -> None:
        await opened.rollout.stopped()
        await asyncio.sleep(FINISH_SECONDS)
        unrewarded = FinishRolloutRequest(project=opened.request.project, key=opened.rollout.key)
        try:
            await retry_outages(lambda: self._store(opened, unrewarded))
        except AfmError as error:
            logger.warning("The rollout %s was never finished, and could not be stored: %s", opened.rollout.id, error)
            self._open.pop(opened.rollout.key, None)

    async def _store(self, opened: _OpenRollout, outcome: FinishRolloutRequest) -> Trajectory:
        request, rollout = opened.request, opened.rollout
        async with opened.finishing:
            episode = await rollout.close(outcome.answer, outcome.failure)
            await opened.stack.aclose()
            place = {"id": rollout.id, "run": request.run, "stage": ROLLOUT_STAGE, "task_id": request.task_id}
            trajectory = episode.model_copy(update={**place, "model": rollout.model, **_scored(episode, outcome)})
            if opened.payer and (dollars := rollout.usage.cost):
                await self._services.access.charge_key(ChargeKeyRequest(id=opened.payer, dollars=dollars))
                opened.payer = ""

            async def batch() -> AsyncIterator[PutTrajectoriesRequest]:
                yield PutTrajectoriesRequest(project=request.project, trajectories=(trajectory,))

            await self._services.store.put_trajectories(batch())
            self._open.pop(rollout.key, None)
            return trajectory


def _scored(episode: Trajectory, outcome: FinishRolloutRequest) -> dict[str, object]:
    if episode.stop_reason is StopReason.OUTAGE or (outcome.reward is None and not outcome.failure):
        return {"verdict": Verdict.UNSCORED}
    score = (outcome.reward or 0.0) if episode.stop_reason is StopReason.ANSWERED else 0.0
    return {"verdict": Verdict.of(score), "score": score}
