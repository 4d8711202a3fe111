"""A Promotion's state machine: from the decisions so far, takes the next (gate, approval, canary step or end)."""

from afm.client.promotion_decisions import DecisionRecord, EndReason, GateRecord
from afm.core.errors import Corrupt, NotFound
from afm.evaluation.decision import Decision
from afm.ports.store import AliasMove, ListAliasMovesRequest, MoveAliasRequest, ResolveModelRequest
from afm_operator.promotion.canary import canary_for, plan_of, take_step
from afm_operator.promotion.decision_log import DecisionLog
from afm_operator.promotion.gate import run_gate
from afm_operator.promotion.status import PromotionContext, PromotionEnded, PromotionPending
from afm_operator.promotion.target import TargetModel


async def advance(
    ctx: PromotionContext, log: DecisionLog, target: TargetModel | None
) -> PromotionPending | PromotionEnded | None:
    """None if it recorded a decision, after which there may be more to do."""
    spec, decisions = ctx.spec, log.decisions
    gate_record = decisions["gate"].gate if decisions else None
    if refusal := next((one for one in decisions.values() if one.decision is not Decision.PASS), None):
        return PromotionEnded(_ending_after(refusal), refusal.reasons)
    # This comes before spec.action, which may have come after an operator moved the alias and was killed.
    if gate_record and (end := _end_by_alias(ctx, gate_record, await alias_moves(ctx))):
        return end
    if end := end_by_action(ctx):
        return end
    if target is None:
        return PromotionEnded(
            EndReason.AGENT_MODEL_CHANGED, (f"The AgentModel {spec.agent_model} was deleted or replaced",)
        )
    if gate_record is None:
        return await _gate(ctx, log, target)

    if spec.needs_approval and "approval" not in decisions:
        if spec.action != "approve":
            return PromotionPending(
                "AwaitingApproval", "AwaitingApproval", "The gate passed. Set spec.action to approve or reject"
            )
        await log.record("approval", Decision.PASS, (spec.note or "Approved",))
        return None
    if len(log.steps) < len(plan_of(spec, gate_record)):
        return await take_step(ctx, log, target, gate_record)

    if gate_record.incumbent and not spec.surge and not log.steps:
        await target.set_canary(canary_for(ctx, target, 0, 0))  # It takes no traffic, and says that no GPU is spare.
    where = target.spec.model_dump(include={"project", "model", "alias"})
    try:
        await ctx.services.store.move_alias(
            MoveAliasRequest(**where, version=spec.version, evidence=gate_record.evidence)
        )
    except Corrupt as error:  # Waiting would keep the canary's traffic on it, and hold up the next Promotion.
        return PromotionEnded(EndReason.INVALID_INPUT, (str(error),))
    return PromotionEnded(EndReason.PROMOTED, decisions["gate"].reasons)


def end_by_action(ctx: PromotionContext) -> PromotionEnded | None:
    ending = {"reject": EndReason.REJECTED, "abort": EndReason.ABORTED}.get(ctx.spec.action or "")
    return PromotionEnded(ending, (ctx.spec.note or f"spec.action is {ctx.spec.action}",)) if ending else None


async def alias_moves(ctx: PromotionContext) -> list[AliasMove]:
    assert ctx.status.project
    request = ListAliasMovesRequest(project=ctx.status.project, model=ctx.spec.model)
    return [move for move in await ctx.services.store.list_alias_moves(request) if move.alias == ctx.status.alias]


async def _gate(
    ctx: PromotionContext, log: DecisionLog, target: TargetModel
) -> PromotionPending | PromotionEnded | None:
    try:
        request = ResolveModelRequest(project=target.spec.project, reference=ctx.spec.candidate)
        await ctx.services.store.resolve_model(request)
    except NotFound as error:  # Waiting would promote whatever is given this number next.
        return PromotionEnded(EndReason.INVALID_INPUT, (str(error),))
    outcome = await run_gate(ctx, log.artifacts)
    if isinstance(outcome, PromotionPending | PromotionEnded):
        return outcome
    artifact, evidence = outcome
    gate_record = GateRecord(
        evidence=artifact.id,
        against=evidence.against,
        incumbent=int(evidence.against.partition(":")[2] or 0),
        alias_moves=len(await alias_moves(ctx)),
        swaps=not (ctx.spec.surge and target.spec.surge) and (target.status.replicas or target.spec.replicas) == 1,
    )
    await log.record("gate", evidence.decision, evidence.reasons, gate=gate_record)
    return None


def _ending_after(refusal: DecisionRecord) -> EndReason:
    if refusal.decision is Decision.FAIL:
        return EndReason.GATE_FAILED if refusal.gate else EndReason.ROLLED_BACK
    return EndReason.GATE_INCONCLUSIVE if refusal.gate else EndReason.CANARY_INCONCLUSIVE


def _end_by_alias(ctx: PromotionContext, gate_record: GateRecord, moves: list[AliasMove]) -> PromotionEnded | None:
    spec, since, holder = ctx.spec, moves[gate_record.alias_moves :], moves[-1].to_version if moves else 0
    if any(move.evidence == gate_record.evidence for move in since) or (holder == spec.version and not since):
        return PromotionEnded(
            EndReason.PROMOTED, (f"{spec.candidate} passed the gate, and had been given the alias already",)
        )
    if holder != gate_record.incumbent:
        moved = f"{spec.model}@{ctx.status.alias} has moved to {spec.model}:{holder} ({moves[-1].kind})"
        return PromotionEnded(EndReason.ALIAS_MOVED, (f"{moved}, so the gate's evidence no longer counts",))
    return None
