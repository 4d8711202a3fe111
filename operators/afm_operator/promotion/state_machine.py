"""From the decisions so far, the next one."""

from afm.client.promotion_decisions import DecisionRecord, EndReason, GateRecord
from afm.core.errors import Corrupt, NotFound
from afm.evaluation.decision import Decision
from afm.ports.store import AliasMove, ListAliasMovesRequest, MoveAliasRequest, ResolveModelRequest
from afm_operator.promotion.canary import canary_for, plan_of, take_step
from afm_operator.promotion.decision_log import DecisionLog
from afm_operator.promotion.gate import run_gate
from afm_operator.promotion.status import PromotionEnded, PromotionPending, PromotionTurn
from afm_operator.promotion.target import TargetModel


async def advance(
    turn: PromotionTurn, journal: DecisionLog, served: TargetModel | None
) -> PromotionPending | PromotionEnded | None:
    """None if it recorded a decision, after which there may be more to do."""
    spec, decisions = turn.spec, journal.decisions
    gated = decisions["gate"].gate if decisions else None
    if refusal := next((one for one in decisions.values() if one.decision is not Decision.PASS), None):
        return PromotionEnded(_ending_after(refusal), refusal.reasons)
    # This comes before a person's word, which may have come after an operator moved the alias and was killed.
    if gated and (end := _end_by_alias(turn, gated, await alias_moves(turn))):
        return end
    if end := end_by_action(turn):
        return end
    if served is None:
        return PromotionEnded(
            EndReason.AGENT_MODEL_CHANGED, (f"The AgentModel {spec.agent_model} was deleted or replaced",)
        )
    if gated is None:
        return await _gate(turn, journal, served)

    if spec.needs_approval and "approval" not in decisions:
        if spec.action != "approve":
            return PromotionPending(
                "AwaitingApproval", "AwaitingApproval", "The gate passed. Set spec.action to approve or reject"
            )
        await journal.record("approval", Decision.PASS, (spec.note or "Approved",))
        return None
    if len(journal.steps) < len(plan_of(spec, gated)):
        return await take_step(turn, journal, served, gated)

    if gated.incumbent and not spec.surge and not journal.steps:
        await served.ask_for(canary_for(turn, served, 0, 0))  # It takes no traffic, and says that no GPU is spare.
    where = served.spec.model_dump(include={"project", "model", "alias"})
    try:
        await turn.services.store.move_alias(MoveAliasRequest(**where, version=spec.version, evidence=gated.evidence))
    except Corrupt as error:  # Waiting would keep the canary's traffic on it, and hold up the next Promotion.
        return PromotionEnded(EndReason.INVALID_INPUT, (str(error),))
    return PromotionEnded(EndReason.PROMOTED, decisions["gate"].reasons)


def end_by_action(turn: PromotionTurn) -> PromotionEnded | None:
    ending = {"reject": EndReason.REJECTED, "abort": EndReason.ABORTED}.get(turn.spec.action or "")
    return PromotionEnded(ending, (turn.spec.note or f"spec.action is {turn.spec.action}",)) if ending else None


async def alias_moves(turn: PromotionTurn) -> list[AliasMove]:
    assert turn.status.project
    request = ListAliasMovesRequest(project=turn.status.project, model=turn.spec.model)
    return [move for move in await turn.services.store.list_alias_moves(request) if move.alias == turn.status.alias]


async def _gate(
    turn: PromotionTurn, journal: DecisionLog, served: TargetModel
) -> PromotionPending | PromotionEnded | None:
    try:
        request = ResolveModelRequest(project=served.spec.project, reference=turn.spec.candidate)
        await turn.services.store.resolve_model(request)
    except NotFound as error:  # Waiting would promote whatever is given this number next.
        return PromotionEnded(EndReason.INVALID_INPUT, (str(error),))
    outcome = await run_gate(turn, journal.artifacts)
    if isinstance(outcome, PromotionPending | PromotionEnded):
        return outcome
    artifact, evidence = outcome
    gated = GateRecord(
        evidence=artifact.id,
        against=evidence.against,
        incumbent=int(evidence.against.partition(":")[2] or 0),
        alias_moves=len(await alias_moves(turn)),
        swaps=not (turn.spec.surge and served.spec.surge) and (served.status.replicas or served.spec.replicas) == 1,
    )
    await journal.record("gate", evidence.decision, evidence.reasons, gate=gated)
    return None


def _ending_after(refusal: DecisionRecord) -> EndReason:
    if refusal.decision is Decision.FAIL:
        return EndReason.GATE_FAILED if refusal.gate else EndReason.ROLLED_BACK
    return EndReason.GATE_INCONCLUSIVE if refusal.gate else EndReason.CANARY_INCONCLUSIVE


def _end_by_alias(turn: PromotionTurn, gated: GateRecord, moves: list[AliasMove]) -> PromotionEnded | None:
    spec, since, holder = turn.spec, moves[gated.alias_moves :], moves[-1].to_version if moves else 0
    if any(move.evidence == gated.evidence for move in since) or (holder == spec.version and not since):
        return PromotionEnded(
            EndReason.PROMOTED, (f"{spec.candidate} passed the gate, and had been given the alias already",)
        )
    if holder != gated.incumbent:
        moved = f"{spec.model}@{turn.status.alias} has moved to {spec.model}:{holder} ({moves[-1].kind})"
        return PromotionEnded(EndReason.ALIAS_MOVED, (f"{moved}, so the gate's evidence no longer counts",))
    return None
