from afm.core.tasks import Task
from afm_cli.output.terminal import print_stderr
from afm_trainers.evaluation.task_file import select_tasks


def sample_of(tasks: list[Task], limit: int | None) -> list[Task]:
    return select_tasks(tasks, limit, print_stderr)
