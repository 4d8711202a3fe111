import pytest

from afm.ports.reward import ScoreRequest
from afm.trajectory import Verdict
from afm_services.reward.service import Verifiers


@pytest.mark.parametrize(
    ("verifier", "prediction", "answers", "score"),
    [
        ("exact", " The  Eiffel tower. ", ["Louvre", "Eiffel Tower"], 1),
        ("exact", "“U.S.”", ["US"], 1),
        ("exact", "**1,000**", ["1000"], 1),
        ("exact", "Ｃａｆe\u0301", ["café"], 1),
        ("exact", "1914-1918.", ["1914–1918"], 1),
        ("exact", "A", ["a"], 1),
        ("exact", "the", ["A"], 0),
        ("exact", "", ["A"], 0),
        ("exact", "!", ["?"], 0),
        ("exact", "-5", ["5"], 0),
        ("exact", "1.5", ["15"], 0),
        ("exact", "1/2", ["12"], 0),
        ("exact", "Eiffel", ["Eiffel Tower"], 0),
        ("f1", "Eiffel", ["Eiffel Tower"], 2 / 3),
        ("f1", "tower tower tower tower", ["Eiffel Tower"], 1 / 3),
        ("f1", "word " * 20_000, ["other"], 0),
    ],
    ids=range(16),
)
async def test_scores(verifier, prediction, answers, score):
    result = await Verifiers().score(ScoreRequest(verifier=verifier, prediction=prediction, answers=answers))
    assert result.score == pytest.approx(score)
    assert result.verdict is (Verdict.CORRECT if score >= 0.5 else Verdict.WRONG)
