"""Reads teacher runs from files that another agent wrote, and scores them against the known answers."""

from collections.abc import AsyncIterator, Iterable, Sequence
from itertools import accumulate, islice

from pydantic import ValidationError

from afm.agent.caller_tools import as_answer
from afm.core.concurrency import map_bounded
from afm.core.errors import InvalidInput, Outage
from afm.core.habits import NATIVE, Habits
from afm.core.messages import Message, Role, ToolDescription, is_json_object
from afm.core.records import describe_problems, digest_of, validated
from afm.core.tasks import Task, wording_of
from afm.core.teacher_run import StepKind, TeacherRun
from afm.core.trajectory import Mode, StopReason, Verdict
from afm.ports.reward import ScoreResponse, unless_replaced
from afm.readers.runs import BadRow, read_runs
from afm.recipe.distill import ImportSpec
from afm_trainers.core.scoring import EpisodeScorer
from afm_trainers.distill.conversations import as_episode, is_kept_as_logged, messages_of_steps
from afm_trainers.distill.decontamination import Decontaminator
from afm_trainers.distill.filters import DropReason

_AT_ONCE = 64


async def imported_runs(
    spec: ImportSpec, tasks: Iterable[Task], scorer: EpisodeScorer, decontaminator: Decontaminator, habits: Habits
) -> AsyncIterator[tuple[TeacherRun, DropReason | None]]:
    """Each run, and why it goes no further if it does not. A training task's answers come before the row's own."""
    known = _KnownTasks(tasks)

    async def score_run(row: TeacherRun | BadRow) -> tuple[TeacherRun, DropReason | None]:
        if isinstance(row, BadRow):
            blank = TeacherRun(id=digest_of(row.place)[:16], origin=row.place, question="", mode=Mode.INSTANT)
            return blank, DropReason("reading", "bad_row", row.problem)
        run = row.model_copy(update={"id": digest_of(row.origin, row.id)[:16], "task_id": row.task_id[:512]})
        if not is_kept_as_logged(run, habits):
            run = _asking_its_question(run)
        if habits.dialect == NATIVE and _ends_in_a_call(run):
            run = run.model_copy(update={"stop_reason": StopReason.ANSWERED, "stop_detail": ""})
        drop = decontaminator.reason_to_drop(_questions_in(run), imported=True)
        if drop or run.stop_reason is not StopReason.ANSWERED:
            return run, drop
        try:
            task, work = known.task_and_work_in(run)
        except ValidationError as error:
            return run, DropReason("conversion", "bad_conversation", describe_problems(error))
        if not (task or run.answers):
            trust = {"verdict": Verdict.CORRECT, "score": 1.0}
            return run.model_copy(update=trust if spec.is_trusted(habits.dialect) else {}), None
        try:
            task = task or validated(Task, {"id": run.id, "question": run.question, "answers": run.answers})
            scored = await _best_answer(run, task, work, scorer)
        except InvalidInput as error:
            return run, DropReason("reading", "bad_answers", str(error))
        if scored.verdict is Verdict.UNSCORED:
            raise Outage(f"{run.origin} could not be scored. {scored.reason}")
        return run.model_copy(update={"verdict": scored.verdict, "score": scored.score}), None

    assert spec.file is not None
    rows = read_runs(spec.file, spec.layout, spec.encoding)
    while some := list(islice(rows, _AT_ONCE)):
        for scored_run in await map_bounded(score_run, some, _AT_ONCE):
            yield scored_run


class _KnownTasks:
    def __init__(self, tasks: Iterable[Task]) -> None:
        self._tasks = {(_prefix_hashes(task.conversation.messages)[-1], _names(task.tools)): task for task in tasks}

    def task_and_work_in(self, run: TeacherRun) -> tuple[Task | None, list[Message]]:
        """The longest task with which the log begins, or else its bare question's, and the messages that follow."""
        messages = [
            message
            for number, (turn, steps) in enumerate(run.steps_by_turn())
            for message in (*turn.asked, *(turn.logged or messages_of_steps(steps, number)))
        ]
        hashes, tools = _prefix_hashes(messages), _names(run.tools)
        for given in reversed(range(len(messages))):
            if messages[given].role is Role.ASSISTANT and (task := self._find(hashes[given], tools)):
                return task, messages[given:]
        bare = _prefix_hashes([Message(role=Role.USER, content=run.question)])[-1]
        return self._find(bare, tools), messages[len(run.steps_by_turn()[0][0].asked) :]

    def _find(self, said: int, tools: frozenset[str]) -> Task | None:
        """A task with no tools of its own suits any log, whose tools may be those that the student is offered."""
        return self._tasks.get((said, tools)) or self._tasks.get((said, frozenset()))


def _prefix_hashes(messages: Sequence[Message]) -> list[int]:
    """Of the wording of no message, of the first, of the first two, and so on."""
    return list(accumulate(messages, lambda before, one: hash((before, wording_of(one.content))), initial=0))


def _names(tools: Iterable[ToolDescription]) -> frozenset[str]:
    return frozenset(tool.name for tool in tools)


def _asking_its_question(run: TeacherRun) -> TeacherRun:
    """A row's own `question` replaces its one user message, which may wrap it in another agent's instructions."""
    if len(run.turns) != 1 or sum(one.role is Role.USER for one in run.turns[0].asked) != 1:
        return run
    question = Message(role=Role.USER, content=run.question)
    asked = tuple(question if one.role is Role.USER else one for one in run.turns[0].asked)
    return run.model_copy(update={"turns": (run.turns[0].model_copy(update={"asked": asked}),)})


def _questions_in(run: TeacherRun) -> list[str]:
    later = [one.content for turn in run.turns[1:] for one in turn.asked if one.role is Role.USER]
    return [run.question, *later]


def _ends_in_a_call(run: TeacherRun) -> bool:
    """A log of one request often does. In `native` the call is a reply like any other."""
    replies = [one for turn in run.turns for one in turn.logged if one.role is Role.ASSISTANT]
    return run.stop_reason is StopReason.NO_ANSWER and bool(replies and replies[-1].tool_calls)


async def _best_answer(run: TeacherRun, task: Task, work: list[Message], scorer: EpisodeScorer) -> ScoreResponse:
    """A conversation is right if any turn's answer is, since others may ask the user something or say goodbye.

    Calls are judged by the first reply alone, with which a model's episode would have ended.
    """
    if unless_replaced(task.verifier or scorer.verifier) == "calls" and work and (task.tools or work[0].tool_calls):
        calls = work[0].tool_calls
        is_readable = all(is_json_object(call.arguments_json) for call in calls)
        return await scorer.score(task, as_answer(calls) if is_readable else "")
    episode = as_episode(task, work, run.mode)
    by_turn = ([step.text for step in steps if step.act is StepKind.ANSWER] for _, steps in run.steps_by_turn())
    for answer in reversed([answers[-1] for answers in by_turn if answers] or [""]):
        if (scored := await scorer.score(task, answer, episode)).verdict is not Verdict.WRONG:
            break
    return scored
