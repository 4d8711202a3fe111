"""Holds a served model's rollouts to the API key that opened them. Their programs' calls do not bear that key."""

import asyncio
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

from afm.agent.recording.exchanges import WrappedPolicy
from afm.client.chat.metered import charged_turn
from afm.core.cost import Prices
from afm.core.errors import Outage
from afm.core.records import CHAT
from afm.ports.access import Access, WhoAmIRequest
from afm.ports.model import GenerateResponse
from afm.ports.policy import Policy, TurnRequest
from afm.runtime.access.caller import ACTOR
from afm.runtime.access.key_cache import FRESH_SECONDS
from afm.runtime.access.key_usage import KeyUsage
from afm.runtime.access.metering import UsageMeter


class Billing:
    def __init__(self, access: Access, prices: Prices) -> None:
        self._access, self._prices = access, prices
        self._meter = UsageMeter(access)
        self._usages: WeakValueDictionary[str, KeyUsage] = WeakValueDictionary()

    async def paid_by_the_caller(self, policy: Policy) -> Policy:
        """Each turn is charged as it ends. Once the key is spent or revoked, a turn is an outage."""
        if not ACTOR.get().project:
            return policy
        key = await self._access.who_am_i(WhoAmIRequest())
        usage = self._usages.setdefault(key.id, KeyUsage(key))

        async def write_turn(request: TurnRequest) -> GenerateResponse:
            await self._require_working(usage)
            if policy.name.startswith(CHAT):  # Its calls are external ones, which the relay charges.
                return await policy.write_turn(request)
            return await charged_turn(policy, request, self._prices, partial(self._meter.charge, usage))

        return WrappedPolicy(policy, write_turn)

    async def aclose(self) -> None:
        await self._meter.aclose()

    async def _require_working(self, usage: KeyUsage) -> None:
        with suppress(Outage, TimeoutError):  # As everywhere, a known key outlasts the store.
            async with asyncio.timeout(FRESH_SECONDS):
                usage.key = await self._access.who_am_i(WhoAmIRequest())
        if usage.key.revoked:
            raise Outage("The key that opened this rollout has been revoked")
        usage.require_budget()
