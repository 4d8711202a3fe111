"""From a recipe's list of task files to one set of splits, and their shares in training."""

from collections import Counter
from itertools import chain, islice
from types import SimpleNamespace

import pytest

from afm.core.errors import InvalidInput, MissingResource
from afm.core.tasks import Task
from afm_trainers.data.stage import read_task_data
from afm_trainers.distill.teacher_jobs import stable_sample
from afm_trainers.pipeline.preflight import check_recipe
from afm_trainers.pipeline.stages import settings_digest, stages_of
from tests.support.queries import draw_queries
from tests.unit.trainers.data.test_environment_tasks import spec_of, splits_of, write_rows

SUMS, FACTS = {"file": "sums.jsonl", "answerKey": "total"}, {"file": "facts.en.jsonl"}


@pytest.fixture
def folder(tmp_path):
    write_rows(tmp_path / "sums.jsonl", *({"id": n, "question": f"{n} + 1?", "total": n + 1} for n in range(200)))
    write_rows(tmp_path / "facts.en.jsonl", *({"id": n, "question": f"Port {n}?", "answer": "Oban"} for n in range(50)))
    return tmp_path


def sizes(splits, tag):
    return [sum(task.tags[-1] == tag for task in tasks) for tasks in (splits.train, splits.validation, splits.test)]


def test_each_file_has_its_own_columns_tag_verifier_and_shares(folder):
    files = [SUMS | {"tag": "Sums", "verifier": "math", "testShare": 0.5}, FACTS]
    splits = splits_of(folder, tasks={"files": files, "verifier": "f1"})
    tasks = {task.id: task for task in chain(*vars(splits).values())}

    assert (sizes(splits, "Sums"), sizes(splits, "facts")) == ([80, 20, 100], [35, 5, 10])
    assert tasks["Sums/7"] == Task(id="Sums/7", question="7 + 1?", answers=("8",), tags=("Sums",), verifier="math")
    assert (tasks["facts/7"].question, tasks["facts/7"].verifier) == ("Port 7?", "f1")


def test_a_files_layout_chooses_its_verifier_unless_one_is_named(folder):
    rows = [{"question": f"Twice {n}?", "answer": f"Double it.\n#### {2 * n}"} for n in range(10)]
    write_rows(folder / "gsm.jsonl", *rows)

    def verifiers(entry, **shared):
        splits = splits_of(folder, tasks={"files": [{"file": "gsm.jsonl"} | entry, FACTS], **shared})
        return {task.tags[-1]: task.verifier for task in splits.test}

    assert verifiers({}) == {"gsm": "math", "facts": "exact"}
    assert verifiers({"preset": "gsm8k"}, verifier="f1") == {"gsm": "math", "facts": "f1"}
    write_rows(folder / "gsm.jsonl", *rows, {"question": "Who?", "answer": "Ann"})
    with pytest.raises(InvalidInput, match=r"files\.0\.verifier: Must be set, .* call for exact and math"):
        verifiers({})


@pytest.mark.parametrize(("other", "shared"), [("math", "math"), ("f1", "")])
def test_files_that_agree_on_a_verifier_give_it_to_the_run(folder, other, shared):
    files = [SUMS | {"verifier": "math"}, FACTS | {"verifier": other}]
    assert read_task_data(spec_of(folder, tasks={"files": files})).verifier == shared


def test_a_file_holds_out_the_same_tasks_alone_in_a_list_and_under_any_limit(folder):
    def questions(tasks):
        return [{task.question for task in one if "+" in task.question} for one in vars(tasks).values()]

    alone = questions(splits_of(folder, tasks=SUMS))
    assert questions(splits_of(folder, tasks={"files": [FACTS, SUMS | {"tag": "other"}]})) == alone
    few, more = (questions(splits_of(folder, tasks={"files": [SUMS | {"maxTasks": most}]})) for most in (30, 101))
    assert (list(map(len, few)), sum(map(len, more))) == ([21, 3, 6], 101)
    assert all(first < second < whole for first, second, whole in zip(few, more, alone, strict=True))


def test_a_source_group_that_two_files_share_is_in_one_split(tmp_path):
    for name in ("en", "fr"):
        rows = ({"question": f"{name} {n}?", "answer": "x", "page": f"Page {n // 2}"} for n in range(40))
        write_rows(tmp_path / f"{name}.jsonl", *rows)
    files = [{"file": f"{name}.jsonl", "sourceKey": "page"} for name in ("en", "fr")]
    splits = splits_of(tmp_path, tasks={"files": [files[0], files[1] | {"testShare": 0.5}]})

    assert sizes(splits, "en") == sizes(splits, "fr") == [16, 4, 20]
    assert sum(len({task.source for task in tasks}) for tasks in vars(splits).values()) == 20


def test_the_paragraphs_of_every_squad_file_are_the_corpus(folder):
    for name in ("a", "b"):
        paragraph = {"context": f"Text {name}.", "qas": [{"question": f"{name}?", "answers": [{"text": name}]}]}
        write_rows(folder / f"{name}.json", {"data": [{"title": name, "paragraphs": [paragraph]}]})
    spec = spec_of(folder, tasks={"files": [{"file": "a.json"}, FACTS, {"file": "b.json"}]})

    assert [document.text for document in read_task_data(spec).documents] == ["Text a.", "Text b."]
    assert read_task_data(spec_of(folder, tasks={"files": [FACTS]})).documents is None


def test_weights_share_out_the_teachers_tasks_and_rls_queries_whatever_the_sizes(folder):
    tasks = {"files": [SUMS, FACTS | {"weight": 3}]}
    train, weights = splits_of(folder, tasks=tasks).train, spec_of(folder, tasks=tasks).task_weights

    assert Counter(task.tags for task in stable_sample(train, 40, weights)) == {("sums",): 10, ("facts",): 30}
    drawn = Counter(task.tags for task in islice(draw_queries(train, weights=weights), 2000))
    assert drawn["facts",] == pytest.approx(1500, abs=70)
    assert sizes(splits_of(folder, "tasks.files.1.weight=0", tasks=tasks), "facts") == [0, 0, 10]


@pytest.mark.usefixtures("sample_environments")
def test_rows_that_name_one_of_the_recipes_environments_go_to_it(folder):
    write_rows(folder / "counts.jsonl", *({"id": n, "environment": "tally", "seed": n} for n in range(10)))
    files = [SUMS, FACTS, {"file": "counts.jsonl"}]
    splits = splits_of(folder, tasks={"files": files}, environments=[{"name": "tally"}])

    assert (sizes(splits, "tally"), sizes(splits, "counts"), sizes(splits, "facts")) == (
        [7, 1, 2],
        [0] * 3,
        [35, 5, 10],
    )


@pytest.mark.usefixtures("sample_environments")
@pytest.mark.parametrize("setting", [{"weight": 0}, {"maxTasks": 5}, {"validationShare": 0}, {"testShare": 0.9}])
def test_a_files_setting_that_its_environments_rows_would_escape_is_refused(folder, setting):
    write_rows(folder / "counts.jsonl", *({"id": n, "environment": "tally", "seed": n} for n in range(10)))
    counts, environments = {"file": "counts.jsonl"}, [{"name": "tally"}]

    assert splits_of(folder, tasks={"files": [SUMS | setting, counts]}, environments=environments).test
    with pytest.raises(InvalidInput, match=rf"files\.1\.{min(setting)}: Cannot apply to the file's rows for tally"):
        splits_of(folder, tasks={"files": [SUMS, counts | setting]}, environments=environments)


def test_files_are_in_their_folder_and_one_that_is_set_is_in_the_current_one(folder, monkeypatch):
    (here := folder / "here").mkdir()
    monkeypatch.chdir(here)

    def paths(*overrides, **tasks):
        spec = spec_of(folder, *overrides, tasks={"files": [SUMS, FACTS], **tasks})
        return [str(entry.file.relative_to(folder)) for entry in spec.tasks.file_entries.values()]

    assert paths() == ["sums.jsonl", "facts.en.jsonl"]
    assert paths(folder="data") == ["data/sums.jsonl", "data/facts.en.jsonl"]
    assert paths("tasks.folder=new") == ["here/new/sums.jsonl", "here/new/facts.en.jsonl"]
    assert paths("tasks.files.1.file=mine.csv", folder="data") == ["data/sums.jsonl", "here/mine.csv"]
    assert paths("tasks.files=[{file: mine.csv}]") == ["here/mine.csv"]
    assert paths("tasks.files=[]", "tasks.file=mine.csv") == ["here/mine.csv"]


def test_a_stage_is_repeated_only_for_what_changes_its_result(folder):
    (copy := folder / "copy").mkdir()
    for file in folder.glob("*.jsonl"):
        (copy / file.name).write_bytes(file.read_bytes())
    stages = {"distill": {"teacher": "search-and-quote"}, "model": {"scratch": {}}, "sft": {}, "rl": {}}

    def digests(*overrides):
        spec = spec_of(folder, *overrides, tasks={"files": [SUMS, FACTS]}, **stages)
        run = SimpleNamespace(spec=spec, habits=spec.agent.habits, named_corpus="", carried_habits=None, own_tools=())
        return {(stage.name, settings_digest(stage, run)) for stage in stages_of(spec)}

    def changed(*overrides):
        return {name for name, _ in digests(*overrides) - digests()}

    assert changed(f"tasks.folder={copy}") == set()
    assert changed("tasks.files.1.weight=2") == changed("rl.apo.adaptiveReward=false") == {"rl"}
    assert changed("tasks.files.1.maxTasks=9") == changed("tasks.files.0.verifier=math") == {"tasks"}
    write_rows(copy / "facts.en.jsonl", {"question": "Who?", "answer": "Ann"})
    assert changed(f"tasks.folder={copy}") == {"tasks"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tasks.file=sums.jsonl", "files takes the place of file and generator"),
        ("tasks.questionKey=q", "questionKey says how to read one file, so set it in that entry"),
        ("tasks={file: a.csv, folder: data}", "folder says where files are, and none is listed"),
        ("tasks={generator: rehearsal, sourceKey: page}", "say how to read `file`, which is not set"),
        ("tasks.files=[{file: a.csv, testShare: 0.6, validationShare: 0.6}]", "add up to more than 1"),
        ("tasks.files.1.tag=sums", r"files\.0\.tag: Another file or environment is also shown as sums"),
        ("tasks.files.1.solutionKey=work", r"files\.1\.file: .*no row has a value for the solution key 'work'"),
        ("tasks.files.1.file=gone.csv", r"gone\.csv does not exist; name another with --set tasks\.files\.1\.file="),
        ("tasks.folder=gone", "gone does not exist; name another with --set tasks.folder="),
        ("rl.mix={sums: 1}", r"files\.0\.weight: spec\.rl\.mix sets the weights"),
        ("agent.tools.offered=[]", "cannot teach task 'facts/.*Name its column with solutionKey, or offer web_search"),
    ],
)
def test_what_cannot_be_honoured_is_refused(folder, override, message):
    tasks = {"files": [SUMS | {"weight": 2, "solutionKey": "total"}, FACTS]}
    stages = {"distill": {"teacher": "worked-solutions"}, "model": {"scratch": {}}}
    with pytest.raises((InvalidInput, MissingResource), match=message):
        check_recipe(spec_of(folder, override, tasks=tasks, **stages))


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        (["tasks.files.1.weight=3"], ""),
        (["tasks.files.1.weight=3", "rl=null", "distill.maxTasks=40"], ""),
        (["tasks.files.1.weight=3", "rl=null"], "spec.tasks.files.1.weight has no effect"),
        (["tasks.files.1.weight=3", "rl=null", "distill.maxTasks=500"], "spec.tasks.files.1.weight has no effect"),
        (["rl.mix={sums: 1}"], "spec.tasks.files.1: RL never draws its tasks, because spec.rl.mix lacks 'facts'"),
        (["rl.mix={sums: 1, facts: 0}"], ""),
        (["tasks.files.1.maxCharacters=5"], "spec.tasks.files.1: No training task is left"),
        (["tasks.files.1.testShare=0.95"], "spec.tasks.files.1: No training task is left"),
        (["tasks.files.1.testShare=1"], ""),
        (["tasks.files.1.weight=0"], ""),
    ],
)
def test_a_file_or_a_weight_that_training_would_pass_over_gets_a_warning(folder, caplog, overrides, warning):
    stages = {"distill": {"teacher": "search-and-quote"}, "model": {"scratch": {}}, "sft": {}, "rl": {}}
    check_recipe(spec_of(folder, *overrides, tasks={"files": [SUMS, FACTS]}, **stages))

    assert [message[: len(warning)] for message in caplog.messages] == [warning] * bool(warning)
