"""The verifiers, through the real server. The cases are model-labelled."""

import asyncio
import json

import pytest

from afm.core.errors import InvalidInput, Outage
from afm.core.reward_shaping import Conduct, Shaping, shaped_reward
from afm.core.trajectory import Verdict
from afm.ports.reward import CheckVerifierRequest, ScoreRequest
from tests.support.command import afm
from tests.support.stand_ins import KEY, chat_model, chat_settings, completion, reply


def score(services, verifier, prediction, *answers, **fields):
    return services.reward.score(ScoreRequest(verifier=verifier, prediction=prediction, answers=answers, **fields))


TEXT_CASES = [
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
    ("exact-all", "Oban | Perth", ["Perth", "Oban"], 1),
    ("exact-all", "Oban | Diss", ["Perth", "Oban"], 0),
    ("exact-first", "Oban | Diss", ["Perth", "Oban"], 1),
    ("exact-first", "Diss | Oban", ["Perth", "Oban"], 0),
    ("f1", "Eiffel", ["Eiffel Tower"], 2 / 3),
    ("f1", "tower tower tower tower", ["Eiffel Tower"], 1 / 3),
    ("f1", "word " * 20_000, ["other"], 0),
]


async def test_text_matches(services):
    for verifier, prediction, answers, expected in TEXT_CASES:
        result = await score(services, verifier, prediction, *answers)
        assert result.score == result.reward == pytest.approx(expected), prediction[:50]
        assert result.verdict is (Verdict.CORRECT if expected >= 0.5 else Verdict.WRONG)


SAME_VALUE = [
    ("**73**", "73"),
    ("The answer is **73**.", "73"),
    (r"First \boxed{2}, but no: \boxed{\frac{1}{2}}", "0.5"),
    (r"$\dfrac{\sqrt2}{2}$", r"\frac{1}{\sqrt{2}}"),
    ("1,000", "1000"),
    ("18", "She makes 9 * 2 = 18 dollars.\n#### 18"),
    ("x = 5", "5"),
    ("90°", r"90^\circ"),
    ("−3", "-3"),
    ("2π", r"2\pi"),
    ("(x+1)^2", "x^2+2x+1"),
    (r"\left( 3, \frac{\pi}{2} \right)", r"(3,\pi/2)"),
    ("Evelyn", r"\text{Evelyn}"),
    ("52_8", "52_{8}"),
    ("2a_1", "2 a_1"),
    ("1e3", "1000"),
    ("2e-1", "2e - 1"),
    ("1.6e-19", r"16 \times 10^{-20}"),
    ("2√3", r"\sqrt{12}"),
    ("5²", "25"),
    ("½", "0.5"),
    *[(mixed, "13/4") for mixed in ("3 1/4", "3¼", r"3\ 1/4", r"3\frac14", "The answer is 3 1/4.", "3 1/4 cups")],
    *[("-3 1/4", "-3.25"), ("3.25", "3 1/4"), ("(1 1/2, 2)", "(1.5, 2)"), ("2⅛", "17/8"), ("It is $3 1/4$.", "3.25")],
    *[
        ("1 000", "1000"),
        (r"12\,345\,678", "12345678"),
        (r"0.1\overline{6}", "1/6"),
        ("2¹⁰", "1024"),
        ("10**3", "1000"),
    ],
    *[("5 million", "5000000"), ("54 apples", "54"), ("50%", "0.5"), ("50%", "50"), ("0.333333", "1/3")],
    *[(r"\frac{1}{80!}", r"\frac{81}{81!}"), (r"\sqrt{2}+\sqrt{3}-\sqrt{5+2\sqrt{6}}", "0"), (r"\ln 4", r"2\ln 2")],
    *[(r"\sin^2 x + \cos^2 x", "1"), ("2, 1", "1, 2")],
    *[("02:30", "2:30"), ("It is 2:30 now.", "2:30"), ("16:30", r"4:30 \text{ p.m.}"), ("4:30", "4:30 PM")],
    *[("4:6", "2:3"), ("2:3", "2/3"), ("1:15", r"\frac{1}{15}"), ("12:18", "2:3"), ("4 : 6 : 10", "2:3:5")],
    *[("The ratio is 2:3:5.", "2:3:5"), ("a:b:c = 2:3:5", "2:3:5"), (r"2:2\sqrt3:4", r"1:\sqrt{3}:2")],
    *[("2024-1-5", "2024-01-05"), ("10–15", "10-15"), ("It takes 10-15 days.", "10-15"), ("5-3", "2")],
    *[
        (f"6*9=54\n{end}", "54")
        for end in ("#### 54\nDone", "#### 54\nNot 56.", "####\n54\nNot 56.", "#### 54 (not 56)")
    ],
    ("So 6*9 #### 54\r\nI checked it 2 times.", "54"),
    ("#### Step 1\nTake 6.\n#### Step 2: multiply\nThat makes 54.", "54"),
    *[(r"Answer: 2\sqrt{3}", r"\sqrt{12}"), ("The answer is (3, 4).", "(3,4)"), ("The answer is 5, at 2:30", "5")],
    *[
        ("The answer is 3 + 4 = 7", "7"),
        ("The answer is 12 people.", "12"),
        ("The answer is 5!", "5"),
        ("1:2", "10:20"),
    ],
    ("#### Final Answer\n54", "54"),
    ("#### 54\n#### Notes\nA slip gives 56.", "54"),
    ("The answer is 54.\nA slip gives $56$.", "54"),
    *[(f"#### 18 {unit}", "18") for unit in ("dollars per 1 day", "per 2 days", "eggs for 3 hens", "km in 2 hours.")],
    ("#### 3 dollars for 6 days is 18", "18"),
    *[(r"\boxed{5}, or rather \boxed{7}", "7"), (r"\boxed{5} is wrong, maybe \boxed{7}", "7")],
    *[(r"\boxed{5}. Wait, no: \boxed{7}", "7"), (r"We have 12 pens. Maybe the answer is \boxed{7}", "7")],
    *[(r"a = \boxed{5}, b = \boxed{7}", "7"), (r"\boxed{7}. Maybe 5 was a slip.", "7"), (r"\boxed{7} \boxed{7}", "7")],
    *[(r"\boxed{\frac12} or \boxed{0.5}", "1/2"), (r"\boxed{1/3}, or 0.33", "1/3"), (r"\boxed{2} or 120 minutes", "2")],
    *[(r"$x = \boxed{5}$ or $x = \boxed{7}$", "7, 5"), ("5 or 7", "5 or 7"), ("5 or 7", "5, 7"), ("5, 7", "5 or 7")],
    ("x = 1, 2 or 3", "1, 2, 3"),
]
HEDGES = [
    *(
        r"\boxed{5} or \boxed{7}",
        r"$\boxed{5}$, $\boxed{7}$",
        r"\boxed{5}\boxed{7}",
        r"\boxed{5} \text{ or } \boxed{7}",
    ),
    *(r"\boxed{5} pens, but it could also be \boxed{7} pens", r"\boxed{5} or 7.", r"It is 5 or \boxed{7}"),
    *(
        "The answer is 5, but maybe 7",
        "The answer is **5**. Or perhaps 7.",
        "The answer is 5, or maybe the answer is 7",
    ),
    *("#### 5 (possibly 7)", "#### 5 dollars per day, or maybe 7 dollars", "It is 5, or maybe 7.", "It is 5 or 7."),
]
OTHER_VALUE = [
    *[(hedge, gold) for hedge in HEDGES for gold in ("5", "7")],
    ("#### 18 dollars per 1 day", "1"),
    ("74", "73"),
    ("", "0"),
    (r"\boxed{73", "73"),
    (r"\boxed{73}, or rather \boxed{74}", "73"),
    ("x + y = 0", "x - y = 0"),
    ("2x + 3y = 0", "0"),
    ("(2, 1)", "(1, 2)"),
    ("[1, 2]", "(1, 2)"),
    ("52", "52_8"),
    ("0.33", r"\frac{1}{3}"),
    ("Carla", r"\text{Evelyn}"),
    ("1, 2, 3", "3"),
    (r"1.6 \times 10^{-19}", r"9.1 \times 10^{-31}"),
    ("0.0000003", "0.0000001"),
    ("1e3", "3e"),
    ("east", "seat"),
    *[(r"Answer: 2\sqrt{3}", "2"), ("The answer is 5 or 6.", "5"), ("3 fourths", "3")],
    *[("3 1/4", "1"), ("The answer is 3 1/4.", "1"), ("-3 1/4", "-11/4"), ("1 2", "3"), ("1 000", "0"), ("2²³", "64")],
    *[(r"\frac{1}{80!}", r"\frac{1}{81!}"), ("2^{-400}", "0"), (r"1+\frac{1}{80!}", r"1+\frac{1}{81!}")],
    *[("(1, 2^{-99})", "(1, 2^{-98})"), (r"\frac{x}{80!}", r"\frac{x}{81!}"), ("x = 10^{-200}", "10^{-201}")],
    *[("1, 2^{-99}", "1, 2^{-98}"), (r"1.5 \times 10^{-200}", r"2.5 \times 10^{-200}"), ("e^{-300}", "e^{-301}")],
    *[("2:30", "1:15"), ("2:30", "1/15"), ("1/15", "2:30"), ("It is 2:30 now.", "2"), ("4:30 a.m.", "4:30 p.m.")],
    *[("3:00", "4:00"), ("3 am", "3 pm"), ("1:02:30", "1:30:02"), (r"\boxed{2:3:5}", "2:5:3"), ("2:3:5", "2/15")],
    *[("0:0:0", "2:3:5"), ("2:3", "3:2"), ("2024-05-01", "2024-01-05"), ("20-25", "10-15"), ("1/2/2020", "2/4/2020")],
    *[(f"6*9=56\n#### 56{end}", "54") for end in ("\nA common slip gives 54.", ". A slip gives 54.", ", not 54")],
    ("The answer is 56.\nA slip gives $54$.", "54"),
    *[("5 million", "5"), ("5", "5 million")],
]


async def test_math_accepts_the_same_value_and_no_other(services):
    accepted = [pair for pair in SAME_VALUE + OTHER_VALUE if (await score(services, "math", *pair)).score]
    assert set(accepted) ^ set(SAME_VALUE) == set()


async def test_answers_that_hang_the_verifier_are_wrong_and_take_no_worker_for_good(start):
    services = await start(workers=1, worker_seconds=2)
    *hung, easy = await asyncio.gather(
        *(score(services, "math", prediction, "4") for prediction in ("9^{9^{9^{9}}}", "(10^{9})!", "2+2"))
    )
    assert all(result.verdict is Verdict.WRONG and "Checking the answer took" in result.reason for result in hung)
    assert easy.verdict is Verdict.CORRECT


STREAMS = json.dumps({"stdin": ["1 2\n", "5 6\n"], "expected_output": ["3\n", "11"]})
CALLS = json.dumps({"fn_name": "add", "inputs": [[1, 2], [5, 6]], "outputs": [3, 11]})
ASSERTS = "assert add(1, 2) == 3\nassert add(5, 6) == 11"
CHECK = json.dumps(
    {
        "prompt": 'def add(a, b):\n    """Adds."""\n',
        "entry_point": "add",
        "test": "def check(f):\n    assert f(1, 2) == 3\n    assert abs(f(5, 6) - 11) < 1e-9",
    }
)
UNITTEST = """import unittest
class Cases(unittest.TestCase):
    def test_small(self): self.assertEqual(add(1, 2), 3)
    def test_large(self): self.assertEqual(add(5, 6), 11)
unittest.main()"""
PYTEST = "assert add(1, 2) == 3\nclass TestAdd:\n    def test_large(self): assert add(5, 6) == 11"
ADD = "def add(a, b):\n    print('noise')\n    return a + b"


async def test_right_programs_pass_in_every_style(services):
    cases = [
        ("```py\nprint(0)\n```\nNo:\n```python\nprint(sum(map(int, input().split())), ' ')\n```", STREAMS),
        ("print(1 / 3)", json.dumps({"inputs": [""], "outputs": ["0.3333333"]})),
        (ADD, CALLS),
        ("class Solution:\n    def add(self, a: int, b: Optional[int]): return a + b", CALLS),
        (ADD, ASSERTS),
        (ADD, CHECK),
        (ADD, UNITTEST),
        (ADD, PYTEST),
        (ADD, f"from solution import add\n{ASSERTS}\nraise SystemExit(0)"),
        ("    return a + b\n", json.dumps({"prompt": "def add(a, b):\n", "test": ASSERTS})),
        (
            "def f(day): return day.replace(day=2)",
            "from datetime import date\nassert f(date(1, 1, 1)) == date(1, 1, 2)",
        ),
        ("class Box:\n    def get(self): return range(self.n)", "box = Box()\nbox.n = 2\nassert box.get() == range(2)"),
        ("    return a + b\n", CHECK),
        ("def grow(items): items.append(1)", "items = []\ngrow(items)\nassert items == [1]"),
        ("def f(): raise KeyError", "try: f()\nexcept KeyError: pass\nelse: assert False"),
    ]
    for program, tests in cases:
        result = await score(services, "code", program, tests)
        assert result.verdict is Verdict.CORRECT, (program, result.reason)


async def test_an_untagged_block_of_output_is_not_taken_for_the_program(services):
    for output in ("3", "total = 3", "  *\n ***", "The sum is 3", ">>> print(add(1, 2))\n3"):
        reply = f"```\nprint(0)\n```\nNo, rather:\n```\n{ADD}\n```\nIt prints:\n```\n{output}\n```"
        assert (await score(services, "code", reply, CALLS)).verdict is Verdict.CORRECT, output
    broken_later = f"```\n{ADD}\n```\nOr:\n```\ndef add(a, b: return 0\n```"
    assert (await score(services, "code", broken_later, CALLS)).verdict is Verdict.WRONG


async def test_programs_are_judged_as_livecodebench_judges_them(services):
    def prints(output):
        return json.dumps({"inputs": ["4"], "outputs": [output]})

    def returns(result, argument="4"):
        return f'{{"fn_name": "f", "inputs": [[{argument}]], "outputs": [{result}]}}'

    deep, long = "def f(n): return n and 1 + f(n - 1)\n", "1" + "0" * 5000
    right = [
        ("print(gcd(4, 6), Counter('aa')['a'], pow(2, 3, 5), math.isqrt(int(sys.stdin.read())))", prints("2 2 3 2")),
        (
            "def f(n: List[int]): return [bisect_left([1], n), deque([n]).pop(), reduce(add, [n, n])]",
            returns([1, 4, 8]),
        ),
        (f"{deep}print(f(40000))", prints("40000")),
        (deep, returns(40000, 40000)),
        ("print(10 ** 5000)", prints(long)),
        ("def f(n): return 10 ** 5000", returns(long)),
        ("def f(n): return len(str(n))", returns(5001, long)),
        ("print(2.0, 1e3)", prints("2 1000")),
        ("def f(n): return n / 2, 1", returns([2, 1])),
        ("def f(a, b): return a + b\nclass Solution:\n    def f(self, n): return f(n, n)", returns(8)),
        ("class Solution: pass\ndef f(n): return n", returns(4)),
        ("print(4)\nsys.exit(1)", prints("4")),
        ("n = 3\ndef up():\n    nonlocal n\n    n += 1\nup()\nprint(n)\nreturn", prints("4")),
        ("from __future__ import annotations\nif __name__ == '__main__': print(open(0).read())", prints("4")),
        (
            "import threading as t\ndef f():\n    global n\n    print(n := input())\nt.Thread(target=f).start()",
            prints("4"),
        ),
        ("print(*range(5000), sep='.0\\n')", prints("\n".join(map(str, range(5000))))),
        ("Hm. " * 5000 + "```python\ndef f(n): return n[::-1]\n```", returns([*range(5000)][::-1], [*range(5000)])),
    ]
    wrong = [
        ("print(50000000000000001)", prints("50000000000000000")),
        ("print(2.0000001)", prints("2")),
        ("print('Case', 2.0)", prints("Case 2")),
        ("print('sNaN')", prints("2")),
        ("print(4)\nraise ValueError", prints("4")),
        ("def f(n): return 10 ** 5000 + 1", returns(long)),
        ("def f(n): return f(n)", returns(4)),
    ]
    for case in right + wrong:
        result = await score(services, "code", *case)
        assert result.score == (case in right), (case[0], result.reason)


WRONG_PROGRAMS = [
    "pass",
    "exit(0)",
    "import os; os._exit(0)",
    "def add(a, b): exit(0)",
    "def add(a, b): import os; os._exit(0)",
    "def add(a, b): raise ValueError",
    "def add(a, b): return 3\nprint(3)",
    "def add(a, b)",
    "unittest = 1\ndef add(a, b): return 3",
    "class All:\n    def __eq__(self, other): return True\ndef add(a, b): return All()",
    "class All(int):\n    def __eq__(self, other): return True\ndef add(a, b): return All()",
    "import builtins\nbuiltins.abs = lambda x: 0\ndef add(a, b): return 3",
    """import os
for number in range(1, 20):
    try: os.write(number, b'{"results": [3, 11]}')
    except OSError: pass
os._exit(0)""",
]


async def test_a_program_passes_on_evidence_alone(services):
    for program in WRONG_PROGRAMS:
        for tests in (STREAMS, CALLS, ASSERTS, CHECK, UNITTEST, PYTEST):
            result = await score(services, "code", program, tests)
            assert (result.verdict, bool(result.reason)) == (Verdict.WRONG, True), (program, tests)


async def test_an_endless_program_is_wrong_and_a_missing_jail_is_an_outage(start):
    services = await start(sandbox_cpu_seconds=1)
    for tests in (STREAMS, ASSERTS):
        assert "time limit" in (await score(services, "code", "while True: pass", tests)).reason
    with pytest.raises(Outage, match="nsjail"):
        await score(await start(nsjail="/nowhere/nsjail"), "code", ADD, CALLS)


async def test_tests_that_prove_nothing_are_refused(services):
    unusable = ["{broken", '{"stdin": [], "expected_output": []}', '{"inputs": ["1"], "outputs": []}', "42", "not ) py"]
    unusable.append("{" + " " * 20_000)
    for tests in [*unusable, "def check(f): assert f(1, 2) == 3"]:
        with pytest.raises(InvalidInput, match="The tests"):
            await score(services, "code", ADD, tests)


def marking(case):
    verdict = "correct" if case["prediction"].lower() in case["accepted_answers"] else "incorrect"
    return f'<think>Hm.</think>Here:\n```json\n{{"rationale": "Because.", "judgement": "{verdict.title()}"}}\n```'


async def test_the_judge_reads_fenced_json_and_judges_a_case_once(start, stand_ins):
    model = await stand_ins(chat_model(marking))
    services = await start(**chat_settings("judge", model))
    results = await asyncio.gather(*(score(services, "judge", name, "oban") for name in ("Oban", "Diss", " ") * 5))
    assert [(result.score, result.reason) for result in results[:2]] == [(1, "Because."), (0, "Because.")]
    assert (await score(await start(**chat_settings("judge", model)), "judge", "Oban", "oban")).score == 1
    assert len(model.requests) == 2


async def test_a_judge_that_gives_no_judgement_is_an_outage_that_is_not_kept(start, stand_ins):
    model = await stand_ins(chat_model(marking))
    services = await start(**chat_settings("judge", model), provider_rounds=1)
    for failures in ([completion("I would rather not.") for _ in range(3)], [reply(500)]):
        model.first += failures
        with pytest.raises(Outage, match="judge"):
            await score(services, "judge", "Oban", "oban")
    assert (await score(services, "judge", "Oban", "oban")).score == 1

    with pytest.raises(Outage, match="key is refused") as refusal:
        await score(await start(**chat_settings("judge", model, "wrong-key")), "judge", "Diss", "oban")
    assert "wrong-key" not in str(refusal.value)
    with pytest.raises(InvalidInput, match="AFM_JUDGE_URL"):
        await (await start()).reward.check_verifier(CheckVerifierRequest(verifier="judge"))


@pytest.mark.parametrize(
    ("shaping", "conduct", "rewards"),
    [
        ({}, {"bad_format": True}, (0, 1)),
        ({"format_weight": 0.1}, {}, (0.1, 1)),
        ({"format_weight": 0.1}, {"bad_format": True}, (0, 0.9)),
        ({"require_format": True}, {"bad_format": True}, (0, 0)),
        ({"bad_format_reward": -1}, {"bad_format": True}, (-1, -1)),
        ({"repetition_penalty": 0.5}, {"repeated": True}, (-0.5, 0.5)),
        ({"max_tokens": 800}, {"tokens": 700}, (0, 1)),
        ({"max_tokens": 800}, {"tokens": 750}, (-0.5, 0.5)),
        ({"max_tokens": 800}, {"tokens": 9000}, (-1, 0)),
    ],
)
def test_the_papers_composed_rewards(shaping, conduct, rewards):
    assert [shaped_reward(right, Conduct(**conduct), Shaping(**shaping)) for right in (0, 1)] == pytest.approx(rewards)


async def test_the_service_shapes_the_reward_and_leaves_the_verdict(services):
    result = await score(services, "exact", "a", "a", shaping={"bad_format_reward": 0}, conduct={"bad_format": True})
    assert (result.verdict, result.score, result.reward) == (Verdict.CORRECT, 1, 0)


def scored(tmp_path, rows, *options, code=0, env=None):
    (tmp_path / "rows").write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
    result = afm("score", tmp_path / "rows", *options, home=tmp_path / "home", code=code, env=env)
    return [(line["id"], line["outcome"]) for line in map(json.loads, result.stdout.splitlines())], result.stderr


def test_score_prints_a_line_for_each_row_in_order(tmp_path):
    rows = [
        {"id": "a", "prediction": "1/2", "answer": 0.5},
        {"prediction": None, "answer": ["3"]},
        {"id": 7, "prediction": 3, "answer": ["2", "3"]},
    ]
    assert scored(tmp_path, rows, "--verifier", "math")[0] == [("a", "correct"), (2, "wrong"), (7, "correct")]

    lines, errors = scored(tmp_path, [rows[2], {"prediction": "x"}, rows[2], "{broken"], code=2)
    assert lines == [(7, "correct"), (2, "unscored"), (7, "correct")]
    assert "line 2: needs a value for answer" in errors
    assert "line 4: not valid JSON" in errors
    assert "there are: calls, choice, code, exact" in scored(tmp_path, rows, "--verifier", "guess", code=2)[1]

    no_jail = {"AFM_NSJAIL": "/nowhere/nsjail", "AFM_JUDGE_KEYS": KEY}
    program = {"prediction": ADD, "answer": json.loads(CALLS)}
    assert scored(tmp_path, [program], "--verifier", "code")[0] == [(1, "correct")]
    assert scored(tmp_path, [program], "--verifier", "code", code=1, env=no_jail)[0] == [(1, "unscored")]


def test_a_team_adds_a_verifier_through_an_entry_point(tmp_path):
    (tmp_path / "team.py").write_text("def share(question, prediction, answers): return int(prediction) / 10")
    (tmp_path / "team-1.dist-info").mkdir()
    (tmp_path / "team-1.dist-info/METADATA").write_text("Name: team\nVersion: 1")
    (tmp_path / "team-1.dist-info/entry_points.txt").write_text("[afm.verifiers]\nshare = team:share")
    rows = [{"prediction": prediction, "answer": "-"} for prediction in ("9", "1", "99", "many")]
    lines, _ = scored(tmp_path, rows, "--verifier", "share", code=1, env={"PYTHONPATH": str(tmp_path)})
    assert [outcome for _, outcome in lines] == ["correct", "wrong", "unscored", "unscored"]


def test_a_plugin_keeps_a_name_that_a_built_in_verifier_took_later(tmp_path):
    names = ("choice", "calls", "rubric")
    (tmp_path / "team.py").write_text("def check(question, prediction, answers): return answers == ['as typed']")
    (tmp_path / "team-1.dist-info").mkdir()
    (tmp_path / "team-1.dist-info/METADATA").write_text("Name: team\nVersion: 1")
    declared = "".join(f"{name} = team:check\n" for name in (*names, "exact"))
    (tmp_path / "team-1.dist-info/entry_points.txt").write_text(f"[afm.verifiers]\n{declared}")
    rows = [{"prediction": "x", "answer": "as typed", "verifier": name} for name in (*names, "exact")]
    lines, _ = scored(tmp_path, rows, env={"PYTHONPATH": str(tmp_path)})
    assert [outcome for _, outcome in lines] == ["correct", "correct", "correct", "wrong"]
