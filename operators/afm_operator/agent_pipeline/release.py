"""The end of a round: the AgentModel that serves the recipe's alias, and a Promotion of the candidate to it."""

from afm.core.records import DEFAULT_PROJECT, PRODUCTION, digest_of
from afm_operator.agent_model.alias_ownership import alias_owners
from afm_operator.agent_pipeline.rounds import RERUN_ANNOTATION
from afm_operator.agent_pipeline.status import PipelineContext, RoundBlocked
from afm_operator.core.names import object_name
from afm_operator.promotion.status import PromotionStatus

_PROMOTIONS_KEPT = 10


async def ensure_agent_model(ctx: PipelineContext) -> None:
    """An AgentModel that another has made for the same alias is used as it is."""
    spec = ctx.spec
    if spec.promote is None:
        return
    project, model, alias = spec.project, spec.model_name(ctx.name), spec.promote.alias
    unusual = [part for part, usual in ((alias, PRODUCTION), (project, DEFAULT_PROJECT)) if part != usual]
    name = (await alias_owners(ctx.cluster)).get((project, model, alias))
    if name is None or any(child["metadata"]["name"] == name for child in await ctx.children("AgentModel")):
        name = name or object_name(model, *unusual)
        serving = spec.cluster.serving.written() | {"project": project, "model": model, "alias": alias}
        await ctx.apply_child({"kind": "AgentModel", "metadata": {"name": name}, "spec": serving})
    ctx.set_status(agent_model=name)


async def promote(ctx: PipelineContext) -> RoundBlocked | None:
    """A candidate is put to the same gate once, however many rounds find it again, unless a rerun is asked for."""
    await ensure_agent_model(ctx)
    cluster = ctx.spec.cluster
    wanted = cluster.rollout.written() | {"pod": cluster.pod.written(), "run": ctx.name}
    wanted |= {"agentModel": ctx.status.agent_model, "candidate": ctx.status.candidate}
    written, rerun = ctx.resource["spec"], ctx.annotations.get(RERUN_ANNOTATION, "")
    name = ctx.child_name(digest_of(wanted, written["promote"], written["evaluate"], rerun)[:8])
    if (promotion := await ctx.cluster.get("Promotion", name)) is None:
        if cluster.suspend:
            return RoundBlocked("Suspended", "promote has not started")
        await _forget_old_promotions(ctx)
        promotion = await ctx.apply_child({"kind": "Promotion", "metadata": {"name": name}, "spec": wanted})
    status = PromotionStatus.model_validate(promotion.get("status", {}))
    ctx.set_status(promotion=name, decision=status.decision)
    if status.holds("Complete"):
        ctx.set_status(stages=ctx.status.stages | {"promote": f"{ctx.status.candidate} is served"})
        return None
    if status.holds("Failed"):
        return RoundBlocked(str(status.reason), f"Promotion {name}: {'. '.join(status.reasons)}", True, is_final=True)
    latest = status.find("Progressing" if status.holds("Reconciled") else "Reconciled")
    return (
        RoundBlocked(latest.reason, f"Promotion {name}: {latest.message}")
        if latest
        else RoundBlocked("Promote", f"Promotion {name}")
    )


async def _forget_old_promotions(ctx: PipelineContext) -> None:
    """Their decisions stay in the store."""
    ended = [one["metadata"] for one in await ctx.children("Promotion") if "decision" in one.get("status", {})]
    for old in sorted(ended, key=lambda one: one["creationTimestamp"])[:-_PROMOTIONS_KEPT]:
        await ctx.cluster.delete("Promotion", old["name"])
