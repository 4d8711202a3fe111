"""Reads a task file: SQuAD layout, or JSON or JSONL rows with a question and its answers."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from afm.errors import InvalidInput
from afm.readers.rows import Row, read_rows
from afm.readers.squad import is_squad, squad_tasks
from afm.records import checked, digest_of
from afm.tasks import Task

MAX_TASKS = 2_000_000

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
    return list(tasks.values())


def _entries(path: Path) -> Iterator[tuple[str, Task | None]]:
    for row in read_rows(path):
        if is_squad(row):
            yield from squad_tasks(row)
        else:
            yield row.place, _task(row)


def _task(row: Row) -> Task:
    question = row.required("question")
    values = {
        "question": question.strip() if isinstance(question, str) else question,
        "answers": _as_list(row.required("answers", "answer")),
        "tags": _as_list(row.first_of("tags") or []),
        "source": row.first_of("source") or "",
        "needs": _as_list(row.first_of("needs") or []),
    }
    # An id made from the content stays the same when rows are added or moved.
    return checked(Task, {"id": row.first_of("id") or digest_of(values)[:16], **values}, row.place)


def _as_list(value: Any) -> list[Any]:
    return [
        str(item).lower() if isinstance(item, bool) else item
        for item in (value if isinstance(value, list) else [value])
    ]
