"""The distill stage, with a stand-in teacher behind a real OpenAI-style route, and the real tools."""

import asyncio
import json
from collections import Counter
from itertools import compress
from types import SimpleNamespace

import pytest

from afm.core.errors import AfmError, Corrupt, Exhausted, InvalidInput, Outage
from afm.core.teacher_run import TeacherRun
from afm.core.trajectory import model_text
from afm.ports.store import GetLineageRequest, Kind
from afm.recipe.loading import load_recipe
from afm.runtime.settings import Settings
from afm.text.tokenizer import Tokenizer
from afm_cli.host.platform import open_platform
from afm_services.reward.service import RewardService
from afm_services.reward.verifier import VerifierScore, episode_of
from afm_trainers.core.run import Run
from afm_trainers.data.datasets import DataSet
from afm_trainers.data.stage import load_rl_tasks
from afm_trainers.distill.cost_estimate import describe_cost
from afm_trainers.distill.funnel import Funnel, outcomes_in
from afm_trainers.pipeline import runner
from afm_trainers.pipeline.preflight import check_recipe
from afm_trainers.sft.data import load_examples
from tests.support.chat import chat_entry
from tests.support.chat_models import our_tokenizer, write_chat_checkpoint
from tests.support.command import afm, afm_json
from tests.support.conversations import assistant, calls_and_results, user
from tests.support.runs import RecordedProgress
from tests.support.stand_ins import KEY, reply
from tests.support.team import USUAL, prompts_sent_to, sums, teacher, write_lines, write_recipe

TEAM = {"model": "chat/big"}
AGENTIC = {"team": TEAM, "routing": {"modes": ["agentic"], "tries": 1}}
INSTANT = {"team": TEAM | {"review": False}, "routing": {"modes": ["instant"], "tries": 1}}
NATIVE_WITH_CODE = {"dialect": "native", "tools": {"offered": ["code_execute"]}}
REPLY_DOLLARS = 0.00028 + 0.000084


@pytest.fixture
async def distiller(tmp_path, stand_ins):
    """Runs recipes on one home, with a teacher whose roles a test may replace."""
    server = await stand_ins(teacher())
    entry = chat_entry(server, key=KEY, patienceSeconds=0)
    settings = Settings(home=tmp_path / "home", chat_models={"big": entry, "small": entry | {"model": "b-model"}})
    async with open_platform(settings, "default") as platform:

        async def plan(tasks, **spec):
            recipe = load_recipe(write_recipe(tmp_path, tasks, **spec))
            run = Run(recipe, platform.services, platform.artifacts, RecordedProgress(), settings, platform.address)
            return run, await runner.plan(run, check_recipe(recipe.spec))

        async def distil(tasks, **spec):
            run, stages = await plan(tasks, **spec)
            await runner.execute(run, stages)
            dataset = await DataSet.fetch(platform.artifacts, "distilled")
            return SimpleNamespace(run=run, dataset=dataset, rows=list(dataset.trajectories()), **vars(await outcome()))

        async def outcome():
            folder = await platform.artifacts.fetch(Kind.RUNS, "distilled")
            outcomes = list(outcomes_in(folder))
            return SimpleNamespace(
                funnel=Funnel.load(folder),
                outcomes=outcomes,
                reasons=Counter((row.dropped_at, row.reason) for row in outcomes),
                runs=[TeacherRun.model_validate_json(row.run_json) for row in outcomes],
            )

        def set_roles(**roles):
            server.handler = teacher(**roles)

        yield SimpleNamespace(
            server=server, plan=plan, distil=distil, outcome=outcome, set_roles=set_roles, **vars(platform)
        )


async def test_each_role_has_its_own_context_and_model_and_the_recorder_keeps_the_cost(distiller):
    team = TEAM | {"roles": {"verifier": "chat/small"}, "prices": {"toolFees": {"code_execute": 0.01}}}
    team["modelPrices"] = {"chat/small": {"inputPerThousand": 1, "outputPerThousand": 0}}
    done = await distiller.distil(sums(6), distill=AGENTIC | {"team": team})
    (run,) = done.runs
    rounds = ["thinker", "code"] * 2
    agents = ["planner", *rounds, "reflector", *rounds, "reflector", *rounds[:2], "thinker", "thinker", "verifier"]
    assert [step.agent for step in run.steps] == [*agents, "thinker", "reviewer"]
    assert [made.result for made in run.exchanges] == ["201", "303", "406", "510", "615"]
    for step in run.steps:
        seen = {run.steps[index].agent for index in step.saw}
        assert seen <= {"code": {"code"}, "reflector": {"planner", "code"}, "planner": set()}.get(step.agent, seen)
        assert step.model == ("chat/small" if step.agent == "verifier" else "chat/big")

    prompts = prompts_sent_to(distiller.server)
    assert {prompt.role for prompt in prompts if prompt.model == "b-model"} == {"verifier"}
    assert not any("I add the next" in prompt.text for prompt in prompts if prompt.role in ("code", "reflector"))
    assert not any("615" in prompt.text for prompt in prompts[:-3])
    assert run.usage.full_cost == pytest.approx((len(prompts) - 1) * REPLY_DOLLARS + 1 + 5 * 0.01)
    assert done.run.results["distill"].details["dollars"] == pytest.approx(run.usage.full_cost)
    assert done.funnel.team_tokens_per_task == 1100 * (len(prompts) - 1)
    assert not [
        file for file in distiller.settings.home.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()
    ]


async def test_a_poor_rating_or_a_low_check_brings_a_new_plan_and_a_corrected_run_counts_twice(distiller):
    checks, ratings = iter(["Doubtful.\nSCORE: 2"]), iter(["Lost.\nRATING: poor"])
    distiller.set_roles(verifier=lambda prompt: next(checks, None), reflector=lambda prompt: next(ratings, None))
    done = await distiller.distil(sums(6), distill=AGENTIC)
    acts = " ".join(step.act for step in done.runs[0].steps)
    assert (acts.count("plan"), acts.count("reflect plan"), acts.count("check plan")) == (3, 1, 1)
    assert (done.funnel.kept, done.funnel.self_corrected, len(done.rows)) == (1, 1, 2)


async def test_a_teachers_failures_are_retried_or_recorded_and_never_become_data(distiller):
    def planner(prompt):
        if "200+" in prompt.question or ("100+" in prompt.question and "could not be used" not in prompt.text):
            return "I'm sorry, I can't help with that."
        if "300+" in prompt.question:
            return reply(200, {"choices": [{"message": {"refusal": "No."}, "finish_reason": "stop"}]})
        cut_off = {"choices": [{"message": {"content": "PLAN: Go st"}, "finish_reason": "length"}]}
        return reply(200, cut_off) if "400+" in prompt.question else "PLAN: With \0 in it."

    distiller.set_roles(
        planner=planner,
        thinker=lambda prompt: "STOP: Too hard." if "500+" in prompt.question else None,
        reviewer=lambda prompt: "It guessed.\nVERDICT: flawed" if "600+" in prompt.question else None,
    )
    distiller.server.first = [reply(429, Retry_After="0")]
    done = await distiller.distil(sums(6, 6, 6, 6, 6, 6, 2), distill=AGENTIC)
    assert {row.task_id: (row.dropped_at, row.reason) for row in done.outcomes} == {
        "100": ("", ""),
        "200": ("teacher", "bad_format"),
        "300": ("teacher", "refused"),
        "400": ("teacher", "token_limit"),
        "500": ("teacher", "no_answer"),
        "600": ("quality", "violation"),
        "700": ("complexity", "few_interactions"),
    }
    assert [(count.stage, count.entered) for count in done.funnel.stages[2:6]] == [
        *(("teacher", 7), ("complexity", 3), ("quality", 2), ("reflection", 1))
    ]
    (row,) = done.rows
    assert "sorry" not in row.text
    assert "With \0 in it." in row.text


async def test_the_default_filters_and_the_card_follow_each_tasks_own_verifier(distiller):
    tasks = [task | {"verifier": "math" if int(task["id"]) <= 600 else "exact"} for task in sums(*[2] * 12)]
    done = await distiller.distil(tasks, distill=AGENTIC | {"filters": {"agentic": {"minInteractions": 1}}})
    assert {row.reason for row in done.outcomes if int(row.task_id) <= 600} == {"no_reflection"}
    assert done.rows
    assert "the `exact` or `math` verifier" in (done.dataset.folder / "README.md").read_text()


async def test_only_the_tasks_that_met_an_outage_are_done_again(distiller):
    distiller.set_roles(instant=lambda prompt: reply(503) if "200+" in prompt.question else None)
    with pytest.raises(Outage, match=r"1 of the teacher's 3 tasks met an outage.*HTTP 503"):
        await distiller.distil(sums(2, 2, 2), distill=INSTANT)
    distiller.set_roles()
    distiller.server.requests.clear()
    assert len((await distiller.distil(sums(2, 2, 2), distill=INSTANT)).rows) == 3
    assert [prompt.question for prompt in prompts_sent_to(distiller.server)] == ["What is 200+201?"]


async def test_an_outage_costs_no_finished_try_and_a_few_are_retried_at_once(distiller):
    outages = iter([reply(401)])
    distiller.set_roles(
        instant="ANSWER: 0", reasoning=lambda prompt: next(outages, None) if "100+" in prompt.question else None
    )
    spec = {"team": TEAM | {"review": False}, "routing": {"tries": 1}}
    done = await distiller.distil(sums(*[2] * 20), distill=spec)
    assert (len(done.rows), len(distiller.server.requests)) == (20, 41)
    assert done.run.results["distill"].details["dollars"] == pytest.approx(40 * REPLY_DOLLARS)


async def test_a_reasoning_models_thinking_is_trained_on_and_its_last_answer_counts(distiller):
    beside = {"content": "ANSWER: 401", "reasoning_content": "Carry \ud800 none."}
    replies = {
        "100": "<think>Answer: 200? No.</think>Summed.\nANSWER: 201\n\nAnything else?",
        "200": reply(200, {"choices": [{"message": beside, "finish_reason": "stop"}]}),
        "300": "So.\nANSWER: 600\n\nWait.\nANSWER: 601",
    }
    distiller.set_roles(reasoning=lambda prompt: replies[prompt.question[8:11]])
    done = await distiller.distil(sums(2, 2, 2), distill=INSTANT | {"routing": {"modes": ["reasoning"], "tries": 1}})
    assert [[step.text for step in run.steps] for run in sorted(done.runs, key=lambda run: run.task_id)] == [
        ["Answer: 200? No.\n\nSummed.", "201"],
        ["Carry \N{REPLACEMENT CHARACTER} none.", "401"],
        ["So.\nANSWER: 600\n\nWait.", "601"],
    ]
    assert len(done.rows) == 3


async def test_a_mode_whose_runs_are_all_filtered_out_gives_way_to_the_next_best(distiller):
    wrong = iter(["Hm.\nANSWER: 0"])
    distiller.set_roles(instant="ANSWER: 0", reasoning=lambda prompt: next(wrong, None))
    done = await distiller.distil(sums(2), distill={"team": TEAM, "routing": {"tries": 2}})
    assert (done.reasons["complexity", "few_interactions"], [row.mode for row in done.rows]) == (2, ["reasoning"])


async def test_a_prober_that_gives_no_answers_makes_no_task_hard(distiller):
    distiller.set_roles(reasoning=lambda prompt: reply(400, {"error": {"message": "prompt is too long"}}))
    with pytest.raises(AfmError, match=r"3 of 3 tasks got no answer.*HTTP 400"):
        await distiller.distil(sums(2, 2, 2), distill=INSTANT | {"rlSelection": {"tasks": 1, "tries": 2}})


async def test_more_tasks_only_add_to_those_that_were_paid_for(distiller):
    for count in (5, 12, 25):
        await distiller.distil(sums(*[2] * 30), distill=INSTANT | {"maxTasks": count})
        assert len(distiller.server.requests) == count


async def test_a_task_is_taught_in_its_best_mode_and_always_solved_ones_are_thinned(distiller):
    tried = Counter()

    def reasoning(prompt):
        tried[prompt.question] += 1
        is_right = prompt.question.count("+") == 2 and tried[prompt.question] > 1
        return None if is_right else "Hm.\nANSWER: 0"

    distiller.set_roles(
        instant=lambda prompt: None if prompt.question.count("+") == 1 else "ANSWER: 0",
        reasoning=reasoning,
        thinker=lambda prompt: "STOP: No." if prompt.question.count("+") == 2 else None,
    )
    team = TEAM | {"modes": {"reasoning": "chat/small"}, "review": False}
    tasks = sums(3, 6, *[2] * 40)
    done = await distiller.distil(tasks, distill={"team": team, "routing": {"alwaysSolvedShare": 1}})
    assert {row.task_id: row.mode for row in done.rows if row.mode != "instant"} == {
        "100": "reasoning",
        "200": "agentic",
    }
    assert (len(done.rows), done.funnel.solved_tries) == (42, {3: 1, 4: 41})
    prompts = prompts_sent_to(distiller.server)
    assert {prompt.role for prompt in prompts if prompt.model == "b-model"} == {"reasoning"}
    assert {prompt.role for prompt in prompts if prompt.question.count("+") == 1} == {"instant"}

    thinned = await distiller.distil(tasks, distill={"team": team})
    assert "100" in {row.task_id for row in thinned.rows}
    assert 4 <= thinned.funnel.modes["instant"] <= 18
    assert len(distiller.server.requests) == len(prompts), "Other filters must not pay the teacher again"
    first, second = [await DataSet.fetch(distiller.artifacts, f"distilled:{version}") for version in (1, 2)]
    assert (len(list(first.trajectories())), second.artifact.id) == (42, thinned.dataset.artifact.id)


async def test_rl_gets_hard_tasks_that_sft_never_sees(distiller):
    distiller.set_roles(reasoning=lambda prompt: None if prompt.question.count("+") == 1 else "Hm.\nANSWER: 0")
    selection = {"tasks": 3, "tries": 4, "model": "chat/small"}
    done = await distiller.distil(sums(*[2, 3] * 6), distill=INSTANT | {"rlSelection": selection, "concurrency": 1})
    for_rl = {task.question for task in await load_rl_tasks(done.run)}
    assert [question.count("+") for question in for_rl] == [2, 2, 2]
    assert len(done.rows) == 9
    assert not for_rl & {row.question for row in done.rows}
    probes = Counter(prompt.question for prompt in prompts_sent_to(distiller.server) if prompt.model == "b-model")
    assert all(count == (4 if question in for_rl else 2) for question, count in probes.items())
    assert len(probes) == done.run.results["distill"].details["rl_selection"]["probed"] < 12


async def test_a_budget_stops_the_job_and_the_estimate_then_goes_by_what_was_done(distiller):
    tasks, spec = sums(*[2] * 40), INSTANT | {"concurrency": 1}
    spec["team"] = spec["team"] | {"prices": {"inputPerThousand": 1, "outputPerThousand": 0}}
    assert "40 tasks left to do: about $" in await describe_cost((await distiller.plan(tasks, distill=spec))[0])
    assert not distiller.server.requests
    with pytest.raises(Exhausted, match=r"maxDollars is spent: \$12.0000, with 12 of 40 tasks done"):
        await distiller.distil(tasks, distill=spec | {"maxDollars": 12})
    assert "28 tasks left to do: about $28.00" in await describe_cost((await distiller.plan(tasks, distill=spec))[0])
    assert len((await distiller.distil(tasks, distill=spec | {"maxDollars": 50})).rows) == 40
    assert len(distiller.server.requests) == 40


def logged(question, said, **more):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": said}], **more}


async def test_imports_are_checked_and_overlaps_duplicates_and_bad_lines_are_dropped(distiller, tmp_path):
    rows = [
        logged("what is 100+101?", "201"),
        '{"messages": [',
        logged("what is 100+101?", "201"),
        logged("What is 200+201?", "7"),
        logged("Who wrote Emma?", "Austen \0\ud800", answer="Austen"),
        logged("Who knows?", "Nobody"),
        logged("Is it held out?", "Yes", answer="Yes"),
    ]
    write_lines(tmp_path / "exam.jsonl", [{"question": "IS IT HELD OUT", "answer": "Yes"}, *sums(2, 2, 2)[2:]])
    write_lines(tmp_path / "log.jsonl", rows)
    spec = {"imports": [{"file": "log.jsonl"}], "overlap": {"sets": [{"file": "exam.jsonl"}]}}
    done = await distiller.distil(sums(2, 2, 2), distill=spec, splits={"verifier": "f1"})
    assert [row.reason for row in done.outcomes] == [
        *("", "bad_row", "same_text", "wrong", done.outcomes[4].reason, "unverified", "evaluation_set")
    ]
    assert done.runs[4].answer == "Austen \0\N{REPLACEMENT CHARACTER}"
    assert any("log.jsonl, line 2" in message for message in done.run.progress.messages)

    write_lines(tmp_path / "log.jsonl", rows[5:6])
    both = await distiller.distil(
        sums(2, 2, 2), distill=spec | INSTANT | {"imports": [{"file": "log.jsonl", "trusted": True}]}
    )
    assert both.reasons == {("", ""): 3, ("overlap", "evaluation_set"): 1}
    assert "taken on trust" in both.dataset.card
    assert len(distiller.server.requests) == 2
    assert {task.id for task in await load_rl_tasks(both.run)} == {"100", "200"}


async def test_a_data_set_has_a_card_and_a_lineage_and_damage_is_found(distiller):
    done = await distiller.distil(sums(2), distill=INSTANT)
    assert "1 rows from 1 runs, in the a2fm dialect" in done.dataset.card
    lineage = await distiller.services.store.get_lineage(GetLineageRequest(id=done.dataset.artifact.id))
    assert sorted(artifact.manifest.kind for artifact in lineage) == ["dataset", "runs", "tasks"]
    file = done.dataset.folder / "trajectories.parquet"
    damaged = bytearray(file.read_bytes())
    damaged[damaged.index(b"What is 100") - 2 : damaged.index(b"What is 100") + 3] = b"xxxxx"
    damaged[30:50] = bytes(20)
    file.chmod(0o600)
    file.write_bytes(damaged)
    with pytest.raises(Corrupt, match="is damaged"):
        list(done.dataset.trajectories())


@pytest.mark.parametrize(
    ("distill", "message"),
    [
        ({}, "spec.distill: Set team, teacher or imports"),
        ({"team": {"model": "chat/none"}}, "spec.distill.team: AFM_CHAT_MODELS has no entry 'none'"),
        ({"team": TEAM | {"modelPrices": {"big": {}}}}, "modelPrices: the team has no model 'big'"),
        ({"imports": [{"file": "none.jsonl"}]}, "spec.distill.imports.0.file: there is no file"),
        ({"team": TEAM, "filters": {"instant": {"minInteractions": 1}}}, "instant.minInteractions: Unknown field"),
    ],
)
async def test_a_wrong_section_is_refused_before_any_work(distiller, distill, message):
    with pytest.raises(InvalidInput, match=message):
        await distiller.plan(sums(2), distill=distill)


async def test_when_nothing_is_kept_every_run_can_still_be_looked_at(distiller):
    distiller.set_roles(instant="ANSWER: \x1b[31m0")
    with pytest.raises(AfmError, match=r"None of the 2 runs can be kept \(quality: wrong 2\)"):
        await distiller.distil(sums(2, 2), distill=INSTANT)
    home = distiller.settings.home
    listed = await asyncio.to_thread(afm_json, "funnel", "distilled", "--stage", "quality", "--task", "200", home=home)
    assert (listed["reason"], listed["run"]["question"]) == ("wrong", "What is 200+201?")
    shown = (await asyncio.to_thread(afm, "funnel", "distilled", "--id", listed["run"]["id"], home=home)).stdout
    assert "[0] answer by solver (chat/big)" in shown
    assert "Dropped at quality: wrong" in shown
    assert "\x1b" not in shown


COLOURS = {f"Isle{number}": colour for number, colour in enumerate(["red", "blue", "green", "grey"] * 2)}


@pytest.mark.parametrize("dialect", ["web", "code"])
async def test_a_recipe_in_a_role_dialect_distils_and_trains(distiller, tmp_path, dialect):
    pages = [
        {"title": isle, "url": f"isle:{isle}", "text": f"{isle} has a flag of {it}"} for isle, it in COLOURS.items()
    ]
    flags = [{"question": f"Which colour has {isle}?", "answer": colour} for isle, colour in COLOURS.items()]
    done = await distiller.distil(
        flags if dialect == "web" else sums(*[3] * 8),
        splits={"corpus": str(write_lines(tmp_path / "pages.jsonl", pages))},
        agent={"dialect": dialect, "instructions": "", "tools": {"searchResults": 1}},
        distill={"team": TEAM, "filters": {"agentic": {"minInteractions": 2}}},
        model={"scratch": {"layers": 1, "width": 32, "heads": 2}},
        sft={"epochs": 30, "batchSize": 8, "learningRate": 0.01},
    )
    assert (done.funnel.kept, done.funnel.with_stock_sentences) == (8, 0)
    tags = {"web": ("<crawl_page>", "<double_check>"), "code": ("<code>", "<reflection>")}[dialect]
    assert all(tag in row.text for row in done.rows for tag in tags)
    losses = done.run.results["sft"].details["losses"]
    assert losses[-1] < losses[0] / 4

    checkpoint = await distiller.artifacts.fetch(Kind.CHECKPOINT, done.run.artifact("sft", "checkpoint"))
    example = (await load_examples(done.run, 0)).train[0]
    trained = [token for token, is_trained in zip(example.token_ids, example.trained, strict=True) if is_trained]
    assert Tokenizer.load(checkpoint).decode(trained[:-1]) == model_text(done.rows[0].segments)
    assert json.loads((checkpoint / "afm_habits.json").read_text())["dialect"] == dialect


@pytest.mark.parametrize(("template", "thinks"), [("qwen3", True), ("qwen2_5", False)])
async def test_a_team_teaches_a_native_student_in_the_modes_that_it_has(distiller, tmp_path, template, thinks):
    def only_for(terms, usual):
        return lambda prompt: usual(prompt) if prompt.question.count("+") < terms else "I guess.\nANSWER: 0"

    distiller.set_roles(instant=only_for(2, USUAL["instant"]), reasoning=only_for(3, USUAL["reasoning"]))
    student = {"pretrained": str(write_chat_checkpoint(tmp_path / "student", template))}
    agent = {"dialect": "native", "tools": {"offered": ["code_execute"]}, "limits": {"contextLength": 4096}}
    spec = {"agent": agent, "model": student}
    done = await distiller.distil(sums(2, 3, 4), distill={"team": TEAM, "routing": {"tries": 1}}, **spec)

    rows = sorted(done.rows, key=lambda row: row.task_id)
    assert [row.mode for row in rows] == ["instant", "reasoning" if thinks else "agentic", "agentic"]
    assert any(prompt.role == "reasoning" for prompt in prompts_sent_to(distiller.server)) is thinks
    assert [message.role for message in rows[2].messages] == ["user", *["assistant", "tool"] * 3, "assistant"]
    assert ("Go step by step." in rows[2].messages[1].reasoning, rows[2].messages[-1].content) == (thinks, "1206")
    longest = max((await load_examples(done.run, 0)).train, key=lambda example: example.trained_tokens)
    trained = our_tokenizer(template).decode(list(compress(longest.token_ids, longest.trained)))
    assert (trained.count('{"name": "code_execute"'), "tool_response" in trained) == (3, False)
    assert trained.endswith("1206<|im_end|>")
    if not thinks:
        with pytest.raises(InvalidInput, match="chat template has no reasoning mode"):
            await distiller.plan(sums(2), distill={"team": TEAM, "routing": {"modes": ["reasoning"]}}, **spec)


@pytest.mark.parametrize("dialect", ["a2fm", "native"])
async def test_a_team_sees_a_tasks_messages_and_only_its_own_reply_is_taught(distiller, dialect):
    said = [("system", "Be exact."), ("user", "Take 3."), ("assistant", "Taken."), ("user", "Add 4.")]
    task = {"messages": [{"role": role, "content": content} for role, content in said], "answer": "7"}
    spec = {"agent": {"dialect": dialect, "tools": {"offered": []}}, "distill": INSTANT}
    (row,) = (await distiller.distil([task], **spec)).rows
    assert [(message.role, message.content) for message in row.messages] == [*said, ("assistant", "7")]
    assert row.given_messages == 4
    with pytest.raises(InvalidInput, match="brings its own tools"):
        await distiller.distil([task | {"tools": [{"name": "add"}]}], **spec)


async def test_each_task_is_asked_for_the_form_of_answer_that_its_own_verifier_reads(distiller):
    tasks = [task | {"verifier": verifier} for task, verifier in zip(sums(2, 3), ("math", "exact"), strict=True)]
    await distiller.distil(tasks, distill=INSTANT)
    forms = {prompt.question.count("+"): "\\boxed" in prompt.text for prompt in prompts_sent_to(distiller.server)}
    assert forms == {1: True, 2: False}


async def test_a_verifier_of_episodes_sees_the_calls_of_a_team_and_of_a_log(distiller, tmp_path, monkeypatch):
    seen = []

    async def by_rubric(request):
        seen.append([call.name for call in episode_of(request).tool_calls])
        return VerifierScore(score=1)

    monkeypatch.setattr(RewardService, "_named", lambda service, name: by_rubric)
    (task,) = sums(3)
    log = {"messages": [user(task["question"]), *calls_and_results(1, "add"), assistant("303")]}
    imports = [{"file": str(write_lines(tmp_path / "logs.jsonl", [log]))}]
    task |= {"verifier": "rubric", "rubric": "Uses a tool."}
    await distiller.distil([task], distill=AGENTIC | {"imports": imports}, agent=NATIVE_WITH_CODE)
    assert seen == [["code_execute"] * 2, ["add"]]
