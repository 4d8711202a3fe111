"""Rollouts of served models, for callers who run the program themselves. This process holds them, as a stage would."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field

from afm.agent.offered_tools import with_offered_tools
from afm.agent.options import EpisodeOptions
from afm.agent.recording.exchanges import WrappedPolicy
from afm.agent.toolbox import Toolbox
from afm.client.policy_resolver import PolicyResolver
from afm.client.retries import retry_outages
from afm.client.rollout import Rollout, open_rollout
from afm.core.concurrency import map_bounded
from afm.core.cost import Prices
from afm.core.errors import AfmError, Exhausted, NotFound
from afm.core.trajectory import Sampling, StopReason, Trajectory, Verdict
from afm.ports.model import GenerateResponse
from afm.ports.policy import Policy, TurnRequest
from afm.ports.rollouts import ROLLOUT_STAGE, FinishRolloutRequest, OpenRolloutRequest, RolloutAccess
from afm.ports.services import Services
from afm.ports.store import PutTrajectoriesRequest, ResolveModelRequest
from afm_services.agent.rollouts.billing import Billing
from afm_services.agent.rollouts.shares import has_room

FINISH_SECONDS = 600
"""How long a rollout that a limit has ended waits for its reward. It is then stored without one."""
MAX_HELD_TOKENS = 16_000_000
"""In all open rollouts. Each token takes about 50 bytes."""

_CLOSING_SECONDS = 5
_STORED_AT_ONCE = 16
_NOT_OPEN = "No open rollout has this key. It was finished, or it ran out of time and was stored"

logger = logging.getLogger(__name__)


@dataclass
class _OpenRollout:
    request: OpenRolloutRequest
    rollout: Rollout
    stack: AsyncExitStack
    expiry: asyncio.Task[None] = field(init=False)
    finishing: asyncio.Lock = field(default_factory=asyncio.Lock)


class ServedRollouts:
    def __init__(self, services: Services, policies: PolicyResolver, prices: Prices) -> None:
        self._services, self._policies, self._prices = services, policies, prices
        self._open: dict[str, _OpenRollout] = {}
        """By key."""
        self._billing = Billing(services.access, prices)

    async def open(self, request: OpenRolloutRequest) -> RolloutAccess:
        services, project = self._services, request.project
        model = request.model or (await services.store.resolve_model(ResolveModelRequest(project=project))).reference
        name, policy = await self._policies.find(project, model)
        policy = self._within_its_share(await self._billing.paid_by_the_caller(policy), project)
        habits = await with_offered_tools(policy.habits, None, services.tools)
        sampling = None if request.temperature is None else Sampling(temperature=request.temperature)
        options = EpisodeOptions(
            sampling=sampling, seed=request.seed, habits=habits, max_cost=request.max_cost, prices=self._prices
        )
        tools = Toolbox(services, habits.tools, project, request.run).with_notes(())
        opening = open_rollout(
            policy, tools, options, request.limits, question=request.question, trains=bool(sampling), model=name
        )
        stack = AsyncExitStack()
        rollout = await stack.enter_async_context(opening)
        opened = self._open[rollout.key] = _OpenRollout(request, rollout, stack)
        opened.expiry = asyncio.create_task(self._expire(opened))
        return rollout.access

    async def finish(self, request: FinishRolloutRequest) -> Trajectory:
        """If the store fails, the rollout is kept, and may be finished again."""
        opened = self._open.get(request.key)
        if not opened or opened.request.project != request.project:
            raise NotFound(_NOT_OPEN)
        trajectory = await self._store(opened, request)
        opened.expiry.cancel()
        return trajectory

    async def aclose(self) -> None:
        """Those that are still open are stored, as outages."""
        still_open = list(self._open.values())
        for opened in still_open:
            opened.expiry.cancel()
            await opened.rollout.aclose("The agent service stopped before the rollout was finished.")
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_SECONDS):
                await map_bounded(self._store_unscored, still_open, _STORED_AT_ONCE)
        if self._open:
            logger.warning("The store did not take %d open rollouts in time, so they are lost", len(self._open))
        while self._open:
            await self._open.popitem()[1].stack.aclose()
        await self._billing.aclose()

    def _within_its_share(self, policy: Policy, project: str) -> Policy:
        async def write_turn(request: TurnRequest) -> GenerateResponse:
            held: Counter[str] = Counter()
            for opened in self._open.values():
                held[opened.request.project] += opened.rollout.recorded_tokens
            if not has_room(held, project, MAX_HELD_TOKENS):
                raise Exhausted(
                    f"The project's open rollouts hold {held[project]:,} tokens, which is its share of this replica of "
                    "the agent service. Run fewer at once, or add replicas"
                )
            return await policy.write_turn(request)

        return WrappedPolicy(policy, write_turn)

    async def _expire(self, opened: _OpenRollout) -> None:
        await opened.rollout.stopped()
        await asyncio.sleep(FINISH_SECONDS)
        await self._store_unscored(opened)

    async def _store_unscored(self, opened: _OpenRollout) -> None:
        unrewarded = FinishRolloutRequest(project=opened.request.project, key=opened.rollout.key)
        try:
            await retry_outages(lambda: self._store(opened, unrewarded))
        except NotFound:  # It was finished in the meantime.
            pass
        except AfmError as error:
            logger.warning("The rollout %s was never finished, and could not be stored: %s", opened.rollout.id, error)
            self._open.pop(opened.rollout.key, None)

    async def _store(self, opened: _OpenRollout, outcome: FinishRolloutRequest) -> Trajectory:
        request, rollout = opened.request, opened.rollout
        async with opened.finishing:
            if rollout.key not in self._open:
                raise NotFound(_NOT_OPEN)
            episode = await rollout.close(outcome.answer, outcome.failure)
            await opened.stack.aclose()
            place = {"id": rollout.id, "run": request.run, "stage": ROLLOUT_STAGE, "task_id": request.task_id}
            trajectory = episode.model_copy(update={**place, "model": rollout.model, **_scored(episode, outcome)})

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
