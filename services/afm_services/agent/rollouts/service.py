"""The RPCs. A call about a rollout that another replica has is passed on to it."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import cast

from afm.client.policy_resolver import PolicyResolver
from afm.core.trajectory import Trajectory
from afm.ports.rollouts import (
    CallRolloutRequest,
    CallRolloutResponse,
    FinishRolloutRequest,
    HoldRolloutRequest,
    HoldRolloutResponse,
    OpenRolloutRequest,
    RolloutAccess,
)
from afm.ports.services import Services
from afm.runtime.settings import Settings
from afm_services.agent.rollouts.relay import Relay
from afm_services.agent.rollouts.replicas import Gateway, Replicas
from afm_services.agent.rollouts.served import ServedRollouts


class RolloutService:
    def __init__(
        self,
        services: Services,
        policies: PolicyResolver,
        settings: Settings,
        own_address: str,
        gateway_url: Callable[[], Awaitable[str]],
    ) -> None:
        """`own_address` is where the other replicas reach this one."""
        self._replicas, self._gateway = Replicas(own_address, settings), Gateway(gateway_url, settings)
        self._relay = Relay(self._replicas, self._gateway, services)
        self._served = ServedRollouts(replace(services, rollouts=self), policies, settings.prices)

    async def open_rollout(self, request: OpenRolloutRequest) -> RolloutAccess:
        return await self._served.open(request)

    async def finish_rollout(self, request: FinishRolloutRequest) -> Trajectory:
        if not request.forwarded and (other := await self._replicas.other_with(request.key)):
            return await other.finish_rollout(request.model_copy(update={"forwarded": True}))
        return await self._served.finish(request)

    def hold_rollout(self, requests: AsyncIterator[HoldRolloutRequest]) -> AsyncIterator[HoldRolloutResponse]:
        return self._relay.hold_rollout(requests)

    async def call_rollout(self, request: CallRolloutRequest) -> AsyncIterator[CallRolloutResponse]:
        if not request.forwarded and (other := await self._replicas.other_with(request.key)):
            started = other.call_rollout(request.model_copy(update={"forwarded": True}))
        else:
            started = self._relay.call_rollout(request)
        async with aclosing(cast(AsyncGenerator[CallRolloutResponse], started)) as replies:
            async for reply in replies:
                yield reply

    async def aclose(self) -> None:
        await self._served.aclose()
        await self._gateway.aclose()
        await self._replicas.aclose()
