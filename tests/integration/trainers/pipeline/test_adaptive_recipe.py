"""The shipped adaptive recipe, on a tiny model and on made-up files in the layouts of its public data."""

import json
from collections import defaultdict

import pytest

from afm.agent.dialects import dialect_named
from afm.core.habits import Habits
from afm.core.trajectory import Author, Mode
from afm.text.tokenizer import Tokenizer
from afm_trainers.data.datasets import DataSet
from afm_trainers.training.examples import ExampleTokenizer
from tests.support.command import ROOT, afm, afm_here, overrides, report_of, stages_started
from tests.support.models import write_checkpoint

RECIPE = ROOT / "recipes/adaptive-cpu.yaml"


@pytest.fixture
def data(tmp_path):
    stories = [
        {"ID": f"s{n}", "Body": f"Al has {n} figs", "Question": "And 2 more?", "Equation": f"( {n}.0 + 2.0 )"}
        | {"Answer": n + 2.0 + (n == 13)}
        for n in range(10, 40)
    ]
    problems = [
        {
            "question": f"Bo buys {n} bags of 3. How many are left after 1?",
            "answer": f"He buys {n}*3 = <<{n}*3={3 * n}>>{3 * n}.\n<<{3 * n}-1={3 * n - 1}>>{3 * n - 1} are left.\n"
            f"#### {3 * n - 1}",
        }
        for n in range(10, 40)
    ]
    articles = [
        {"title": f"Ship {n}", "paragraphs": [{"context": f"It sails to pier {n}.", "qas": [asked]}]}
        for n in range(10, 40)
        for asked in [{"question": f"Where does ship {n} sail?", "answers": [{"text": f"pier {n}"}]}]
    ]
    (tmp_path / "SVAMP.json").write_text(json.dumps(stories))
    (tmp_path / "gsm8k-train-2000.jsonl").write_text("\n".join(map(json.dumps, problems)))
    (tmp_path / "xquad.en.json").write_text(json.dumps({"data": articles}))
    return f"tasks.folder={tmp_path}"


def artifact(home, stage, name):
    return home / "artifacts/default" / report_of(home, "adaptive-cpu")["stages"][stage]["artifacts"][name]


def taught(home):
    """The data set's rows, by their file and mode."""
    rows = defaultdict(list)
    for row in DataSet(None, artifact(home, "distill", "dataset")).trajectories():
        rows[row.task_id.partition("/")[0], row.mode.value].append(row)
    return rows


def written(row):
    return " ".join("".join(part.text for part in row.segments if part.author is Author.MODEL).split())


def test_it_teaches_every_mode_makes_the_table_and_reuses_sft_for_the_ablation(tmp_path, data):
    model = write_checkpoint(tmp_path / "model")
    (model / "afm_habits.json").unlink()
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1024}))
    small = overrides(
        *(data, f"model.pretrained={model}", "agent.limits={steps: 2, outputTokens: 8, contextLength: 1024}"),
        *("distill.options.otherModesShare=0.6", "sft.epochs=0.2", "rl.steps=1", "rl.queriesPerStep=2"),
    )
    afm("run", RECIPE, *small, home=tmp_path, code=4)

    report, rows = report_of(tmp_path, "adaptive-cpu"), taught(tmp_path)
    assert list(report["modes"]) == ["sft", "rl"]
    assert set(report["modes"]["rl"]["slices"]) == set(report["stages"]["tasks"]["files"]) == {key[0] for key in rows}
    every = {(tag, mode.value) for tag in ("svamp", "gsm8k", "xquad") for mode in Mode}
    assert set(rows) == every - {("xquad", "reasoning")}

    base = artifact(tmp_path, "base", "checkpoint")
    habits, tokenizer = Habits.load(base), Tokenizer.load(base)
    example_of = ExampleTokenizer(habits, tokenizer, dialect_named("a2fm").tags, None)
    for (_, mode), (row, *_) in rows.items():
        forced = (*tokenizer.encode(f"{row.question}\n"), *tokenizer.encode(habits.forced_prefixes[Mode(mode)]))
        assert example_of(row).token_ids[: len(forced)] == forced

    story = rows["svamp", "agentic"][0]
    figs = int(story.question.split()[2])
    assert written(story).endswith(
        f'figs And 2 more?"}}}} </tool_call>{figs} + 2 = {figs + 2} <answer> {figs + 2} </answer>'
    )
    assert all("pier" in row.answer and row.answer in row.segments[2].text for row in rows["xquad", "agentic"])
    assert all("<reasoning> He buys" in written(row) and "<<" not in row.text for row in rows["gsm8k", "reasoning"])

    ablation = overrides("rl.apo.adaptiveReward=false", "evaluate=null", "promote=null")
    assert stages_started(afm("run", RECIPE, *small, *ablation, home=tmp_path)) == ["rl"]


def test_with_the_code_tool_calculations_are_run_and_a_wrong_solution_is_dropped(tmp_path, data):
    whole = [f"tasks.files.{number}.{share}Share=0" for number in (0, 1) for share in ("test", "validation")]
    settings = overrides(
        data, *whole, "agent.tools.offered=[web_search, code_execute]", "evaluate=null", "promote=null"
    )
    afm_here("distill", RECIPE, *settings, "--set", "distill.options.otherModesShare=0.6", "--home", tmp_path)

    rows = taught(tmp_path)
    problem = rows["gsm8k", "agentic"][0]
    bags = int(problem.question.split()[2])
    assert json.loads(problem.tool_calls[0].arguments_json) == {"code": f"x1 = {bags} * 3\nprint(x1 - 1)"}
    assert f"\n{3 * bags - 1}\n</tool_response>" in problem.text
    assert {row.tool_calls[0].name for row in rows["svamp", "agentic"]} == {"code_execute"}
    stories = {row.task_id for (tag, _), some in rows.items() for row in some if tag == "svamp"}
    assert stories == {f"svamp/s{n}" for n in range(10, 40) if n != 13}
