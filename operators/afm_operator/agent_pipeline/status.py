"""What an AgentPipeline reports."""

from datetime import datetime
from typing import NamedTuple

from pydantic import Field

from afm.evaluation.decision import Decision
from afm.recipe.manifest import AgentPipelineSpec
from afm_operator.core.context import ReconcileContext
from afm_operator.core.resources import Status


class PipelineStatus(Status):
    round: int = 0
    """The number of the latest round, which is one pass through the stages. The other fields describe that round."""
    revision: str = ""
    """A digest of the spec that the round was started for."""
    started: datetime | None = None
    """The time at which the round started."""
    ended: datetime | None = None
    """The time at which the round ended."""
    next_round: datetime | None = None
    """The time at which the schedule starts the next round."""
    pending: tuple[str, ...] = ()
    """The stages that the round still has to run, in order. `prepare` finds out which stages can be reused."""
    stages: dict[str, str] = Field(default_factory=dict)
    """A one-line summary of each finished stage's result, by the stage's name."""
    accuracy: dict[str, float] = Field(default_factory=dict)
    """The accuracy on the test tasks, from 0 to 1, of each checkpoint that was evaluated."""
    candidate: str | None = None
    """The version that the round proposes for release, as NAME:VERSION."""
    agent_model: str | None = None
    """The name of the AgentModel that serves this pipeline's model."""
    promotion: str | None = None
    """The name of the Promotion that the round created for its candidate."""
    decision: Decision | None = None
    """The decision of the round's Promotion on the candidate."""


PipelineContext = ReconcileContext[AgentPipelineSpec, PipelineStatus]


class RoundBlocked(NamedTuple):
    """Why a round goes no further, for now or for good."""

    reason: str
    message: str
    is_warning: bool = False
    is_final: bool = False
