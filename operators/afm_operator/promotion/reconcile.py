"""A Promotion's turn: waits for its AgentModel, takes the decisions that are due, and sees the last one through."""

from afm.client.artifacts import ArtifactClient
from afm.client.promotion_decisions import EndReason, find_decision, record_decision
from afm.ports.services import Services
from afm_operator.core.api_client import KubernetesApi
from afm_operator.core.context import now
from afm_operator.promotion.decision_log import DecisionLog, artifacts_of
from afm_operator.promotion.state_machine import advance, alias_moves, end_by_action
from afm_operator.promotion.status import PromotionEnded, PromotionPending, PromotionStatus, PromotionTurn
from afm_operator.promotion.target import TargetModel, promotion_of

WATCH_SECONDS = 2  # Nothing wakes a Promotion when traffic is counted, or when its AgentModel changes.


async def reconcile(turn: PromotionTurn) -> None:
    if turn.status.holds("Complete") or turn.status.holds("Failed"):
        return
    resource = await turn.cluster.get("AgentModel", turn.spec.agent_model)
    served = TargetModel(turn.cluster, resource) if resource else None
    outcome = (None if turn.status.project else await _begin(turn, served)) or await _go_on(turn, served)
    if isinstance(outcome, PromotionEnded):
        _finish(turn, outcome)
        return
    turn.set(phase=outcome.phase)
    turn.condition("Progressing", True, outcome.reason, outcome.message, warning=outcome.is_trouble)
    if outcome.phase in ("Canary", "Serving", "RollingBack"):
        turn.again_in(WATCH_SECONDS)


async def sweep(cluster: KubernetesApi, services: Services) -> None:
    """Ends the canaries of deleted Promotions."""
    canaries = [resource for resource in await cluster.list("AgentModel") if resource["spec"].get("canary")]
    living = {
        one["metadata"]["uid"] for one in await cluster.list("Promotion") if "deletionTimestamp" not in one["metadata"]
    }
    for served in (TargetModel(cluster, resource) for resource in canaries):
        canary = served.spec.canary
        if canary and canary.promotion and (uid := promotion_of(canary.window)) not in living:
            with artifacts_of(services.store, served.spec.project) as artifacts:
                await _record_deletion(artifacts, uid)
            await served.ask_for(None)


async def _record_deletion(artifacts: ArtifactClient, uid: str) -> None:
    gate = await find_decision(artifacts, uid, "gate")
    if gate and not await find_decision(artifacts, uid, "end"):
        end = {
            "point": "end",
            "ending": EndReason.DELETED,
            "decision": EndReason.DELETED.decision,
            "reasons": ("It was deleted during its canary",),
            "time": now(),
            "gate": None,
        }
        await record_decision(artifacts, gate.model_copy(update=end))


async def _begin(turn: PromotionTurn, served: TargetModel | None) -> PromotionPending | PromotionEnded | None:
    """None once this Promotion has the AgentModel to itself, or is to end at once."""
    spec, stopped = turn.spec, end_by_action(turn)
    if served is None:
        return stopped or PromotionPending(
            "Waiting", "MissingAgentModel", f"There is no AgentModel {spec.agent_model}", True
        )
    if served.spec.model != spec.model:
        return PromotionEnded(
            EndReason.INVALID_INPUT, (f"The AgentModel {served.name} serves {served.spec.model}, not {spec.model}",)
        )
    if not stopped and (ahead := await _first_in_line(turn)) != turn.name:
        return PromotionPending(
            "Waiting", "Queued", f"The Promotion {ahead} comes first for the AgentModel {served.name}"
        )
    turn.set(phase="Gating", project=served.spec.project, alias=served.spec.alias)
    await turn.save()
    return None


async def _first_in_line(turn: PromotionTurn) -> str:
    """One that has begun, or else the oldest. One whose version got the alias holds up none: the next may mend it."""
    line = [(True, turn.resource["metadata"]["creationTimestamp"], turn.name)]
    for other in await turn.cluster.list("Promotion"):
        status, metadata = PromotionStatus.model_validate(other.get("status", {})), other["metadata"]
        is_stuck = not status.project and status.find("Reconciled") and not status.holds("Reconciled")
        is_over = status.phase in ("Serving", "Promoted", "Failed") or "deletionTimestamp" in metadata
        if other["spec"]["agentModel"] == turn.spec.agent_model and not (is_stuck or is_over):
            line.append((not status.project, metadata["creationTimestamp"], metadata["name"]))
    return str(min(line)[2])


async def _go_on(turn: PromotionTurn, served: TargetModel | None) -> PromotionPending | PromotionEnded:
    status = turn.status
    assert status.project
    if served and (served.spec.project, served.spec.model, served.spec.alias) != (
        status.project,
        turn.spec.model,
        status.alias,
    ):
        served = None
    with artifacts_of(turn.services.store, status.project) as artifacts:
        journal = DecisionLog(turn, artifacts)
        await journal.read()
        while "end" not in journal.decisions:
            match await advance(turn, journal, served):
                case PromotionPending() as wait:
                    return wait
                case PromotionEnded(ending, reasons):
                    await journal.record("end", ending.decision, reasons, ending=ending)
    end = journal.decisions["end"]
    assert end.ending
    if (
        end.ending in (EndReason.REJECTED, EndReason.ABORTED, EndReason.AGENT_MODEL_CHANGED)
        and "gate" not in journal.decisions
    ):
        for job in await turn.children("Job"):
            await turn.cluster.delete("Job", job["metadata"]["name"])
    return await _see_through(turn, served, PromotionEnded(end.ending, end.reasons))


async def _see_through(
    turn: PromotionTurn, served: TargetModel | None, end: PromotionEnded
) -> PromotionPending | PromotionEnded:
    """A Promotion ends only when the traffic goes where it decided."""
    spec = turn.spec
    if end.ending is EndReason.PROMOTED:
        unserved = f"{spec.candidate} got the alias, but before it was served"
        if served is None:
            end = PromotionEnded(EndReason.AGENT_MODEL_CHANGED, (f"{unserved} the AgentModel was deleted or replaced",))
        elif served.status.version != spec.version or not served.status.holds("Ready"):
            if (await alias_moves(turn))[-1].to_version == spec.version:
                message = f"{spec.candidate} has the alias, and is not served yet. {served.hindrance}"
                return PromotionPending("Serving", "Serving", message.rstrip(". "))
            end = PromotionEnded(EndReason.ALIAS_MOVED, (f"{unserved} the alias moved again",))
    if served:
        await served.end_canary_of(turn.uid)
        if end.ending is not EndReason.PROMOTED and served.is_ending_a_canary:
            return PromotionPending("RollingBack", "RollingBack", "The traffic is going back to the incumbent")
    return end


def _finish(turn: PromotionTurn, end: PromotionEnded) -> None:
    promoted = end.ending is EndReason.PROMOTED
    turn.set(
        phase="Promoted" if promoted else "Failed", decision=end.ending.decision, reason=end.ending, reasons=end.reasons
    )
    turn.condition("Progressing", False, end.ending)
    turn.condition("Complete" if promoted else "Failed", True, end.ending, ". ".join(end.reasons), warning=not promoted)
