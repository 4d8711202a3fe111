"""The `distill` stage: turns tasks and teacher runs into a data set, a filter report and the tasks for RL."""

import asyncio
from collections.abc import Iterable, Sequence

from afm.agent.toolbox import Toolbox
from afm.client.bulk_upload import put_trajectories
from afm.core.concurrency import in_thread, until_cancelled
from afm.core.errors import AfmError, Outage
from afm.core.habits import NATIVE
from afm.core.records import digest_of
from afm.core.tasks import Task
from afm.core.teacher_run import TeacherRun
from afm.core.trajectory import Mode, StopReason, Use
from afm.ports.store import Kind
from afm.recipe.distill import FiltersSpec
from afm.recipe.environments import SOLUTION_TEACHER
from afm_trainers.core.run import Run, StageOutput
from afm_trainers.core.scoring import EpisodeScorer
from afm_trainers.data.datasets import DataSet, has_conversations, publish_dataset, trajectory_writer
from afm_trainers.data.task_sets import get_task_set, put_task_set
from afm_trainers.distill.dataset_card import dataset_card
from afm_trainers.distill.decontamination import Decontaminator
from afm_trainers.distill.filters import DropReason, filters_of
from afm_trainers.distill.funnel import Funnel, FunnelBuilder, building_funnel
from afm_trainers.distill.importing import imported_runs
from afm_trainers.distill.rl_selection import select_for_rl
from afm_trainers.distill.run_selection import RunSelector
from afm_trainers.distill.stored_rollouts import count_rollouts, stored_runs
from afm_trainers.distill.teacher_jobs import TeacherJobs, stable_sample

# Outages hit the runs that use tools, so past this share the data set would teach the student to avoid them.
MAX_UNSCORED_SHARE = 0.05

_BAD_ROWS_SHOWN = 10


async def distill(run: Run) -> StageOutput:
    jobs = await TeacherJobs.of(run)
    config, name = jobs.config, run.recipe.name
    # The paper's defaults are for its own team, and a program has its own way of working.
    spec, dialect = config.spec, NATIVE if config.program else config.habits.dialect
    parents = [run.artifact("tasks", "tasks"), run.artifact("tasks", "corpus")]
    train = await _split(run, "train")
    held_out = [(f"the {split} split", await _split(run, split)) for split in ("test", "validation")]
    decontaminator = await in_thread(Decontaminator, held_out, spec)
    artifacts: dict[str, str] = {}
    details: dict[str, object] = {"rollouts": counts} if (counts := await count_rollouts(run)) else {}
    verifiers = {task.id: task.verifier or config.verifier for task in train}

    def filters_for(recorded: TeacherRun) -> FiltersSpec:
        """An environment has one teacher, who neither plans nor reflects as a team does."""
        verifier = verifiers.get(recorded.task_id, config.verifier)
        return filters_of(spec, verifier, NATIVE if recorded.environment else dialect)

    apart = (task for task in train if not decontaminator.reason_to_drop_task(task))
    for_rl, for_sft = await in_thread(lambda: list(until_cancelled(apart))), train
    if spec.rl_selection:
        for_rl, selection = await select_for_rl(jobs, for_rl)
        details["rl_selection"], taken = selection.model_dump(), {task.id for task in for_rl}
        for_sft = [task for task in train if task.id not in taken]
        await in_thread(decontaminator.keep_for_rl, for_rl)
    if spec.rl_selection or len(for_rl) < len(train):
        artifacts["rl_tasks"] = await put_task_set(run.artifacts, Kind.TASKS, {"train": for_rl}, parents)

    with run.artifacts.scratch.folder() as runs_folder, run.artifacts.scratch.folder() as data_folder:
        with building_funnel(runs_folder) as funnel_builder, trajectory_writer(data_folder) as keep:
            selector = RunSelector(
                config.habits,
                Toolbox(run.services, config.habits.tools),
                filters_for,
                spec.routing,
                run.seed_for("filters"),
                funnel_builder,
                keep,
            )
            if spec.team or spec.teacher:
                teachable = [task for task in for_sft if task.environment or spec.teacher != SOLUTION_TEACHER]
                if untaught := len(for_sft) - len(teachable):
                    run.progress.say(f"Left out {untaught:,} tasks that have no environment, and so no solution.")
                chosen = stable_sample(teachable, spec.max_tasks, run.spec.task_weights)
                asked = await _without_overlap(chosen, decontaminator, funnel_builder)
                details |= await _run_teacher(jobs, asked, selector)
            await _import(jobs, train, decontaminator, selector, funnel_builder)
        funnel = Funnel.load(runs_folder)
        artifacts["runs"] = await run.artifacts.put(runs_folder, Kind.RUNS, name=name, parents=parents)
        run.made["runs"] = artifacts["runs"]
        if not funnel.kept:
            reasons = "; ".join(f"{stage}: {why}" for stage, _, _, why in funnel.table() if why)
            summary = f"None of the {funnel.runs:,} runs can be kept ({reasons}). `afm funnel {name}` shows them."
            raise AfmError("\n".join([summary, *funnel.settings_that_dropped()]))
        for sentence in funnel.settings_that_dropped() if spec.imports else ():
            run.progress.say(sentence)
        trusted = any(source.is_trusted(config.habits.dialect) for source in spec.imports)
        card = dataset_card(
            name,
            funnel,
            config.habits,
            filters_of(spec, config.verifier, dialect),
            sorted(set(verifiers.values())) or [config.verifier],
            _sources(jobs),
            trusted,
            has_conversations(data_folder),
        )
        artifacts["dataset"], version = await publish_dataset(
            run.artifacts, data_folder, name, config.habits, card, funnel.rows, [artifacts["runs"], *parents]
        )
    await _store_trajectories(run, await DataSet.fetch(run.artifacts, artifacts["dataset"]))
    return StageOutput(
        headline=f"kept {funnel.kept:,} of {funnel.runs:,} teacher runs, as the data set {version}",
        artifacts=artifacts,
        details={"version": version, **details, "funnel": funnel.model_dump(mode="json")},
    )


async def _split(run: Run, split: str) -> list[Task]:
    return await get_task_set(run.artifacts, Kind.TASKS, run.artifact("tasks", "tasks"), split, Task)


async def _without_overlap(
    tasks: Iterable[Task], decontaminator: Decontaminator, funnel_builder: FunnelBuilder
) -> list[Task]:
    """The others cost nothing, and stand in the filter report as runs without steps."""
    kept: dict[str, Task] = {}
    for task in tasks:
        await asyncio.sleep(0)  # Lets the attempt's heartbeat through.
        if (
            drop := DropReason("overlap", "repeated_task")
            if task.wording in kept
            else decontaminator.reason_to_drop_task(task)
        ):
            untried = TeacherRun(
                id=digest_of(task.id)[:16],
                task_id=task.id,
                question=task.question,
                mode=Mode.AGENTIC,
                stop_reason=StopReason.NO_ANSWER,
            )
            funnel_builder.drop(untried, drop)
        else:
            kept[task.wording] = task
    return list(kept.values())


async def _run_teacher(jobs: TeacherJobs, tasks: Sequence[Task], selector: RunSelector) -> dict[str, object]:
    job = jobs.distill_job(tasks)
    job_progress, outage = await jobs.finish(job), ""
    if 0 < job_progress.unscored <= MAX_UNSCORED_SHARE * job_progress.items:
        job_progress = await jobs.finish(job, "trying again after outages")
    async for _, sampled in job.results():
        outage = outage or sampled.outage
        await selector.add_samples(sampled.runs)
    summary = f"{job_progress.unscored:,} of the teacher's {job_progress.items:,} tasks met an outage"
    if job_progress.unscored > MAX_UNSCORED_SHARE * job_progress.items:
        raise Outage(f"{summary}. Run this again to retry only those. The first: {outage}")
    if job_progress.unscored:
        jobs.run.progress.say(f"{summary} twice, and are left out. The first: {outage}")
    return {"tasks": job_progress.done, "dollars": job_progress.dollars}


async def _import(
    jobs: TeacherJobs,
    tasks: Sequence[Task],
    decontaminator: Decontaminator,
    selector: RunSelector,
    funnel_builder: FunnelBuilder,
) -> None:
    run, config = jobs.run, jobs.config
    scorer = EpisodeScorer(run.services.reward, config.project, config.run, config.verifier, config.upstream)
    done = bad = 0
    for source in config.spec.imports:
        if source.rollouts:
            runs = stored_runs(run, source, decontaminator)
        else:
            runs = imported_runs(source, tasks, scorer, decontaminator, config.habits)
        async for recorded, drop in runs:
            await asyncio.sleep(0)  # A trusted file is read without one call, which would hold up the heartbeat.
            if drop:
                funnel_builder.drop(recorded, drop)
            else:
                await selector.add(recorded)
            if drop and drop.stage == "reading" and (bad := bad + 1) <= _BAD_ROWS_SHOWN:
                run.progress.say(f"Left out {recorded.origin}: {drop.detail}")
            run.progress.update(done := done + 1, None, "imported runs")
    if bad > _BAD_ROWS_SHOWN:
        run.progress.say(f"`afm funnel {config.run} --stage reading` lists all {bad:,} rows that were left out.")


def _sources(jobs: TeacherJobs) -> list[str]:
    spec = jobs.config.spec
    kind = "a program" if jobs.config.program else "a team"
    team = [f"{kind} on {', '.join(sorted(set(jobs.config.models.values())))}"] if spec.team else []
    script = [f"the script `{spec.teacher}`, which knows the answers"] if spec.teacher else []
    files = sum(bool(source.file) for source in spec.imports)
    rollouts = [f"the rollouts named `{source.rollouts}`" for source in spec.imports if source.rollouts]
    return [*team, *script, *([f"the agents of {files} imported files"] if files else []), *rollouts]


async def _store_trajectories(run: Run, dataset: DataSet) -> None:
    place = {"run": run.recipe.name, "stage": "distill"}
    trajectories = (
        run.filing.mark(
            kept.model_copy(update={"id": digest_of(place, run.fingerprint, kept.id)[:32], **place}), Use.TRAINED
        )
        for kept in dataset.trajectories()
    )
    await put_trajectories(run.services.store, run.project, trajectories)
