"""Runs a gate in this process, for `afm promote` and the `afm gate` of a Promotion's Job."""

from afm.core.errors import InvalidInput
from afm.evaluation.gate import GateEvidence
from afm.ports.store import ModelVersion
from afm.recipe.program import ProgramSpec
from afm.recipe.promotion import GateOverrides
from afm_cli.host.platform import Platform
from afm_cli.output.progress import terminal_progress
from afm_trainers.evaluation.promotion import run_gate
from afm_trainers.evaluation.task_file_gate import TaskFileGate
from afm_trainers.pipeline.stored_gate import reopen_gate


async def gate_on_run(
    platform: Platform,
    candidate: ModelVersion,
    run_name: str,
    alias: str,
    limits: GateOverrides,
    name: str = "",
    *,
    program: ProgramSpec | None = None,
) -> tuple[str, GateEvidence]:
    if not (run_name := run_name or candidate.run):
        raise InvalidInput(
            f"No run made {candidate.reference}, so the gate has no tasks. Give a task file with `afm promote "
            f"{candidate.reference} --tasks FILE`, or name the run whose test tasks to use"
        )
    with terminal_progress() as progress:
        run, gate = await reopen_gate(
            run_name, platform.services, platform.artifacts, progress, platform.settings, program
        )
        progress.start("promote")
        return await run_gate(run, candidate, limits.applied_to(gate).model_copy(update={"alias": alias}), name)


async def gate_on_file(platform: Platform, candidate: ModelVersion, gate: TaskFileGate) -> tuple[str, GateEvidence]:
    with terminal_progress() as progress:
        return await gate.run(candidate, platform.services, platform.artifacts, platform.settings, progress)
