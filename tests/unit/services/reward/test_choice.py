"""The `choice` verifier. The cases are model-labelled."""

import pytest

from afm.core.errors import InvalidInput
from afm.ports.reward import ChooseRequest, ScoreRequest
from afm_services.reward.choice import picked_letter

AIR = "Which gas is most of the air?\nA. Oxygen\nB. Argon\nC. Carbon dioxide\nD. Nitrogen\nAnswer with the letter."

PICKS_D = [
    "Answer: D\n<think>Or is the answer A",
    "The answer is A. Actually, D is correct.",
    *("The commonest is **D. Nitrogen**, at about 78%.", "The commonest is:\n\n**D. Nitrogen**\n\nIt makes up 78%."),
    *("**D. Nitrogen**\n\nHere's why:\n- A. Oxygen: 21%\n- B. Argon: 1%", "Answer: A\nWait, no, it's D."),
    *(
        "D",
        "d",
        "(D)",
        "[D]",
        "D.",
        "D)",
        "(d)",
        "**D**",
        "*D*",
        "`D`",
        "$D$",
        "'D'",
        '"D"',
        "Ｄ",
        " D\r\n",
        "Option D",
    ),
    *(r"\boxed{D}", r"\boxed{\text{D}}", r"$\boxed{\textbf{(D)}}$", r"\[ \boxed{\mathrm{D}} \]", r"\boxed{d}"),
    *(r"\boxed{\textbf{(D) }\text{Nitrogen}}", r"\boxed{\text{D. Nitrogen}}", r"The answer is $\boxed{D}$."),
    *("Answer: D", "ANSWER: $D$", "answer: d", "**Answer:** D", "**Answer**: (D)", "Answer:\nD", "Answer - D"),
    *("## Final Answer\n\n**D**", "The answer is (D).", "The correct answer is: **D. Nitrogen**", "#### D"),
    *("The correct option is D", "The best answer is option D.", "The answer to this question is D", "Answer D"),
    *("<answer>D</answer>", '{"answer": "D"}', "<think>A or B?</think>D", "答案：D", "答案是D。", "故选D"),
    *("D. Nitrogen", "D: Nitrogen", "D - Nitrogen", "D (Nitrogen)", "Nitrogen (D)", "D\n\nIt makes up 78%."),
    *("I choose D.", "I'd go with D", "I think it's D.", "D is correct.", "Option D is the correct answer."),
    *("A is wrong. B is wrong. So D.", "A and B are too rare.\n\nD", "A is tempting, but D is correct."),
    *("This corresponds to option D.", "D, because A is only a fifth.", "D, not A or B", "D. A gas that is inert."),
    "Answer: D. Options A, B and C are incorrect.",
    "Answer: D\n\nA. Oxygen is a fifth.\nB. Argon is a hundredth.",
    "Answer: D\nI hope that this answer is a help.",
    "At first I thought the answer is A. Wait, that is a fifth. The answer is D.",
    r"\boxed{A} was my guess, but no: \boxed{D}",
    "Answer: D. Air holds nitrogen, and also oxygen or argon.",
    "The answer is D. A, B and C are true, and the question asks for the false one.",
    "The answer is D. Option A is also a gas, but it is rarer.",
    "**D. Nitrogen**\n\nExplanation:\n- A. Oxygen: 21%\n- B. Argon: 1%",
    "Answer: D\n\nWhy the others are wrong:\nA. Oxygen\nB. Argon",
    *("Answer: <D>", "‘D’", "Nitrogen is the commonest gas."),
    "Answer: A\nFinal answer: D",
    "Let me weigh them.\nA. Oxygen\nB. Argon\nC. Carbon dioxide\nD. Nitrogen\n\nAnswer: D",
    "word " * 50_000 + "\nAnswer: D",
]
PICKS_NONE = [
    *("<think>Answer: D", "<think>A?</think><think>The answer is D"),
    *("Answer: D or Z", "D/Z", r"\boxed{D, Z}", "One that is wrong is D. Nitrogen, at 78%."),
    *(
        "",
        "A, D",
        "D, A",
        "A or D",
        "D or A",
        "D and A",
        "D/A",
        "AD",
        "A D",
        "D\nA",
        "A-D",
        "(A) (D)",
        "d or a",
        "D或A",
    ),
    *(r"\boxed{A, D}", r"\boxed{D} or \boxed{A}", r"\boxed{A}\boxed{D}", r"\boxed{\text{D or A}}", r"A or \boxed{D}"),
    *("Answer: D or A", "Answer: A\nAnswer: D", "The answer is either A or D.", "Both A and D", "Answer: (D), (A)"),
    *("D, or maybe A", "D (possibly A)", "Answer: D. Or perhaps A.", "The answer is D, but it could be A."),
    *("Answer: D. A is also correct.", "D or A, not B", "It is A or it is D.", "It could be A. It could be D."),
    *("Not D", "The answer is not D.", "D is wrong.", "It is not D", "I don't know.", "Definitely", "A gas."),
    *(
        "I don't think the answer is D.",
        "The answer is a gas.",
        "Answer: none of them",
        r"\boxed{}",
        "<think>D</think>",
    ),
    "Answer: D, or A if the air is wet.",
    "Answer: D. However, A could also be right in a lab.",
    *("Anything but D", "A is correct. D is correct.", "The answer is D if dry, A if wet"),
    "If it is dry, the answer is A; otherwise the answer is D.",
    "A. Oxygen\nB. Argon\nC. Carbon dioxide\nD. Nitrogen",
    "A. Oxygen is a fifth.\nB. Argon is a hundredth.\nC. Carbon dioxide is",
]


@pytest.mark.parametrize("question", [AIR, ""])
def test_every_clear_way_to_give_a_letter_is_read_and_no_hedge(question):
    replies = [reply for reply in PICKS_D + PICKS_NONE if question or "Nitrogen" not in reply]
    picks = {reply: picked_letter(question, reply) for reply in replies}
    assert {reply[-80:]: pick for reply, pick in picks.items() if pick != ("D" if reply in PICKS_D else None)} == {}


@pytest.mark.parametrize(
    ("options", "picks"),
    [
        (
            ["Oxygen", "Argon", "Carbon dioxide", "Nitrogen"],
            {"nitrogen.": "D", "The answer is Nitrogen": "D", "Most of it is nitrogen.": "D", "A": "A", "a": "A"}
            | {"Oxygen or nitrogen": None, "Nitrogen, oxygen": None, "D. Oxygen": None, "Not nitrogen": None}
            | {"Nitrogen dioxide": None, "E": None, "The answer is A because it burns.": "A", "A Oxygen": "A"},
        ),
        (
            ["Vitamin D", "B cells", "E. coli", "Both A and B"],
            {"Vitamin D": "A", "A. Vitamin D": "A", "E. coli": "C", "D. Both A and B": "D", "Both A and B": "D"},
        ),
        (["B", "A", "AB", "O"], {"A": "A", "A. B": "A", "AB": "C", "O": "D"}),
        (["AA", "Aa", "aa", "aa"], {"Aa": "B", "aa": None, "D. aa": "D"}),
        (
            ["1", "-1", "1.5", r"$\frac{1}{2}$"],
            {"1": "A", "-1": "B", r"\boxed{1.5}": "C", r"\boxed{\dfrac{1}{2}}": "D", "12": None, "1.25": None}
            | {"Answer: -1": "B", "1 or -1": None, "Answer: C\nIt is 1 + 0.5, or 3/2.": "C"},
        ),
        (list("0123456789"), {"I": "I", "The answer is (I).": "I", "I think it is J": "J", "I am unsure": None}),
    ],
)
def test_an_options_own_text_counts_where_it_is_unambiguous(options, picks):
    shown = [f"{letter}. {text}" for letter, text in zip("ABCDEFGHIJ", options, strict=False)]
    question = "\n".join(["An example:", "A. Yes", "B. No", "Which?", *shown])
    assert {reply: picked_letter(question, reply) for reply in picks} == picks


def test_a_later_letter_that_is_no_option_takes_the_answer_back():
    for reply in ("Answer: D\nAnswer: E", "The answer is D. Final answer: (E)", "Answer: D\n**Answer:** E. Helium"):
        assert picked_letter(AIR, reply) is None, reply
    for reply in ("Answer: E\nAnswer: D", "Answer: E\nWait, no, it's D.", "Answer: D\nThe answer is N2, a gas."):
        assert picked_letter(AIR, reply) == "D", reply


async def test_the_service_scores_and_votes_by_letter(services):
    async def score(prediction, *answers):
        request = ScoreRequest(verifier="choice", question=AIR, prediction=prediction, answers=answers)
        return (await services.reward.score(request)).score

    assert [await score(prediction, "D") for prediction in ("Answer: D", "Answer: A", "A, D")] == [1, 0, 0]
    assert await score("D", "Nitrogen") == await score("D", "D. Nitrogen", r"\boxed{D}") == 1
    assert await score("Hm. " * 5000 + "Answer: D", "D") == 1
    for prediction in ("D", "Hm. " * 5000):
        with pytest.raises(InvalidInput, match="'Helium' is neither"):
            await score(prediction, "Helium")
    candidates = ("A or B", "A or B", "A or B", "A", "Answer: D", "Nitrogen")
    vote = await services.reward.choose(ChooseRequest(verifier="choice", question=AIR, candidates=candidates))
    assert vote.index == 4
