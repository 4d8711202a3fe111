"""Offers an environment's tools to the model inside a program, which need not know of them."""

from dataclasses import dataclass, field

from afm.agent.dialects.base import ToolResult
from afm.agent.toolbox import Toolbox
from afm.client.environment import RemoteEnvironment
from afm.core.errors import AgentFault, Outage
from afm.core.habits import Habits
from afm.core.messages import ToolCall, ToolDescription
from afm.core.trajectory import Trajectory


@dataclass(frozen=True)
class EnvironmentToolbox(Toolbox):
    """They run within the program's calls to the model, as the platform's own tools do."""

    environment: RemoteEnvironment = field(kw_only=True)
    failures: list[AgentFault | Outage] = field(default_factory=list, kw_only=True)
    """An environment does not come back from these, whatever the program makes of its failed call."""

    def check(self, call: ToolCall) -> ToolCall:
        return self.environment.check(call)

    async def result_of(self, checked_call: ToolCall) -> ToolResult:
        try:
            return await self.environment.result_of(checked_call)
        except (AgentFault, Outage) as failure:
            if checked_call.name in self.environment.tool_names:
                self.failures.append(failure)
            raise


def with_environment_tools(habits: Habits, environment: RemoteEnvironment) -> Habits:
    kept = [tool for tool in habits.own_tools if tool.name not in environment.tool_names]
    offered = tuple(dict.fromkeys((*habits.tools.offered, *environment.tool_names)))
    tools = habits.tools.model_copy(update={"offered": offered})
    return habits.model_copy(update={"tools": tools, "own_tools": (*kept, *environment.conversation.tools)})


def played_in(trajectory: Trajectory, environment: RemoteEnvironment) -> Trajectory:
    """Each branch then lists the tools that the model was shown, which its agent settings alone do not."""

    def with_its_tools(own: tuple[ToolDescription, ...]) -> dict[str, object]:
        names = {tool.name for tool in own}
        return {"tools": (*(tool for tool in environment.conversation.tools if tool.name not in names), *own)}

    earlier = tuple(branch.model_copy(update=with_its_tools(branch.tools)) for branch in trajectory.earlier_branches)
    changes = {"environment": environment.name, "earlier_branches": earlier}
    return trajectory.model_copy(update=with_its_tools(trajectory.tools) | changes)
