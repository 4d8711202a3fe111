"""The end of a round: the AgentModel that serves the recipe's alias, and a Promotion of the candidate to it."""

from afm.core.records import DEFAULT_PROJECT, PRODUCTION, digest_of
from afm_operator.agent_model.alias_ownership import claims
from afm_operator.agent_pipeline.rounds import RERUN_ANNOTATION
from afm_operator.agent_pipeline.status import PipelineTurn, RoundBlocked
from afm_operator.core.names import object_name
from afm_operator.promotion.status import PromotionStatus

_PROMOTIONS_KEPT = 10


async def keep_serving(turn: PipelineTurn) -> None:
    """An AgentModel that another has made for the same alias is used as it is."""
    spec = turn.spec
    if spec.promote is None:
        return
    project, model, alias = spec.project, spec.model_name(turn.name), spec.promote.alias
    unusual = [part for part, usual in ((alias, PRODUCTION), (project, DEFAULT_PROJECT)) if part != usual]
    name = (await claims(turn.cluster)).get((project, model, alias))
    if name is None or any(child["metadata"]["name"] == name for child in await turn.children("AgentModel")):
        name = name or object_name(model, *unusual)
        serving = spec.cluster.serving.written() | {"project": project, "model": model, "alias": alias}
        await turn.own({"kind": "AgentModel", "metadata": {"name": name}, "spec": serving})
    turn.set(agent_model=name)


async def promote(turn: PipelineTurn) -> RoundBlocked | None:
    """A candidate is put to the same gate once, however many rounds find it again, unless a rerun is asked for."""
    await keep_serving(turn)
    cluster = turn.spec.cluster
    wanted = cluster.rollout.written() | {"pod": cluster.pod.written(), "run": turn.name}
    wanted |= {"agentModel": turn.status.agent_model, "candidate": turn.status.candidate}
    written, rerun = turn.resource["spec"], turn.annotations.get(RERUN_ANNOTATION, "")
    name = turn.child_name(digest_of(wanted, written["promote"], written["evaluate"], rerun)[:8])
    if (promotion := await turn.cluster.get("Promotion", name)) is None:
        if cluster.suspend:
            return RoundBlocked("Suspended", "promote has not started")
        await _forget_old_promotions(turn)
        promotion = await turn.own({"kind": "Promotion", "metadata": {"name": name}, "spec": wanted})
    status = PromotionStatus.model_validate(promotion.get("status", {}))
    turn.set(promotion=name, decision=status.decision)
    if status.holds("Complete"):
        turn.set(stages=turn.status.stages | {"promote": f"{turn.status.candidate} is served"})
        return None
    if status.holds("Failed"):
        return RoundBlocked(str(status.reason), f"Promotion {name}: {'. '.join(status.reasons)}", True, is_final=True)
    news = status.find("Progressing" if status.holds("Reconciled") else "Reconciled")
    return (
        RoundBlocked(news.reason, f"Promotion {name}: {news.message}")
        if news
        else RoundBlocked("Promote", f"Promotion {name}")
    )


async def _forget_old_promotions(turn: PipelineTurn) -> None:
    """Their decisions stay in the store."""
    ended = [one["metadata"] for one in await turn.children("Promotion") if "decision" in one.get("status", {})]
    for old in sorted(ended, key=lambda one: one["creationTimestamp"])[:-_PROMOTIONS_KEPT]:
        await turn.cluster.delete("Promotion", old["name"])
