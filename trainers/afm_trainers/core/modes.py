"""The modes that a model can be forced into, in training and in evaluation."""

from collections.abc import Sequence

from afm.core.habits import NATIVE, Habits
from afm.core.tasks import Task
from afm.core.trajectory import Mode


def modes_for(task: Task, habits: Habits) -> list[Mode]:
    can_call = _can_call(task, habits)
    return [mode for mode in Mode if mode in habits.forced_prefixes and (can_call or mode is not Mode.AGENTIC)]


def modes_to_force(habits: Habits, tasks: Sequence[Task]) -> list[Mode]:
    """Those that every task allows. Empty if the model has no choice."""
    can_call = all(_can_call(task, habits) for task in tasks)
    modes = [mode for mode in habits.forced_prefixes if can_call or mode is not Mode.AGENTIC]
    return modes if len(modes) > 1 else []


def _can_call(task: Task, habits: Habits) -> bool:
    """In a model's own format, a call needs a tool to name."""
    return habits.dialect != NATIVE or bool(task.tools or task.environment or habits.tools.offered)
