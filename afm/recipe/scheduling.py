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
    """The number of vLLM servers that sample rollouts."""
    gpus_each: int = Field(default=1, ge=1, le=64)
    """The number of GPUs for each vLLM server. With several, it uses tensor parallelism."""


class SchedulingSpec(PodSpec):
    nodes: int = Field(default=1, ge=1, le=_MAX_RANKS)
    """The number of training pods. Several pods form one Ray cluster."""
    gpus_per_node: int = Field(default=0, ge=0, le=64)
    """The number of GPUs in each pod. Each runs one training rank, unless a sampler takes it. With 0, each pod runs one
    rank on its CPUs."""
    samplers: SamplersSpec | None = None
    """The vLLM servers that sample RL's rollouts, on GPUs of the first pod. If unset, the embedded engine samples
    there, beside the trainer."""
    shared_memory: Quantity = "2Gi"
    """The size of each pod's `/dev/shm`. The part that is in use counts towards the pod's memory."""
    priority: int = Field(default=0, ge=-1_000_000, le=1_000_000)
    """The job's priority in the operator's queue. Jobs with a higher number start first."""
    priority_class_name: ObjectName | None = None
    """The name of a Kubernetes PriorityClass for the pods, which its scheduler uses for preemption."""
    queue: LabelValue | None = None
    """The name of a Kueue LocalQueue. If it is set, Kueue admits the job in place of the operator's own queue."""
    queue_priority_class: LabelValue | None = None
    """The name of a Kueue WorkloadPriorityClass for the job. It needs `queue`."""
    start_seconds: int = Field(default=600, ge=1, le=_DAY)
    """The seconds after admission within which all pods must start. Otherwise they are removed, and the job waits
    again."""
    stop_seconds: int = Field(default=300, ge=1, le=_DAY)
    """The seconds that a pod which must stop is given to finish its step and save."""
    retries: int = Field(default=3, ge=0, le=1000)
    """How many times the job is restarted after it fails. Preemption, lost pods and suspension do not count."""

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
