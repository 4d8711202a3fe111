"""The model under evaluation, with the changes that a command's flags make to its agent settings."""

from collections.abc import Sequence
from dataclasses import dataclass

from afm.agent.offered_tools import with_offered_tools
from afm.client.policy_resolver import PolicyResolver
from afm.core.habits import NATIVE, Habits, ToolId
from afm.core.records import WEB, Label, Request, digest_of
from afm.core.tasks import Task
from afm.core.trajectory import Mode, SamplingChanges
from afm.ports.policy import Policy
from afm.ports.services import Services
from afm.ports.store import GetArtifactRequest, Kind


class ModelOverrides(Request):
    """Changes to a model's agent settings. What is unset stays as the model has it."""

    sampling: SamplingChanges = SamplingChanges()
    corpus: Label | None = None
    tools: tuple[ToolId, ...] | None = None
    search_results: int | None = None
    context_length: int | None = None
    """Can only lower the model's."""
    steps: int | None = None


@dataclass(frozen=True)
class EvaluatedModel:
    name: str
    policy: Policy
    habits: Habits

    @property
    def habits_digest(self) -> str:
        return digest_of(self.habits.model_dump(mode="json"))

    @classmethod
    async def find(
        cls, reference: str, overrides: ModelOverrides, policies: PolicyResolver, services: Services
    ) -> "EvaluatedModel":
        if overrides.corpus not in (None, WEB):
            wanted = GetArtifactRequest(project=overrides.project, kind=Kind.CORPUS, reference=overrides.corpus or "")
            await services.store.get_artifact(wanted)
        name, policy = await policies.find(overrides.project, reference)
        habits = await with_offered_tools(policy.habits, overrides.tools, services.tools)
        context_length = min(habits.limits.context_length, overrides.context_length or habits.limits.context_length)
        limits = {"context_length": context_length, "steps": overrides.steps or habits.limits.steps}
        tools = overrides.model_dump(include={"corpus", "search_results"}, exclude_none=True)
        changes = {
            "sampling": overrides.sampling.applied_to(habits.sampling),
            "tools": habits.tools.model_copy(update=tools),
            "limits": habits.limits.model_copy(update=limits),
        }
        return cls(name, policy, habits.model_copy(update=changes))


def modes_to_force(habits: Habits, tasks: Sequence[Task]) -> list[Mode]:
    """Empty if the model has no choice. In its own format, it cannot be made to call a tool on a task that has none."""
    can_call = habits.dialect != NATIVE or habits.tools.offered or all(task.tools or task.environment for task in tasks)
    modes = [mode for mode in habits.forced_prefixes if can_call or mode is not Mode.AGENTIC]
    return modes if len(modes) > 1 else []
