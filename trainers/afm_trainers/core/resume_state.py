"""The saved state from which a training stage resumes. It gets its name in the store only once it is complete."""

from contextlib import suppress
from typing import Any, Literal

from pydantic import Field

from afm.core.errors import Conflict, NotFound
from afm.core.records import Digest, Record, is_empty
from afm.ports.store import Artifact, GetArtifactRequest, Kind
from afm_trainers.core.run import Run


class ResumeState(Record):
    version: Literal[1, 2] = 2
    """In version 1, each shard is a single file."""
    fingerprint: str
    step: int
    shards: tuple[Digest, ...] = ()
    """One artifact for each rank that there was."""
    last_good: Digest
    runners_up: tuple[Digest, ...] = ()
    progress: dict[str, Any]
    """The stage's own record."""
    erased_copies: tuple[Digest, ...] = Field(default=(), exclude_if=is_empty)
    """Those that the training read."""
    teachers: tuple[Digest, ...] = Field(default=(), exclude_if=is_empty)
    """The checkpoints that the stage learns from, which the state keeps from retention."""


def training_data(run: Run, stage: str) -> list[str]:
    """The ids of the artifacts that a stage trains on."""
    if stage == "sft":
        ids = [run.artifact("distill", "dataset")]
    else:
        ids = [run.artifact("tasks", "tasks"), run.artifact("tasks", "corpus"), run.artifact("distill", "rl_tasks")]
    return list(filter(None, ids))


async def erased_copies(run: Run, stage: str) -> tuple[str, ...]:
    """The ids of the copies that erasures have put in the place of the stage's data."""
    named = training_data(run, stage)
    found = [
        await run.artifacts.store.get_artifact(GetArtifactRequest(project=run.project, reference=one)) for one in named
    ]
    return tuple(artifact.id for artifact in found if artifact.id not in named)


async def find_state(run: Run, stage: str) -> ResumeState | None:
    """Only one that was saved with the same settings and inputs.

    One from before an erasure has learned the erased rows, and would give a model whose lineage says that it has not.
    """
    if not (stored := await _stored(run, stage)):
        return None
    state = await run.artifacts.get_record(ResumeState, Kind.TRAINING_STATE, stored.id)
    is_current = state.fingerprint == run.fingerprint and state.erased_copies == await erased_copies(run, stage)
    return state if is_current else None


async def replace_state(run: Run, stage: str, state: ResumeState) -> None:
    """The one before is removed only when this one is whole."""
    before = await _stored(run, stage)
    parents = [*state.shards, state.last_good, *state.runners_up, *state.teachers]
    saved = await run.artifacts.put_record(state, Kind.TRAINING_STATE, name=_name(run, stage), parents=parents)
    if before and before.id != saved:
        await _discard(run, before)


async def forget_state(run: Run, stage: str) -> None:
    if stored := await _stored(run, stage):
        await _discard(run, stored)


async def _discard(run: Run, record: Artifact) -> None:
    await run.artifacts.discard(record.id)
    for parent in record.manifest.parents:
        with suppress(Conflict):  # It is a checkpoint that is still needed, or a shard that another state has too.
            await run.artifacts.discard(parent)


async def _stored(run: Run, stage: str) -> Artifact | None:
    try:
        return await run.artifacts.describe(Kind.TRAINING_STATE, _name(run, stage))
    except NotFound:
        return None


def _name(run: Run, stage: str) -> str:
    return f"{run.recipe.name}/{stage}/state"
