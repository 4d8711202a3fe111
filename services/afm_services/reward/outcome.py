from collections.abc import Awaitable, Callable

from afm.ports.reward import ScoreRequest
from afm.records import Record, Share


class Outcome(Record):
    score: Share
    reason: str = ""


Verifier = Callable[[ScoreRequest], Awaitable[Outcome]]
