"""Reads a task file: tasks that each have an id of their own, and an answer if their verifier needs one."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from afm.core.errors import InvalidInput
from afm.core.openai_format import write_message, write_tools
from afm.core.records import digest_of
from afm.core.tasks import Task
from afm.ports.reward import VERIFIERS_WITH_ANSWERS
from afm.readers import bfcl
from afm.readers.layouts import ID_KEYS
from afm.readers.questions import MAX_TASKS, QuestionRow, ReadOptions, read_question_rows, task_files
from afm.readers.row import normalised_key
from afm.readers.workspaces.harbor import harbor_folders, harbor_tasks

_LIST_IN_A_STRING = re.compile(r"""\[["'].*["']\]""")
_PROGRAM = "program"  # In place of a verifier that needs no answers.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskFile:
    tasks: list[Task]
    verifiers: set[str]
    """What the layouts call for, of the rows that name no verifier."""


def read_tasks(
    path: Path,
    reading: ReadOptions | None = None,
    verifier: str | None = None,
    *,
    for_program: bool = False,
    need_answers: bool = True,
) -> TaskFile:
    """Reads a file, Harbor's folders, or the files that `reading` includes. `verifier` is for rows that name none.

    A program may give the reward itself, so its tasks need no answers. It is shown their metadata, which so holds none.
    """
    reading = reading or ReadOptions()
    if for_program and reading.solution_key:
        raise InvalidInput("solutionKey: A program is shown each task's metadata, which would give the solution away")
    if folders := harbor_folders(path, reading):
        return TaskFile(harbor_tasks(folders, reading), set())
    tasks: dict[str, Task] = {}
    called_for: dict[str, str] = {}
    unanswerable = repeated = attached = 0
    files = task_files(path, reading)
    may_lack_answers = (for_program or not need_answers) and not verifier
    scorer = _PROGRAM if may_lack_answers and _starts_without_answers(files[0], reading) else verifier
    for question in (one for file in files for one in read_question_rows(file, reading, verifier=scorer)):
        if question.has_attachment:
            attached += 1
            continue
        if not question.can_be_scored:
            unanswerable += 1
            continue
        task = _task_of(question, tasks, scorer)
        task = _without_answer_key(task, reading.answer_key or "") if for_program else task
        repeated += task.id in tasks
        if tasks.setdefault(task.id, task) != task:
            raise InvalidInput(f"{question.row.place}: another task already has the id {task.id!r}")
        if len(tasks) > MAX_TASKS:
            raise InvalidInput(f"{path} has more than {MAX_TASKS:,} tasks")
        if not task.verifier and (task.answers or not task.environment):
            called_for[task.id] = question.verifier
    verifiers = set(called_for.values())
    if attached:
        logger.warning("%s: left out %d questions that come with a file or an image", path, attached)
    if not tasks:
        raise InvalidInput(f"{path} has no tasks")
    if unanswerable or repeated:
        logger.warning("%s: left out %d questions with no answer and %d exact repeats", path, unanswerable, repeated)
    texts = [tasks[name] for name, kind in called_for.items() if kind != "calls" and tasks[name].answers]
    if listed := [task.id for task in texts if any(map(_LIST_IN_A_STRING.fullmatch, task.answers))]:
        logger.warning(
            "%s: %d tasks, such as %r, have a list inside a string: it is one answer", path, len(listed), listed[0]
        )
    if "code" not in verifiers and (odd := [task.id for task in texts if task.answers[0].startswith('{"')]):
        advice = "Unless the verifier reads JSON, name their text's key, as in answer.name"
        logger.warning("%s: %d tasks, such as %r, have an object for an answer. %s", path, len(odd), odd[0], advice)
    _warn_of_similar_tags(path, tasks.values())
    # Rows of these kinds can be scored in no other way, so they name their verifier where the file's is another.
    own = {"calls", "choice"} if len(verifiers) > 1 else {"calls"}
    for name, kind in called_for.items():
        if kind in own and not verifier:
            tasks[name] = tasks[name].model_copy(update={"verifier": kind})
    grouped = {task.id for task in tasks.values() if task.source == bfcl.GROUP and task.tools}
    return TaskFile(_grouped_by_tools(list(tasks.values()), grouped), verifiers - own)


def task_row(task: Task) -> dict[str, Any]:
    """As a row of a task file."""
    written = {"messages": list(map(write_message, task.messages)), "tools": write_tools(task.tools)}
    return task.model_dump(exclude_defaults=True) | {key: value for key, value in written.items() if value}


def _starts_without_answers(file: Path, reading: ReadOptions) -> bool:
    first = next(read_question_rows(file, reading, verifier=_PROGRAM), None)
    return first is not None and not (first.fields["answers"] or first.row.peek("rubric", "metadata.rubric"))


def _without_answer_key(task: Task, answer_key: str) -> Task:
    outer, *inner = map(normalised_key, answer_key.split("."))
    if outer != "metadata":
        return task
    kept = {key: value for key, value in task.metadata.items() if inner and normalised_key(key) != inner[0]}
    return task.model_copy(update={"metadata": kept})


def _warn_of_similar_tags(path: Path, tasks: Iterable[Task]) -> None:
    spellings: dict[str, str] = {}
    for tag in dict.fromkeys(tag for task in tasks for tag in task.tags):
        if (first := spellings.setdefault(tag.casefold().rstrip("."), tag)) != tag:
            logger.warning("%s: the tags %r and %r are two slices. For one, spell them alike", path, first, tag)
            return


def _task_of(question: QuestionRow, earlier: dict[str, Task], verifier: str | None) -> Task:
    """An id that was made from the question and the answers covers the rest too, if those alone are not unique."""
    task = question.task()
    if (first := earlier.get(task.id, task)) == task:
        return task
    has_id = bool(question.row.first_of(*ID_KEYS))
    is_unread = (task.verifier or verifier or question.verifier) in VERIFIERS_WITH_ANSWERS
    are_notes = (has_id or is_unread) and not task.environment
    if are_notes and task.model_copy(update={"metadata": first.metadata}) == first:
        return first  # It is a repeat, with other notes.
    if has_id or (task.question, task.answers) != (first.question, first.answers):
        return task
    return task.model_copy(update={"id": digest_of(task.model_dump(mode="json"))[:16]})


def _grouped_by_tools(tasks: list[Task], grouped: set[str]) -> list[Task]:
    """Of the tasks with these ids, those that share a function, directly or through others, get one source."""
    leaders: dict[str, str] = {}

    def leader_of(name: str) -> str:
        while (above := leaders.setdefault(name, name)) != name:
            leaders[name] = leaders[above]
            name = leaders[name]
        return name

    for task in tasks:
        if task.id in grouped:
            joined = {leader_of(tool.name) for tool in task.tools}
            leaders.update(dict.fromkeys(joined, min(joined)))
    return [
        task.model_copy(update={"source": bfcl.GROUP + leader_of(task.tools[0].name)}) if task.id in grouped else task
        for task in tasks
    ]
