from typing import Annotated, Protocol

from pydantic import AfterValidator, Field

from afm.records import Name, Record, Share, Text
from afm.shaping import Conduct, Shaping
from afm.trajectory import Verdict
from afm.upstream import Upstream, UpstreamRequest

MAX_ANSWER_CHARACTERS = 32_000_000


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


class Reward(Protocol):
    async def score(self, request: ScoreRequest) -> ScoreResponse: ...

    async def check_verifier(self, request: CheckVerifierRequest) -> None: ...
