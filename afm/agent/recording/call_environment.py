"""What one of a program's calls acts on. An environment's tools run within the call, so the program never sees them."""

from afm.agent.dialects.base import ToolResult
from afm.agent.environment import EpisodeEnvironment
from afm.core.messages import ToolCall
from afm.ports.agent import AskRequest


class CallEnvironment(EpisodeEnvironment):
    """The episode's environment, except that a reply goes to the program, and so ends the call."""

    def __init__(self, shared: EpisodeEnvironment, request: AskRequest, max_earlier_tokens: int) -> None:
        """A tool of the program's takes the place of the environment's of that name."""
        super().__init__(shared)
        self._shared = shared
        programs = {tool.name for tool in request.conversation.tools}
        self.name, self.max_earlier_tokens = shared.name, max_earlier_tokens
        self.tool_descriptions = tuple(tool for tool in shared.tool_descriptions if tool.name not in programs)
        self.tool_names = tuple(tool.name for tool in self.tool_descriptions)
        self.has_stepped = False
        """Whether the call may have changed the environment's state."""

    def offered_in(self, request: AskRequest) -> AskRequest:
        """As for the platform's own tools, a `tool_choice` of none withholds only the program's."""
        if not self.tool_names:
            return request
        choice = "auto" if request.tool_choice == "none" else request.tool_choice
        tools = (*self.tool_descriptions, *request.conversation.tools)
        return request.model_copy(update={"caller_tools": tools, "tool_choice": choice})

    async def result_of(self, checked_call: ToolCall) -> ToolResult:
        self.has_stepped |= not checked_call.error and checked_call.name in self.tool_names
        result = await super().result_of(checked_call)
        self.is_done = self._shared.is_done
        return result
