"""Reads a task file: SQuAD layout, or JSON or JSONL rows with a question and its answers."""

import logging
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from afm.errors import InvalidInput
from afm.readers.rows import Row, read_rows, texts_of
from afm.readers.squad import is_squad, squad_tasks
from afm.records import checked, digest_of
from afm.tasks import Task

MAX_TASKS = 2_000_000

_LIST_IN_A_STRING = re.compile(r"""\[["'].*["']\]""")

logger = logging.getLogger(__name__)


def read_tasks(path: Path) -> list[Task]:
    tasks: dict[str, Task] = {}
    unanswerable = repeated = 0
    for place, task in _entries(path):
        if task is None:
            unanswerable += 1
        elif task.id not in tasks:
            tasks[task.id] = task
        elif tasks[task.id] == task:
            repeated += 1
        else:
            raise InvalidInput(f"{place}: another task already has the id {task.id!r}")
        if len(tasks) > MAX_TASKS:
            raise InvalidInput(f"{path} has more than {MAX_TASKS:,} tasks")
    if not tasks:
        raise InvalidInput(f"{path} has no tasks")
    if unanswerable or repeated:
        logger.warning("%s: left out %d questions with no answer and %d exact repeats", path, unanswerable, repeated)
    if listed := [task.id for task in tasks.values() if any(map(_LIST_IN_A_STRING.fullmatch, task.answers))]:
        logger.warning(
            "%s: %d tasks, such as %r, have a list inside a string: it is one answer", path, len(listed), listed[0]
        )
    return list(tasks.values())


def _entries(path: Path) -> Iterator[tuple[str, Task | None]]:
    for row in read_rows(path):
        if is_squad(row):
            yield from squad_tasks(row)
        else:
            yield row.place, _task(row)


def _task(row: Row) -> Task | None:
    question = row.required("question")
    answers, source = row.required("answers", "answer"), row.first_of("source") or ""
    if isinstance(answers, dict) and "text" in answers:  # SQuAD as Hugging Face exports it.
        answers, source = answers["text"], source or row.first_of("title") or ""
        if not answers:
            return None
    values = {
        "question": question.strip() if isinstance(question, str) else question,
        "answers": texts_of(answers),
        "tags": [_label(tag) for tag in texts_of(row.first_of("tags") or [])],
        "source": _label(source),
        "needs": texts_of(row.first_of("needs") or []),
    }
    # An id made from the content stays the same when rows are added or moved.
    return checked(Task, {"id": row.first_of("id") or digest_of(values)[:16], **values}, row.place)


def _label(value: Any) -> Any:
    return unicodedata.normalize("NFKC", value).strip() if isinstance(value, str) else value
