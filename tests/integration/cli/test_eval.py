"""afm eval on a task file, and afm register."""

import asyncio
import json
from collections import Counter

import lxml.html
import pytest

from afm.agent.dialects.blocks import block
from afm.core.cost import Usage
from afm.core.habits import Habits
from afm.core.trajectory import StopReason, Verdict
from afm.evaluation.comparison import compare
from afm.evaluation.metrics import Metrics, TaskResult, measure
from afm.evaluation.pass_at_k import accuracy_of_picks, pass_at
from afm.text.control_codes import report_json
from tests.support.chat import chat_entry, chat_server, instant, question_of
from tests.support.command import afm, afm_here, afm_json, afm_serve
from tests.support.models import write_checkpoint
from tests.support.stand_ins import KEY, chat_model, reply

TRAP = "<script>alert(1)</script>\x1b[2J\u202e"
SHORTER = ["--name", "shorter", "--context-length", 200]


def samples(task, marks):
    verdicts = {"1": Verdict.CORRECT, "0": Verdict.WRONG, "?": Verdict.UNSCORED}
    fields = {
        "task_id": task,
        "cluster": task,
        "stop_reason": StopReason.ANSWERED,
        "well_formed": True,
        "usage": Usage(),
    }
    return [TaskResult(verdict=verdicts[mark], **fields) for mark in marks]


def test_pass_at_k_is_the_unbiased_estimate_and_leaves_out_tasks_with_an_outage():
    tasks = [samples("a", "1000"), samples("b", "1100"), samples("c", "0000"), samples("d", "111?")]
    assert [pass_at(k, tasks).value for k in (1, 2, 4)] == pytest.approx([1 / 4, (1 / 2 + 5 / 6) / 3, 2 / 3])
    picked = accuracy_of_picks(tasks, [0, 2, None, 0])
    assert (picked.tasks, picked.value) == (2, 0.5)


def test_more_samples_of_the_same_tasks_do_not_pass_for_more_tasks():
    once, often = ([result for task in "abcdefghij" for result in samples(task, "1" * k)] for k in (1, 16))
    assert measure(often).accuracy_interval[0] <= measure(once).accuracy_interval[0]
    assert compare(often, often).accuracy == compare(once, once).accuracy


def test_the_share_that_timed_out_is_known_of_metrics_that_were_stored_without_it():
    results = samples("a", "1100")
    results[3] = results[3].model_copy(update={"stop_reason": StopReason.TIME_LIMIT})
    stored = measure(results).model_dump_json(exclude={"timed_out_share"})
    assert measure(results).timed_out_share == Metrics.model_validate_json(stored).timed_out_share == 0.25


def test_a_report_in_json_keeps_its_values_and_holds_no_control_code():
    (result,) = samples("a\0\x1b\x9b\u202e\u2066é", "1")
    text = report_json(result)
    assert (TaskResult.model_validate_json(text), text.replace("\n", "").isprintable()) == (result, True)


async def test_two_models_are_measured_compared_and_reported(stand_ins, tmp_path):
    seen = Counter()

    def uneven(body):
        """Task n is right in n of its 4 samples, and a forced run is wordy and always right."""
        if len(body["messages"]) > 1:
            return block("reasoning", "Hm. " * 200) + block("answer", "yes")
        seen[question := question_of(body)] += 1
        return instant("yes" if seen[question] <= int(question[0]) else TRAP)

    ours, theirs = await stand_ins(chat_server(uneven)), await stand_ins(chat_server(lambda _: instant("yes")))
    judge = await stand_ins(
        chat_model(
            lambda case: json.dumps({"best": next(c["number"] for c in case["candidates"] if c["answer"] == "yes")})
        )
    )
    rows = [f"t{n},{n} {TRAP}?,yes,{1 + (n > 2)}" for n in (0, 1, 3, 4)]
    (tmp_path / "My Tasks.csv").write_text("\n".join(["id,question,answer,level", *rows]))
    variables = {"AFM_CHAT_MODELS": json.dumps({"b": chat_entry(theirs)}), "AFM_CHAT_MODELS__B__KEY": KEY}
    variables |= {"AFM_JUDGE_URL": f"{judge.url}/v1", "AFM_JUDGE_MODEL": "j", "AFM_JUDGE_KEYS": KEY}
    command = [
        "eval",
        tmp_path / "My Tasks.csv",
        "--model-url",
        f"{ours.url}/v1",
        "--model",
        "a",
        "--against",
        "chat/b",
        "-k",
        4,
    ]
    shown = await asyncio.to_thread(afm, *command, home=tmp_path, env=variables)

    report = json.loads((tmp_path / "evaluations/my-tasks/report.json").read_text())
    first = report["models"][0]
    rates = [
        first["adaptive"]["accuracy"],
        *(rate["value"] for rate in (first["pass_at"]["4"], first["vote"], first["best_of_n"])),
    ]
    assert rates == [0.5, 0.75, 0.5, 0.75]
    assert {tag: part["accuracy"] for tag, part in first["adaptive"]["slices"].items()} == {
        "level 1": 1 / 8,
        "level 2": 7 / 8,
    }
    assert (list(first["by_chosen_mode"]), list(first["forced"])) == (["instant"], ["instant", "reasoning", "agentic"])
    assert first["forced"]["reasoning"]["accuracy"] == 1
    assert first["forced"]["reasoning"]["mean_output_tokens"] > 200 > first["adaptive"]["mean_output_tokens"]
    modes = first["modes"]
    assert (modes["oracle"]["accuracy"], modes["against_best"]["value"], list(modes["slices"])) == (
        1,
        -0.5,
        ["level 1", "level 2"],
    )
    assert "Adaptive chat/a against each mode, paired on 4 tasks" in shown.stdout
    assert [(d["task_id"], d["correct"]) for d in report["differences"]] == [
        ("t0", [0, 4]),
        ("t1", [1, 4]),
        ("t3", [3, 4]),
    ]
    assert "chat/a against chat/b: accuracy -50.0 points" in shown.stdout
    assert theirs.requests[0].headers["Authorization"] == f"Bearer {KEY}"

    page = lxml.html.parse(tmp_path / "evaluations/my-tasks/report.html").getroot()
    assert (page.xpath("//script | //link | //*[@src]"), len(page.xpath("//figure"))) == ([], 6)
    targets = [page.get_element_by_id(link.removeprefix("#")) for link in page.xpath("//a/@href")]
    assert [target.findtext("h3") for target in targets[1:]] == ["t0", "t1", "t3"]
    assert targets[1].text_content().count("<script>alert(1)</script>\ufffd[2J\ufffd") == 5


async def test_an_outage_is_unscored_and_resume_reruns_only_that(stand_ins, tmp_path):
    down = {"B?"}
    server = await stand_ins(chat_server(lambda body: reply(404) if question_of(body) in down else instant("a")))
    (tmp_path / "t.csv").write_text(f"id,question,answer\n1,A?,a\n2,B?,a\nlong,{'Long? ' * 2000},a")
    command = ["eval", tmp_path / "t.csv", "--no-forced-modes", "--json", "--context-length", 1000]
    variables = {"MODEL_URL": f"{server.url}/v1", "MODEL_NAME": "a"}
    result = await asyncio.to_thread(afm, *command, home=tmp_path, env=variables, code=1)
    adaptive = json.loads(result.stdout)["models"][0]["adaptive"]
    assert (adaptive["accuracy"], adaptive["unscored"], "Task 'long' is refused" in result.stderr) == (0.5, 1, True)

    down.clear()
    result = await asyncio.to_thread(afm, *command, "--resume", home=tmp_path, env=variables)
    assert (json.loads(result.stdout)["models"][0]["adaptive"]["accuracy"], len(server.requests)) == (2 / 3, 3)


async def test_resume_repeats_only_the_rows_that_now_ask_something_else(stand_ins, tmp_path):
    server = await stand_ins(chat_server(lambda _: instant("a")))
    command = ["eval", tmp_path / "t.json", "--model-url", f"{server.url}/v1", "--model", "a", "--no-forced-modes"]
    asked = [{"role": "user", "content": "Why?"}]
    same = [{"question": asked}, {"question": "Why?", "verifier": "exact"}, {"question": "Why?", "metadata": {"a": 1}}]
    with_system_prompt = {"question": [{"role": "system", "content": "Be brief."}, *asked]}
    for rows in ([{"question": "Why?"}] * 4, [*same, with_system_prompt]):
        (tmp_path / "t.json").write_text(json.dumps([row | {"id": n, "answer": "a"} for n, row in enumerate(rows)]))
        await asyncio.to_thread(afm_here, *command, "--resume", "--home", tmp_path)
    assert ["Be brief." in str(request.body) for request in server.requests] == [False] * 4 + [True]


async def test_two_models_at_one_url_are_compared(stand_ins, tmp_path):
    server = await stand_ins(chat_server(lambda body: instant(body["model"])))
    (tmp_path / "t.csv").write_text("question,answer\nWho?,new")
    models = ["--model-url", f"{server.url}/v1", "--model", "new", "--against", "old", "--no-forced-modes"]
    report = await asyncio.to_thread(afm_json, "eval", tmp_path / "t.csv", *models, home=tmp_path)
    assert [model["adaptive"]["accuracy"] for model in report["models"]] == [1, 0]


def test_a_registered_checkpoint_is_evaluated_on_a_model_service_of_its_own(tmp_path):
    (write_checkpoint(tmp_path / "model") / "afm_habits.json").unlink()
    (tmp_path / "say.txt").write_text("Be brief.\n")
    flags = ["--dialect", "code", "--instructions", tmp_path / "say.txt", "--context-length", 300]
    version = afm_json("register", tmp_path / "model", "--name", "theirs", *flags, home=tmp_path)
    habits = Habits.load(tmp_path / "artifacts/default" / version["checkpoint"])
    assert (habits.dialect, habits.instructions, habits.limits.context_length) == ("code", "Be brief.", 300)

    again = afm_json("register", tmp_path / "artifacts/default" / version["checkpoint"], *SHORTER, home=tmp_path)
    shorter = habits.limits.model_copy(update={"context_length": 200})
    expected = habits.model_copy(update={"limits": shorter}).model_dump()
    assert Habits.load(tmp_path / "artifacts/default" / again["checkpoint"]).model_dump() == expected
    (tmp_path / "model/model.safetensors").write_text("version https://git-lfs.example/spec/v1")
    assert "is not whole" in afm("register", tmp_path / "model", *SHORTER, home=tmp_path, code=2).stderr

    (tmp_path / "t.csv").write_text("question,answer\nThe fox?,a\nThe dog?,b\nA?,c")
    command = ["eval", tmp_path / "t.csv", "--model", "theirs:1", "--limit", 2, "--json"]
    with afm_serve("model", home=tmp_path) as address:
        report = json.loads(afm(*command, home=tmp_path, env={"AFM_ADDRESSES__MODEL": address}).stdout)
    assert (report["tasks"], report["models"][0]["adaptive"]["accuracy"], report["models"][0]["forced"]) == (
        2,
        0,
        {},
    )
    assert "The model service at" in afm(*command, home=tmp_path, env={"AFM_ADDRESSES__MODEL": address}, code=1).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["r.yaml", "--samples", "2"], "--samples is for a task file"), (["t.csv", "--set", "a=b"], "for a recipe")],
)
def test_flags_of_the_other_kind_of_evaluation_are_refused(tmp_path, arguments, message):
    assert message in afm("eval", *arguments, home=tmp_path, code=2).stderr


async def test_a_dry_run_estimates_and_a_budget_stops_an_evaluation_that_goes_on_later(stand_ins, tmp_path):
    server = await stand_ins(chat_server(lambda _: instant("a"), {"prompt_tokens": 1000, "completion_tokens": 10}))
    (tmp_path / "t.csv").write_text("question,answer\n" + "".join(f"Q{n}?,a\n" for n in range(5)))
    variables = {"MODEL_URL": f"{server.url}/v1", "AFM_PRICES": '{"inputPerThousand": 0, "outputPerThousand": 10}'}
    command = ["eval", tmp_path / "t.csv", "--model", "a", "--against", "b", "--no-forced-modes", "--concurrency", 1]

    async def run(*flags, code=0):
        return await asyncio.to_thread(afm, *command, *flags, home=tmp_path, env=variables, code=code)

    blind = (await run("--dry-run", "--context-length", 4000)).stdout
    assert "chat/a: 5 episodes to run, for $0.0000 to $200.0000. It has no stored episodes" in blind
    assert "($0.7000), with 3 episodes left" in (await run("--max-dollars", 0.65, code=1)).stderr
    estimates = json.loads((await run("--dry-run", "--resume", "--json")).stdout)
    assert [(one["episodes"], one["dollars"][1]) for one in estimates] == [(0, 0), (3, pytest.approx(0.3))]
    assert (len(server.requests), (tmp_path / "evaluations").exists()) == (7, False)

    report = json.loads((await run("--resume", "--max-dollars", 2, "--json")).stdout)
    assert ([model["adaptive"]["tasks"] for model in report["models"]], len(server.requests)) == ([5, 5], 10)
    await run()
    assert len(server.requests) == 20
