"""The interface of a verifier, what it is given, and the score that it returns."""

import json
from collections.abc import Awaitable, Callable

from pydantic import Field

from afm.core.episode import Episode, PartScores
from afm.core.messages import Message, Role
from afm.core.records import Record, Share, is_empty
from afm.ports.reward import ScoreRequest


class VerifierScore(Record):
    score: Share
    reason: str = ""
    parts: PartScores = Field(default_factory=dict, exclude_if=is_empty)


Verifier = Callable[[ScoreRequest], Awaitable[VerifierScore]]


def episode_of(request: ScoreRequest) -> Episode:
    exchange = (
        Message(role=Role.USER, content=request.question),
        Message(role=Role.ASSISTANT, content=request.prediction),
    )
    return Episode(
        task_id=request.task_id,
        question=request.question,
        prediction=request.prediction,
        answers=request.answers,
        messages=request.messages or exchange,
        given_messages=request.given_messages if request.messages else 1,
        tools=request.tools,
        metadata=json.loads(request.metadata_json or "{}"),
        mode=request.mode,
        output_tokens=request.conduct.tokens,
        well_formed=not request.conduct.bad_format,
    )
