"""An AgentPipeline's turn: starts a round if one is due, and takes it as far as its children have come."""

from afm.recipe.loading import refuse_empty_stages
from afm_operator.agent_pipeline.release import keep_serving, promote
from afm_operator.agent_pipeline.rounds import PREPARE, next_tick, start_round_if_due
from afm_operator.agent_pipeline.stages import clear_earlier_rounds, run_in_job, train
from afm_operator.agent_pipeline.status import PipelineTurn, RoundBlocked
from afm_operator.core.context import now


async def reconcile(turn: PipelineTurn) -> None:
    refuse_empty_stages(turn.resource["spec"])
    start_round_if_due(turn)
    if turn.status.agent_model:
        await keep_serving(turn)
    if not turn.status.ended:
        _show(turn, await _advance(turn))
    if turn.status.ended:
        due = None if turn.spec.cluster.suspend else next_tick(turn.spec.cluster, turn.status.ended)
        turn.set(next_round=due)
        if due:
            turn.again_in((due - now()).total_seconds())


async def _advance(turn: PipelineTurn) -> RoundBlocked | None:
    while turn.status.pending:
        await turn.save()  # A child is never ahead of the status that names it.
        if halt := await _take(turn, step := turn.status.pending[0]):
            return halt
        turn.set(pending=turn.status.pending[1:])
        turn.event("Finished", f"Round {turn.status.round}, {step}. {turn.status.stages.get(step, '')}".strip())
    return None


async def _take(turn: PipelineTurn, step: str) -> RoundBlocked | None:
    if step == PREPARE:
        return await clear_earlier_rounds(turn) or await run_in_job(turn, step)
    if step in ("sft", "rl"):
        return await train(turn, step)
    return await (promote(turn) if step == "promote" else run_in_job(turn, step))


def _show(turn: PipelineTurn, halt: RoundBlocked | None) -> None:
    if halt and not halt.is_final:
        turn.set(phase="Suspended" if turn.spec.cluster.suspend else "Running")
        turn.condition("Progressing", True, halt.reason, halt.message, warning=halt.is_trouble)
        return
    end = "Failed" if halt else "Complete"
    reason, message = halt[:2] if halt else (end, f"Round {turn.status.round} has finished every stage")
    turn.set(phase=end, ended=now())
    turn.condition("Progressing", False, reason, message, warning=bool(halt))
    turn.condition(end, True, reason, message, warning=bool(halt))
