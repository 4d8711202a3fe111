"""The model under evaluation, with the changes that a command's flags make to its agent settings."""

from dataclasses import dataclass

from afm.agent.offered_tools import with_offered_tools
from afm.client.policy_resolver import PolicyResolver
from afm.core.habits import Habits, ToolId
from afm.core.records import WEB, Label, Request, digest_of
from afm.core.trajectory import SamplingChanges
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
