"""Exports data sets and tasks for other trainers, and reads them back."""

import json

import pyarrow.parquet
import pytest

from afm.agent.dialects import dialect_named
from afm.agent.dialects.a2fm import call_block
from afm.core.errors import Conflict, Corrupt, InvalidInput, NotFound
from afm.core.tasks import Task
from afm.core.trajectory import Author, Mode, Segment, StopReason, Trajectory
from afm.ports.store import Kind
from afm.readers.runs import read_runs
from afm.readers.tasks import read_tasks
from afm.recipe.agent import AgentSpec
from afm.recipe.loading import load_recipe
from afm_trainers.core.run import StageResult
from afm_trainers.data.datasets import DataSet, publish_dataset, trajectory_writer
from afm_trainers.data.exports import export_dataset
from afm_trainers.data.task_sets import put_task_set
from afm_trainers.data.verl_export import RunTasks, export_tasks
from tests.support.command import ROOT, afm, afm_json
from tests.support.recorded_runs import outline

QUESTION = "When was the Zürich tower built?\n\nGive the year."
SEEN = "SEEN\0 \u2028 <|im_end|> 1887"
OPENINGS = {
    "a2fm": "Tools.\n<classification>\ntoolcalling_agent\n</classification>\n<plan>\nLook.\n</plan>\n"
    + call_block("web_search", query="tower"),
    "web": "<plan>\nLook.\n</plan>\n<web_search>\ntower\n</web_search>",
}


async def stored_dataset(artifacts, dialect="web", name="tower", rows=2):
    habits = AgentSpec(dialect=dialect).habits()
    texts = [
        (Author.PROMPT, habits.prompt(QUESTION)),
        (Author.MODEL, OPENINGS[dialect]),
        (Author.TOOL, dialect_named(dialect).render_results([SEEN])),
        (Author.MODEL, "<answer>\n1887\n</answer>"),
    ]
    segments = [Segment(author=author, text=text) for author, text in texts]
    tasks = await put_task_set(artifacts, Kind.TASKS, {"train": []})
    with artifacts.scratch.folder() as folder:
        with trajectory_writer(folder) as add:
            for number in range(rows):
                add(
                    Trajectory(
                        task_id=f"t{number}", mode=Mode.AGENTIC, segments=segments, stop_reason=StopReason.ANSWERED
                    )
                )
        await publish_dataset(artifacts, folder, name, habits, "# The card\n", rows, [tasks])
    return await DataSet.fetch(artifacts, name)


def rows_in(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    return list(map(json.loads, path.read_bytes().splitlines()))


@pytest.mark.parametrize("dialect", OPENINGS)
async def test_every_export_is_read_back_and_keeps_results_out_of_the_assistants_turns(platform, tmp_path, dialect):
    dataset = await stored_dataset(platform.artifacts, dialect)
    for layout in ("messages", "llama-factory", "alpaca", "verl-sft"):
        path, count = export_dataset(dataset, layout, tmp_path / "out", "tower")

        runs = list(read_runs(path))
        assert (count, [(run.task_id, run.question) for run in runs]) == (2, [("t0", QUESTION), ("t1", QUESTION)])
        assert outline(runs[0]) == [
            ("plan", "Look."),
            ("call", ("web_search", {"query": "tower"}, SEEN.replace("<|", "< |"))),
            ("answer", "1887"),
        ]
        if layout != "alpaca":
            turns = [(message["role"], "SEEN" in message["content"]) for message in rows_in(path)[0]["messages"]]
            assert turns == [("user", False), ("assistant", False), ("user", True), ("assistant", False)]


@pytest.mark.parametrize("dialect", ["web", "native"])
def test_a_tasks_messages_are_exported_for_verl_and_what_it_cannot_hold_is_refused(tmp_path, dialect):
    def export(**fields):
        task = Task(**{"id": "t", "messages": messages, "answers": ["1887"]} | fields)
        habits = AgentSpec(dialect=dialect, instructions="Be brief.").habits()
        return rows_in(export_tasks(RunTasks("train", iter([task]), habits, "exact"), tmp_path, "t")[0])

    messages = [{"role": role, "content": f"The {role} spoke."} for role in ("system", "user", "assistant", "user")]
    prompt = export()[0]["prompt"]
    assert [message["role"] for message in prompt] == ["system", "user", "assistant", "user"]
    assert prompt[dialect == "web"]["content"].startswith("Be brief.\n\nThe ")
    for fields in ({"tools": [{"name": "clock"}]}, {"answers": []}, {"verifier": "math"}):
        with pytest.raises(InvalidInput, match="verl-rl cannot hold task 't'"):
            export(**fields)


async def test_llama_factorys_index_gains_an_entry_and_loses_none(platform, tmp_path):
    dataset, index = await stored_dataset(platform.artifacts), tmp_path / "out" / "dataset_info.json"
    index.parent.mkdir()
    index.write_text('{"theirs": ')
    with pytest.raises(InvalidInput, match="is not a JSON object"):
        export_dataset(dataset, "llama-factory", index.parent, "tower")
    assert list(index.parent.iterdir()) == [index]

    index.write_text('{"theirs": {"file_name": "theirs.json"}}')
    for layout in ("llama-factory", "alpaca"):
        export_dataset(dataset, layout, index.parent, "tower")

    entries = json.loads(index.read_text())
    assert entries.pop("theirs") == {"file_name": "theirs.json"}
    assert list(entries) == ["tower-llama-factory", "tower-alpaca"]
    for entry in entries.values():
        assert set(entry["columns"].values()) <= set(rows_in(index.parent / entry["file_name"])[0])


@pytest.mark.parametrize("layout", ["messages", "verl-sft"])
async def test_an_export_that_fails_half_way_leaves_the_earlier_one(platform, tmp_path, monkeypatch, layout):
    dataset = await stored_dataset(platform.artifacts)
    path, _ = export_dataset(dataset, layout, tmp_path / "out", "tower")
    before, first = path.read_bytes(), next(dataset.trajectories())

    def one_and_no_more(self):
        yield first
        raise Corrupt("damaged")

    monkeypatch.setattr(DataSet, "trajectories", one_and_no_more)
    with pytest.raises(Corrupt):
        export_dataset(dataset, layout, path.parent, "tower")
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


async def stored_run(artifacts, tasks, *changes):
    splits = await put_task_set(artifacts, Kind.TASKS, {"train": tasks, "validation": [], "test": tasks[:1]})
    result = StageResult(headline="", artifacts={"tasks": splits}, id="1", after="", fingerprint="", seconds=0)
    await artifacts.put_record(load_recipe(ROOT / "recipes/quickstart.yaml", changes), Kind.RECIPE, name="tower")
    await artifacts.put_record(result, Kind.STAGE_RESULT, name="tower/tasks")


@pytest.mark.parametrize(
    ("verifier", "answers", "truth"),
    [
        ("exact", ("1887", "in 1887"), {"target": ["1887", "in 1887"]}),
        ("math", ("\\frac12",), "\\frac12"),
        ("code", ('{"stdin":["1"],"expected_output":["2"]}',), '{"stdin":["1"],"expected_output":["2"]}'),
    ],
)
async def test_tasks_in_verls_layout_are_read_back(platform, tmp_path, verifier, answers, truth):
    tasks = [Task(id=f"t{number}", question=f"Is <answer> number {number}?", answers=answers) for number in range(3)]
    await stored_run(platform.artifacts, tasks, f"tasks.verifier={verifier}", "agent.instructions=Answer.")
    source = await RunTasks.fetch(platform.artifacts, "tower", None)

    path, count = export_tasks(source, tmp_path, "tower")

    read, row = read_tasks(path), rows_in(path)[2]
    assert (count, read.tasks, read.verifiers) == (3, tasks, {verifier})
    assert (row["data_source"], row["reward_model"]["ground_truth"]) == (f"afm/{verifier}", truth)
    assert row["prompt"] == [{"role": "user", "content": "Answer.\n\nIs < answer> number 2?"}]
    assert (row["extra_info"]["index"], tuple(row["extra_info"]["tools_kwargs"])) == (2, source.habits.tools.offered)


async def test_the_rl_selection_is_exported_in_place_of_the_train_split(platform, tmp_path):
    artifacts, tasks = platform.artifacts, [Task(id=name, question=name, answers=("1",)) for name in "abc"]

    async def exported(split):
        path, _ = export_tasks(await RunTasks.fetch(artifacts, "tower", split), tmp_path / "out", "tower")
        return path.name, [row["id"] for row in rows_in(path)]

    with pytest.raises(NotFound, match="no run 'tower'"):
        await exported(None)
    await stored_run(artifacts, tasks, "agent.tools.offered=[]")
    with pytest.raises(NotFound, match="has selected no tasks"):
        await exported("rl")
    with pytest.raises(InvalidInput, match="validation split has no tasks"):
        await exported("validation")
    assert list((tmp_path / "out").iterdir()) == []

    made = {"rl_tasks": await put_task_set(artifacts, Kind.TASKS, {"train": tasks[2:]})}
    stale = StageResult(headline="", artifacts=made, id="2", after="0", fingerprint="", seconds=0)
    await artifacts.put_record(stale, Kind.STAGE_RESULT, name="tower/distill")
    assert await exported(None) == ("tower-train-verl-rl.parquet", ["a", "b", "c"])
    await artifacts.put_record(stale.model_copy(update={"after": "1"}), Kind.STAGE_RESULT, name="tower/distill")
    assert await exported(None) == ("tower-rl-verl-rl.parquet", ["c"])
    assert await exported("test") == ("tower-test-verl-rl.parquet", ["a"])


async def test_the_commands_list_show_and_export(platform, settings, tmp_path):
    first = await stored_dataset(platform.artifacts, rows=1)
    await stored_dataset(platform.artifacts, rows=3)
    home = settings.home

    listed = afm("datasets", home=home).stdout.splitlines()[2:]
    shown = afm_json("datasets", "show", "tower:1", home=home)
    exported = afm("datasets", "export", "tower:2", "--format", "messages", "--output", tmp_path / "out", home=home)

    assert [row.split()[:-3] for row in listed] == [["tower:1", "web", "1"], ["tower,", "tower:2", "web", "3"]]
    assert (shown["id"], shown["card"]) == (first.artifact.id, "# The card\n")
    assert {artifact["manifest"]["kind"] for artifact in shown["lineage"]} == {"dataset", "tasks"}
    assert exported.stdout == f"Wrote 3 rows to {tmp_path}/out/tower-v2-messages.jsonl\n"


async def test_a_data_set_in_json_lines_is_refused_by_its_format(platform):
    earlier = await put_task_set(platform.artifacts, Kind.DATASET, {"trajectories": []})
    with pytest.raises(Conflict, match="format that this release does not read"):
        await DataSet.fetch(platform.artifacts, earlier)
