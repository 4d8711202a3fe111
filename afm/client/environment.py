"""An episode's environment in the environment service, beside the platform's own tools."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, cast

from afm.agent.dialects.base import ToolResult
from afm.agent.environment import EpisodeEnvironment
from afm.agent.telemetry import traced_tool_call
from afm.agent.toolbox import Toolbox
from afm.core.episode import Score
from afm.core.errors import AfmError, AgentFault, InvalidInput, Outage
from afm.core.messages import Conversation, Message, Role, ToolCall
from afm.core.records import validated
from afm.core.tasks import Task
from afm.core.trajectory import Attachment, latest_attachments
from afm.ports.environment import (
    MAX_OPERATION_SECONDS,
    MAX_QUEUE_SECONDS,
    Action,
    EpisodeTask,
    Opening,
    Operation,
    RunEpisodeRequest,
    RunEpisodeResponse,
)

_GRACE_SECONDS = 60
_TOO_LATE = "Error: The episode had ended, so this call was not run."


class RemoteEnvironment(EpisodeEnvironment):
    conversation: Conversation
    """The task's, with the environment's instructions, question, first observation and tools."""

    def __init__(self, name: str, tools: Toolbox) -> None:
        super().__init__(tools)
        self.name = name
        self.attachments: tuple[Attachment, ...] = ()
        self._toolbox = tools
        self._requests: asyncio.Queue[RunEpisodeRequest | None] = asyncio.Queue()
        self._responses = cast(
            AsyncGenerator[RunEpisodeResponse], tools.services.environment.run_episode(self._outgoing())
        )
        self._one_at_a_time = asyncio.Lock()
        self._seconds = float(MAX_QUEUE_SECONDS + MAX_OPERATION_SECONDS)

    @classmethod
    @asynccontextmanager
    async def open(cls, task: Task, tools: Toolbox, *, attachments: bool = False) -> AsyncIterator["RemoteEnvironment"]:
        """Raises InvalidInput if the task is refused. However the block is left, the episode is closed."""
        given = EpisodeTask.of(task)
        environment = cls(given.environment, tools)
        async with aclosing(environment._responses):
            try:
                await environment._start(task, given, attachments)
                yield environment
                with suppress(Outage):  # The episode has its verdict.
                    await environment._exchange(Operation.CLOSE)
                    await anext(environment._responses, None)
            finally:
                environment._requests.put_nowait(None)

    def check(self, call: ToolCall) -> ToolCall:
        if call.error or call.name in self.tool_names:
            return call
        if call.name in (offered := self._toolbox.habits.offered):
            return super().check(call)
        known = ", ".join(dict.fromkeys([*offered, *self.tool_names])) or "none"
        return call.model_copy(update={"error": f"There is no such tool. The tools are: {known}."})

    async def result_of(self, checked_call: ToolCall) -> ToolResult:
        if checked_call.error or checked_call.name not in self.tool_names:
            return await super().result_of(checked_call)
        async with self._one_at_a_time:  # It is fair, so a turn's calls change the state in the order of writing.
            return ToolResult(_TOO_LATE) if self.is_done else await traced_tool_call(self._call, checked_call)

    async def reply(self, text: str) -> str | None:
        response = await self._exchange(Operation.STEP, action=Action(reply=text))
        return None if response.done else response.observation

    async def score(self, answer: str) -> Score | None:
        scored = await self._exchange(Operation.SCORE, action=Action(reply=answer))
        return (
            None if scored.score is None else Score(score=scored.score, parts=scored.part_scores, reason=scored.reason)
        )

    async def solve(self) -> Action:
        """The next action of the environment's own solution."""
        return (await self._exchange(Operation.SOLVE)).action

    async def _start(self, task: Task, given: EpisodeTask, attachments: bool) -> None:
        scope = {"run": self._toolbox.run, "upstream": self._toolbox.upstream}
        try:
            started = await self._exchange(Operation.START, task=given, wants_attachments=attachments, **scope)
            assert started.opening is not None
            self.conversation = _opened(task, started.opening, started)
        except InvalidInput as error:
            raise InvalidInput(f"Task {task.id!r}: {error}") from None
        self.tool_descriptions = started.opening.tools
        self.tool_names = tuple(tool.name for tool in started.opening.tools)
        self.scores_unfinished = started.opening.scores_unfinished
        self._seconds = started.opening.seconds

    async def _call(self, call: ToolCall) -> ToolResult:
        response = await self._exchange(Operation.STEP, action=Action(call=call))
        return ToolResult(response.observation, transient=response.transient)

    async def _exchange(self, operation: Operation, **fields: Any) -> RunEpisodeResponse:
        self._requests.put_nowait(RunEpisodeRequest(project=self._toolbox.project, operation=operation, **fields))
        try:
            async with asyncio.timeout(self._seconds + _GRACE_SECONDS):
                response = await anext(self._responses, None)
        except TimeoutError:
            raise Outage(f"The environment service gave no reply in {self._seconds:g} seconds") from None
        except AfmError as error:
            if operation is Operation.START or isinstance(error, Outage):
                raise
            raise Outage(f"The environment {self.name}: {error}") from None
        if response is None:
            raise Outage("The environment service has ended the episode")
        self.is_done = response.done
        self.attachments = latest_attachments([*self.attachments, *response.attachments])
        if response.fault:
            raise AgentFault(response.fault)
        return response

    async def _outgoing(self) -> AsyncIterator[RunEpisodeRequest]:
        while request := await self._requests.get():
            yield request


def _opened(task: Task, opening: Opening, first: RunEpisodeResponse) -> Conversation:
    messages = list(task.conversation.messages)
    if opening.question != task.question:
        asked = max(index for index, message in enumerate(messages) if message.role is Role.USER)
        messages[asked] = Message(role=Role.USER, content=opening.question)
    if first.observation:
        last = messages[-1]
        if last.role is Role.USER and not (first.transient and last.content):
            joined = "\n\n".join(filter(None, (last.content, first.observation)))
            messages[-1] = Message(role=Role.USER, content=joined)
        else:
            messages.append(Message(role=Role.USER, content=first.observation, transient=first.transient))
    if opening.instructions:
        own = [messages.pop(0).content] if messages[0].role is Role.SYSTEM else []
        messages.insert(0, Message(role=Role.SYSTEM, content="\n\n".join([*own, opening.instructions])))
    return validated(Conversation, {"messages": messages, "tools": opening.tools})
