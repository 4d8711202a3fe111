"""Chooses tasks for RL among those that a model seldom solves without tools."""

from collections.abc import Iterable, Sequence

from afm.core.errors import Outage
from afm.core.tasks import Task
from afm.core.trajectory import StopReason
from afm_trainers.data.pass_rates import PassCount, PassRateFilter, RlSelection
from afm_trainers.distill.teacher_jobs import TeacherJobs


async def select_for_rl(jobs: TeacherJobs, tasks: Iterable[Task]) -> tuple[list[Task], RlSelection]:
    """A sample that gives no answer does not count: it shows nothing of how hard its task is."""
    spec = jobs.config.spec.rl_selection
    assert spec is not None

    async def probe(batch: Sequence[Task], chosen: int) -> list[PassCount]:
        job = jobs.probe_job(batch)
        await jobs.finish(job, f"probing, {chosen:,} hard tasks so far")
        counts = []
        async for _, sampled in job.results():
            if sampled.outage:
                raise Outage(f"The tasks for RL cannot be chosen. Run this again to go on. {sampled.outage}")
            failures = [run.stop_detail for run in sampled.runs if run.stop_reason is not StopReason.ANSWERED]
            answered = len(sampled.runs) - len(failures)
            counts.append(PassCount(passes=sampled.passes, counted=answered, failure=next(iter(failures), "")))
        return counts

    hard = PassRateFilter("spec.distill.rlSelection", spec.tasks, spec.tries, 0, spec.max_pass_rate)
    distinct = {task.wording: task for task in tasks}
    return await hard.select(distinct.values(), probe, jobs.run.seed_for("probe"), jobs.config.spec.concurrency)
