"""What an episode acts on, as the agent loop sees it. The simplest case is tools that keep no state."""

from typing import Protocol

from afm.agent.dialects.base import ToolResult
from afm.core.episode import Score
from afm.core.messages import ToolCall, ToolDescription

MAX_EARLIER_TOKENS = 1_500_000  # With the last branch and the log-probs, the store still takes the trajectory.


class ToolExecutor(Protocol):
    """The tools of an episode: a Toolbox, or the recorded results of a teacher run."""

    def check(self, call: ToolCall) -> ToolCall: ...

    async def result_of(self, checked_call: ToolCall) -> ToolResult: ...


class EpisodeEnvironment:
    """That of a task which names none: the first reply ends the episode, and the task's verifier scores it.

    The methods of one with state may raise Outage, and AgentFault.
    """

    name = ""
    tool_names: tuple[str, ...] = ()
    """Those of the conversation's tools that it runs. The others are the caller's."""
    tool_descriptions: tuple[ToolDescription, ...] = ()
    is_done = False
    scores_unfinished = False
    max_earlier_tokens = MAX_EARLIER_TOKENS
    """The episode ends once its earlier branches hold more."""

    def __init__(self, tools: ToolExecutor) -> None:
        self._tools = tools

    @staticmethod
    def of(tools: ToolExecutor) -> "EpisodeEnvironment":
        return tools if isinstance(tools, EpisodeEnvironment) else EpisodeEnvironment(tools)

    def check(self, call: ToolCall) -> ToolCall:
        return self._tools.check(call)

    async def result_of(self, checked_call: ToolCall) -> ToolResult:
        return await self._tools.result_of(checked_call)

    async def reply(self, text: str) -> str | None:
        """The user's next message, or None if this reply ends the episode."""
        return None

    async def score(self, answer: str) -> Score | None:
        """None leaves it to the verifier."""
        return None
