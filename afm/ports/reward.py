"""The reward service: scores an answer with a verifier, and chooses among several answers."""

from enum import StrEnum
from typing import Annotated, Protocol

from pydantic import AfterValidator, Field, NonNegativeFloat

from afm.core.records import MAX_ANSWER_CHARACTERS, Name, Record, Share, Text
from afm.core.reward_shaping import Conduct, Shaping
from afm.core.trajectory import Verdict
from afm.core.upstream import Upstream, UpstreamRequest

MAX_CANDIDATES = 256


def _fit_in_all(answers: tuple[str, ...]) -> tuple[str, ...]:
    if sum(map(len, answers)) > MAX_ANSWER_CHARACTERS:
        raise ValueError(f"At most {MAX_ANSWER_CHARACTERS:,} characters in all")
    return answers


class ScoreRequest(UpstreamRequest):
    verifier: Name = "exact"
    question: Text = ""
    prediction: Text = ""
    answers: Annotated[tuple[str, ...], Field(min_length=1, max_length=1000), AfterValidator(_fit_in_all)]
    shaping: Shaping = Field(default_factory=Shaping)
    conduct: Conduct = Field(default_factory=Conduct)


class ScoreResponse(Record):
    verdict: Verdict
    score: Share = 0.0
    reward: float = 0.0
    reason: str = ""


class CheckVerifierRequest(Record):
    verifier: Name = "exact"
    upstream: Upstream = Field(default_factory=Upstream)


class Selection(StrEnum):
    VOTE = "vote"
    JUDGE = "judge"


class ChooseRequest(UpstreamRequest):
    question: Text = ""
    candidates: Annotated[tuple[Text, ...], Field(min_length=1, max_length=MAX_CANDIDATES), AfterValidator(_fit_in_all)]
    selection: Selection = Selection.VOTE
    verifier: Name = "exact"
    max_cost: NonNegativeFloat | None = None


class ChooseResponse(Record):
    index: int = 0
    cost: float = 0.0


class Reward(Protocol):
    async def choose(self, request: ChooseRequest) -> ChooseResponse: ...

    async def score(self, request: ScoreRequest) -> ScoreResponse: ...

    async def check_verifier(self, request: CheckVerifierRequest) -> None: ...
