"""A rollout as the routes see it: an agent service with one model, which is told of each call that fails here."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from contextvars import ContextVar
from itertools import count
from typing import cast

from afm.client.retries import retry_outages
from afm.core.errors import AfmError, NotFound, Outage, Unauthenticated
from afm.ports.agent import AskRequest, AskResponse, AskStreamRequest, AskStreamResponse, ListModelsRequest, ServedModel
from afm.ports.rollouts import CallFailure, CallRolloutRequest, CallRolloutResponse, FailureKind, RolloutCall, Rollouts
from afm.runtime.access.rollout_keys import NO_SUCH_ROLLOUT

REPORT_SECONDS = 20

logger = logging.getLogger(__name__)


class RolloutAgent:
    """For one HTTP request."""

    def __init__(self, rollouts: Rollouts, key: str, retries: int | None) -> None:
        self._rollouts, self._key, self._retries = rollouts, key, retries
        self._choices = count()
        self._needs_no_report = False

    async def ask(self, request: AskRequest) -> AskResponse:
        (last,) = [event async for event in self._events(request, next(self._choices), stream=False)]
        assert last.result is not None
        return last.result

    def ask_stream(self, request: AskStreamRequest) -> AsyncIterator[AskStreamResponse]:
        return self._events(request.ask, next(self._choices), stream=True)

    async def list_models(self, request: ListModelsRequest) -> list[ServedModel]:
        return [ServedModel(name=reply.model) async for reply in self._replies(RolloutCall())]

    async def report(self, kind: FailureKind, cause: object) -> None:
        """Of a failure that the rollout's holder has not seen. The program hears of it only afterwards."""
        if self._needs_no_report:
            return
        self._needs_no_report = True

        async def send() -> None:
            async for _ in self._replies(RolloutCall(failure=CallFailure.of(kind, cause))):
                pass

        try:
            await retry_outages(send, REPORT_SECONDS)
        except Unauthenticated:
            pass
        except AfmError as error:
            logger.warning("A rollout was not told that one of its calls failed: %s", error)

    async def _events(self, request: AskRequest, choice: int, *, stream: bool) -> AsyncIterator[AskStreamResponse]:
        call = RolloutCall(ask=request, stream=stream, retries=self._retries, choice=choice)
        try:
            async with aclosing(self._replies(call)) as replies:
                async for reply in replies:
                    self._needs_no_report |= reply.is_last
                    if reply.failure:
                        raise reply.failure.error
                    if reply.event:
                        yield reply.event
        except Outage as outage:  # In a stream that has begun, it reaches no handler of errors.
            await self.report(FailureKind.OUTAGE, outage)
            raise

    async def _replies(self, call: RolloutCall) -> AsyncGenerator[CallRolloutResponse]:
        started = self._rollouts.call_rollout(CallRolloutRequest(key=self._key, call=call))
        try:
            async with aclosing(cast(AsyncGenerator[CallRolloutResponse], started)) as replies:
                async for reply in replies:
                    yield reply
        except (NotFound, Unauthenticated):
            self._needs_no_report = True
            raise Unauthenticated(NO_SUCH_ROLLOUT) from None


ROLLOUT: ContextVar[RolloutAgent | None] = ContextVar("rollout", default=None)
"""That of the running request, if it bears a rollout's key."""
