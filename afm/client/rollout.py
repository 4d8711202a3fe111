"""Holds a rollout open, and answers its program's calls with a policy of this process.

The calls come down a connection that this process has made, so it needs no port, and its end is the key's end.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AbstractContextManager, aclosing, asynccontextmanager
from typing import Any, cast

from afm.agent.asking import as_stream_response
from afm.agent.environment import EpisodeEnvironment
from afm.agent.options import EpisodeOptions, Event
from afm.agent.recording.recorder import RecordedCall, Recorder
from afm.agent.toolbox import Toolbox
from afm.client.chat.metered import metered
from afm.core.cost import Usage
from afm.core.errors import AfmError, Forbidden, InvalidInput, Outage
from afm.core.records import CHAT
from afm.core.rollouts import RolloutLimits
from afm.core.trajectory import StopReason, Trajectory
from afm.ports.agent import AskRequest, AskStreamResponse
from afm.ports.policy import Policy
from afm.ports.rollouts import (
    CallFailure,
    CallRolloutResponse,
    FailureKind,
    HoldRolloutRequest,
    HoldRolloutResponse,
    RolloutAccess,
    RolloutCall,
)

_REPLY_SECONDS = 120

logger = logging.getLogger(__name__)


@asynccontextmanager
async def open_rollout(
    policy: Policy,
    tools: Toolbox,
    options: EpisodeOptions,
    limits: RolloutLimits,
    *,
    question: str = "",
    environment: EpisodeEnvironment | None = None,
    trains: bool = False,
    model: str = "",
    gateway_url: str = "",
) -> AsyncIterator["Rollout"]:
    """Raises Outage if none can be opened. However the block is left, the key is dead after it.

    Sampling that the options set replaces the program's, and with `trains` RL can use every log-prob. `model` is the
    name that the program is told, and `gateway_url` replaces the one that the service knows.
    """
    outgoing: asyncio.Queue[HoldRolloutRequest | None] = asyncio.Queue()

    def send(**fields: Any) -> None:
        outgoing.put_nowait(HoldRolloutRequest(project=tools.project, **fields))

    async def requests() -> AsyncIterator[HoldRolloutRequest]:
        while request := await outgoing.get():
            yield request

    if policy.name.startswith(CHAT):
        policy = metered(policy, tools, options.prices, lambda spent: send(spent=spent))
    send(model=model or policy.name, run=tools.run)
    responses = cast(AsyncGenerator[HoldRolloutResponse], tools.services.rollouts.hold_rollout(requests()))
    try:
        async with aclosing(responses):
            access = (await _access_in(responses)).through(gateway_url)
            recorder = Recorder(policy, environment or tools, options, limits, trains=trains)
            async with aclosing(Rollout(access, question, recorder, responses, send)) as rollout:
                yield rollout
    finally:
        outgoing.put_nowait(None)


async def _access_in(responses: AsyncIterator[HoldRolloutResponse]) -> RolloutAccess:
    try:
        async with asyncio.timeout(_REPLY_SECONDS):
            first = await anext(responses, None)
    except TimeoutError:
        first = None
    if not (first and first.access):
        raise Outage("The agent service has opened no rollout. It may be overloaded: see its log")
    return first.access


class Rollout:
    def __init__(
        self,
        access: RolloutAccess,
        question: str,
        recorder: Recorder,
        responses: AsyncIterator[HoldRolloutResponse],
        send: Callable[..., None],
    ) -> None:
        self.access = access
        self.id, self.url, self.key, self.model = access.id, access.url, access.key, access.model
        self.variables = access.variables
        self._question, self._recorder, self._send = question, recorder, send
        self._answering: dict[int, asyncio.Task[None]] = {}
        self._is_closing = False
        self._reading = asyncio.create_task(self._read(responses))

    @property
    def requests(self) -> int:
        """How many calls have come, whether they were answered or not."""
        return self._recorder.requests

    @property
    def refusal(self) -> str:
        """Why the last refused call was refused: it was invalid, its prompt did not fit, or a provider said no."""
        return self._recorder.refusal

    @property
    def had_invalid_call(self) -> bool:
        return self._recorder.had_invalid_call

    @property
    def usage(self) -> Usage:
        """As a provider bills it, with the replies that retries replaced."""
        return self._recorder.usage

    @property
    def calls(self) -> tuple[RecordedCall, ...]:
        """Once it is closed, the calls in its trajectory, in the order in which they ended."""
        return self._recorder.calls

    @property
    def recorded_tokens(self) -> int:
        return self._recorder.recorded_tokens

    def paused(self) -> AbstractContextManager[None]:
        """The block's time does not count against the program."""
        return self._recorder.clock.paused()

    async def stopped(self) -> None:
        """Returns once no further call will be answered, as when a limit has been passed."""
        await self._recorder.stopped.wait()

    async def close(self, answer: str = "", failure: str = "") -> Trajectory:
        """The trajectory, with no verdict yet. An outage or a limit comes before what the program says of itself."""
        self._recorder.stop(StopReason.CRASHED if failure else StopReason.ANSWERED, failure)
        if not self._is_closing:
            self._is_closing = True
            # A stream is charged as it is cut short, and the service reads nothing after the close.
            await _cancel(*self._answering.values())
            self._send(close=True)
        if not (await asyncio.wait([self._reading], timeout=_REPLY_SECONDS))[0]:
            self._recorder.note_outage(f"The agent service did not close the rollout in {_REPLY_SECONDS} seconds")
        await self.aclose()
        return self._recorder.trajectory(self._question, answer)

    async def aclose(self, cause: str = "The rollout was given up.") -> None:
        self._recorder.stop(StopReason.OUTAGE, cause)
        await _cancel(self._reading, *self._answering.values())

    async def _read(self, responses: AsyncIterator[HoldRolloutResponse]) -> None:
        try:
            async for response in responses:
                self._take(response.number, response.call)
            if not self._is_closing:
                raise Outage("The agent service has ended the rollout")
        except Exception as error:  # noqa: BLE001  Whatever it is, it is not the model's fault.
            self._recorder.note_outage(_described(error))

    def _take(self, number: int, call: RolloutCall | None) -> None:
        if call is None:
            if task := self._answering.get(number):
                task.cancel()
        elif call.ask:
            self._answering[number] = asyncio.create_task(self._answer(number, call.ask, call))
            self._answering[number].add_done_callback(lambda _: self._answering.pop(number))
        elif call.failure and call.failure.kind is FailureKind.OUTAGE:
            self._recorder.note_outage(call.failure.detail)
        elif call.failure:
            self._recorder.note_refusal(call.failure.detail)

    async def _answer(self, number: int, request: AskRequest, call: RolloutCall) -> None:
        def reply(**fields: Any) -> None:
            self._send(number=number, reply=CallRolloutResponse(**fields))

        def on_event(event: Event) -> None:
            reply(event=as_stream_response(event))

        try:
            result = await self._recorder.answer(request, on_event if call.stream else None, call.retries, call.choice)
            reply(event=AskStreamResponse(result=result.model_copy(update={"model": self.model})))
        except InvalidInput as error:
            reply(failure=CallFailure.of(FailureKind.INVALID, error))
        except Outage as outage:
            reply(failure=CallFailure.of(FailureKind.OUTAGE, outage))
        except Exception as error:  # noqa: BLE001  The program must not be left waiting.
            if isinstance(error, Forbidden) and self._recorder.stopped.is_set():
                reply(failure=CallFailure.of(FailureKind.OVER_LIMIT, error))
                return
            self._recorder.note_outage(detail := _described(error))
            reply(failure=CallFailure.of(FailureKind.OUTAGE, detail))


async def _cancel(*tasks: asyncio.Task[None]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _described(error: Exception) -> str:
    if isinstance(error, AfmError):
        return str(error)
    logger.error("A rollout failed", exc_info=error)
    return f"{type(error).__name__}: see the log"
