"""Reads a task file: questions that each have an id of their own and at least one answer."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from afm.core.errors import InvalidInput
from afm.core.tasks import Task
from afm.readers.questions import ReadOptions, read_question_rows

_LIST_IN_A_STRING = re.compile(r"""\[["'].*["']\]""")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskFile:
    tasks: list[Task]
    verifiers: set[str]
    """What its rows' layouts call for."""


def read_tasks(path: Path, reading: ReadOptions | None = None) -> TaskFile:
    tasks: dict[str, Task] = {}
    verifiers = set()
    unanswerable = repeated = attached = 0
    for question in read_question_rows(path, reading or ReadOptions()):
        if question.has_attachment:
            attached += 1
            continue
        if not question.fields["answers"]:
            unanswerable += 1
            continue
        task = question.task()
        repeated += task.id in tasks
        if tasks.setdefault(task.id, task) != task:
            raise InvalidInput(f"{question.row.place}: another task already has the id {task.id!r}")
        verifiers.add(question.verifier)
    if attached:
        logger.warning("%s: left out %d questions that come with a file or an image", path, attached)
    if not tasks:
        raise InvalidInput(f"{path} has no tasks")
    if unanswerable or repeated:
        logger.warning("%s: left out %d questions with no answer and %d exact repeats", path, unanswerable, repeated)
    if listed := [task.id for task in tasks.values() if any(map(_LIST_IN_A_STRING.fullmatch, task.answers))]:
        logger.warning(
            "%s: %d tasks, such as %r, have a list inside a string: it is one answer", path, len(listed), listed[0]
        )
    if "code" not in verifiers and (odd := [task.id for task in tasks.values() if task.answers[0].startswith('{"')]):
        advice = "Unless the verifier reads JSON, name their text's key, as in answer.name"
        logger.warning("%s: %d tasks, such as %r, have an object for an answer. %s", path, len(odd), odd[0], advice)
    if "choice" in verifiers and len(verifiers) > 1:
        verifiers.remove("choice")
        advice = "so only a bare letter may count as right. Put them in a file of their own to use `choice`"
        logger.warning("%s: its multiple-choice rows are scored as its open questions are, %s", path, advice)
    return TaskFile(list(tasks.values()), verifiers)
