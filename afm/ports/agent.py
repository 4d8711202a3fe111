from collections.abc import AsyncIterator
from typing import Protocol

from afm.cost import Usage
from afm.records import Label, Question, Record, Request, Seed
from afm.trajectory import Mode, Sampling, Segment, StopReason, ToolCall, Trajectory


class AskRequest(Request):
    question: Question
    model: Label = ""
    mode: Mode | None = None
    sampling: Sampling | None = None
    corpus: Label = ""
    seed: Seed | None = None


class AskResponse(Record):
    answer: str = ""
    mode: Mode | None = None
    stop_reason: StopReason
    model: str
    usage: Usage
    trajectory: Trajectory


class AskStreamRequest(Record):
    ask: AskRequest


class AskStreamResponse(Record):
    """Exactly one field is set."""

    mode: Mode | None = None
    segment: Segment | None = None
    tool_call: ToolCall | None = None
    result: AskResponse | None = None


class Agent(Protocol):
    async def ask(self, request: AskRequest) -> AskResponse: ...

    def ask_stream(self, request: AskStreamRequest) -> AsyncIterator[AskStreamResponse]: ...
