"""Runs a Promotion's gate in a Job. The Job leaves its evidence in the store, so its pod need not be kept."""

from datetime import timedelta

from afm.client.artifacts import ArtifactClient
from afm.client.promotion_decisions import EndReason
from afm.core.errors import NotFound
from afm.evaluation.gate import GateEvidence
from afm.ports.store import Artifact, Kind
from afm_operator.core.context import now
from afm_operator.core.pods import pod_template
from afm_operator.core.stage_jobs import job_manifest, job_state
from afm_operator.promotion.status import PromotionContext, PromotionEnded, PromotionPending

ATTEMPTS = 5
_PAUSE = timedelta(seconds=30)  # Doubles with each attempt.


async def run_gate(
    ctx: PromotionContext, artifacts: ArtifactClient
) -> tuple[Artifact, GateEvidence] | PromotionPending | PromotionEnded:
    """A gate with too many unscored tasks is run again. Such evidence is returned only from the last attempt."""
    attempt, retry_at = ctx.status.gate_attempt or 1, ctx.status.gate_retry_at
    if retry_at and now() < retry_at:
        return PromotionPending(
            "Gating", "Outage", f"Outages spoilt the gate. Attempt {attempt} of {ATTEMPTS} will follow", True
        )
    ctx.set_status(gate_attempt=attempt, gate_retry_at=None)

    spec, name = ctx.spec, f"{ctx.uid}/gate-{attempt}"
    options = {"project": ctx.status.project, "alias": ctx.status.alias, "run": spec.run, "name": name}
    options["changes"] = spec.gate.model_dump_json(by_alias=True, exclude_none=True)
    arguments = ["gate", spec.candidate, *(f"--{option}={value}" for option, value in options.items() if value)]
    template = pod_template(ctx.settings, ctx.labels("gate"), spec.pod, arguments)
    job = await ctx.apply_child(job_manifest(ctx.child_name("gate", ctx.uid[:5], attempt), template))
    state = await job_state(ctx, job)
    try:
        artifact = await artifacts.describe(Kind.GATE, name)
    except NotFound:
        if state.phase in ("Succeeded", "Failed"):
            reason, message = state.problem or ("", "The gate's Job left no evidence")
            return PromotionEnded(EndReason.INVALID_INPUT if reason == "BadInput" else EndReason.GATE_ERROR, (message,))
        if state.problem:
            return PromotionPending("Gating", *state.problem, is_warning=True)
        return PromotionPending("Gating", "Gating", f"The Job {job['metadata']['name']} runs the gate")

    evidence = await artifacts.get_record(GateEvidence, Kind.GATE, artifact.id)
    if not evidence.spoilt_by_outages or attempt >= ATTEMPTS:
        return artifact, evidence
    ctx.set_status(gate_attempt=attempt + 1, gate_retry_at=now() + _PAUSE * 2 ** (attempt - 1))
    return await run_gate(ctx, artifacts)
