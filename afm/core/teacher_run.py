"""A teacher run: the record of a teacher's work on one task. It is in no dialect until it is rendered for SFT."""

from enum import StrEnum
from typing import Literal

from pydantic import Field

from afm.core.cost import Usage
from afm.core.records import Prose, Record, Share
from afm.core.trajectory import Hit, Mode, StopReason, Verdict

MAX_STEPS = 10_000


class StepKind(StrEnum):
    THINK = "think"
    PLAN = "plan"
    CALL = "call"
    REFLECT = "reflect"
    SUGGEST = "suggest"
    CHECK = "check"
    ANSWER = "answer"
    REVIEW = "review"
    """Of the finished run. It never reaches the student."""
    MISFIRE = "misfire"
    """A reply that was out of format. It is paid for, and never reaches the student."""


class ToolExchange(Record):
    """One call of a tool, and what came back."""

    tool: Prose
    arguments_json: Prose = "{}"
    """An object. The built-in tools have their own names and arguments here, whatever a team called them."""
    result: Prose = ""
    hits: tuple[Hit, ...] = ()
    error: Prose = ""
    """Why the call was not run."""


class TeacherStep(Record):
    act: StepKind
    agent: Prose = ""
    """Who acted: a role of our team, or the name in an imported log."""
    model: Prose = ""
    brief: Prose = ""
    """What the agent was asked for, beside the question."""
    saw: tuple[int, ...] = ()
    """The earlier steps that were in its context."""
    text: Prose = ""
    exchanges: tuple[ToolExchange, ...] = ()
    """A call's, made side by side."""
    score: int | None = Field(default=None, ge=1, le=4)
    """A check's. From 3 up, the suggested answer stands."""
    usage: Usage = Field(default_factory=Usage)


class TeacherRun(Record):
    version: Literal[1] = 1
    id: Prose = ""
    origin: Prose = ""
    """The teacher's name, or the file and line that it was imported from."""
    task_id: Prose = ""
    question: Prose
    answers: tuple[Prose, ...] = ()
    """The known ones, if any."""
    mode: Mode
    steps: tuple[TeacherStep, ...] = Field(default=(), max_length=MAX_STEPS)
    stop_reason: StopReason = StopReason.ANSWERED
    stop_detail: Prose = ""
    verdict: Verdict = Verdict.UNSCORED
    score: Share = 0.0
    violation: Prose = ""
    """What a reviewer found against the instructions."""
    seconds: float = 0.0

    @property
    def answer(self) -> str:
        return next((step.text for step in reversed(self.steps) if step.act is StepKind.ANSWER), "")

    @property
    def exchanges(self) -> list[ToolExchange]:
        return [exchange for step in self.steps for exchange in step.exchanges]

    @property
    def usage(self) -> Usage:
        return sum((step.usage for step in self.steps), Usage())
