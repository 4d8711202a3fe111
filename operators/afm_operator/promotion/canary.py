"""A canary's steps: asks for a split, waits until it is in force, and has its window's traffic judged."""

from afm.client.promotion_decisions import GateRecord
from afm.evaluation.canary import StepDecision, StepEvidence, judge_step
from afm.evaluation.decision import Decision
from afm.ports.routes import GetTrafficRequest, Traffic
from afm.recipe.rollout import PromotionSpec, StepSpec
from afm_operator.agent_model.resource import CanarySpec
from afm_operator.core.context import now
from afm_operator.promotion.decision_log import DecisionLog
from afm_operator.promotion.status import PromotionPending, PromotionTurn, StepStatus, show_step
from afm_operator.promotion.target import TargetModel, window_of


def plan_of(spec: PromotionSpec, gated: GateRecord) -> list[tuple[int, StepSpec]]:
    """Each step with its weight. An incumbent that would never serve beside the candidate is measured first."""
    plan = [(100 if gated.swaps else step.weight, step) for step in spec.steps if gated.incumbent]
    return [(0, spec.steps[0]), *plan] if plan and plan[0][0] == 100 else plan


def canary_for(turn: PromotionTurn, served: TargetModel, weight: int, step: int) -> CanarySpec:
    surge = turn.spec.surge and served.spec.surge
    window = window_of(turn.uid, step)
    return CanarySpec(promotion=turn.name, version=turn.spec.version, weight=weight, window=window, surge=surge)


async def take_step(
    turn: PromotionTurn, journal: DecisionLog, served: TargetModel, gated: GateRecord
) -> PromotionPending | None:
    """Records the next step's decision, if it is due."""
    spec, plan, index = turn.spec, plan_of(turn.spec, gated), len(journal.steps)
    weight, step = plan[index]
    canary = canary_for(turn, served, weight, index + 1)
    trouble = await _bring_into_force(served, canary, gated.incumbent)
    shown = next(iter(turn.status.steps[index:]), StepStatus(wanted_weight=weight, asked=now()))
    if not (trouble or shown.started):
        shown = shown.model_copy(update={"started": now()})

    where = served.spec.model_dump(include={"project", "model", "alias"})
    counted = await turn.services.routes.get_traffic(GetTrafficRequest(**where, window=canary.window))
    sides = {version: Traffic(version=version) for version in (spec.version, gated.incumbent)}
    sides |= {traffic.version: traffic for traffic in counted}
    shared = [earlier.incumbent for earlier in journal.steps if earlier.weight < 100]
    seen = StepEvidence(
        window=canary.window,
        weight=weight,
        seconds=(now() - shown.started).total_seconds() if shown.started else 0,
        candidate=sides[spec.version],
        incumbent=sides[gated.incumbent],
        earlier=shared[-1] if weight == 100 else None,
        limits=spec.limits,
        trouble=trouble,
    )
    judgement = judge_step(seen, step)
    if not shown.started and judgement.decision is not Decision.FAIL:
        is_late = (now() - shown.asked).total_seconds() >= spec.ready_seconds
        judgement = StepDecision(Decision.INCONCLUSIVE if is_late else None, (trouble,))
    show_step(turn, index, shown.showing(seen, None, judgement.reasons))
    if judgement.decision:
        await journal.record(journal.next_step, judgement.decision, judgement.reasons, step=seen)
        return None

    place = f"Step {index + 1} of {len(plan)}"
    if trouble:
        return PromotionPending("Canary", "SplitNotInForce", f"{place}: {trouble}")
    doing = f"{weight}% of the requests go to {spec.candidate}" if weight else "the incumbent is being measured"
    return PromotionPending("Canary", "Watching", f"{place}: {doing}")


async def _bring_into_force(served: TargetModel, canary: CanarySpec, incumbent: int) -> str:
    """Returns why it is not in force yet, if it is not."""
    if served.status.version != incumbent:
        return f"The AgentModel {served.name} does not serve the incumbent. {served.hindrance}".rstrip(". ")
    await served.ask_for(canary)
    found = served.status.canary
    if found and found.ready and found.window == canary.window:
        return ""
    cause = (found and found.trouble) or served.hindrance
    return f"The AgentModel {served.name} does not route as was asked. {cause}".rstrip(". ")
