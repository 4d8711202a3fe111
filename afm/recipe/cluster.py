"""A recipe's `cluster` section, which only the operator reads. docs/operating/pipelines.md describes it."""

from pydantic import Field

from afm.core.records import Spec
from afm.recipe.pods import PodSpec
from afm.recipe.rollout import RolloutSpec
from afm.recipe.scheduling import SchedulingSpec
from afm.recipe.serving import ServingSpec

_CRON_FIELD = r"[0-9A-Za-z*/,#-]+"


class ClusterSpec(Spec):
    schedule: str | None = Field(default=None, pattern=rf"^{_CRON_FIELD}( +{_CRON_FIELD}){{4}}$", max_length=200)
    """Five cron fields. Unset, the pipeline runs once for each change."""
    time_zone: str = Field(default="UTC", pattern=r"^[A-Za-z][A-Za-z0-9_+/-]*$", max_length=64)
    """The schedule's, by its IANA name."""
    suspend: bool = False
    """The stage under way stops, and no other starts. Serving and a Promotion that has begun go on."""
    pod: PodSpec = Field(default_factory=PodSpec)
    """Of the stages that do not train. Training pods also get its secrets, env and volumes."""
    sft: SchedulingSpec = Field(default_factory=SchedulingSpec)
    """A TrainingJob's fields. They replace the stage's `workers`."""
    rl: SchedulingSpec = Field(default_factory=SchedulingSpec)
    """A TrainingJob's fields. They replace the stage's `workers`."""
    serving: ServingSpec = Field(default_factory=ServingSpec)
    """An AgentModel's fields."""
    rollout: RolloutSpec = Field(default_factory=RolloutSpec)
    """A Promotion's steps, limits and approval."""
