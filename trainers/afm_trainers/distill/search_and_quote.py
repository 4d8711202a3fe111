"""A scripted teacher for any questions whose answers can be quoted from the corpus."""

import random
from collections.abc import Sequence
from typing import Self

from pydantic import model_validator

from afm.dialects.a2fm import call_block
from afm.dialects.blocks import block
from afm.errors import InvalidInput
from afm.habits import Habits, ToolName
from afm.records import Share, Spec
from afm.tasks import Task
from afm.trajectory import Author, Mode, Segment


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
        self._openings = habits.forced_prefixes
        self._can_search = ToolName.SEARCH in habits.tools.offered

    def check_task(self, task: Task) -> None:
        if not self._can_search:
            raise InvalidInput(
                f"spec.distill.teacher: search-and-quote needs {ToolName.SEARCH} among the offered tools"
            )

    def write_turn(self, task: Task, context: Sequence[Segment], chance: random.Random) -> str:
        if context[-1].author is Author.TOOL:
            quoted = [answer for answer in task.answers if answer.casefold() in context[-1].text.casefold()]
            return block("answer", quoted[0]) if quoted else "The results do not show the answer."
        answer = block("answer", task.answers[0])
        draw = chance.random()
        if draw < self._options.instant_share:
            return self._openings[Mode.INSTANT] + answer
        if draw < self._options.instant_share + self._options.reasoning_share:
            return f"{self._openings[Mode.REASONING]}{block('reasoning', 'I will go by what I remember.')}\n{answer}"
        plan = block("plan", "Search, then quote.")
        return f"{self._openings[Mode.AGENTIC]}{plan}\n{call_block(ToolName.SEARCH, query=task.question)}"
