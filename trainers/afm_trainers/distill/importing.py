"""Reads teacher runs from files that another agent wrote, and scores them against the known answers."""

from collections.abc import AsyncIterator, Iterable
from itertools import islice

from afm.core.concurrency import map_bounded
from afm.core.errors import InvalidInput, Outage
from afm.core.records import digest_of, validated
from afm.core.tasks import Task, wording_of
from afm.core.teacher_run import TeacherRun
from afm.core.trajectory import Mode, StopReason, Verdict
from afm.readers.runs import BadRow, read_runs
from afm.recipe.distill import ImportSpec
from afm_trainers.core.scoring import EpisodeScorer
from afm_trainers.distill.decontamination import Decontaminator
from afm_trainers.distill.filters import DropReason

_AT_ONCE = 64


async def imported_runs(
    spec: ImportSpec, tasks: Iterable[Task], scorer: EpisodeScorer, decontaminator: Decontaminator
) -> AsyncIterator[tuple[TeacherRun, DropReason | None]]:
    """Each run, and why it goes no further if it does not. A training task's answers come before the row's own."""
    known = {task.wording: task for task in tasks}

    async def score_run(row: TeacherRun | BadRow) -> tuple[TeacherRun, DropReason | None]:
        if isinstance(row, BadRow):
            blank = TeacherRun(id=digest_of(row.place)[:16], origin=row.place, question="", mode=Mode.INSTANT)
            return blank, DropReason("reading", "bad_row", row.problem)
        run = row.model_copy(update={"id": digest_of(row.origin, row.id)[:16], "task_id": row.task_id[:512]})
        if (
            drop := decontaminator.reason_to_drop(run.question, imported=True)
        ) or run.stop_reason is not StopReason.ANSWERED:
            return run, drop
        task = known.get(wording_of(run.question))
        if not (task or run.answers):
            return run.model_copy(update={"verdict": Verdict.CORRECT, "score": 1.0} if spec.trusted else {}), None
        try:
            task = task or validated(Task, {"id": run.id, "question": run.question, "answers": run.answers})
            scored = await scorer.score(task, run.answer)
        except InvalidInput as error:
            return run, DropReason("reading", "bad_answers", str(error))
        if scored.verdict is Verdict.UNSCORED:
            raise Outage(f"{run.origin} could not be scored. {scored.reason}")
        return run.model_copy(update={"verdict": scored.verdict, "score": scored.score}), None

    rows = read_runs(spec.file, spec.layout, spec.encoding)
    while some := list(islice(rows, _AT_ONCE)):
        for scored_run in await map_bounded(score_run, some, _AT_ONCE):
            yield scored_run
