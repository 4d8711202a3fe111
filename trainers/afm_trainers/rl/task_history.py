"""What recent groups have shown of each task, and of the slices that stand in for tasks not yet seen."""

from collections import defaultdict
from dataclasses import dataclass

from afm.core.tasks import Task

# A task is seen rarely and the policy changes in between, so its latest group counts as much as all before it.
_TASK_GAIN = 0.5
_SLICE_GAIN = 1 / 50


@dataclass(slots=True)
class RecentRate:
    """How often something has happened in about the last 50 groups. It starts at a half, which counts as one group."""

    value: float = 0.5
    groups: int = 1

    def add(self, happened: bool) -> None:
        self.groups += 1
        self.value += max(1 / self.groups, _SLICE_GAIN) * (happened - self.value)


class TaskHistory:
    """Estimates the chance of one event in a task's next group. Here, a slice is the tasks with the very same tags."""

    def __init__(self) -> None:
        self._slices: dict[tuple[str, ...], RecentRate] = defaultdict(RecentRate)
        self._tasks: dict[str, float] = {}

    def chance(self, task: Task) -> float:
        return self._tasks.get(task.id, self.slice_chance(task))

    def slice_chance(self, task: Task) -> float:
        return self._slices[task.tags].value

    def add(self, task: Task, happened: bool, *, is_typical: bool) -> None:
        """A task that was drawn for its own results is not typical, and says nothing of its slice."""
        before = self.chance(task)
        self._tasks[task.id] = before + _TASK_GAIN * (happened - before)
        if is_typical:
            self._slices[task.tags].add(happened)
