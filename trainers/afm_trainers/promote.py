"""Puts a candidate through the gate, and moves the alias if it passes."""

from contextlib import suppress
from typing import Literal

from afm.errors import NotFound
from afm.evaluation.gate import Decision, GateResult, decide
from afm.evaluation.metrics import Evaluation
from afm.ports.store import Kind, ListAliasMovesRequest, ModelVersion, MoveAliasRequest, ResolveModelRequest
from afm.recipe.stages import PromoteSpec
from afm_trainers.evaluate import evaluate_checkpoint
from afm_trainers.run import Run, StageOutput


class Promotion(GateResult):
    """The evidence that the registry asks for."""

    version: Literal[1] = 1
    candidate: str
    alias: str
    against: str = ""
    """The incumbent's reference or the baseline's name."""
    gate: PromoteSpec


async def promote(run: Run) -> StageOutput:
    spec, last = run.spec.promote, run.spec.checkpoints[-1]
    assert spec is not None
    candidate = await _resolve(run, await run.register(run.artifact(last, "checkpoint"), last))
    promotion = await gate_and_promote(run, candidate, spec)
    return StageOutput(
        headline=promotion.decision.value,
        details=promotion.model_dump(mode="json"),
        finished=not promotion.spoilt_by_outages,
    )


async def gate_and_promote(run: Run, candidate: ModelVersion, spec: PromoteSpec) -> Promotion:
    if spec.alias in candidate.aliases:
        return await _earlier_promotion(run, candidate, spec)
    against, other, incumbent = "", "", ""
    try:
        holder = await _resolve(run, f"{candidate.model}@{spec.alias}")
        against, other, incumbent = holder.reference, holder.checkpoint, holder.checkpoint
    except NotFound:
        if spec.baseline:
            against, other = spec.baseline, run.artifact(spec.baseline, "checkpoint")

    our_id, ours = await _evaluation_of(run, candidate.reference, candidate.checkpoint)
    their_id, theirs = await _evaluation_of(run, against, other) if other else ("", None)
    result = decide(ours.results, theirs.results if theirs else None, spec)
    promotion = Promotion(**dict(result), candidate=candidate.reference, alias=spec.alias, against=against, gate=spec)
    labels = {"decision": result.decision.value, "candidate": candidate.checkpoint, "incumbent": incumbent}
    evidence = await run.artifacts.put_record(promotion, Kind.GATE, parents=[our_id, their_id], labels=labels)
    if result.decision is Decision.PASS:
        await run.services.store.move_alias(
            MoveAliasRequest(
                project=run.project,
                model=candidate.model,
                alias=spec.alias,
                version=candidate.version,
                evidence=evidence,
            )
        )
    return promotion


async def _evaluation_of(run: Run, label: str, checkpoint: str) -> tuple[str, Evaluation]:
    """The evaluate stage's own, if it made a sound one: it had the same tasks, seeds and verifier."""
    if "evaluate" in run.results and run.results["evaluate"].finished:
        for name, artifact in run.results["evaluate"].artifacts.items():
            if run.artifact(name, "checkpoint") == checkpoint:
                return artifact, await run.artifacts.get_record(Evaluation, Kind.EVALUATION, artifact)
    return await evaluate_checkpoint(run, "promote", label, checkpoint)


async def _earlier_promotion(run: Run, candidate: ModelVersion, spec: PromoteSpec) -> Promotion:
    """The candidate has the alias already, as when a run was killed just after moving it."""
    moves = await run.services.store.list_alias_moves(ListAliasMovesRequest(project=run.project, model=candidate.model))
    arrivals = [move for move in moves if move.alias == spec.alias and move.to_version == candidate.version]
    with suppress(StopIteration):
        evidence = next(move.evidence for move in reversed(arrivals) if move.evidence)
        return await run.artifacts.get_record(Promotion, Kind.GATE, evidence)
    reason = f"{candidate.reference} has the alias already, by an override: there is no incumbent to compare it with"
    return Promotion(
        decision=Decision.INCONCLUSIVE, reasons=(reason,), candidate=candidate.reference, alias=spec.alias, gate=spec
    )


async def _resolve(run: Run, reference: str) -> ModelVersion:
    return await run.services.store.resolve_model(ResolveModelRequest(project=run.project, reference=reference))
