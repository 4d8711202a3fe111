"""How a model is served on a cluster."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from afm.core.records import CelRule, Label, Spec
from afm.recipe.pods import PodSpec

_MAX_REPLICAS = 1000


class AutoscalingSpec(Spec):
    max_replicas: int = Field(ge=1, le=_MAX_REPLICAS)
    metric: Label = "cpu"
    """`cpu`, or the name of a pod metric that the cluster's custom metrics API has."""
    target: int = Field(default=70, ge=1, le=10**9)
    """The mean to keep: for `cpu` a percentage of the request, and else the metric's value."""


class ReplicasSpec(PodSpec):
    replicas: int = Field(default=1, ge=1, le=_MAX_REPLICAS)
    """With autoscaling, the least."""
    autoscaling: AutoscalingSpec | None = None
    stop_seconds: int = Field(default=1200, ge=0, le=3600)
    """How long a stopping pod's calls may go on. It ends as soon as they have."""

    rules: ClassVar[tuple[CelRule, ...]] = (
        CelRule(
            "!has(self.autoscaling) || !has(self.replicas) || self.autoscaling.maxReplicas >= self.replicas",
            "must be at least replicas",
            field=".autoscaling.maxReplicas",
        ),
    )

    @model_validator(mode="after")
    def _has_room_to_scale(self) -> Self:
        if self.autoscaling and self.autoscaling.max_replicas < self.replicas:
            raise ValueError("autoscaling.maxReplicas must be at least replicas")
        return self

    def within_bounds(self, replicas: int) -> int:
        most = self.autoscaling.max_replicas if self.autoscaling else self.replicas
        return max(self.replicas, min(replicas, most))


class ServingSpec(ReplicasSpec):
    """The pods that hold the weights."""

    gpus: int = Field(default=0, ge=0, le=64)
    """For each replica. With any, vLLM runs the model across them, and with none the embedded engine does."""
    vllm_arguments: tuple[Label, ...] = Field(default=(), max_length=100)
    """More of vLLM's arguments, one word each."""
    surge: bool = True
    """Whether new pods may start beside all the old ones. Set it to false where no GPU is spare."""
    start_seconds: int = Field(default=1800, ge=10, le=3500)
    """The time that a pod has to fetch and load the checkpoint and give its probe answer."""
    drain_seconds: int = Field(default=60, ge=0, le=3600)
    """How long a version's pods stay once the route has left them, for the episodes under way."""
    agents: ReplicasSpec = Field(default_factory=ReplicasSpec)
    """The pods that take the requests and run the episodes."""
