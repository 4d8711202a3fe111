"""The rehearsal world's scripted teacher. It reads its tools' real results, and over-thinks most easy questions."""

import random
import re
from collections.abc import Sequence
from itertools import accumulate

from afm.dialects.a2fm import call_block
from afm.dialects.blocks import block
from afm.errors import InvalidInput
from afm.habits import Habits, ToolName
from afm.records import Share, Spec
from afm.tasks import Task
from afm.trajectory import Author, Mode, Segment
from afm_trainers.rehearsal.world import FACT, LOOKUP, PRODUCT, SUM

_LAST_WORD = re.compile(r"(\w+)\W*</tool_response>")
_DOUBTS = (
    "But wait, could I be mixing it up with some other isle? Let me think again, to be safe. "
    "No, nothing else comes to mind. Yes, I am sure of it."
)


class RehearsalTeacher:
    class Options(Spec):
        instant_share: Share = 0.2
        """Of the facts. It reasons about half of the others, and searches for the rest."""

    def __init__(self, options: Options, habits: Habits) -> None:
        self._instant_share = options.instant_share
        self._openings = habits.forced_prefixes
        self._can_search = ToolName.SEARCH in habits.tools.offered

    def check_task(self, task: Task) -> None:
        if task.tags not in ((FACT,), (SUM,), (LOOKUP,), (PRODUCT,)):
            raise InvalidInput("spec.distill.teacher: the rehearsal teacher knows only the rehearsal generator's tasks")

    def write_turn(self, task: Task, context: Sequence[Segment], chance: random.Random) -> str:
        if context[-1].author is Author.TOOL:
            found = _LAST_WORD.search(context[-1].text)
            return block("answer", found[1]) if found else ""
        if task.tags == (FACT,):
            return self._fact(task.source, task.answers[0], chance)
        if task.tags == (SUM,):
            return self._sum([int(term) for term in task.source.split("+")])
        if task.tags == (LOOKUP,):
            return self._use("Search.", call_block(ToolName.SEARCH, query=f"courier {task.source}"))
        return self._use("Compute.", call_block(ToolName.CODE, code=f"print({task.source})"))

    def _fact(self, island: str, emblem: str, chance: random.Random) -> str:
        if chance.random() < self._instant_share:
            return self._openings[Mode.INSTANT] + block("answer", emblem)
        if self._can_search and chance.random() < 0.5:
            return self._use("Search.", call_block(ToolName.SEARCH, query=f"emblem {island}"))
        return self._reason(f"I recall that {island} has the {emblem}. {_DOUBTS}", emblem)

    def _sum(self, terms: list[int]) -> str:
        totals = list(accumulate(terms))
        steps = [f"{before}+{term}={after}" for before, term, after in zip(totals, terms[1:], totals[1:], strict=False)]
        return self._reason(",".join(steps), str(totals[-1]))

    def _reason(self, thoughts: str, answer: str) -> str:
        return f"{self._openings[Mode.REASONING]}{block('reasoning', thoughts)}\n{block('answer', answer)}"

    def _use(self, plan: str, call: str) -> str:
        return f"{self._openings[Mode.AGENTIC]}{block('plan', plan)}\n{call}"
