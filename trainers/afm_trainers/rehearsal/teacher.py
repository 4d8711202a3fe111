"""The rehearsal world's scripted team. It reads its tools' real results, and over-thinks most easy questions."""

import random
import re
from itertools import accumulate

from afm.core.errors import InvalidInput
from afm.core.habits import Habits, ToolName
from afm.core.records import Share, Spec
from afm.core.tasks import Task
from afm.core.trajectory import Mode
from afm.recipe.distill import TeamRole
from afm_trainers.distill.team.prompts import RolePrompt
from afm_trainers.rehearsal.world import FACT, LOOKUP, PRODUCT, SUM

_LAST_WORD = re.compile(r"(\w+)\W*\Z")
_DOUBTS = (
    "But wait, could I be mixing it up with some other isle? Let me think again, to be safe. "
    "No, nothing else comes to mind. Yes, I am sure of it."
)
_REQUESTS = {FACT: "SEARCH: emblem {}", LOOKUP: "SEARCH: courier {}", PRODUCT: "CODE: {}"}


class RehearsalTeacher:
    class Options(Spec):
        instant_share: Share = 0.2
        """Of the facts. It reasons about half of the others, and searches for the rest."""

    def __init__(self, options: Options, habits: Habits) -> None:
        self._instant_share = options.instant_share
        self._can_search = ToolName.SEARCH in habits.tools.offered

    def check_task(self, task: Task) -> None:
        if task.tags not in ((FACT,), (SUM,), (LOOKUP,), (PRODUCT,)):
            raise InvalidInput("spec.distill.teacher: the rehearsal teacher knows only the rehearsal generator's tasks")

    def mode_for(self, task: Task, rng: random.Random) -> Mode:
        if task.tags != (FACT,):
            return Mode.REASONING if task.tags == (SUM,) else Mode.AGENTIC
        if rng.random() < self._instant_share:
            return Mode.INSTANT
        return Mode.AGENTIC if self._can_search and rng.random() < 0.5 else Mode.REASONING

    def reply(self, prompt: RolePrompt) -> str:
        task = prompt.task
        if prompt.role is TeamRole.SOLVER:
            return _sum(task.source) if task.tags == (SUM,) else _fact(task.source, task.answers[0], prompt.mode)
        if prompt.role is not TeamRole.THINKER:
            return {
                TeamRole.PLANNER: "PLAN: Compute." if task.tags == (PRODUCT,) else "PLAN: Search.",
                TeamRole.SEARCH: f"QUERY: {prompt.request}",
                TeamRole.CODE: f"```py\nprint({prompt.request})\n```",
                TeamRole.VERIFIER: "SCORE: 4",
            }[prompt.role]
        if prompt.last_result is None:
            return _REQUESTS[task.tags[0]].format(task.source)
        found = _LAST_WORD.search(prompt.last_result)
        return f"ANSWER: {found[1]}" if found else "STOP: The result is blank."


def _fact(island: str, emblem: str, mode: Mode) -> str:
    thoughts = f"I recall that {island} has the {emblem}. {_DOUBTS}\n" if mode is Mode.REASONING else ""
    return f"{thoughts}ANSWER: {emblem}"


def _sum(expression: str) -> str:
    terms = [int(term) for term in expression.split("+")]
    totals = list(accumulate(terms))
    steps = [f"{before}+{term}={after}" for before, term, after in zip(totals, terms[1:], totals[1:], strict=False)]
    return f"{','.join(steps)}\nANSWER: {totals[-1]}"
