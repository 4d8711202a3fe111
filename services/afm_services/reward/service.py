import asyncio

from afm.ports.reward import ScoreRequest, ScoreResponse
from afm.trajectory import Verdict
from afm_services.reward.text_match import exact_match, word_f1, words_of

CORRECT_FROM = 0.5
_QUICK_CHARACTERS = 10_000
_VERIFIERS = {"exact": exact_match, "f1": word_f1}


class Verifiers:
    async def score(self, request: ScoreRequest) -> ScoreResponse:
        # A thread costs more than scoring a usual answer, but a long one must not hold up other calls.
        if len(request.prediction) * len(request.answers) + sum(map(len, request.answers)) < _QUICK_CHARACTERS:
            return _score(request)
        return await asyncio.to_thread(_score, request)


def _score(request: ScoreRequest) -> ScoreResponse:
    predicted = words_of(request.prediction)
    score = max(_VERIFIERS[request.verifier](predicted, words_of(answer)) for answer in request.answers)
    return ScoreResponse(verdict=Verdict.CORRECT if score >= CORRECT_FROM else Verdict.WRONG, score=score)
