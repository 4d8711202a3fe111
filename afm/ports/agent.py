"""The agent service: answers a question, or replies to a conversation, by running an episode."""

from collections.abc import AsyncIterator
from datetime import datetime
from enum import StrEnum
from typing import Protocol, Self

from pydantic import Field, NonNegativeFloat, model_validator

from afm.core.cost import Usage
from afm.core.habits import MAX_TOOLS, ToolId
from afm.core.messages import CallerTools, Conversation, Message, Messages, Role, why_no_reply_can_follow
from afm.core.records import Label, Record, Request, Seed, Text, is_empty
from afm.core.trajectory import Mode, SamplingChanges, Segment, Source, StopReason, ToolCall, Trajectory
from afm.ports.model import MAX_TOP_LOGPROBS, JsonSchema, StopString
from afm.ports.requests import PutFeedbackRequest, RequestId
from afm.ports.reward import Selection

MAX_SAMPLES = 32
MAX_ANSWER_STOPS = 4


class ToolChoice(Record):
    names: tuple[ToolId, ...] = Field(default=(), max_length=MAX_TOOLS)


class AskRequest(Request):
    question: Text = ""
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
    messages: Messages = ()
    caller_tools: CallerTools = ()
    tool_choice: str = Field(default="auto", pattern=r"^(auto|none|required|function:.{1,128})$")
    json_schema: JsonSchema = ""
    stop: tuple[StopString, ...] = Field(default=(), max_length=MAX_ANSWER_STOPS)
    top_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    count_only: bool = False
    prefill: Text = ""
    max_thinking_tokens: int | None = Field(default=None, ge=0, lt=2**32)

    @model_validator(mode="after")
    def _can_be_answered(self) -> Self:
        if not self.messages:
            if not self.question.strip():
                raise ValueError("question: Must not be blank")
        elif self.question:
            raise ValueError("question: Give either a question or messages")
        elif not self.count_only and (reason := why_no_reply_can_follow(self.messages)):
            raise ValueError(f"messages: {reason}")
        elif not any(message.content.strip() for message in self.messages):
            raise ValueError("messages: Every message is blank")
        return self

    @property
    def conversation(self) -> Conversation:
        """As the model sees it: without the caller's tools, if it may call none."""
        messages = self.messages or Conversation.of(self.question).messages
        tools = () if self.tool_choice == "none" else self.caller_tools
        return Conversation.model_construct(messages=messages, tools=tools)


class TokenLogprob(Record):
    text: str = ""
    logprob: float = 0.0


class AnswerToken(TokenLogprob):
    likeliest: tuple[TokenLogprob, ...] = ()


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
    answer_tokens: tuple[AnswerToken, ...] = Field(default=(), exclude_if=is_empty)

    @property
    def message(self) -> Message:
        """The reply, to append to the conversation. It has the calls that the caller is to run, if there are any."""
        own = self.trajectory.messages[self.trajectory.given_messages :]
        if own and own[-1].role is Role.ASSISTANT and (self.trajectory.pending_calls or not own[-1].tool_calls):
            return own[-1]
        return Message(role=Role.ASSISTANT, content=self.answer)


class AskStreamRequest(Record):
    ask: AskRequest


class TextPart(StrEnum):
    REASONING = "reasoning"
    CONTENT = "content"


class AskStreamResponse(Record):
    """Exactly one field is set, apart from `part`, which describes `text`."""

    mode: Mode | None = None
    segment: Segment | None = None
    tool_call: ToolCall | None = None
    result: AskResponse | None = None
    text: str | None = None
    part: TextPart | None = None
    tool_result: Message | None = None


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
