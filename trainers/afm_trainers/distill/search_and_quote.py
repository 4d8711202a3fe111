"""A scripted teacher for any questions whose answers can be quoted from the corpus."""

import random
from typing import Self

from pydantic import model_validator

from afm.core.errors import InvalidInput
from afm.core.habits import Habits, ToolName
from afm.core.records import Share, Spec
from afm.core.tasks import Task
from afm.core.trajectory import Mode
from afm.recipe.distill import TeamRole
from afm_trainers.distill.team.prompts import RolePrompt


class SearchAndQuote:
    """Searches for the question, and gives the known answer only if the results show it.

    It answers a few tasks from the key alone, so that the student knows the form of every mode before RL forces it.
    """

    class Options(Spec):
        instant_share: Share = 0.05
        reasoning_share: Share = 0.05

        @model_validator(mode="after")
        def _shares_fit(self) -> Self:
            if self.instant_share + self.reasoning_share > 1:
                raise ValueError("instantShare and reasoningShare add up to more than 1")
            return self

    def __init__(self, options: Options, habits: Habits) -> None:
        self._options = options
        self._has_modes = Mode.INSTANT in habits.forced_prefixes
        self._can_search = ToolName.SEARCH in habits.tools.offered

    def check_task(self, task: Task) -> None:
        if not self._can_search:
            raise InvalidInput(
                f"spec.distill.teacher: search-and-quote needs {ToolName.SEARCH} among the offered tools"
            )

    def mode_for(self, task: Task, rng: random.Random) -> Mode:
        draw, options = rng.random(), self._options
        if not (self._has_modes and task.answers) or draw >= options.instant_share + options.reasoning_share:
            return Mode.AGENTIC
        return Mode.INSTANT if draw < options.instant_share else Mode.REASONING

    def reply(self, prompt: RolePrompt) -> str:
        task = prompt.task
        if prompt.role is not TeamRole.THINKER:
            return {
                TeamRole.SOLVER: f"I will go by what I remember.\nANSWER: {task.answers[0]}",
                TeamRole.PLANNER: "PLAN: Search, then quote.",
                TeamRole.SEARCH: f"QUERY: {' '.join(task.question.split())}",
                TeamRole.VERIFIER: "SCORE: 4",
            }[prompt.role]
        if prompt.last_result is None:
            return "SEARCH: the question"
        quoted = [answer for answer in task.answers if answer.casefold() in prompt.last_result.casefold()]
        return f"ANSWER: {quoted[0]}" if quoted else "STOP: The results do not show the answer."
