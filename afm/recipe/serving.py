"""How a model is served on a cluster."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from afm.core.records import CelRule, Label, Spec
from afm.recipe.pods import PodSpec

_MAX_REPLICAS = 1000


class AutoscalingSpec(Spec):
    max_replicas: int = Field(ge=1, le=_MAX_REPLICAS)
    """The most replicas that the autoscaler may run."""
    metric: Label = "cpu"
    """The metric to scale on: `cpu`, or the name of a pod metric in the cluster's custom metrics API."""
    target: int = Field(default=70, ge=1, le=10**9)
    """The mean value per pod that the autoscaler aims for. For `cpu`, it is a percentage of the pod's CPU request."""


class ReplicasSpec(PodSpec):
    replicas: int = Field(default=1, ge=1, le=_MAX_REPLICAS)
    """The number of pods to run. With `autoscaling`, it is the minimum."""
    autoscaling: AutoscalingSpec | None = None
    """Lets the number of pods follow the load. If unset, it stays at `replicas`."""
    stop_seconds: int = Field(default=1200, ge=0, le=3600)
    """The most seconds that a stopping pod waits for its running calls to finish."""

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
    """The number of GPUs for each replica. With 1 or more, vLLM runs the model across them. With 0, the embedded engine
    runs it on CPUs."""
    vllm_arguments: tuple[Label, ...] = Field(default=(), max_length=100)
    """Additional command-line arguments for vLLM, with one word in each entry."""
    surge: bool = True
    """Whether new pods may start while all the old ones still run. Set it to false if there is no spare GPU."""
    start_seconds: int = Field(default=1800, ge=10, le=3500)
    """The seconds that a pod is given to download and load the checkpoint, and to answer a test question."""
    drain_seconds: int = Field(default=60, ge=0, le=3600)
    """The seconds that a version's pods stay after it stops receiving requests, so that running episodes can finish."""
    agents: ReplicasSpec = Field(default_factory=ReplicasSpec)
    """The settings of the agent pods, which receive the requests and run the episodes."""
