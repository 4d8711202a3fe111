"""Builds a teacher run step by step as a log is read, and reads the forms that logs give to text and token counts."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field

from afm.core.cost import Usage
from afm.core.errors import InvalidInput
from afm.core.messages import Message, ToolDescription
from afm.core.records import Prose, Record
from afm.core.teacher_run import MAX_STEPS, StepKind, TeacherStep, TeacherTurn, ToolExchange
from afm.core.trajectory import Mode, StopReason
from afm.readers.row import NOT_TEXT, as_json
from afm.readers.runs.foreign_tags import holds_call_and_result

NO_RESULT = "The log has no result for this call."


def json_of(value: Any) -> str:
    """Raises ValueError for a number that JSON does not have."""
    return json.dumps(json.loads(as_json(value)), ensure_ascii=False, allow_nan=False)


def is_content_parts(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(part, dict) and (part.get("type") in ("image", "image_url") or isinstance(part.get("text"), str))
        for part in value
    )


def text_of(value: Any) -> str:
    """Text, the text among content parts, or else the value as JSON."""
    if value is None or isinstance(value, str):
        return str(value or "")
    if isinstance(value, bytes):
        raise InvalidInput(NOT_TEXT)
    if is_content_parts(value):
        return "\n".join(part["text"] for part in value if part.get("text"))
    try:
        return json_of(value)
    except ValueError:
        return as_json(value)


LoggedText = Annotated[Prose, BeforeValidator(text_of)]


class LogRecord(Record):
    """A part of someone else's log, which holds more than is read."""

    model_config = ConfigDict(extra="ignore")


_Count = Annotated[int, Field(ge=0, lt=2**31)]


class TokenCounts(LogRecord):
    input_tokens: _Count | None = Field(None, validation_alias=AliasChoices("input_tokens", "prompt_tokens"))
    output_tokens: _Count | None = Field(None, validation_alias=AliasChoices("output_tokens", "completion_tokens"))


@dataclass
class RunBuilder:
    question: str = ""
    steps: list[TeacherStep] = field(default_factory=list)
    mode: Mode | None = None
    """Where the log names one."""
    stopped: tuple[StopReason, str] | None = None
    seconds: float = 0.0
    turns: list[TeacherTurn] = field(default_factory=list)
    tools: tuple[ToolDescription, ...] = ()

    def add_turn(self, asked: Iterable[Message], logged: Iterable[Message], work: "RunBuilder") -> None:
        self.turns.append(TeacherTurn(asked=tuple(asked), logged=tuple(logged), first_step=len(self.steps)))
        for step in work.steps:
            self._add(step)
        self.mode, self.stopped = self.mode or work.mode, self.stopped or work.stopped

    def add_text(self, act: StepKind, text: str, score: int | None = None) -> None:
        if text.strip():
            self._add(TeacherStep(act=act, text=text.strip(), score=score))

    def call(self, exchanges: list[ToolExchange]) -> None:
        ran = sum(not exchange.error for exchange in exchanges)
        self._add(TeacherStep(act=StepKind.CALL, exchanges=tuple(exchanges), usage=Usage(tool_calls=ran)))

    def attribute_steps(self, since: int, tokens: TokenCounts | None, model: str = "", agent: str = "") -> None:
        """Says who wrote the steps from `since` on. The last of them bears the tokens."""
        for index, step in enumerate(self.steps[since:], since):
            self.steps[index] = step.model_copy(update={"model": step.model or model, "agent": step.agent or agent})
        if tokens and self.steps:
            used = Usage(input_tokens=tokens.input_tokens or 0, output_tokens=tokens.output_tokens or 0)
            self.steps[-1] = self.steps[-1].model_copy(update={"usage": self.steps[-1].usage + used})

    @property
    def has_tokens(self) -> bool:
        return any(step.usage.input_tokens or step.usage.output_tokens for step in self.steps)

    def outcome(self) -> dict[str, Any]:
        """The fields of a recorded run that follow from its steps."""
        acts = {step.act for step in self.steps}
        thought = Mode.REASONING if acts - {StepKind.ANSWER, StepKind.MISFIRE} else Mode.INSTANT
        reason, detail = self.stopped or self._ending()
        mode = Mode.AGENTIC if StepKind.CALL in acts else self.mode or thought
        return {
            "steps": self.steps,
            "mode": mode,
            "stop_reason": reason,
            "stop_detail": detail,
            "seconds": self.seconds,
            "turns": self.turns,
            "tools": self.tools,
        }

    def _ending(self) -> tuple[StopReason, str]:
        if not self.steps or self.steps[-1].act is not StepKind.ANSWER:
            return StopReason.NO_ANSWER, "The log ends without an answer."
        if any(exchange.error == NO_RESULT for step in self.steps for exchange in step.exchanges):
            # Its answer may rest on what a student would never see.
            return StopReason.BAD_FORMAT, "The log lacks the result of a call."
        if any(holds_call_and_result(step.text) for step in self.steps if step.act is not StepKind.MISFIRE):
            # A student would learn to make up what tools return.
            return StopReason.BAD_FORMAT, "A call and its result stand in the model's text, in a form that is not read."
        return StopReason.ANSWERED, ""

    def _add(self, step: TeacherStep) -> None:
        if len(self.steps) == MAX_STEPS:
            raise InvalidInput(f"has more than {MAX_STEPS:,} steps")
        self.steps.append(step)
