"""The record of an episode."""

from enum import StrEnum

from pydantic import Field

from afm.records import Label, Record, Share, Spec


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


class Verdict(StrEnum):
    CORRECT = "correct"
    WRONG = "wrong"
    UNSCORED = "unscored"


class Sampling(Spec):
    temperature: float = Field(default=1.0, ge=0, le=10)
    """0 is greedy."""
    top_p: float = Field(default=1.0, gt=0, le=1)


class Segment(Record):
    """A stretch of text by one author. Sampled ids are the record: their text is never tokenised again."""

    author: Author
    text: str = ""
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    weight_version: int | None = None


class ToolCall(Record):
    name: str = ""
    arguments_json: str = ""
    error: str = ""
    """Why the call was not run."""


class Trajectory(Record):
    id: Label = ""
    run: Label = ""
    stage: Label = ""
    task_id: Label = ""
    question: str = ""
    model: Label = ""
    dialect: Label = ""
    tokenizer_fingerprint: Label = ""
    sampling: Sampling = Field(default_factory=Sampling)
    forced_mode: Mode | None = None
    mode: Mode | None = None
    segments: tuple[Segment, ...] = ()
    tool_calls: tuple[ToolCall, ...] = ()
    answer: str = ""
    stop_reason: StopReason
    stop_detail: str = ""
    well_formed: bool = False
    verdict: Verdict = Verdict.UNSCORED
    score: Share = 0.0
    seconds: float = 0.0

    @property
    def text(self) -> str:
        """Everything after the prompt."""
        return "".join(segment.text for segment in self.segments if segment.author is not Author.PROMPT)
