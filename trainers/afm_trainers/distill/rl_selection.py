"""Chooses tasks for RL among those that a model seldom solves without tools."""

from collections.abc import Iterable
from itertools import islice

from afm.core.errors import AfmError, Outage
from afm.core.records import Record, digest_of
from afm.core.tasks import Task
from afm.core.trajectory import StopReason
from afm_trainers.distill.teacher_jobs import TeacherJobs

# Past this many tasks, a model that leaves most of them unanswered is broken, and not just weak.
_MIN_PROBED = 10


class RlSelection(Record):
    probed: int
    too_easy: int
    unanswered: int
    """Tasks on which most samples gave no answer, so that their pass rate is unknown."""
    selected: int


async def select_for_rl(jobs: TeacherJobs, tasks: Iterable[Task]) -> tuple[list[Task], RlSelection]:
    """A random sample of the hard tasks. Only as many are probed as it takes to find them."""
    spec, seed = jobs.config.spec.rl_selection, jobs.run.seed_for("probe")
    assert spec is not None
    distinct = {task.wording: task for task in tasks}
    candidates = (distinct[wording] for wording in sorted(distinct, key=lambda wording: digest_of(seed, wording)))
    hard: list[Task] = []
    failures: list[str] = []
    probed = 0
    while len(hard) < spec.tasks and not (probed >= _MIN_PROBED and len(failures) > probed / 2):
        job = jobs.probe_job(islice(candidates, max(spec.tasks - len(hard), jobs.config.spec.concurrency)))
        if not job.items:
            break
        await jobs.finish(job, f"probing, {len(hard):,} hard tasks so far")
        async for item, sampled in job.results():
            if sampled.outage:
                raise Outage(f"The tasks for RL cannot be chosen. Run this again to go on. {sampled.outage}")
            probed += 1
            unanswered = [run.stop_detail for run in sampled.runs if run.stop_reason is not StopReason.ANSWERED]
            answered = len(sampled.runs) - len(unanswered)
            if answered < spec.tries / 2 and sampled.passes <= spec.most_passes:
                failures.append(unanswered[0])
            elif sampled.passes <= spec.max_pass_rate * answered + 1e-9:
                hard.append(job.items[item].task)
    if len(failures) > probed / 2:
        raise AfmError(f"spec.distill.rlSelection: {len(failures):,} of {probed:,} tasks got no answer. {failures[0]}")
    if not hard:
        raise AfmError(
            f"spec.distill.rlSelection: none of {probed:,} training tasks has a pass rate within maxPassRate"
        )
    chosen, too_easy = hard[: spec.tasks], probed - len(hard) - len(failures)
    return chosen, RlSelection(probed=probed, too_easy=too_easy, unanswered=len(failures), selected=len(chosen))
