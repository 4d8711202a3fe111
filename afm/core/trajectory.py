"""The record of an episode."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from afm.core.messages import Conversation, Message, ToolDescription
from afm.core.messages import ToolCall as ToolCall
from afm.core.records import Label, Prose, Record, Share, Spec, is_empty
from afm.core.rollouts import MAX_RECORDED_ITEMS

MAX_PART_SCORES = 32
MAX_EXPECTED_ANSWERS = 10
MAX_ATTACHMENTS = 64
MAX_ATTACHMENT_CHARACTERS = 500_000
MAX_ATTACHED_CHARACTERS = 2_000_000
CORRECT_FROM = 0.5


class Mode(StrEnum):
    INSTANT = "instant"
    REASONING = "reasoning"
    AGENTIC = "agentic"


class Author(StrEnum):
    PROMPT = "prompt"
    FORCED = "forced"
    MODEL = "model"
    TOOL = "tool"


class StopReason(StrEnum):
    ANSWERED = "answered"
    NO_ANSWER = "no_answer"
    BAD_FORMAT = "bad_format"
    STEP_LIMIT = "step_limit"
    TOKEN_LIMIT = "token_limit"
    TIME_LIMIT = "time_limit"
    OUTAGE = "outage"
    COST_LIMIT = "cost_limit"
    REFUSED = "refused"
    CRASHED = "crashed"


class Verdict(StrEnum):
    CORRECT = "correct"
    WRONG = "wrong"
    UNSCORED = "unscored"

    @classmethod
    def of(cls, score: float) -> "Verdict":
        return cls.CORRECT if score >= CORRECT_FROM else cls.WRONG


class Use(StrEnum):
    TRAINED = "trained"
    DROPPED = "dropped"
    HELD_OUT = "held_out"


_Temperature = Annotated[float, Field(ge=0, le=2)]  # vLLM and OpenAI take no more.
_TopP = Annotated[float, Field(gt=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class Sampling(Spec):
    temperature: _Temperature = 1.0
    """The sampling temperature. Higher values give more varied text, and 0 always picks the likeliest token."""
    top_p: _TopP = 1.0
    """Each token is drawn only from the likeliest tokens whose probabilities add up to this value. 1 allows every
    token."""
    presence_penalty: _Penalty = 0.0
    """The amount subtracted from the logit of any token that the model has already generated in this turn."""
    frequency_penalty: _Penalty = 0.0
    """The amount subtracted from a token's logit for each time that the model has already generated it in this turn."""


class SamplingChanges(Record):
    """What a caller wants otherwise than the checkpoint has it."""

    temperature: _Temperature | None = None
    top_p: _TopP | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None

    def applied_to(self, sampling: Sampling) -> Sampling:
        return sampling.model_copy(update=self.model_dump(exclude_none=True))


class TopLogprobs(Record):
    """The likeliest tokens at one place, likeliest first."""

    token_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()


class Segment(Record):
    """A stretch of text by one author. Sampled ids are the record: their text is never tokenised again."""

    author: Author
    text: Prose = ""
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    weight_version: int | None = None
    token_count: int = 0
    """In place of ids, for a chat model."""
    top_logprobs: tuple[TopLogprobs, ...] = Field(default=(), exclude_if=is_empty)
    """One for each sampled token, if the caller asked for them."""
    teacher_logprobs: tuple[float, ...] = Field(default=(), exclude_if=is_empty)
    """One for each sampled token, in RL with a teacher."""

    @property
    def size(self) -> int:
        return len(self.token_ids) or self.token_count


class Source(Record):
    url: Prose
    title: Prose = ""


class Hit(Record):
    """One result of a search."""

    url: str
    title: str = ""
    snippet: str = ""
    score: float = 0.0
    id: str = ""
    date: str = ""
    source: str = ""


class Branch(Record):
    """A token sequence that was only ever appended to. What the model wrote in an earlier branch is prompt here."""

    segments: tuple[Segment, ...] = ()
    messages: tuple[Message, ...] = Field(default=(), exclude_if=is_empty)
    """In a program's rollout, each branch has a conversation of its own."""
    given_messages: int = Field(default=0, ge=0, exclude_if=is_empty)
    """Each reply after these was sampled in this branch."""
    tools: tuple[ToolDescription, ...] = Field(default=(), exclude_if=is_empty)

    @property
    def conversation(self) -> Conversation:
        return Conversation.model_construct(messages=self.messages, tools=self.tools)


MediaType = Literal["text/plain", "text/x-diff", "image/png", "image/jpeg"]


class Attachment(Record):
    """What an environment shows to people and never to the model, such as a screenshot."""

    name: Label
    media_type: MediaType
    content: Annotated[Prose, Field(max_length=MAX_ATTACHMENT_CHARACTERS)] = ""
    """Text, or an image in base64."""
    step: int = Field(default=0, ge=0, lt=2**31)
    """How many of the model's actions the environment had taken: calls of its tools, and replies."""


class Trajectory(Record):
    id: Label = ""
    run: Label = ""
    stage: Label = ""
    task_id: Label = ""
    question: Prose = ""
    model: Label = ""
    dialect: Label = ""
    tokenizer_fingerprint: Label = ""
    sampling: Sampling = Field(default_factory=Sampling)
    forced_mode: Mode | None = None
    mode: Mode | None = None
    segments: tuple[Segment, ...] = ()
    """The last branch, which is usually the only one."""
    tool_calls: tuple[ToolCall, ...] = ()
    answer: Prose = ""
    stop_reason: StopReason
    stop_detail: Prose = ""
    well_formed: bool = False
    verdict: Verdict = Verdict.UNSCORED
    score: Share = 0.0
    seconds: float = 0.0
    sources: tuple[Source, ...] = ()
    shortened: bool = False
    messages: tuple[Message, ...] = Field(default=(), exclude_if=is_empty)
    """Those that were given, then the episode's own. A bare question in a tag dialect has only its segments."""
    given_messages: int = Field(default=0, ge=0, exclude_if=is_empty)
    """How many of the messages came before the episode. Training leaves those out."""
    tools: tuple[ToolDescription, ...] = Field(default=(), exclude_if=is_empty)
    """The caller's."""
    earlier_branches: tuple[Branch, ...] = Field(default=(), exclude_if=is_empty)
    part_scores: dict[Label, float] = Field(default_factory=dict, max_length=MAX_PART_SCORES, exclude_if=is_empty)
    attempt: int = Field(default=0, ge=0, lt=2**31, exclude_if=is_empty)
    step: int = Field(default=0, ge=0, lt=2**31, exclude_if=is_empty)
    """Of RL."""
    evaluation: Label = Field(default="", exclude_if=is_empty)
    use: Use | None = Field(default=None, exclude_if=is_empty)
    expected_answers: tuple[Prose, ...] = Field(default=(), max_length=MAX_EXPECTED_ANSWERS, exclude_if=is_empty)
    environment: Label = Field(default="", exclude_if=is_empty)
    """The name of the task's, if it has one. `tools` are then the environment's, apart from `program_tools`."""
    program_tools: tuple[Label, ...] = Field(default=(), max_length=MAX_RECORDED_ITEMS, exclude_if=is_empty)
    """In an environment, the names of the tools that a program brought."""
    attachments: tuple[Attachment, ...] = Field(default=(), max_length=MAX_ATTACHMENTS, exclude_if=is_empty)

    @property
    def branches(self) -> tuple[Branch, ...]:
        """Each sampled token is the model's in exactly one of them."""
        last = Branch.model_construct(
            segments=self.segments, messages=self.messages, given_messages=self.given_messages, tools=self.tools
        )
        return (*self.earlier_branches, last)

    @property
    def all_segments(self) -> tuple[Segment, ...]:
        return tuple(segment for branch in self.branches for segment in branch.segments)

    @property
    def conversation(self) -> Conversation:
        if not self.messages:
            return Conversation.of(self.question)
        return Conversation.model_construct(messages=self.messages, tools=self.tools)

    @property
    def pending_calls(self) -> tuple[ToolCall, ...]:
        """The calls to the caller's tools with which the episode ended. The answer then lists them as JSON."""
        return self.messages[-1].tool_calls if self.messages and self.stop_reason is StopReason.ANSWERED else ()

    @property
    def text(self) -> str:
        """Everything after the prompt."""
        return "".join(segment.text for segment in self.all_segments if segment.author is not Author.PROMPT)


def latest_attachments(attachments: Iterable[Attachment]) -> tuple[Attachment, ...]:
    """As many as a trajectory holds. How an episode ended matters most, so the earliest give way."""
    kept = list(attachments)[-MAX_ATTACHMENTS:]
    while sum(len(attachment.content) for attachment in kept) > MAX_ATTACHED_CHARACTERS:
        del kept[0]
    return tuple(kept)


def model_text(segments: Iterable[Segment]) -> str:
    """What the model wrote or was made to say."""
    return "".join(part.text for part in segments if part.author in (Author.FORCED, Author.MODEL))
