"""The `promote` stage: it puts a candidate through the gate, and moves the alias if it passes."""

from collections.abc import Iterable

from afm.client.promotion_decisions import DecisionRecord, EndReason, list_decisions
from afm.core.errors import InvalidInput, NotFound
from afm.core.tasks import Task
from afm.evaluation.decision import Decision
from afm.evaluation.gate import GateEvidence, decide
from afm.evaluation.metrics import Evaluation, TaskResult
from afm.ports.store import (
    GetLineageRequest,
    Kind,
    ListAliasMovesRequest,
    ModelVersion,
    MoveAliasRequest,
    MoveKind,
)
from afm.recipe.stages import PromoteSpec
from afm_trainers.core.run import Run, StageOutput
from afm_trainers.data.stage import load_split
from afm_trainers.data.task_sets import get_task_set
from afm_trainers.evaluation.stage import evaluate_checkpoint


async def promote(run: Run) -> StageOutput:
    spec, last = run.spec.promote, run.spec.checkpoints[-1]
    assert spec is not None
    candidate = await run.resolve(await run.register(run.artifact(last, "checkpoint"), last))
    evidence = await _promoted_on_a_cluster(run, candidate, spec) or await gate_and_promote(run, candidate, spec)
    return StageOutput(
        headline=evidence.decision.value,
        details=evidence.model_dump(mode="json"),
        finished=not (evidence.spoilt_by_outages or evidence.held_back_by),
    )


async def gate_and_promote(run: Run, candidate: ModelVersion, spec: PromoteSpec) -> GateEvidence:
    stored, evidence = await run_gate(run, candidate, spec)
    if evidence.decision is not Decision.PASS:
        return evidence
    if spec.alias not in candidate.aliases and (held_back := await _held_back_by_promotion(run, evidence)):
        return held_back
    await run.services.store.move_alias(
        MoveAliasRequest(
            project=run.project, model=candidate.model, alias=spec.alias, version=candidate.version, evidence=stored
        )
    )
    return evidence


async def run_gate(run: Run, candidate: ModelVersion, spec: PromoteSpec, name: str = "") -> tuple[str, GateEvidence]:
    """Stores the evidence, under the name if there is one, and leaves the alias alone."""
    against = other = ""
    if incumbent := await _incumbent_for(run, candidate, spec.alias):
        against, other = incumbent.reference, incumbent.checkpoint
    elif spec.baseline:
        against, other = spec.baseline, run.artifact(spec.baseline, "checkpoint")
        if not other:
            raise InvalidInput(f"The run {run.recipe.name!r} has not finished {against}, which is its gate's baseline")

    our_id, ours = await _evaluation_of(run, candidate.reference, candidate.checkpoint)
    their_id, theirs = await _evaluation_of(run, against, other) if other else ("", None)
    seen = await _trained_on(run, filter(None, (candidate.checkpoint, other)))
    result = decide(_without(seen, ours), _without(seen, theirs) if theirs else None, spec)
    if left_out := len(ours.results) - len(_without(seen, ours)):
        note = f"{left_out:,} tasks are left out, because one of the compared models was trained on them"
        result = result.model_copy(update={"reasons": (*result.reasons, note)})

    evidence = GateEvidence(**dict(result), candidate=candidate.reference, alias=spec.alias, against=against, gate=spec)
    labels = {
        "decision": result.decision.value,
        "candidate": candidate.checkpoint,
        "incumbent": other if incumbent else "",
    }
    stored = await run.artifacts.put_record(evidence, Kind.GATE, name=name, parents=[our_id, their_id], labels=labels)
    return stored, evidence


async def holder_of(run: Run, model: str, alias: str) -> ModelVersion | None:
    try:
        return await run.resolve(f"{model}@{alias}")
    except NotFound:
        return None


async def _last_rollout(run: Run, candidate: str, alias: str) -> list[DecisionRecord]:
    """The decisions of the candidate's latest Promotion that passed its gate."""
    decisions = await list_decisions(run.artifacts, candidate=candidate, alias=alias)
    passed = [one.uid for one in decisions if one.gate and one.decision is Decision.PASS]
    return [one for one in decisions if one.uid in passed[-1:]]


async def _promoted_on_a_cluster(run: Run, candidate: ModelVersion, spec: PromoteSpec) -> GateEvidence | None:
    """A Promotion that has done this stage's work stands for it, so that running a recipe undoes no later rollback."""
    match await _last_rollout(run, candidate.reference, spec.alias):
        case [DecisionRecord(gate=gated), *_, DecisionRecord(ending=EndReason.PROMOTED)] if gated:
            evidence = await run.artifacts.get_record(GateEvidence, Kind.GATE, gated.evidence)
            return evidence if evidence.gate.model_dump() == spec.model_dump() else None
    return None


async def _held_back_by_promotion(run: Run, passed: GateEvidence) -> GateEvidence | None:
    """A gate alone must not overrule a Promotion's approval or canary."""
    last = next(reversed(await _last_rollout(run, passed.candidate, passed.alias)), None)
    if last is None or last.ending is EndReason.PROMOTED:
        return None
    state = f"ended as {last.ending}" if last.ending else "is under way or was deleted"
    reason = f"The gate passes, but the Promotion {last.promotion} {state}: only a Promotion or --override can go on"
    decision = Decision.FAIL if last.decision is Decision.FAIL else Decision.INCONCLUSIVE
    return passed.model_copy(
        update={"decision": decision, "reasons": (reason, *passed.reasons), "held_back_by": last.promotion}
    )


async def _incumbent_for(run: Run, candidate: ModelVersion, alias: str) -> ModelVersion | None:
    """A candidate that has the alias, as after a kill or a change to the gate, is compared with the one before it."""
    if alias not in candidate.aliases:
        return await holder_of(run, candidate.model, alias)
    moves = await run.services.store.list_alias_moves(ListAliasMovesRequest(project=run.project, model=candidate.model))
    replaced = next(
        move.from_version
        for move in reversed(moves)
        if (move.alias, move.to_version) == (alias, candidate.version) and move.kind is not MoveKind.ROLLBACK
    )
    return await run.resolve(f"{candidate.model}:{replaced}") if replaced else None


async def _evaluation_of(run: Run, label: str, checkpoint: str) -> tuple[str, Evaluation]:
    """Reuses the evaluate stage's result if that stage finished: it had the same tasks, seeds and verifier."""
    if "evaluate" in run.results and run.results["evaluate"].finished:
        for name, artifact in run.results["evaluate"].artifacts.items():
            if run.artifact(name, "checkpoint") == checkpoint:
                return artifact, await run.artifacts.get_record(Evaluation, Kind.EVALUATION, artifact)
    return await evaluate_checkpoint(run, "promote", label, checkpoint)


async def _trained_on(run: Run, checkpoints: Iterable[str]) -> set[str]:
    """The ids of the test tasks that another task set in a checkpoint's lineage did not hold out."""
    task_sets = set()
    for checkpoint in checkpoints:
        lineage = await run.services.store.get_lineage(GetLineageRequest(project=run.project, id=checkpoint))
        # One with parents is a selection for RL. It has no splits, and the set that it was drawn from is here too.
        task_sets |= {one.id for one in lineage if one.manifest.kind == Kind.TASKS and not one.manifest.parents}
    wordings: set[str] = set()
    for task_set in task_sets - {run.artifact("tasks", "tasks")}:
        for split in ("train", "validation"):
            wordings.update(
                task.wording for task in await get_task_set(run.artifacts, Kind.TASKS, task_set, split, Task)
            )
    return {task.id for task in await load_split(run, "test") if task.wording in wordings} if wordings else set()


def _without(task_ids: set[str], evaluation: Evaluation) -> list[TaskResult]:
    return [result for result in evaluation.results if result.task_id not in task_ids]
