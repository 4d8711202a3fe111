"""A teacher plays the training tasks with the real tools. Its right, well-formed runs become the data set."""

import random
from collections import Counter

from afm.client.batches import put_trajectories
from afm.dialects import dialect_named
from afm.errors import AfmError, Outage
from afm.escaping import Escaper
from afm.habits import Habits
from afm.ports.model import FinishReason, GenerateResponse
from afm.ports.policy import TurnRequest
from afm.ports.store import Kind
from afm.tasks import Task
from afm.trajectory import Author, Segment, StopReason, Trajectory, Verdict
from afm_trainers.episodes import Attempt, first_outage, play_all
from afm_trainers.jsonl_artifacts import put_collection
from afm_trainers.plugins import Teacher, load_teacher
from afm_trainers.prepare import load_split
from afm_trainers.run import Run, StageOutput

# Outages hit the runs that use tools, so past this share the data set would teach the student to avoid them.
MAX_UNSCORED_SHARE = 0.05


class _TeacherOnTask:
    """A teacher as the agent loop's policy. It has no tokenizer, so its segments are text alone."""

    tokenizer_fingerprint = ""

    def __init__(self, name: str, teacher: Teacher, task: Task, habits: Habits, escaper: Escaper) -> None:
        self.name = name
        self.habits = habits
        self._teacher = teacher
        self._task = task
        self._escaper = escaper

    def escape(self, text: str) -> str:
        return self._escaper(text)

    def segment(self, author: Author, text: str) -> Segment:
        return Segment(author=author, text=text)

    async def write_turn(self, request: TurnRequest) -> GenerateResponse:
        text = self._teacher.write_turn(self._task, request.context, random.Random(request.seed))
        return GenerateResponse(text=text, finish_reason=FinishReason.END_OF_TEXT)


async def distill(run: Run) -> StageOutput:
    spec, habits = run.spec.distill, run.habits()
    assert spec is not None
    teacher, escaper = load_teacher(spec, habits), Escaper(dialect_named(habits.dialect).tags)
    attempts = [
        Attempt(task, _TeacherOnTask(spec.teacher, teacher, task, habits, escaper), run.seed_for("distill", task.id))
        for task in await load_split(run, "train", spec.max_tasks)
    ]
    played = await play_all(
        run, "distill", attempts, spec.concurrency, lambda done: run.progress.update(done, len(attempts))
    )
    await put_trajectories(run.services.store, run.project, played)

    dropped = Counter(filter(None, map(_reason_to_drop, played)))
    kept = [trajectory for trajectory in played if not _reason_to_drop(trajectory)]
    if dropped["unscored"] > MAX_UNSCORED_SHARE * len(played):
        raise Outage(f"{dropped['unscored']} of the teacher's {len(played)} runs met an outage: {first_outage(played)}")
    if not kept:
        raise AfmError(
            f"None of the teacher's runs can be kept ({dict(dropped)}): see `afm trajectories --stage distill`"
        )
    parents = [run.artifact("tasks", "tasks"), run.artifact("tasks", "corpus")]
    return StageOutput(
        headline=f"kept {len(kept):,} of the teacher's {len(played):,} runs",
        artifacts={"dataset": await put_collection(run.artifacts, Kind.DATASET, {"trajectories": kept}, parents)},
        details={
            "runs": len(played),
            "kept": len(kept),
            "dropped": dropped,
            "modes": Counter(run.mode for run in kept),
        },
    )


def _reason_to_drop(trajectory: Trajectory) -> str:
    if trajectory.verdict is Verdict.UNSCORED:
        return "unscored"
    if trajectory.stop_reason is not StopReason.ANSWERED:
        return trajectory.stop_reason.value
    if trajectory.verdict is Verdict.WRONG:
        return "wrong"
    return "" if trajectory.well_formed else "ill_formed"
