"""What a TrainingJob declares, and what the operator reports of it."""

from datetime import datetime
from typing import Literal, Self

from pydantic import Field, model_validator

from afm.core.records import CelRule, Name, digest_of
from afm.recipe.manifest import PipelineSpec
from afm.recipe.scheduling import SchedulingSpec
from afm_operator.core.context import ReconcileContext
from afm_operator.core.resources import Status

_HAS_ITS_STAGE = "The recipe has no section for this stage"
_ONLY_RL_SAMPLES = "Only the stage rl has samplers"


class TrainingJobSpec(SchedulingSpec):
    stage: Literal["sft", "rl"]
    run: Name | None = None
    """The run whose stages and checkpoints it goes on from. Default: the job's name."""
    recipe: PipelineSpec
    """A recipe's spec. The job's ranks replace the stage's `workers`."""
    suspend: bool = False
    """The job saves, and gives up its GPUs."""

    rules = (
        CelRule("self.stage == 'sft' ? has(self.recipe.sft) : has(self.recipe.rl)", _HAS_ITS_STAGE, ".stage"),
        CelRule("self.stage == 'rl' || !has(self.samplers)", _ONLY_RL_SAMPLES, ".samplers"),
    )

    @property
    def revision(self) -> str:
        """Of all that a running job cannot take up."""
        written = self.model_dump(mode="json", exclude_unset=True, exclude={"suspend", "priority"})
        return digest_of(written)[:12]

    @model_validator(mode="after")
    def _fits_its_stage(self) -> Self:
        if not getattr(self.recipe, self.stage):
            raise ValueError(f"stage: {_HAS_ITS_STAGE}")
        if self.samplers and self.stage != "rl":
            raise ValueError(f"samplers: {_ONLY_RL_SAMPLES}")
        return self


class TrainingJobStatus(Status):
    revision: str = ""
    """A digest of the spec that the rest is about."""
    gpus: int = 0
    ranks: int = 0
    attempt: int = 1
    """Rises each time that the pods are taken down, for whatever reason."""
    failures: int = 0
    """Those that count against `retries`."""
    missed_starts: int = 0
    """Attempts in a row whose pods did not all start in time."""
    retry_at: datetime | None = None
    step: int = 0
    total_steps: int = 0
    step_at: datetime | None = None
    metrics: dict[str, float] = Field(default_factory=dict)
    """The latest of a few. `afm metrics` has them all."""
    metrics_cursor: int = 0
    headline: str = ""
    """What the finished stage says of its result."""

    @property
    def has_ended(self) -> bool:
        return self.holds("Complete") or self.holds("Failed")


JobTurn = ReconcileContext[TrainingJobSpec, TrainingJobStatus]
