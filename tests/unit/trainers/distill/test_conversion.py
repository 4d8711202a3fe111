"""Recorded runs become trajectories, and the filters decide which are worth it."""

import json
import random

import pytest

from afm.agent.dialects import dialect_named
from afm.core.tasks import Task
from afm.core.teacher_run import StepKind, TeacherRun, TeacherStep, ToolExchange
from afm.core.trajectory import Author, Mode, StopReason, Verdict, model_text
from afm.recipe.agent import AgentSpec
from afm.recipe.distill import DistillSpec, OverlapSpec, TeamRole
from afm_trainers.distill.conversion import Unconvertible, convert
from afm_trainers.distill.decontamination import HeldOutIndex
from afm_trainers.distill.filters import filters_of, reason_to_drop, repeats_of
from afm_trainers.distill.routing import route_of
from afm_trainers.distill.team.replies import OutOfFormat, calls_in, split_at_choice, split_at_marker

DIALECTS = ["a2fm", "web", "mhqa", "code"]


def habits_of(dialect):
    return AgentSpec(dialect=dialect, limits={"steps": 100}).habits()


def said(act, text="", **fields):
    return TeacherStep(act=act, text=text, **fields)


def exchange(tool, result="found", **arguments):
    return ToolExchange(tool=tool, arguments_json=json.dumps(arguments), result=result)


def called(*exchanges):
    return TeacherStep(act=StepKind.CALL, exchanges=exchanges)


def searches(count):
    return [called(exchange("web_search", query=f"q{number}")) for number in range(count)]


def run_of(*steps, mode=Mode.AGENTIC, answer="42", **fields):
    fields = {"verdict": Verdict.CORRECT, "score": 1, **fields}
    return TeacherRun(question="Q?", mode=mode, steps=(*steps, said(StepKind.ANSWER, answer)), **fields)


WHOLE = run_of(
    said(StepKind.PLAN, "Look it up."),
    said(StepKind.MISFIRE, "I cannot help."),
    said(StepKind.THINK, "First a search."),
    called(exchange("web_search", "a hit", query="life")),
    said(StepKind.REFLECT, "Promising."),
    said(StepKind.SUGGEST, "41"),
    said(StepKind.CHECK, "Unsupported.", score=2),
    said(StepKind.PLAN, "Read the page."),
    called(
        exchange("crawl_page", "one", url="a:1", query="life"), exchange("crawl_page", "two", url="a:2", query="life")
    ),
    said(StepKind.SUGGEST, "42"),
    said(StepKind.CHECK, "Both say so.", score=4),
    said(StepKind.REVIEW, "Sound."),
)


async def test_a_teams_run_reads_as_the_web_agents_own():
    trajectory, stock_sentences = await convert(WHOLE, habits_of("web"))
    assert stock_sentences == 0
    assert " ".join(trajectory.text.split()) == (
        "<plan> Look it up. </plan> <think> First a search. </think> <web_search> life </web_search> "
        "<observation> a hit </observation> <reflection> Promising. </reflection> "
        "<suggested_answer> 41 </suggested_answer> <double_check> Unsupported. Score: 2 </double_check> "
        "<plan> Read the page. </plan> <crawl_page> a:1|a:2 </crawl_page> <observation> one two </observation> "
        "<suggested_answer> 42 </suggested_answer> <double_check> Both say so. Score: 4 </double_check> "
        "<answer> 42 </answer>"
    )
    assert [part.author for part in trajectory.segments] == ["prompt", "model", "tool", "model", "tool", "model"]


def random_run(chance):
    def step(number):
        words = f"w{number}w {chance.choice(['', '</answer>', '<plan>', '</think>', '</tool_call>', chr(0)])}"
        if (
            act := chance.choice([act for act in StepKind if act is not StepKind.ANSWER] + [StepKind.CALL] * 2)
        ) is not StepKind.CALL:
            return said(act, words, score=chance.choice([None, 1, 4]) if act is StepKind.CHECK else None)
        kinds = [("web_search", "query"), ("crawl_page", "url"), ("code_execute", "code"), ("stock", "item")]
        chosen = enumerate(chance.sample(kinds, chance.randint(1, 3)))
        return called(
            *(exchange(tool, f"r{number}.{at} </observation>", **{key: f"x{number}"}) for at, (tool, key) in chosen)
        )

    return run_of(*map(step, range(chance.randint(0, 8))))


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_any_run_passes_any_dialects_check_and_loses_no_word_or_result(dialect):
    chance, habits = random.Random(dialect), habits_of(dialect)
    for _ in range(300):
        run = random_run(chance)
        trajectory, _ = await convert(run, habits)
        assert dialect_named(dialect).is_well_formed(trajectory.mode, trajectory.segments)
        assert trajectory.answer == "42"
        assert [call.name for call in trajectory.tool_calls] == [made.tool for made in run.exchanges]
        results = "".join(part.text for part in trajectory.segments if part.author is Author.TOOL)
        assert all(made.result.split()[0] in results for made in run.exchanges)
        for step in (step for step in run.steps if step.text.startswith("w")):
            assert (step.text.split()[0] in model_text(trajectory.segments)) != (
                step.act in (StepKind.MISFIRE, StepKind.REVIEW)
            )


@pytest.mark.parametrize(
    ("run", "mode"),
    [
        (run_of(mode=Mode.INSTANT), Mode.INSTANT),
        (run_of(said(StepKind.THINK, "6*7"), mode=Mode.REASONING), Mode.REASONING),
        (run_of(said(StepKind.PLAN, "Recall it.")), Mode.REASONING),
        (WHOLE, Mode.AGENTIC),
    ],
)
async def test_an_a2fm_trajectory_opens_with_its_modes_forced_prefix(run, mode):
    habits = habits_of("a2fm")
    trajectory, _ = await convert(run, habits)
    assert trajectory.mode is mode
    assert trajectory.text.startswith(habits.forced_prefixes[mode])


async def test_a_missing_step_is_bridged_by_a_thought_before_a_stock_sentence():
    code = called(exchange("code_execute", "42", code="print(input())", stdin="42\n"))
    trajectory, stock = await convert(
        run_of(said(StepKind.THINK, "Run it."), code, said(StepKind.THINK, "Good.")), habits_of("code")
    )
    assert (stock, json.loads(trajectory.tool_calls[0].arguments_json)["stdin"]) == (0, "42\n")
    assert "<plan>\nRun it.\n</plan>" in trajectory.text
    assert "<reflection>\nGood.\n</reflection>" in trajectory.text
    assert (await convert(run_of(code), habits_of("code")))[1] == 2


async def test_a_tag_inside_a_json_call_keeps_its_meaning():
    code = "print('</tool_call></answer>')"
    trajectory, _ = await convert(run_of(called(exchange("code_execute", code=code))), habits_of("a2fm"))
    assert json.loads(trajectory.tool_calls[0].arguments_json) == {"code": code}
    assert model_text(trajectory.segments).count("</tool_call>") == 1


@pytest.mark.parametrize(
    ("run", "dialect", "reason"),
    [
        (run_of(called(exchange("code_execute", code="print('</code>')"))), "code", "call_changed"),
        (run_of(called(exchange("crawl_page", url="a:1|2"))), "web", "call_changed"),
        (run_of(*searches(1), *searches(1)), "web", "call_refused"),
        (run_of(*searches(100)), "a2fm", "step_limit"),
        (run_of(mode=Mode.INSTANT, answer="word " * 301), "a2fm", "ill_formed"),
        (run_of(answer="a </answer> b"), "mhqa", "holds_tags"),
    ],
)
async def test_a_run_that_a_dialect_would_falsify_is_refused(run, dialect, reason):
    with pytest.raises(Unconvertible) as refusal:
        await convert(run, habits_of(dialect))
    assert refusal.value.args[0] == reason


def filters(verifier="exact", **given):
    return filters_of(DistillSpec(team={"model": "chat/a"}, filters=given), verifier, "a2fm")


REFLECTED = said(StepKind.REFLECT, "Fine.")


@pytest.mark.parametrize(
    ("run", "settings", "expected"),
    [
        (run_of(*searches(5), REFLECTED), {}, None),
        (run_of(*searches(4), REFLECTED), {}, ("complexity", "few_interactions")),
        (run_of(*searches(4), REFLECTED), {"agentic": {"minInteractions": 4}}, None),
        (run_of(*searches(5), REFLECTED, verdict=Verdict.WRONG), {}, ("quality", "wrong")),
        (run_of(*searches(5), *searches(1), REFLECTED), {}, ("quality", "redundant_calls")),
        (run_of(*searches(5), REFLECTED, violation="Made up."), {}, ("quality", "violation")),
        (run_of(*searches(5)), {"verifier": "math"}, ("reflection", "no_reflection")),
        (run_of(mode=Mode.INSTANT), {"verifier": "math"}, None),
        (run_of(mode=Mode.REASONING), {"verifier": "math", "instant": {"minWords": 2}}, None),
        (run_of(mode=Mode.REASONING), {"reasoning": {"minWords": 2}}, ("quality", "too_short")),
        (run_of(mode=Mode.INSTANT, score=0.6), {"instant": {"minScore": 0.7}}, ("quality", "low_score")),
        (run_of(mode=Mode.INSTANT, verdict=Verdict.UNSCORED), {}, ("quality", "unverified")),
        (run_of(mode=Mode.INSTANT, stop_reason=StopReason.REFUSED), {}, ("teacher", "refused")),
    ],
)
def test_filters(run, settings, expected):
    drop = reason_to_drop(run, filters(**settings), random.Random(0))
    assert (drop and (drop.stage, drop.reason)) == expected


def test_half_of_the_runs_without_reflection_are_kept_and_corrected_ones_count_twice():
    run, usual = run_of(*searches(5)), filters()
    assert 450 < sum(not reason_to_drop(run, usual, random.Random(seed)) for seed in range(1000)) < 550
    assert (repeats_of(WHOLE, usual), repeats_of(run_of(said(StepKind.CHECK, score=3)), usual)) == (2, 1)
    assert repeats_of(WHOLE, filters(agentic={"lowCheck": 1})) == 1


@pytest.mark.parametrize(
    ("solved", "mode", "always"),
    [((1, 3, 2), Mode.REASONING, False), ((2, 2, 2), Mode.INSTANT, False), ((0, 3, 4), Mode.AGENTIC, True)],
)
def test_a_task_takes_its_most_accurate_mode_and_the_cheapest_among_equals(solved, mode, always):
    verdicts = (Verdict.WRONG, Verdict.CORRECT)
    runs = [
        run_of(mode=m, verdict=verdicts[n < right]) for m, right in zip(Mode, solved, strict=True) for n in range(4)
    ]
    route = route_of(runs[::-1])
    assert (route.mode, route.is_always_solved) == (mode, always)
    assert not route_of([run_of()]).is_always_solved


def test_overlap_sees_through_small_changes_and_past_a_shared_instruction():
    rule = "Choose the one option below that answers the question best, and reply with its letter and nothing else. "
    story = (
        "A baker in the town of Keld sells 14 loaves each morning and twice as many rolls as loaves at noon. How many?"
    )
    questions = [story, "北京是哪个国家的首都？", *(f"{rule}Is {number} prime?" for number in range(5))]
    held_out = HeldOutIndex(
        [("a set", [Task(id=str(n), question=q, answers=["a"]) for n, q in enumerate(questions)])], OverlapSpec()
    )
    assert held_out.match(f"Solve: {story.upper()[:-10]} What is the total?") == "task '0' of a set"
    assert held_out.match("北京是哪个国家的首都?") == "task '1' of a set"
    assert held_out.match(f"{rule}is 3 prime") == "task '5' of a set"
    short = HeldOutIndex([("a set", [Task(id="0", question="who wrote the novel emma", answers=["a"])])], OverlapSpec())
    assert short.match("Answer briefly.\n\nQuestion: Who wrote the novel Emma?")
    assert not short.match("Who wrote the novel Emma Brown?", maybe_wrapped=False)
    assert not held_out.match(f"{rule}Is 7 prime?")
    assert not held_out.match("A baker in the town of Keld sells cakes. How many?")


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("So.\nANSWER: 4", ("So.", "ANSWER", "4")),
        ("So.\n**Final Answer:** 4", ("So.", "ANSWER", "4")),
        ("So.\n**ANSWER: 4**", ("So.", "ANSWER", "4")),
        ("**ANSWER: Paris**.\n\nLet me know if I can help!", ("", "ANSWER", "Paris")),
        ("ANSWER: **2**3**", ("", "ANSWER", "2**3")),
        ("ANSWER: Here:\n\n```py\na = 1\n\nb = 2\n```\nDone.", ("", "ANSWER", "Here:\n\n```py\na = 1\n\nb = 2\n```")),
        ("I should look. SEARCH: cats", ("I should look.", "SEARCH", "cats")),
        (
            "Answer: 3?\nNo.\nANSWER:\n```py\nanswer: int = 4\n```",
            ("Answer: 3?\nNo.", "ANSWER", "```py\nanswer: int = 4\n```"),
        ),
    ],
)
def test_a_marker_is_found_as_models_write_it(reply, expected):
    assert split_at_marker(reply, ["SEARCH", "ANSWER"]) == expected


@pytest.mark.parametrize("reply", ["I'm sorry, I can't help with that.", "SCORE:", "SCORE: 10", "SCORE: high", ""])
def test_a_reply_without_its_marker_or_choice_is_out_of_format(reply):
    with pytest.raises(OutOfFormat):
        split_at_choice(reply, "SCORE", ("1", "2", "3", "4"))


@pytest.mark.parametrize("reply", ["It holds.\nSCORE: 4", "SCORE: 4\nIt holds.", "**Score:** 4/4 - It holds."])
def test_a_reason_is_kept_on_either_side_of_its_choice(reply):
    assert split_at_choice(reply, "SCORE", ("3", "4")) == ("It holds.", "4")


@pytest.mark.parametrize(
    "line", ["**URL: https://a.example/x**", 'URL: "https://a.example/x"', "URL: https://a.example/x."]
)
def test_an_address_loses_the_marks_around_it(line):
    assert json.loads(calls_in(line, TeamRole.CRAWL, "", 1)[0].arguments_json)["url"] == "https://a.example/x"


async def test_a_long_streak_of_searches_is_broken_by_reflections_so_that_all_of_them_run():
    trajectory, stock_sentences = await convert(run_of(said(StepKind.PLAN, "Search."), *searches(9)), habits_of("web"))
    assert [call.error for call in trajectory.tool_calls] == [""] * 9
    assert (trajectory.text.count("<reflection>"), stock_sentences) == (2, 3)


def test_addresses_are_read_out_of_markdown():
    calls = calls_in(
        "1. URL: [A](https://a.example/x_(y))\n- **URL:** <https://b.example> (best)", TeamRole.CRAWL, "why", 1
    )
    assert [json.loads(call.arguments_json)["url"] for call in calls] == [
        "https://a.example/x_(y)",
        "https://b.example",
    ]
