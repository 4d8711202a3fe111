"""Where and when a training stage runs on Kubernetes. docs/operating/pipelines.md describes it."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from afm.core.records import CelRule, Spec
from afm.recipe.pods import ObjectName, PodSpec, Quantity

_MAX_RANKS = 1024
_DAY = 86_400

_NODES = "(has(self.nodes) ? self.nodes : 1)"
_GPUS = "(has(self.gpusPerNode) ? self.gpusPerNode : 0)"
_SAMPLER_GPUS = " * ".join(
    f"(has(self.samplers.{name}) ? self.samplers.{name} : 1)" for name in ("replicas", "gpusEach")
)
_SAMPLERS_FIT = "The samplers' GPUs must fit in one pod's gpusPerNode, and leave the job one to train on"
_FEW_ENOUGH = f"nodes times gpusPerNode is at most {_MAX_RANKS}"
_NEEDS_A_QUEUE = "queuePriorityClass needs a queue"

LabelValue = Annotated[ObjectName, Field(max_length=63)]


class SamplersSpec(Spec):
    replicas: int = Field(default=1, ge=1, le=64)
    """vLLM servers."""
    gpus_each: int = Field(default=1, ge=1, le=64)
    """With several, a server splits each matrix among them."""


class SchedulingSpec(PodSpec):
    nodes: int = Field(default=1, ge=1, le=_MAX_RANKS)
    """Pods. Several form one Ray cluster."""
    gpus_per_node: int = Field(default=0, ge=0, le=64)
    """Each is one rank's, unless a sampler takes it. With none, each pod is one rank on its CPUs."""
    samplers: SamplersSpec | None = None
    """For RL: vLLM on GPUs of the first pod. Unset, the embedded engine samples there, beside the trainer."""
    shared_memory: Quantity = "2Gi"
    """The size of /dev/shm. What is used of it counts as the pod's memory."""
    priority: int = Field(default=0, ge=-1_000_000, le=1_000_000)
    """Higher goes first in the operator's queue."""
    priority_class_name: ObjectName | None = None
    """Kubernetes' own priority, by which its scheduler preempts pods."""
    queue: LabelValue | None = None
    """A LocalQueue of Kueue, which then admits the job in the operator's place."""
    queue_priority_class: LabelValue | None = None
    """A WorkloadPriorityClass of Kueue."""
    start_seconds: int = Field(default=600, ge=1, le=_DAY)
    """If the pods have not all started this long after admission, they are taken down and the job waits again."""
    stop_seconds: int = Field(default=300, ge=1, le=_DAY)
    """What a pod that must stop has to finish its step and save."""
    retries: int = Field(default=3, ge=0, le=1000)
    """After failures of the job's own. Preemption, lost pods and suspension do not count."""

    rules: ClassVar[tuple[CelRule, ...]] = (
        CelRule(
            f"!has(self.samplers) || {_SAMPLER_GPUS} <= {_GPUS} && {_SAMPLER_GPUS} < {_NODES} * {_GPUS}",
            _SAMPLERS_FIT,
            ".samplers",
        ),
        CelRule(f"{_NODES} * {_GPUS} <= {_MAX_RANKS}", _FEW_ENOUGH, ".nodes"),
        CelRule("has(self.queue) || !has(self.queuePriorityClass)", _NEEDS_A_QUEUE, ".queuePriorityClass"),
    )

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node

    @property
    def sampler_gpus(self) -> int:
        return self.samplers.replicas * self.samplers.gpus_each if self.samplers else 0

    @property
    def ranks(self) -> int:
        return sum(map(self.ranks_on, range(self.nodes)))

    def ranks_on(self, pod: int) -> int:
        return max(1, self.gpus_per_node) - (0 if pod else self.sampler_gpus)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.samplers and not (self.sampler_gpus <= self.gpus_per_node and self.sampler_gpus < self.gpus):
            raise ValueError(f"samplers: {_SAMPLERS_FIT}")
        if self.gpus > _MAX_RANKS:
            raise ValueError(_FEW_ENOUGH)
        if self.queue_priority_class and not self.queue:
            raise ValueError(_NEEDS_A_QUEUE)
        return self
