"""A Promotion's status, and the two outcomes of a reconcile: still pending, or ended."""

from datetime import datetime
from typing import Literal, NamedTuple

from afm.client.promotion_decisions import EndReason
from afm.core.records import Spec
from afm.evaluation.canary import StepEvidence, latency_of
from afm.evaluation.decision import Decision
from afm.ports.routes import Traffic
from afm.recipe.promotion import PromotionSpec
from afm_operator.core.context import ReconcileContext
from afm_operator.core.resources import Status


class TrafficStats(Spec):
    requests: int
    """The number of requests that the version received in this step."""
    error_rate: float | None = None
    """The share of requests, from 0 to 1, that ended in an error."""
    format_rate: float | None = None
    """The share of replies, from 0 to 1, that followed the dialect's format."""
    latency_seconds: float | None = None
    """The latency of replies in seconds, at the percentile that `limits.latencyPercentile` names."""
    mean_cost: float | None = None
    """The mean cost of one reply, in dollars."""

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
    """The percentage of requests that this step asks for the candidate. A step at 0 measures the incumbent before it is
    replaced."""
    observed_weight: float | None = None
    """The percentage of this step's requests that the candidate really received."""
    asked: datetime
    """The time at which the operator asked for this step's traffic split."""
    started: datetime | None = None
    """The time at which the traffic split was seen to be in effect."""
    candidate: TrafficStats | None = None
    """The measurements of the candidate's traffic in this step."""
    incumbent: TrafficStats | None = None
    """The measurements of the incumbent's traffic. At a weight of 100, they come from the last step in which it
    served."""
    decision: Decision | None = None
    """The outcome of this step, once it has ended."""
    reasons: tuple[str, ...] = ()
    """The reasons for this step's decision, in words."""

    def showing(self, evidence: StepEvidence, decision: Decision | None, reasons: tuple[str, ...]) -> "StepStatus":
        changes = {
            "observed_weight": evidence.observed_weight and round(evidence.observed_weight, 1),
            "candidate": TrafficStats.of(evidence.candidate, evidence.limits.latency_percentile),
            "incumbent": TrafficStats.of(evidence.yardstick, evidence.limits.latency_percentile),
        }
        return self.model_copy(update=changes | {"decision": decision, "reasons": reasons})


class PromotionStatus(Status):
    project: str | None = None
    """The project of the AgentModel, recorded when this Promotion stopped waiting and began."""
    alias: str | None = None
    """The registry alias that moves to the candidate if it passes."""
    gate_attempt: int | None = None
    """The number of the current attempt to run the gate's Job."""
    gate_retry_at: datetime | None = None
    """The earliest time at which the gate's Job is tried again."""
    against: str | None = None
    """The incumbent version or the baseline that the gate compared the candidate with."""
    evidence: str | None = None
    """The id of the artifact that holds the gate's evidence."""
    wanted_weight: int | None = None
    """The percentage of requests that the latest step asks for the candidate."""
    observed_weight: float | None = None
    """The percentage of requests that the candidate really received in the latest step."""
    steps: tuple[StepStatus, ...] = ()
    """The measurements and outcome of each canary step so far."""
    decision: Decision | None = None
    """The final decision on the candidate, once the Promotion has ended."""
    reason: EndReason | None = None
    """The cause of the Promotion's end, as one word for programs to match."""
    reasons: tuple[str, ...] = ()
    """The reasons for the decision, in words."""


PromotionContext = ReconcileContext[PromotionSpec, PromotionStatus]


class PromotionPending(NamedTuple):
    phase: Literal["Waiting", "Gating", "AwaitingApproval", "Canary", "Serving", "RollingBack"]
    reason: str
    message: str
    is_warning: bool = False


class PromotionEnded(NamedTuple):
    ending: EndReason
    reasons: tuple[str, ...]


def set_step_status(ctx: PromotionContext, index: int, step: StepStatus) -> None:
    steps = (*ctx.status.steps[:index], step, *ctx.status.steps[index + 1 :])
    ctx.set_status(steps=steps, wanted_weight=steps[-1].wanted_weight, observed_weight=steps[-1].observed_weight)
