"""Gives a request to one of its route's versions, and counts what becomes of it.

A caller's own mistakes and cancellations are not counted at all.
"""

import random
import time
from collections.abc import Awaitable, Callable
from functools import partial

from afm.agent.loop import Event, TextDelta
from afm.core.errors import InvalidInput, NotFound
from afm.ports.agent import AskResponse
from afm.ports.policy import Policy
from afm.ports.routes import Route, Target, Traffic
from afm_services.agent.router import Router

Listener = Callable[[Event], None]
Play = Callable[[str, Policy, Listener | None], Awaitable[AskResponse]]

_REFUSALS = (InvalidInput, NotFound)


async def answer_by(route: Route, router: Router, play: Play, on_event: Listener | None) -> AskResponse:
    count = partial(router.tallies.count, route)

    async def play_on(target: Target, listener: Listener | None, *, counted: bool = True) -> AskResponse:
        try:
            async with router.policy_of(route.project, target) as policy:
                started = time.monotonic()
                reply = await play(f"{route.model}:{target.version}", policy, listener)
        except Exception as error:
            if counted and not isinstance(error, _REFUSALS):
                count(Traffic.of_error(target.version))
            raise
        if counted:
            seconds, cost = time.monotonic() - started, reply.usage.full_cost
            count(Traffic.of_reply(target.version, seconds, cost, well_formed=reply.trajectory.well_formed))
        return reply

    if route.canary is None or random.randrange(100) >= route.weight:
        return await play_on(route.main, on_event)
    held = _HeldBack(on_event) if on_event else None
    try:
        reply = await play_on(route.canary, held)
    except Exception as error:
        if held and held.is_released:
            raise
        reply = await play_on(route.main, on_event, counted=False)
        if isinstance(error, _REFUSALS):  # Main took the request, so the mistake was not the caller's.
            count(Traffic.of_error(route.canary.version))
        return reply
    if held:
        held.release()
    return reply


class _HeldBack:
    """Tells the caller nothing, not even a forced mode, until the model writes. So long, another can take over."""

    def __init__(self, listener: Listener) -> None:
        self.is_released = False
        self._listener = listener
        self._events: list[Event] = []

    def __call__(self, event: Event) -> None:
        self._events.append(event)
        if self.is_released or isinstance(event, TextDelta):
            self.release()

    def release(self) -> None:
        self.is_released = True
        while self._events:
            self._listener(self._events.pop(0))
