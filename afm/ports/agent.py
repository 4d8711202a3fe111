"""The agent service: answers a question by running an episode."""

from collections.abc import AsyncIterator
from datetime import datetime
from typing import Protocol

from pydantic import Field, NonNegativeFloat

from afm.core.cost import Usage
from afm.core.habits import MAX_TOOLS, ToolId
from afm.core.records import Label, Question, Record, Request, Seed
from afm.core.trajectory import Mode, SamplingChanges, Segment, Source, StopReason, ToolCall, Trajectory
from afm.ports.requests import PutFeedbackRequest, RequestId
from afm.ports.reward import Selection

MAX_SAMPLES = 32


class ToolChoice(Record):
    names: tuple[ToolId, ...] = Field(default=(), max_length=MAX_TOOLS)


class AskRequest(Request):
    question: Question
    model: Label = ""
    mode: Mode | None = None
    sampling: SamplingChanges = Field(default_factory=SamplingChanges)
    corpus: Label = ""
    seed: Seed | None = None
    tools: ToolChoice | None = None
    max_cost: NonNegativeFloat | None = None
    max_output_tokens: int | None = Field(default=None, ge=1, lt=2**32)
    samples: int = Field(default=1, ge=1, le=MAX_SAMPLES)
    selection: Selection = Selection.VOTE
    id: RequestId | None = None
    user: Label = ""
    store: bool | None = None


class AskResponse(Record):
    answer: str = ""
    mode: Mode | None = None
    stop_reason: StopReason
    model: str
    usage: Usage
    trajectory: Trajectory
    sources: tuple[Source, ...] = ()
    candidates: tuple[str, ...] = ()
    id: str = ""
    """What feedback names. Blank unless the request was stored."""


class AskStreamRequest(Record):
    ask: AskRequest


class AskStreamResponse(Record):
    """Exactly one field is set."""

    mode: Mode | None = None
    segment: Segment | None = None
    tool_call: ToolCall | None = None
    result: AskResponse | None = None
    text: str | None = None


class ListModelsRequest(Request):
    pass


class ServedModel(Record):
    name: str
    created: datetime | None = None


class SendFeedbackRequest(PutFeedbackRequest):
    pass


class Agent(Protocol):
    async def ask(self, request: AskRequest) -> AskResponse: ...

    def ask_stream(self, request: AskStreamRequest) -> AsyncIterator[AskStreamResponse]: ...

    async def list_models(self, request: ListModelsRequest) -> list[ServedModel]: ...

    async def send_feedback(self, request: SendFeedbackRequest) -> None: ...
