"""A teacher run: the record of a teacher's work on one task. It is in no dialect until it is rendered for SFT."""

from enum import StrEnum
from itertools import pairwise
from typing import Literal

from pydantic import Field

from afm.core.cost import Usage
from afm.core.messages import Message, Role, ToolDescription, last_summary
from afm.core.records import Prose, Record, Share, is_empty
from afm.core.trajectory import Branch, Hit, Mode, StopReason, Trajectory, Verdict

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

    @property
    def shown(self) -> str:
        return self.result or (self.error and f"Error: {self.error}")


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


class TeacherTurn(Record):
    """What the user said at one point of a conversation, and where the work on it starts."""

    asked: tuple[Message, ...] = ()
    """With any system messages. The first turn's also hold whatever came before, such as a greeting."""
    logged: tuple[Message, ...] = ()
    """The work as a log has it in messages. Where there are none, the steps stand for them."""
    first_step: int = Field(default=0, ge=0)


class TeacherRun(Record):
    version: Literal[1] = 1
    id: Prose = ""
    origin: Prose = ""
    """The teacher's name, or the file and line that it was imported from."""
    task_id: Prose = ""
    question: Prose
    """A logged conversation's first."""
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
    turns: tuple[TeacherTurn, ...] = Field(default=(), exclude_if=is_empty)
    """Empty where the question is all that was said."""
    tools: tuple[ToolDescription, ...] = Field(default=(), exclude_if=is_empty)
    """Those that a log describes, or its environment's."""
    environment: Prose = Field(default="", exclude_if=is_empty)
    """The name of the task's, if it has one."""
    is_folded: bool = Field(default=False, exclude_if=is_empty)
    """Whether the steps are those of a program's agents, which the student is to take alone with its own tools."""
    conversations: tuple[Branch, ...] = Field(default=(), exclude_if=is_empty)
    """Those of a program's agents, where the student is to learn each as it was. The steps then only describe them."""

    def steps_by_turn(self) -> list[tuple[TeacherTurn, tuple[TeacherStep, ...]]]:
        turns = list(self.turns or [TeacherTurn()])
        if not any(message.role is Role.USER for message in turns[0].asked):
            asked = (*turns[0].asked, Message(role=Role.USER, content=self.question))
            turns[0] = turns[0].model_copy(update={"asked": asked})
        ends = [*(turn.first_step for turn in turns[1:]), len(self.steps)]
        return [(turn, self.steps[turn.first_step : end]) for turn, end in zip(turns, ends, strict=True)]

    @property
    def answer(self) -> str:
        return next((step.text for step in reversed(self.steps) if step.act is StepKind.ANSWER), "")

    @property
    def exchanges(self) -> list[ToolExchange]:
        return [exchange for step in self.steps for exchange in step.exchanges]

    @property
    def usage(self) -> Usage:
        return sum((step.usage for step in self.steps), Usage())


def reply_starts(trajectory: Trajectory) -> list[int]:
    """For a teacher run that was converted to a tag dialect: the index of the message that begins each branch."""
    messages, given = trajectory.messages, trajectory.given_messages
    turns = [index for index in range(given, len(messages)) if messages[index].role is Role.ASSISTANT]
    return [
        index
        for before, index in pairwise([given, *turns])
        if index == given
        or messages[index - 1].role in (Role.SYSTEM, Role.USER)
        or last_summary(messages[before:index]) is not None
    ]
