"""A recipe's `cluster` section, which only the operator reads. docs/operating/pipelines.md describes it."""

from pydantic import Field

from afm.core.records import Spec
from afm.recipe.pods import PodSpec
from afm.recipe.promotion import RolloutSpec
from afm.recipe.scheduling import SchedulingSpec
from afm.recipe.serving import ServingSpec

_CRON_FIELD = r"[0-9A-Za-z*/,#-]+"


class ClusterSpec(Spec):
    schedule: str | None = Field(default=None, pattern=rf"^{_CRON_FIELD}( +{_CRON_FIELD}){{4}}$", max_length=200)
    """A cron schedule of five fields on which the pipeline runs again. If unset, it runs once for each change of the
    spec."""
    time_zone: str = Field(default="UTC", pattern=r"^[A-Za-z][A-Za-z0-9_+/-]*$", max_length=64)
    """The time zone of `schedule`, as an IANA name such as `Europe/Paris`."""
    suspend: bool = False
    """If true, the running stage stops and no other starts. Serving continues, and so does a Promotion that has
    begun."""
    pod: PodSpec = Field(default_factory=PodSpec)
    """The pod settings of the stages that do not train. Training pods also get its `secrets`, `env` and `volumes`."""
    sft: SchedulingSpec = Field(default_factory=SchedulingSpec)
    """The nodes, GPUs and priority of the SFT stage, given as a TrainingJob's fields. They replace `sft.workers`."""
    rl: SchedulingSpec = Field(default_factory=SchedulingSpec)
    """The nodes, GPUs and priority of the RL stage, given as a TrainingJob's fields. They replace `rl.workers`."""
    serving: ServingSpec = Field(default_factory=ServingSpec)
    """The replicas and GPUs that serve the trained model, given as an AgentModel's fields."""
    rollout: RolloutSpec = Field(default_factory=RolloutSpec)
    """How a new version takes over the traffic, given as a Promotion's canary steps, limits and approval."""
