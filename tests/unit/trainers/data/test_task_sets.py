"""A task set says which format it needs."""

import pytest

from afm.core.tasks import Task
from afm.ports.store import Kind
from afm_trainers.data.task_sets import get_task_set, put_task_set

BARE = Task(id="a", question="Why?", answers=("So.",))
TALK = Task(id="b", messages=[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}])


@pytest.mark.parametrize(("tasks", "version"), [([BARE], "1"), ([TALK, BARE], "2")])
async def test_only_a_set_with_more_than_questions_and_answers_has_the_later_format(platform, tasks, version):
    stored = await put_task_set(platform.artifacts, Kind.TASKS, {"train": tasks, "test": [BARE]})
    assert (await platform.artifacts.describe(Kind.TASKS, stored)).manifest.labels["format"] == version
    assert await get_task_set(platform.artifacts, Kind.TASKS, stored, "train", Task) == tasks
