"""A TrainingJob is a row of attempts, each of which waits, starts whole, and goes on from the last saved step.

A Job is the present attempt only while it bears the status's number. An attempt is ended by raising that number, which
is saved before the Job is deleted. So an operator that dies between the two counts nothing twice and forgets nothing.
"""

from datetime import datetime, timedelta

from afm.core.errors import InvalidInput
from afm.core.exit_codes import ExitCode
from afm.core.records import digest_of
from afm_operator.core.context import now
from afm_operator.core.resources import Manifest
from afm_operator.core.stage_jobs import hindrance_of, recipe_files
from afm_operator.core.workload_status import (
    Problem,
    conditions_of,
    fault_of,
    is_alive,
    is_leaving,
    outcome_of,
    phase_of,
    trouble_with,
)
from afm_operator.training_job.manifests import ATTEMPT_ANNOTATION, COMPONENT, AttemptManifests
from afm_operator.training_job.progress import note_progress
from afm_operator.training_job.queue import why_it_waits
from afm_operator.training_job.resource import JobTurn, TrainingJobStatus

_FIRST_BACKOFF_SECONDS = 10
_LONGEST_BACKOFF_SECONDS = 600


async def reconcile(turn: JobTurn) -> None:
    if turn.settings.gpu_resource in turn.spec.resources.requests | turn.spec.resources.limits:
        raise InvalidInput("spec.resources: ask for GPUs with spec.gpusPerNode, which the queue counts")
    if turn.status.revision != turn.spec.revision:
        _start_afresh(turn)
    if turn.status.has_ended:
        return
    if turn.status.phase not in ("", "Queued"):
        await note_progress(turn)
    for job in await turn.children("Job"):
        if _is_present(turn, job):
            await _follow(turn, job)
        if _is_present(turn, job):
            return
        await turn.save()
        await turn.cluster.delete("Job", job["metadata"]["name"])
    await _wait_or_start(turn)


def _start_afresh(turn: JobTurn) -> None:
    """What the store has is still reused, as far as the new recipe allows."""
    old, spec = turn.status, turn.spec
    kept = {"attempt": old.attempt + bool(old.revision), "conditions": old.conditions}
    turn.set(**dict(TrainingJobStatus(revision=spec.revision, gpus=spec.gpus, ranks=spec.ranks)) | kept)
    for end in ("Complete", "Failed"):
        turn.condition(end, False, "Unfinished")
    if old.revision:
        turn.condition("Running", False, "SpecChanged", "The spec has changed, so the job starts again")


def _is_present(turn: JobTurn, job: Manifest) -> bool:
    return bool(job["metadata"]["annotations"][ATTEMPT_ANNOTATION] == str(turn.status.attempt))


async def _follow(turn: JobTurn, job: Manifest) -> None:
    pods = await turn.pods_of(job)
    conditions = conditions_of(job)
    if "Complete" in conditions:
        await _complete(turn, pods)
    elif "Failed" in conditions:
        await _recover(turn, pods)
    elif turn.spec.suspend:
        _end_attempt(turn, "Suspended", "The job saves, and its pods end")
    elif job["spec"].get("suspend"):
        _wait_for_kueue(turn, pods)
    else:
        by = f"Kueue's queue {turn.spec.queue}" if turn.spec.queue else "the operator"
        turn.condition("Admitted", True, "Admitted", f"Attempt {turn.status.attempt} was admitted by {by}")
        if "FailureTarget" in conditions or any(is_leaving(pod) or phase_of(pod) == "Failed" for pod in pods):
            turn.set(phase="Stopping")
            turn.condition("Running", False, "Stopping", "A pod is ending, and the others go with it")
        elif sum(phase_of(pod) != "Pending" for pod in pods) >= turn.spec.nodes:
            turn.set(phase="Running", missed_starts=0)
            turn.condition("Running", True, "Running", "All pods have started")
        else:
            await _wait_for_pods(turn, job, pods)


def _wait_for_kueue(turn: JobTurn, pods: list[Manifest]) -> None:
    """Kueue also suspends a Job that it preempts, and resumes it later."""
    turn.set(phase="Stopping" if any(map(is_alive, pods)) else "Queued")
    turn.condition("Admitted", False, "WaitingForKueue", f"It waits in Kueue's queue {turn.spec.queue}")
    if turn.status.holds("Running"):
        turn.condition("Running", False, "Preempted", "Kueue has taken the admission back")


async def _wait_for_pods(turn: JobTurn, job: Manifest, pods: list[Manifest]) -> None:
    """Pods that have started would otherwise hold their GPUs for as long as the others find none."""
    turn.set(phase="Starting")
    trouble = trouble_with(pods) or await hindrance_of(turn, job, pods)
    # The Job's start time is set anew when its controller sees that it was resumed.
    since = job.get("status", {}).get("startTime") or job["metadata"]["creationTimestamp"]
    waited = 0 if "Suspended" in conditions_of(job) else (now() - datetime.fromisoformat(since)).total_seconds()
    if waited < turn.spec.start_seconds:
        turn.condition("Running", False, *trouble or ("Starting", ""), warning=True)
        turn.again_in(turn.spec.start_seconds - waited)
        return
    reason, cause = trouble or Problem("SlowStart", "Raise spec.startSeconds if the image takes long to pull")
    turn.set(missed_starts=turn.status.missed_starts + 1)
    _back_off(turn, reason, f"The pods did not all start in {turn.spec.start_seconds} seconds: {cause}")


async def _complete(turn: JobTurn, pods: list[Manifest]) -> None:
    await note_progress(turn, last=True)
    stages: dict[str, str] = next((outcome["stages"] for outcome in map(outcome_of, pods) if "stages" in outcome), {})
    turn.set(phase="Complete", headline=stages.get(turn.spec.stage, ""))
    turn.condition("Running", False, "Ended")
    turn.condition("Complete", True, "Complete", turn.status.headline or "The stage is finished")


async def _recover(turn: JobTurn, pods: list[Manifest]) -> None:
    """The last attempt's pods stay, for their logs."""
    await note_progress(turn, last=True)
    if (fault := fault_of(pods)) is None:
        _end_attempt(turn, "Interrupted", "A pod was preempted or lost. The job goes on from its last saved step")
        return
    turn.set(failures=turn.status.failures + 1)
    error = fault.get("error") or f"Exit code {fault['exit']}"
    is_bad_input = fault["exit"] == ExitCode.BAD_INPUT
    if not is_bad_input and turn.status.failures <= turn.spec.retries:
        _back_off(turn, "PodFailed", error)
        return
    turn.set(phase="Failed")
    turn.condition("Running", False, "Ended")
    turn.condition("Failed", True, "BadInput" if is_bad_input else "OutOfRetries", error, warning=True)


def _back_off(turn: JobTurn, reason: str, message: str) -> None:
    doublings = min(turn.status.failures + turn.status.missed_starts - 1, 16)
    seconds = min(_FIRST_BACKOFF_SECONDS * 2**doublings, _LONGEST_BACKOFF_SECONDS)
    turn.set(retry_at=now() + timedelta(seconds=seconds))
    _end_attempt(turn, reason, message, warning=True)


def _end_attempt(turn: JobTurn, reason: str, message: str, *, warning: bool = False) -> None:
    turn.set(attempt=turn.status.attempt + 1)
    turn.condition("Running", False, reason, message, warning=warning)
    turn.event(reason, message, warning)


async def _wait_or_start(turn: JobTurn) -> None:
    if turn.status.holds("Running"):
        _end_attempt(turn, "Interrupted", "Its Job was deleted. The job goes on from its last saved step")
    status, is_stopping = turn.status, any(map(is_alive, await turn.pods()))
    turn.set(phase="Stopping" if is_stopping else "Suspended" if turn.spec.suspend else "Queued")
    if turn.spec.suspend:
        turn.condition("Admitted", False, "Suspended", "spec.suspend is set")
    elif status.retry_at and status.retry_at > now():
        turn.condition("Admitted", False, "BackOff", f"It joins the queue again at {status.retry_at:%H:%M:%S} UTC")
        turn.again_in((status.retry_at - now()).total_seconds())
    elif wait := await why_it_waits(turn):
        turn.condition("Admitted", False, *wait, warning=wait.reason == "ExceedsQuota")
    else:
        await _start(turn)


async def _start(turn: JobTurn) -> None:
    spec, run = turn.spec, turn.spec.run or turn.name
    turn.set(retry_at=None)
    await turn.save()  # Else an operator that died here would not know the Job's revision.
    token_secret = turn.child_name("ray", digest_of(turn.uid)[:8])
    attempt = AttemptManifests(turn.child_name(), turn.status.attempt, run, token_secret, turn.labels(COMPONENT), spec)
    if spec.nodes > 1:
        await turn.create_once(attempt.secret())
        await turn.own(attempt.service())
    await _follow(turn, await turn.own(attempt.job(turn.settings, await recipe_files(turn, run, spec.recipe))))
