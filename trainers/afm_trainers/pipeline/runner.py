"""Runs stages in order, and reuses those that are finished.

A stage's result is one artifact, named RUN/STAGE, which is written last. So a stage is either finished or
has left nothing that counts. Its fingerprint covers the result before it, so a change reaches all that follow.
"""

import asyncio
import time
import uuid
from collections.abc import Collection
from contextlib import nullcontext

from afm.client.artifacts import ArtifactClient
from afm.core.errors import InvalidInput, NotFound
from afm.core.records import digest_of
from afm.ports.store import Kind
from afm.recipe.cluster import ClusterSpec
from afm.recipe.manifest import Recipe
from afm_trainers.core.filing import Filing
from afm_trainers.core.resume_state import find_state, forget_state
from afm_trainers.core.run import Run, StageResult
from afm_trainers.core.sigterm import deferring_sigterm
from afm_trainers.data.stage import has_new_feedback, have_environments_changed
from afm_trainers.distill.stored_rollouts import count_rollouts, has_new_rollouts
from afm_trainers.distill.teacher_jobs import TeacherJobs
from afm_trainers.pipeline import preflight
from afm_trainers.pipeline.attempts import AttemptRecorder, Origin, recording
from afm_trainers.pipeline.model_backend import check_backend, warn_of_a_slow_sampler
from afm_trainers.pipeline.stages import Stage, program_of, settings_digest, stages_of

# These only gather inputs, so a command for a later stage runs them when it needs them.
_PREPARATORY = ("tasks", "base")


async def plan(run: Run, brings_corpus: bool, wanted: Collection[str] = ()) -> list[Stage]:
    """Fills in the results that can be reused, makes the last checks, and returns the stages still to run.

    Feedback keeps coming, so it starts a new round only when the last is finished or the tasks stage is `wanted`.
    So do imported rollouts, from the distill stage on.
    """
    await preflight.check_verifier(run)
    run.carried_habits = await preflight.find_checkpoint_habits(run)
    run.own_tools = await preflight.find_own_tools(run)
    run.missing_tools = await preflight.find_missing_tools(run)
    run.named_corpus = "" if brings_corpus else await preflight.find_corpus(run)
    stages = stages_of(run.spec)
    for stage in stages:
        stored = await _stored_result(run, stage.name)
        if not (stored and stored.finished and stored.fingerprint == await _fingerprint(run, stage)):
            break
        run.results[stage.name] = stored
    if await have_environments_changed(run):
        run.progress.say("An environment's code or the tasks that it lists have changed, so no stage is reused.")
        run.results.clear()
    may_start_round = "tasks" in wanted if wanted else len(run.results) == len(stages)
    if may_start_round and await has_new_feedback(run):
        run.results.clear()
    elif ("distill" in wanted if wanted else may_start_round) and await has_new_rollouts(run):
        run.results = {"tasks": run.results["tasks"]}
    if run.spec.tasks.production and not run.results:
        await preflight.check_production(run)
    preflight.warn_of_unindexed_files(run)
    pending = stages[len(run.results) :]
    if (
        pending
        and "tasks" in run.results
        and (run.spec.tasks.file_entries or run.spec.tasks.production or run.spec.environments)
    ):
        await preflight.check_reused_tasks(run)
    if any(stage.name == "distill" for stage in pending):
        await TeacherJobs.of(run)  # Refuses a team whose models cannot be had.
        await count_rollouts(run)
    to_run = [stage.name for stage in pending if stage.name in wanted or not wanted]
    # The operator's first Job tries the later ones' program too. Distilling alone needs only the teacher's.
    tried = (stage for stage in pending if stage.name in to_run or preflight.needs_student(wanted))
    await preflight.check_programs(run, [program_of(stage, run.spec) for stage in tried])
    if not preflight.needs_student(wanted):
        return pending
    await check_backend(run, to_run)
    if any(stage.name == "base" for stage in pending):
        await preflight.check_model(run)
    elif pending and "base" in run.results:
        await preflight.check_reused_model(run, trains=any(stage.trains for stage in pending))
    if any(stage.name == "rl" for stage in pending):
        await preflight.check_teacher(run)
    if any(stage.needs_ray(run) for stage in pending):
        preflight.check_ray(run)
    if any(stage.trains for stage in pending):
        preflight.check_training_extras(run)
        await preflight.check_memory(run, [stage.name for stage in pending if stage.trains], wanted)
    await warn_of_a_slow_sampler(run, to_run)
    return pending


def select_stages(run: Run, pending: list[Stage], wanted: Collection[str]) -> list[Stage]:
    """The pending stages that a command for the wanted ones runs. It never starts another costly stage."""
    order = [stage.name for stage in stages_of(run.spec)]
    if not (present := [name for name in order if name in wanted]):
        raise InvalidInput(f"spec.{' or spec.'.join(wanted)}: the recipe has no such stage")
    chosen = [stage for stage in pending if order.index(stage.name) <= order.index(present[-1])]
    for stage in chosen:
        if stage.name not in (*wanted, *_PREPARATORY):
            raise InvalidInput(f"The stage {stage.name} comes first and is not finished: run it, or use `afm run`")
    return chosen


async def execute(run: Run, stages: list[Stage], origin: Origin | None = None) -> None:
    """Runs the stages as one attempt, or as a part of one."""
    async with recording(run, origin or Origin()) as recorder:
        for name, result in run.results.items():
            run.progress.finish(name, result, reused=True)
        for stage in stages:
            with deferring_sigterm() if stage.trains else nullcontext():
                await _execute(run, stage, recorder)


async def _execute(run: Run, stage: Stage, recorder: AttemptRecorder) -> None:
    run.fingerprint, run.made = await _fingerprint(run, stage), {}
    resumes = stage.trains and await find_state(run, stage.name) is not None
    run.filing = Filing(await recorder.begin_stage(stage.name, resumes=resumes))
    run.progress.start(stage.name)
    started = time.monotonic()
    output = await stage.run(run)
    seconds = round(time.monotonic() - started, 3)
    result = StageResult(
        **dict(output), id=uuid.uuid4().hex, after=_last_result(run), fingerprint=run.fingerprint, seconds=seconds
    )
    name = f"{run.recipe.name}/{stage.name}"
    await store_recipe(run)
    stored = await run.artifacts.put_record(result, Kind.STAGE_RESULT, name=name, parents=result.artifacts.values())
    await recorder.finish_stage(result, stored)
    if stage.trains:
        await forget_state(run, stage.name)
    run.results[stage.name], run.stored_results[stage.name] = result, stored
    run.progress.finish(stage.name, result, reused=False)


async def load_stored_results(run: Run) -> None:
    """Fills in the stored results that still follow from one another, without the files that the recipe names."""
    for stage in stages_of(run.spec):
        stored = await _stored_result(run, stage.name)
        if stored is None or (run.results and stored.after != _last_result(run)):
            break
        run.results[stage.name] = stored


async def store_recipe(run: Run) -> None:
    """Without its `cluster` section, whose variables may hold secrets."""
    recipe = run.recipe.model_copy(update={"spec": run.spec.model_copy(update={"cluster": ClusterSpec()})})
    await run.artifacts.put_record(recipe, Kind.RECIPE, name=recipe.name)


async def stored_recipe(run_name: str, artifacts: ArtifactClient) -> Recipe:
    """The recipe as it was when the run last finished a stage."""
    return await artifacts.get_record(Recipe, Kind.RECIPE, run_name)


async def _fingerprint(run: Run, stage: Stage) -> str:
    return digest_of(stage.name, await asyncio.to_thread(settings_digest, stage, run), _last_result(run))


def _last_result(run: Run) -> str:
    return next((result.id for result in reversed(run.results.values())), "")


async def _stored_result(run: Run, stage: str) -> StageResult | None:
    try:
        stored = await run.artifacts.describe(Kind.STAGE_RESULT, f"{run.recipe.name}/{stage}")
        run.stored_results[stage] = stored.id
        return await run.artifacts.get_record(StageResult, Kind.STAGE_RESULT, stored.id)
    except NotFound:
        return None
