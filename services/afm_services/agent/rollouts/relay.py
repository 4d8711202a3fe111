"""Passes a program's calls to whoever holds its rollout, and the replies back. It records nothing."""

import asyncio
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from itertools import count

from afm.core.errors import Exhausted, InvalidInput, NotFound, Outage
from afm.core.upstream import Spending
from afm.ports.access import ChargeKeyRequest
from afm.ports.rollouts import (
    CallFailure,
    CallRolloutRequest,
    CallRolloutResponse,
    FailureKind,
    HoldRolloutRequest,
    HoldRolloutResponse,
    RolloutAccess,
    RolloutCall,
    rollout_url,
)
from afm.ports.services import Services
from afm.ports.store import ChargeRunRequest
from afm.runtime.access.caller import ACTOR, Actor
from afm.runtime.access.rollout_keys import NO_SUCH_ROLLOUT
from afm.runtime.grpc.server import MESSAGE_SECONDS
from afm_services.agent.rollouts.replicas import Gateway, Replicas
from afm_services.agent.rollouts.shares import has_room

MAX_ROLLOUTS = 8192


class _HeldRollout:
    def __init__(self, access: RolloutAccess) -> None:
        self.access = access
        self.to_holder: asyncio.Queue[HoldRolloutResponse | None] = asyncio.Queue()
        self.replies: dict[int, asyncio.Queue[CallRolloutResponse | None]] = {}
        self.numbers = count(1)


class Relay:
    def __init__(self, replicas: Replicas, gateway: Gateway, services: Services) -> None:
        self._replicas, self._gateway, self._services = replicas, gateway, services
        self._held: dict[str, _HeldRollout] = {}
        """By key."""
        self._counts: Counter[str] = Counter()
        """By project."""

    async def hold_rollout(self, requests: AsyncIterator[HoldRolloutRequest]) -> AsyncIterator[HoldRolloutResponse]:
        async with asyncio.timeout(MESSAGE_SECONDS):
            first = await anext(requests, None)
        if not (first and first.model):
            raise InvalidInput("model: The first request names the model")
        name = uuid.uuid4().hex
        url, key = rollout_url(await self._gateway.url(), name), self._replicas.new_key(name)
        if not has_room(self._counts, first.project, MAX_ROLLOUTS):
            raise Exhausted(
                f"The project has {self._counts[first.project]:,} rollouts open, which is its share of this replica of "
                "the agent service. Run fewer at once, or add replicas"
            )
        held = self._held[key] = _HeldRollout(RolloutAccess(id=name, url=url, key=key, model=first.model))
        self._counts[first.project] += 1
        reading = asyncio.create_task(self._read(first, requests, held))
        reading.add_done_callback(lambda _: held.to_holder.put_nowait(None))
        self._gateway.watch(held.access)
        try:
            yield HoldRolloutResponse(access=held.access)
            while response := await held.to_holder.get():
                yield response
            await reading
        finally:
            self._gateway.forget(held.access)
            del self._held[key]
            self._counts -= Counter([first.project])
            for replies in held.replies.values():
                replies.put_nowait(None)
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)

    async def call_rollout(self, request: CallRolloutRequest) -> AsyncIterator[CallRolloutResponse]:
        if not (held := self._held.get(request.key)):
            raise NotFound(NO_SUCH_ROLLOUT)
        if not request.call.ask:
            if request.call.failure:
                held.to_holder.put_nowait(HoldRolloutResponse(call=request.call))
            yield CallRolloutResponse(model=held.access.model)
            return
        number, is_answered = next(held.numbers), False
        replies = held.replies[number] = asyncio.Queue()
        held.to_holder.put_nowait(HoldRolloutResponse(number=number, call=request.call))
        try:
            while not is_answered:
                if not (reply := await replies.get()):
                    raise NotFound(NO_SUCH_ROLLOUT)
                is_answered = reply.is_last
                yield reply
        finally:
            del held.replies[number]
            if not is_answered:
                held.to_holder.put_nowait(HoldRolloutResponse(number=number))

    async def _read(
        self, first: HoldRolloutRequest, requests: AsyncIterator[HoldRolloutRequest], held: _HeldRollout
    ) -> None:
        async for request in requests:
            if request.spent:  # Before the reply that follows it, so that the program's next call finds it paid.
                await self._charge(first, request.spent)
            if request.reply and (replies := held.replies.get(request.number)):
                replies.put_nowait(request.reply)
            if request.close:
                try:  # A program that could not reach the gateway has left no other trace of that.
                    await self._gateway.check(held.access)
                except Outage as outage:
                    call = RolloutCall(failure=CallFailure.of(FailureKind.OUTAGE, outage))
                    held.to_holder.put_nowait(HoldRolloutResponse(call=call))
                return

    async def _charge(self, first: HoldRolloutRequest, spent: Spending) -> None:
        """The store would refuse a charge that takes a key past its cap, but this one has been spent already."""
        actor = ACTOR.get()
        as_the_caller = ACTOR.set(Actor(actor.key))
        try:
            await self._services.store.charge_run(ChargeRunRequest(project=first.project, run=first.run, amount=spent))
        finally:
            ACTOR.reset(as_the_caller)
        if actor.project and spent.dollars:
            key = await self._services.access.charge_key(ChargeKeyRequest(id=actor.key, dollars=spent.dollars))
            if (cap := key.limits.monthly_dollars) is not None and key.spent_dollars > cap:
                raise Exhausted(f"This key has spent its ${cap:g} for this month")
