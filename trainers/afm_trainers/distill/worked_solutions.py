"""A scripted teacher that follows a data set's own worked solutions, and searches where a task has none."""

import math
import random
import re

from pydantic import Field

from afm.core.errors import InvalidInput
from afm.core.habits import Habits, ToolName
from afm.core.records import Share, Spec
from afm.core.tasks import SOLUTION, Task
from afm.core.trajectory import Mode
from afm.recipe.distill import TeamRole
from afm_trainers.distill.search_and_quote import SearchAndQuote
from afm_trainers.distill.solutions import Solution, number_in, plain_number, read_solution
from afm_trainers.distill.team.prompts import RolePrompt

_MARKER = re.compile(r"\b(?:ANSWER|STOP|SEARCH|CRAWL|CODE|TOOL)(?=\**[ \t]?[:：])")


class WorkedSolutions:
    """A task's own mode follows from its solution: instant if that is short, else reasoning, and agentic with none."""

    class Options(Spec):
        instant_steps: int = Field(default=1, ge=0, le=100)
        """The most steps in a solution whose task is answered at once."""
        other_modes_share: Share = 0.2
        """Of the tasks. They are taught in another mode than their own, so that RL can force or explore that mode."""

    def __init__(self, options: Options, habits: Habits) -> None:
        self._options = options
        self._modes = set(habits.forced_prefixes)
        self._can_search = ToolName.SEARCH in habits.tools.offered
        self._can_compute = ToolName.CODE in habits.tools.offered
        self._searcher = SearchAndQuote(SearchAndQuote.Options(), habits)

    def check_task(self, task: Task) -> None:
        if not task.answers:
            problem = "it has no answer"
        elif self._modes_for(task):
            return
        elif _solution_of(task):
            problem = f"the dialect needs a tool call, and neither {ToolName.SEARCH} nor {ToolName.CODE} can make one"
        else:
            problem = f"it has no solution. Name its column with solutionKey, or offer {ToolName.SEARCH}"
        raise InvalidInput(f"spec.distill.teacher: worked-solutions cannot teach task {task.id!r}: {problem}")

    def mode_for(self, task: Task, rng: random.Random) -> Mode:
        own, *others = self._modes_for(task) or [Mode.AGENTIC]
        return rng.choice(others) if others and rng.random() < self._options.other_modes_share else own

    def reply(self, prompt: RolePrompt) -> str:
        task, solution = prompt.task, _solution_of(prompt.task)
        if not self._modes_for(task):
            return "PLAN: None." if prompt.role is TeamRole.PLANNER else "STOP: It has no solution to follow."
        if solution and prompt.role is TeamRole.SOLVER:
            return f"{solution.working}\nANSWER: {_answer_of(task, solution)}"
        computes = solution and self._computes(task, solution)
        if prompt.role is TeamRole.PLANNER:
            return "PLAN: Compute." if computes else "PLAN: Search."
        if not solution or prompt.role in (TeamRole.SEARCH, TeamRole.VERIFIER):
            return self._searcher.reply(prompt)
        if prompt.role is TeamRole.CODE:
            return f"```py\n{solution.code}\n```"
        if prompt.last_result is None:
            return "CODE: the calculations" if computes else "SEARCH: the question"
        if not computes:  # The search was in vain, so the work is still to be done.
            # The thinker's first marker in capitals is obeyed, so the solution may have none of its own.
            working = _MARKER.sub(lambda marker: marker[0].capitalize(), solution.working)
            return f"{working}\nANSWER: {_answer_of(task, solution)}"
        if _are_equal(number_in(prompt.last_result), solution.result):
            return f"ANSWER: {_answer_of(task, solution)}"
        return "STOP: The code did not print the result."

    def _modes_for(self, task: Task) -> list[Mode]:
        """Those in which the task can be taught, with its own first."""
        if not task.answers:
            return []
        if not (solution := _solution_of(task)):
            modes = [Mode.AGENTIC, Mode.INSTANT] * self._can_search
        else:
            is_short = solution.steps <= self._options.instant_steps
            modes = [Mode.INSTANT, Mode.REASONING] if is_short else [Mode.REASONING, Mode.INSTANT]
            modes += [Mode.AGENTIC] * (self._can_search or self._computes(task, solution))
        return [mode for mode in modes if mode in self._modes]

    def _computes(self, task: Task, solution: Solution) -> bool:
        return self._can_compute and any(_are_equal(number_in(answer), solution.result) for answer in task.answers)


def _solution_of(task: Task) -> Solution | None:
    text = task.metadata.get(SOLUTION)
    return read_solution(text) if isinstance(text, str) else None


def _answer_of(task: Task, solution: Solution) -> str:
    """An expression that disagrees with the task's answer gives its own result, which the verifier then rejects."""
    known = number_in(task.answers[0])
    if known is None:
        return task.answers[0]
    if solution.is_expression and solution.result is not None and not _are_equal(known, solution.result):
        return plain_number(solution.result)
    return task.answers[0].removesuffix(".0") if task.verifier == "math" else task.answers[0]


def _are_equal(first: float | None, second: float | None) -> bool:
    return first is not None and second is not None and math.isclose(first, second, rel_tol=1e-6)
