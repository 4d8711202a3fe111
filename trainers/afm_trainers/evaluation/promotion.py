"""The `promote` stage: it gates a candidate on a run's test tasks, and moves the alias if it passes."""

from afm.client.promotion_decisions import DecisionRecord, EndReason
from afm.core.errors import InvalidInput
from afm.evaluation.gate import GateEvidence, check_slices, decide
from afm.evaluation.metrics import Evaluation, TaskResult
from afm.ports.store import Kind, ModelVersion
from afm.recipe.stages import PromoteSpec
from afm_trainers.core.episodes import environment_code
from afm_trainers.core.programs.identity import agent_digest
from afm_trainers.core.run import Run, StageOutput
from afm_trainers.data.stage import load_split
from afm_trainers.evaluation.gating import incumbent_for, last_rollout, promote_if_passed, store_evidence, trained_on
from afm_trainers.evaluation.stage import evaluate_checkpoint


async def promote(run: Run) -> StageOutput:
    spec, last = run.spec.promote, run.spec.checkpoints[-1]
    assert spec is not None
    candidate = await run.resolve(await run.register(run.artifact(last, "checkpoint"), last))
    if (evidence := await _promoted_on_a_cluster(run, candidate, spec)) is None:
        evidence = await promote_if_passed(run.artifacts, candidate, *await run_gate(run, candidate, spec))
    return StageOutput(
        headline=evidence.decision.value,
        details=evidence.model_dump(mode="json"),
        finished=not (evidence.spoilt_by_outages or evidence.held_back_by),
    )


async def run_gate(run: Run, candidate: ModelVersion, spec: PromoteSpec, name: str = "") -> tuple[str, GateEvidence]:
    """Stores the evidence, under the name if there is one, and leaves the alias alone."""
    against = other = ""
    if incumbent := await incumbent_for(run.artifacts, candidate, spec.alias):
        against, other = incumbent.reference, incumbent.checkpoint
    elif spec.baseline:
        against, other = spec.baseline, run.artifact(spec.baseline, "checkpoint")
        if not other:
            raise InvalidInput(f"The run {run.recipe.name!r} has not finished {against}, which is its gate's baseline")
    tasks = await load_split(run, "test")
    check_slices(spec, tasks)

    our_id, ours = await _evaluation_of(run, candidate.reference, candidate.checkpoint)
    their_id, theirs = await _evaluation_of(run, against, other) if other else ("", None)
    checkpoints = filter(None, (candidate.checkpoint, other))
    seen = await trained_on(run.artifacts, checkpoints, tasks, held_out_by=run.artifact("tasks", "tasks"))
    result = decide(_without(seen, ours), _without(seen, theirs) if theirs else None, spec)
    result = result.noting_trained_on(len(ours.results) - len(_without(seen, ours)))
    evidence = GateEvidence(**dict(result), candidate=candidate.reference, alias=spec.alias, against=against, gate=spec)
    return await store_evidence(run.artifacts, evidence, candidate, incumbent, [our_id, their_id], name), evidence


async def _promoted_on_a_cluster(run: Run, candidate: ModelVersion, spec: PromoteSpec) -> GateEvidence | None:
    """A Promotion that has done this stage's work stands for it, so that running a recipe undoes no later rollback."""
    match await last_rollout(run.artifacts, candidate.reference, spec.alias):
        case [DecisionRecord(gate=gated), *_, DecisionRecord(ending=EndReason.PROMOTED)] if gated:
            evidence = await run.artifacts.get_record(GateEvidence, Kind.GATE, gated.evidence)
            return evidence if evidence.gate.model_dump() == spec.model_dump() else None
    return None


async def _evaluation_of(run: Run, label: str, checkpoint: str) -> tuple[str, Evaluation]:
    """Reuses the evaluate stage's result if it finished, unless tasks have since been erased or code has changed."""
    measured = run.results.get("evaluate")
    is_same_agent = measured and measured.details.get("program", "") == await agent_digest(run.spec.agent.program)
    if run.spec.evaluate and measured and measured.finished and is_same_agent:
        for name, artifact in measured.artifacts.items():
            if run.artifact(name, "checkpoint") == checkpoint:
                evaluation = await run.artifacts.get_record(Evaluation, Kind.EVALUATION, artifact)
                tasks = await load_split(run, "test", run.spec.evaluate.max_tasks)
                code = await environment_code(run.services.environment, run.project, tasks)
                is_current = code.items() <= run.environment_code.items()
                if is_current and {result.task_id for result in evaluation.results} == {task.id for task in tasks}:
                    return artifact, evaluation
    return await evaluate_checkpoint(run, "promote", label, checkpoint)


def _without(task_ids: set[str], evaluation: Evaluation) -> list[TaskResult]:
    return [result for result in evaluation.results if result.task_id not in task_ids]
