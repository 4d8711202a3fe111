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
    """One pass through the stages. The rest is about the latest."""
    revision: str = ""
    """A digest of what the round was started for."""
    started: datetime | None = None
    ended: datetime | None = None
    next_round: datetime | None = None
    pending: tuple[str, ...] = ()
    """What is still to do, in order. `prepare` finds out which stages can be reused."""
    stages: dict[str, str] = Field(default_factory=dict)
    """What each finished stage says of its result."""
    accuracy: dict[str, float] = Field(default_factory=dict)
    """Of each checkpoint, on the test tasks."""
    candidate: str | None = None
    agent_model: str | None = None
    promotion: str | None = None
    decision: Decision | None = None


PipelineTurn = ReconcileContext[AgentPipelineSpec, PipelineStatus]


class RoundBlocked(NamedTuple):
    """Why a round goes no further, for now or for good."""

    reason: str
    message: str
    is_trouble: bool = False
    is_final: bool = False
