"""What is read from a worked solution, and in which modes it is taught."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from afm.core.tasks import Task
from afm.core.trajectory import Mode
from afm.recipe.agent import AgentSpec
from afm.recipe.distill import TeamRole
from afm_trainers.distill.solutions import Solution, read_solution
from afm_trainers.distill.team.replies import split_at_marker
from afm_trainers.distill.worked_solutions import WorkedSolutions

WRITTEN = "She buys 3*4 = <<3*4=12>>12 figs.\nShe keeps 12-2 = <<12-2=10>>10.\n#### 10"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (WRITTEN, Solution("She buys 3*4 = 12 figs.\nShe keeps 12-2 = 10.", 2, "x1 = 3 * 4\nprint(x1 - 2)", 10)),
        ("( 9.0 - ( 1.0 + 2.0 ) )", Solution("1 + 2 = 3\n9 - 3 = 6", 2, "print(9 - (1 + 2))", 6, True)),
        ("x = 0.1 × -3 = -0.3", Solution("0.1 * -3 = -0.3", 1, "print(0.1 * -3)", 0.1 * -3, True)),
        ("Halve it. Then add 1.5 to that.", Solution("Halve it. Then add 1.5 to that.", 2)),
        ("<<2*2=4>>4, so <<4%3=1>>1", Solution("4, so 1", 2)),
        ("- 3 * 4\n- 12 - 2", Solution("- 3 * 4\n- 12 - 2", 2)),
        ("#### 10", None),
    ],
)
def test_a_solution_gives_its_working_and_its_calculations(text, expected):
    assert read_solution(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        *("9**9**9**9", "1/0", "__import__('os')", "()"),
        *("(" * 240 + "1" + ")" * 240, "1+" * 5000 + "1", "9" * 400, "-" * 499 + "1"),
    ],
)
def test_what_is_not_plain_arithmetic_is_only_text(text):
    assert read_solution(text) == Solution(text, 1)
    assert read_solution(f"So <<{text}=1>>1") == Solution("So 1", 1)


@pytest.mark.parametrize(
    ("solution", "agent", "shares"),
    [
        ("12 - 2", {}, {"instant": 0.8, "reasoning": 0.1, "agentic": 0.1}),
        (WRITTEN, {}, {"instant": 0.1, "reasoning": 0.8, "agentic": 0.1}),
        (None, {}, {"instant": 0.2, "agentic": 0.8}),
        (WRITTEN, {"tools": {"offered": []}}, {"instant": 0.2, "reasoning": 0.8}),
        ("12 - 3", {"tools": {"offered": ["code_execute"]}}, {"instant": 0.8, "reasoning": 0.2}),
        (WRITTEN, {"dialect": "code"}, {"agentic": 1}),
    ],
)
def test_most_tasks_are_taught_in_their_own_mode_and_the_rest_in_the_others(solution, agent, shares):
    teacher = WorkedSolutions(WorkedSolutions.Options(), AgentSpec.model_validate(agent).habits())
    task, rng = Task(id="a", question="How many?", answers=("10",), metadata={"solution": solution}), random.Random(0)
    drawn = Counter(teacher.mode_for(task, rng) for _ in range(1000))

    assert {mode: count / 1000 for mode, count in drawn.items()} == pytest.approx(
        {Mode(name): share for name, share in shares.items()}, abs=0.04
    )


def reply_of(role, solution, answer, last_result=None):
    teacher = WorkedSolutions(WorkedSolutions.Options(), AgentSpec().habits())
    task = Task(id="a", question="How much?", answers=(answer,), metadata={"solution": solution})
    return teacher.reply(SimpleNamespace(role=role, task=task, last_result=last_result))


@pytest.mark.parametrize(
    ("solution", "answer", "given"),
    [
        ("4 * 300", "$1,200", "$1,200"),
        ("4 * 300 + 1", "$1,200", "1201"),
        ("4 * 6 + 1", "24 €", "25"),
        ("3 / 2", "1,5", "1,5"),
    ],
)
def test_an_expression_gives_its_own_result_only_if_that_is_not_the_answer(solution, answer, given):
    assert reply_of(TeamRole.SOLVER, solution, answer).endswith(f"\nANSWER: {given}")


@pytest.mark.parametrize("ending", ["\nANSWER: 10", "\n**ANSWER:** 10", " STOP: at 10."])
def test_a_solutions_own_words_do_not_steer_the_team_after_a_search(ending):
    reply = reply_of(TeamRole.THINKER, f"Take 2 from 12.{ending}", "10", last_result="Nothing was found.")
    thought, marker, answer = split_at_marker(reply, ["SEARCH", "ANSWER", "STOP"])

    assert (thought.lower(), marker, answer) == (f"take 2 from 12.{ending.lower()}", "ANSWER", "10")
