"""Promotion: a gate, an approval if asked for, a canary's steps, and then the alias."""

from afm.recipe.promotion import PromotionSpec
from afm_operator.core.kind import ResourceKind
from afm_operator.core.resources import Column
from afm_operator.promotion.reconcile import POLL_SECONDS, reconcile, sweep
from afm_operator.promotion.status import PromotionStatus

KIND = ResourceKind(
    name="Promotion",
    short_name="promo",
    spec=PromotionSpec,
    status=PromotionStatus,
    reconcile=reconcile,
    sweep=sweep,
    min_interval_seconds=POLL_SECONDS,  # Under traffic, each reconcile's own write would cause the next.
    columns=[
        Column("Candidate", ".spec.candidate"),
        Column("Against", ".status.against"),
        Column("Wanted%", ".status.wantedWeight", "integer"),
        Column("Observed%", ".status.observedWeight", "number"),
        Column("Decision", ".status.decision"),
        Column("Reason", ".status.reason"),
        Column("AgentModel", ".spec.agentModel", wide=True),
    ],
)
