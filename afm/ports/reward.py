from typing import Literal, Protocol

from pydantic import Field

from afm.records import Label, Record, Request, Share, Text
from afm.trajectory import Verdict

VerifierName = Literal["exact", "f1"]


class ScoreRequest(Request):
    run: Label = ""
    verifier: VerifierName = "exact"
    question: Text = ""
    prediction: Text = ""
    answers: tuple[Text, ...] = Field(min_length=1, max_length=1000)


class ScoreResponse(Record):
    verdict: Verdict
    score: Share = 0.0


class Reward(Protocol):
    async def score(self, request: ScoreRequest) -> ScoreResponse: ...
