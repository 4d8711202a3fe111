"""The interface of a verifier, and the score that it returns."""

from collections.abc import Awaitable, Callable

from afm.core.records import Record, Share
from afm.ports.reward import ScoreRequest


class VerifierScore(Record):
    score: Share
    reason: str = ""


Verifier = Callable[[ScoreRequest], Awaitable[VerifierScore]]
