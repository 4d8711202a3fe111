"""From tasks, a teacher and imported runs to a data set, a funnel, and the tasks that RL will have."""

from collections.abc import Iterable, Sequence

from afm.agent.toolbox import Toolbox
from afm.client.bulk_upload import put_trajectories
from afm.core.errors import AfmError, Outage
from afm.core.records import digest_of
from afm.core.tasks import Task
from afm.core.teacher_run import TeacherRun
from afm.core.trajectory import Mode, StopReason
from afm.ports.store import Kind
from afm_trainers.core.run import Run, StageOutput
from afm_trainers.core.scoring import EpisodeScorer
from afm_trainers.data.datasets import DataSet, publish_dataset, trajectory_writer
from afm_trainers.data.task_sets import get_collection, put_collection
from afm_trainers.distill.dataset_card import card_of
from afm_trainers.distill.decontamination import Decontaminator
from afm_trainers.distill.filters import DropReason, filters_of
from afm_trainers.distill.funnel import Funnel, FunnelBuilder, building_funnel
from afm_trainers.distill.importing import imported_runs
from afm_trainers.distill.rl_selection import select_for_rl
from afm_trainers.distill.run_selection import RunSelector
from afm_trainers.distill.teacher_jobs import TeacherJobs, first_drawn

# Outages hit the runs that use tools, so past this share the data set would teach the student to avoid them.
MAX_UNSCORED_SHARE = 0.05

_BAD_ROWS_SHOWN = 10


async def distill(run: Run) -> StageOutput:
    course = await TeacherJobs.of(run)
    lesson, name = course.lesson, run.recipe.name
    spec, filters = lesson.spec, filters_of(lesson.spec, lesson.verifier)
    parents = [run.artifact("tasks", "tasks"), run.artifact("tasks", "corpus")]
    train = await _split(run, "train")
    bars = Decontaminator([(f"the {split} split", await _split(run, split)) for split in ("test", "validation")], spec)
    artifacts: dict[str, str] = {}
    details: dict[str, object] = {}

    for_rl, for_sft = [task for task in train if not bars.against(task.question)], train
    if spec.rl_selection:
        for_rl, selection = await select_for_rl(course, for_rl)
        details["rl_selection"], taken = selection.model_dump(), {task.id for task in for_rl}
        for_sft = [task for task in train if task.id not in taken]
        bars.keep_for_rl(for_rl)
    if spec.rl_selection or len(for_rl) < len(train):
        artifacts["rl_tasks"] = await put_collection(run.artifacts, Kind.TASKS, {"train": for_rl}, parents)

    with run.artifacts.scratch.folder() as runs_folder, run.artifacts.scratch.folder() as data_folder:
        with building_funnel(runs_folder) as tally, trajectory_writer(data_folder) as keep:
            sieve = RunSelector(
                lesson.habits,
                Toolbox(run.services, lesson.habits.tools),
                filters,
                spec.routing,
                run.seed_for("filters"),
                tally,
                keep,
            )
            if spec.team or spec.teacher:
                details |= await _teach(
                    course, _worth_teaching(first_drawn(for_sft, spec.max_tasks), bars, tally), sieve
                )
            await _import(course, train, bars, sieve, tally)
        funnel = Funnel.load(runs_folder)
        artifacts["runs"] = await run.artifacts.put(runs_folder, Kind.RUNS, name=name, parents=parents)
        if not funnel.kept:
            reasons = "; ".join(f"{stage}: {why}" for stage, _, _, why in funnel.table() if why)
            raise AfmError(f"None of the {funnel.runs:,} runs can be kept ({reasons}). `afm funnel {name}` shows them.")
        trusted = any(source.trusted for source in spec.imports)
        card = card_of(name, funnel, lesson.habits, filters, lesson.verifier, _sources(course), trusted)
        artifacts["dataset"], version = await publish_dataset(
            run.artifacts, data_folder, name, lesson.habits, card, funnel.rows, [artifacts["runs"], *parents]
        )
    await _store_trajectories(run, await DataSet.fetch(run.artifacts, artifacts["dataset"]))
    return StageOutput(
        headline=f"kept {funnel.kept:,} of {funnel.runs:,} runs: data set {version}",
        artifacts=artifacts,
        details={"version": version, **details, "funnel": funnel.model_dump(mode="json")},
    )


async def _split(run: Run, split: str) -> list[Task]:
    return await get_collection(run.artifacts, Kind.TASKS, run.artifact("tasks", "tasks"), split, Task)


def _worth_teaching(tasks: Iterable[Task], bars: Decontaminator, tally: FunnelBuilder) -> list[Task]:
    """The others cost nothing, and stand in the funnel as runs without steps."""
    worthy: dict[str, Task] = {}
    for task in tasks:
        if drop := DropReason("overlap", "repeated_task") if task.wording in worthy else bars.against(task.question):
            untried = TeacherRun(
                id=digest_of(task.id)[:16],
                task_id=task.id,
                question=task.question,
                mode=Mode.AGENTIC,
                stop_reason=StopReason.NO_ANSWER,
            )
            tally.drop(untried, drop)
        else:
            worthy[task.wording] = task
    return list(worthy.values())


async def _teach(course: TeacherJobs, tasks: Sequence[Task], sieve: RunSelector) -> dict[str, object]:
    job = course.teaching(tasks)
    standing, outage = await course.finish(job), ""
    if 0 < standing.spoilt <= MAX_UNSCORED_SHARE * standing.items:
        standing = await course.finish(job, "trying again after outages")
    async for _, tries in job.results():
        outage = outage or tries.outage
        await sieve.take_tries(tries.runs)
    spoilt = f"{standing.spoilt:,} of the teacher's {standing.items:,} tasks met an outage"
    if standing.spoilt > MAX_UNSCORED_SHARE * standing.items:
        raise Outage(f"{spoilt}. Run this again to retry only those. The first: {outage}")
    if standing.spoilt:
        course.run.progress.say(f"{spoilt} twice, and are left out. The first: {outage}")
    return {"tasks": standing.done, "dollars": standing.dollars}


async def _import(
    course: TeacherJobs, tasks: Sequence[Task], bars: Decontaminator, sieve: RunSelector, tally: FunnelBuilder
) -> None:
    run, lesson = course.run, course.lesson
    marker = EpisodeScorer(run.services.reward, lesson.project, lesson.run, lesson.verifier, lesson.upstream)
    done = bad = 0
    for source in lesson.spec.imports:
        async for recorded, drop in imported_runs(source, tasks, marker, bars):
            if drop:
                tally.drop(recorded, drop)
            else:
                await sieve.take(recorded)
            if drop and drop.stage == "reading" and (bad := bad + 1) <= _BAD_ROWS_SHOWN:
                run.progress.say(f"Left out {recorded.origin}: {drop.detail}")
            run.progress.update(done := done + 1, None, "imported runs")
    if bad > _BAD_ROWS_SHOWN:
        run.progress.say(f"`afm funnel {lesson.run} --stage reading` lists all {bad:,} rows that were left out.")


def _sources(course: TeacherJobs) -> list[str]:
    spec = course.lesson.spec
    team = [f"a team on {', '.join(sorted(set(course.lesson.models.values())))}"] if spec.team else []
    script = [f"the script `{spec.teacher}`, which knows the answers"] if spec.teacher else []
    return [*team, *script, *([f"the agents of {len(spec.imports)} imported files"] if spec.imports else [])]


async def _store_trajectories(run: Run, dataset: DataSet) -> None:
    place = {"run": run.recipe.name, "stage": "distill"}
    trajectories = (
        kept.model_copy(update={"id": digest_of(place, run.fingerprint, kept.id)[:32], **place})
        for kept in dataset.trajectories()
    )
    await put_trajectories(run.services.store, run.project, trajectories)
