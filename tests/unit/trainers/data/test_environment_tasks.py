"""From a recipe's environments and a file's rows to tasks, and their shares in training."""

import json
import math
from collections import Counter
from itertools import islice

import pytest

from afm.core.errors import InvalidInput
from afm.core.tasks import without_leaks
from afm.readers.tasks import read_tasks, task_row
from afm.recipe.loading import load_recipe
from afm_trainers.data.stage import read_task_data
from afm_trainers.distill.teacher_jobs import stable_sample
from tests.support.queries import draw_queries

pytestmark = pytest.mark.usefixtures("sample_environments")


def write_rows(path, *rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def spec_of(folder, *overrides, **spec):
    recipe = {"apiVersion": "afm.dev/v1alpha1", "kind": "AgentPipeline", "metadata": {"name": "a"}, "spec": spec}
    return load_recipe(write_rows(folder / "recipe.yaml", recipe), overrides).spec


def splits_of(folder, *overrides, **spec):
    return without_leaks(read_task_data(spec_of(folder, *overrides, **spec)).splits)


def test_a_row_names_its_environment_and_needs_no_question_or_answer(tmp_path):
    seeded = {"name": "tally", "seed": 3, "options": {"seconds": 5, "lenient": None}}
    rows = (
        {"environment": " tally "},
        {"environment": seeded},
        {"environment": json.dumps(seeded), "metadata": {"a": 1}},
    )
    tasks = read_tasks(write_rows(tmp_path / "tasks.jsonl", *rows)).tasks

    assert [(task.environment.seed, task.environment.options) for task in tasks] == [
        (0, {}),
        *[(3, {"seconds": 5})] * 2,
    ]
    assert {(task.question, task.tags) for task in tasks} == {("", ("tally",))}
    assert read_tasks(write_rows(tmp_path / "again.jsonl", *map(task_row, tasks))).tasks == tasks


def test_a_table_needs_no_question_column_and_a_seed_may_have_its_own(tmp_path):
    (table := tmp_path / "tasks.csv").write_text("Environment;Seed\ntally;3\ntally;\n")
    assert [task.environment.seed for task in read_tasks(table).tasks] == [3, 0]
    table.write_text("seed\n" + "\n".join(map(str, range(10))))
    splits = splits_of(tmp_path, environments=[{"name": "tally", "file": "tasks.csv"}])
    assert sorted(task.environment.seed for tasks in vars(splits).values() for task in tasks) == list(range(10))
    table.write_text("Environment,staging\nquestion,answer\nWho?,Ann\n")
    assert [task.question for task in read_tasks(table).tasks] == ["Who?"]


def test_a_column_of_that_name_may_be_a_note_as_it_was(tmp_path, caplog):
    row = {"question": "Who?", "answer": "Ann"}
    noted = read_tasks(write_rows(tmp_path / "a.jsonl", row | {"environment": "staging"})).tasks
    assert noted == read_tasks(write_rows(tmp_path / "b.jsonl", row)).tasks
    assert "`environment` is not used. There is no environment 'staging'" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"environment": "talley", "question": "Go"}, "environment: There is no environment 'talley'"),
        ({"environment": {"name": "tally", "sead": 1}}, "environment: sead: Unknown field"),
        ({"environment": {"name": "tally", "seed": -1}}, "environment: seed: "),
        ({"environment": "tally", "seed": math.nan}, "environment: seed: Must not be NaN or infinite"),
        ({"environment": {"name": "tally", "seed": -math.inf}}, "environment: seed: Must not be NaN"),
        ({"environment": '{"name": "tally", "seed": NaN}'}, "environment: seed: Must not be NaN"),
        ({"environment": {"name": "tally", "options": {"a": [math.inf]}}}, "environment: options.a.0: Must not be NaN"),
        ({"environment": ["tally"]}, "environment: Must be an environment's name"),
        ({"environment": "tally", "tools": [{"name": "f"}]}, "tools: A task with an environment gets its tools"),
    ],
)
def test_a_bad_row_is_refused(tmp_path, row, message):
    with pytest.raises(InvalidInput, match=f"line 1: {message}"):
        read_tasks(write_rows(tmp_path / "tasks.jsonl", row))


def test_seeds_are_held_out_and_more_of_them_leave_the_test_as_it_is(tmp_path):
    environments = [{"name": "customer", "seeds": {"train": 3, "validation": 1, "test": 2}}, {"name": "tally"}]
    splits = splits_of(tmp_path, environments=environments)
    more = splits_of(tmp_path, "environments.0.seeds.train=5", environments=environments)

    assert [len(tasks) for tasks in vars(splits).values()] == [60 + 1000, 20 + 50, 40 + 200]
    assert (len(more.train), more.test) == (100 + 1000, splits.test)
    seeds = [{task.environment.seed for task in tasks} for tasks in vars(splits).values()]
    assert sum(map(len, seeds)) == len(set.union(*seeds))


def test_rows_take_the_options_and_the_slice_of_their_environment(tmp_path):
    rows = [{"environment": {"name": "tally", "seed": n, "options": {"seconds": 9}}} for n in range(10)]
    write_rows(tmp_path / "tasks.jsonl", *rows, *({"question": f"{n}?", "answer": "a"} for n in range(10)))
    write_rows(tmp_path / "own.jsonl", *({"question": f"Count {n}.", "tags": ["hard"]} for n in range(10)))
    environments = [
        {"name": "tally", "slice": "easy", "options": {"lenient": True, "seconds": 1}},
        {"name": "tally", "file": "own.jsonl"},
    ]
    test = splits_of(tmp_path, tasks={"file": "tasks.jsonl"}, environments=environments).test

    assert Counter(task.tags for task in test) == {(): 2, ("easy",): 2, ("hard", "tally"): 2}
    assert [task.environment.options for task in test if "easy" in task.tags] == [{"lenient": True, "seconds": 9}] * 2


@pytest.mark.parametrize("in_entries", [False, True])
def test_entries_that_share_their_tasks_hold_out_the_same_ones(tmp_path, in_entries):
    write_rows(tmp_path / "tasks.jsonl", *({"environment": "tally", "seed": n} for n in range(30)))
    file = {"file": "tasks.jsonl"}
    entries = [
        {"name": "tally", "slice": f"s{n}", "options": {"seconds": n}} | (file if in_entries else {}) for n in (1, 2)
    ]
    test = splits_of(tmp_path, environments=entries, tasks={} if in_entries else file).test
    first, second = ([task.environment.seed for task in test if task.tags == (tag,)] for tag in ("s1", "s2"))
    assert (len(first), first) == (6, second)


def test_rows_that_only_share_the_name_of_an_entry_without_weight_are_still_drawn(tmp_path):
    write_rows(tmp_path / "tasks.jsonl", *({"environment": "tally", "seed": n} for n in range(10)))
    write_rows(tmp_path / "held.jsonl", *({"seed": n} for n in range(10, 20)))
    recipe = {"tasks": {"file": "tasks.jsonl"}, "environments": [{"name": "tally", "file": "held.jsonl", "weight": 0}]}
    train, weights = splits_of(tmp_path, **recipe).train, spec_of(tmp_path, **recipe).task_weights
    assert len(stable_sample(train, 2, weights)) == 2
    assert next(draw_queries(train, weights=weights)).environment.seed < 10


def test_environments_are_mixed_by_weight(tmp_path):
    environments = [{"name": "tally"}, {"name": "customer", "weight": 3}, {"name": "warm", "weight": 0}]
    splits = splits_of(tmp_path, environments=environments)
    weights = spec_of(tmp_path, environments=environments).task_weights

    drawn = Counter(task.tags[0] for task in islice(draw_queries(splits.train, weights=weights), 4000))
    assert drawn == {"tally": pytest.approx(1000, abs=100), "customer": pytest.approx(3000, abs=100)}
    assert Counter(task.tags[0] for task in stable_sample(splits.train, 12, weights)) == {"tally": 3, "customer": 9}
    assert {task.tags[0] for task in splits.test} == {"tally", "customer", "warm"}


@pytest.mark.parametrize(
    ("environments", "message"),
    [
        ([{"name": "talley"}], "0: There is no environment 'talley'"),
        ([{"name": "tally", "options": {"latest_only": True}}], "0: options.latest_only: Unknown field"),
        ([{"name": "tally"}, {"name": "tally"}], "0.slice: Another environment is also shown as tally"),
        ([{"name": "tally", "questionKey": "q"}], "0.file: Is not set"),
        ([{"name": "tally", "weight": 2}], "0.weight: spec.rl.mix sets the weights"),
        ([{"name": "customer", "seeds": {"train": 10**6}}], "0: It has more than 2,000,000 tasks"),
    ],
)
def test_a_bad_section_is_refused(tmp_path, environments, message):
    with pytest.raises(InvalidInput, match=f"spec.environments.{message}"):
        splits_of(tmp_path, environments=environments, model={"scratch": {}}, rl={"mix": {"tally": 1}})
