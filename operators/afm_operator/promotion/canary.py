"""A canary's steps: asks for a split, waits until it is in force, and has its window's traffic judged."""

from afm.client.promotion_decisions import GateRecord
from afm.evaluation.canary import StepDecision, StepEvidence, judge_step
from afm.evaluation.decision import Decision
from afm.ports.routes import GetTrafficRequest, Traffic
from afm.recipe.promotion import PromotionSpec, StepSpec
from afm_operator.agent_model.resource import CanarySpec
from afm_operator.core.context import now
from afm_operator.promotion.decision_log import DecisionLog
from afm_operator.promotion.status import PromotionContext, PromotionPending, StepStatus, set_step_status
from afm_operator.promotion.target import TargetModel, window_of


def plan_of(spec: PromotionSpec, gate_record: GateRecord) -> list[tuple[int, StepSpec]]:
    """Each step with its weight. An incumbent that would never serve beside the candidate is measured first."""
    plan = [(100 if gate_record.swaps else step.weight, step) for step in spec.steps if gate_record.incumbent]
    return [(0, spec.steps[0]), *plan] if plan and plan[0][0] == 100 else plan


def canary_for(ctx: PromotionContext, target: TargetModel, weight: int, step: int) -> CanarySpec:
    surge = ctx.spec.surge and target.spec.surge
    window = window_of(ctx.uid, step)
    return CanarySpec(promotion=ctx.name, version=ctx.spec.version, weight=weight, window=window, surge=surge)


async def take_step(
    ctx: PromotionContext, log: DecisionLog, target: TargetModel, gate_record: GateRecord
) -> PromotionPending | None:
    """Records the next step's decision, if it is due."""
    spec, plan, index = ctx.spec, plan_of(ctx.spec, gate_record), len(log.steps)
    weight, step = plan[index]
    canary = canary_for(ctx, target, weight, index + 1)
    problem = await _apply_split(target, canary, gate_record.incumbent)
    shown = next(iter(ctx.status.steps[index:]), StepStatus(wanted_weight=weight, asked=now()))
    if not (problem or shown.started):
        shown = shown.model_copy(update={"started": now()})

    where = target.spec.model_dump(include={"project", "model", "alias"})
    counted = await ctx.services.routes.get_traffic(GetTrafficRequest(**where, window=canary.window))
    sides = {version: Traffic(version=version) for version in (spec.version, gate_record.incumbent)}
    sides |= {traffic.version: traffic for traffic in counted}
    shared = [earlier.incumbent for earlier in log.steps if earlier.weight < 100]
    evidence = StepEvidence(
        window=canary.window,
        weight=weight,
        seconds=(now() - shown.started).total_seconds() if shown.started else 0,
        candidate=sides[spec.version],
        incumbent=sides[gate_record.incumbent],
        earlier=shared[-1] if weight == 100 else None,
        limits=spec.limits,
        trouble=problem,
    )
    result = judge_step(evidence, step)
    if not shown.started and result.decision is not Decision.FAIL:
        is_late = (now() - shown.asked).total_seconds() >= spec.ready_seconds
        result = StepDecision(Decision.INCONCLUSIVE if is_late else None, (problem,))
    set_step_status(ctx, index, shown.showing(evidence, None, result.reasons))
    if result.decision:
        await log.record(log.next_step, result.decision, result.reasons, step=evidence)
        return None

    place = f"Step {index + 1} of {len(plan)}"
    if problem:
        return PromotionPending("Canary", "SplitNotInForce", f"{place}: {problem}")
    activity = f"{weight}% of the requests go to {spec.candidate}" if weight else "the incumbent is being measured"
    return PromotionPending("Canary", "Watching", f"{place}: {activity}")


async def _apply_split(target: TargetModel, canary: CanarySpec, incumbent: int) -> str:
    """Returns why it is not in force yet, if it is not."""
    if target.status.version != incumbent:
        return f"The AgentModel {target.name} does not serve the incumbent. {target.problem}".rstrip(". ")
    await target.set_canary(canary)
    found = target.status.canary
    if found and found.ready and found.window == canary.window:
        return ""
    cause = (found and found.trouble) or target.problem
    return f"The AgentModel {target.name} does not route as was asked. {cause}".rstrip(". ")
