"""What a Promotion reports."""

from datetime import datetime
from typing import Literal, NamedTuple

from afm.client.promotion_decisions import EndReason
from afm.core.records import Spec
from afm.evaluation.canary import StepEvidence, latency_of
from afm.evaluation.decision import Decision
from afm.ports.routes import Traffic
from afm.recipe.rollout import PromotionSpec
from afm_operator.core.context import ReconcileContext
from afm_operator.core.resources import Status


class TrafficStats(Spec):
    requests: int
    error_rate: float | None = None
    format_rate: float | None = None
    latency_seconds: float | None = None
    """At limits.latencyPercentile."""
    mean_cost: float | None = None
    """In dollars."""

    @classmethod
    def of(cls, traffic: Traffic, percentile: int) -> "TrafficStats":
        def ratio(part: float, whole: float) -> float | None:
            return float(f"{part / whole:.4g}") if whole else None

        return cls(
            requests=traffic.requests,
            error_rate=ratio(traffic.errors, traffic.requests),
            format_rate=ratio(traffic.well_formed, traffic.replies),
            latency_seconds=round(latency_of(traffic, percentile / 100), 3) if traffic.replies else None,
            mean_cost=ratio(traffic.cost, traffic.replies),
        )


class StepStatus(Spec):
    wanted_weight: int
    """In percent. At 0, the incumbent is measured before it gives way."""
    observed_weight: float | None = None
    asked: datetime
    started: datetime | None = None
    """When the split was found to be in force."""
    candidate: TrafficStats | None = None
    incumbent: TrafficStats | None = None
    """At a weight of 100, from the last step in which it served."""
    decision: Decision | None = None
    reasons: tuple[str, ...] = ()

    def showing(self, seen: StepEvidence, decision: Decision | None, reasons: tuple[str, ...]) -> "StepStatus":
        changes = {
            "observed_weight": seen.observed_weight and round(seen.observed_weight, 1),
            "candidate": TrafficStats.of(seen.candidate, seen.limits.latency_percentile),
            "incumbent": TrafficStats.of(seen.yardstick, seen.limits.latency_percentile),
        }
        return self.model_copy(update=changes | {"decision": decision, "reasons": reasons})


class PromotionStatus(Status):
    project: str | None = None
    """The AgentModel's, from when this Promotion's turn came."""
    alias: str | None = None
    gate_attempt: int | None = None
    gate_retry_at: datetime | None = None
    against: str | None = None
    """The incumbent or the baseline that the gate compared with."""
    evidence: str | None = None
    """The gate's, as an artifact's id."""
    wanted_weight: int | None = None
    """The latest step's."""
    observed_weight: float | None = None
    steps: tuple[StepStatus, ...] = ()
    decision: Decision | None = None
    reason: EndReason | None = None
    reasons: tuple[str, ...] = ()


PromotionTurn = ReconcileContext[PromotionSpec, PromotionStatus]


class PromotionPending(NamedTuple):
    phase: Literal["Waiting", "Gating", "AwaitingApproval", "Canary", "Serving", "RollingBack"]
    reason: str
    message: str
    is_trouble: bool = False


class PromotionEnded(NamedTuple):
    ending: EndReason
    reasons: tuple[str, ...]


def show_step(turn: PromotionTurn, index: int, step: StepStatus) -> None:
    steps = (*turn.status.steps[:index], step, *turn.status.steps[index + 1 :])
    turn.set(steps=steps, wanted_weight=steps[-1].wanted_weight, observed_weight=steps[-1].observed_weight)
