"""An AgentModel's children and pods, as one reconcile finds them."""

from dataclasses import dataclass
from typing import Any

from afm_operator.agent_model.children import KINDS, VERSION_LABEL
from afm_operator.agent_model.plan import PodCounts
from afm_operator.core.context import ReconcileContext
from afm_operator.core.resources import Manifest
from afm_operator.core.workload_status import Problem, is_alive, pod_problem


def version_of(child: Manifest) -> int | None:
    """None for the agents'."""
    return int(label) if (label := child["metadata"]["labels"].get(VERSION_LABEL, "")).isdecimal() else None


@dataclass(frozen=True)
class ObservedState:
    """Where a method takes a version, None means the agents."""

    children: dict[str, list[Manifest]]
    pods: list[Manifest]

    @classmethod
    async def read(cls, ctx: ReconcileContext[Any, Any]) -> "ObservedState":
        pods = [pod for pod in await ctx.pods() if is_alive(pod)]
        return cls({kind: await ctx.children(kind) for kind in KINDS}, pods)

    @property
    def pod_counts(self) -> dict[int, PodCounts]:
        versions = map(version_of, [*self.children["Deployment"], *self.pods])
        return {version: self.counts(version) for version in sorted(set(filter(None, versions)))}

    def child(self, kind: str, version: int | None) -> Manifest | None:
        return next((child for child in self.children[kind] if version_of(child) == version), None)

    def counts(self, version: int | None) -> PodCounts:
        deployment = self.child("Deployment", version) or {}
        replicas = deployment.get("spec", {}).get("replicas", 0)
        ready = min(replicas, deployment.get("status", {}).get("availableReplicas", 0))
        return PodCounts(replicas, ready, len(self._pods_of(version)))

    def is_rolled_out(self, version: int | None) -> bool:
        if not (deployment := self.child("Deployment", version)):
            return False
        status = deployment.get("status", {})
        counts = {status.get(count, 0) for count in ("replicas", "updatedReplicas", "availableReplicas")}
        is_current = status.get("observedGeneration") == deployment["metadata"]["generation"]
        return is_current and counts == {deployment["spec"]["replicas"]}

    def problem(self, version: int | None) -> Problem | None:
        for condition in (self.child("Deployment", version) or {}).get("status", {}).get("conditions", ()):
            if (condition["type"], condition["status"]) == ("ReplicaFailure", "True"):
                # The message has each refused pod's new name, which would change the status at every retry.
                return Problem("PodsRefused", condition.get("message", "").split("is forbidden: ", 1)[-1])
        return pod_problem(self._pods_of(version))

    def _pods_of(self, version: int | None) -> list[Manifest]:
        return [pod for pod in self.pods if version_of(pod) == version]
