import re

import pytest

from afm.core.errors import InvalidInput
from afm.recipe.loading import load_recipe
from afm.recipe.manifest import Recipe
from afm_trainers.pipeline.preflight import check_recipe
from tests.support.command import QUICKSTART, ROOT, afm

RECIPE = QUICKSTART[1]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rl.stepz=3", "spec.rl.stepz: Unknown field"),
        ("sft.learning_rate=0.1", "spec.sft.learning_rate: Unknown field"),
        ("rl.steps=0", "spec.rl.steps: Input should be greater than or equal to 1"),
        ("rl.steps=true", "spec.rl.steps: Input should be a valid integer"),
        ("sft.learningRate=.nan", "spec.sft.learningRate"),
        ("rl.temperature=0", "spec.rl.temperature"),
        ("rl.selection={minPassRate: 1}", "spec.rl.selection: minPassRate is over maxPassRate"),
        ("tasks={}", "spec.tasks: Set file, generator or production"),
        ("promote.floorBySlice.fakt=0.5", "The slice 'fakt' has a floor, and no test task"),
        ("rl.mix.fakt=1", "spec.rl.mix.fakt: no training task has this tag"),
        ("model.scratch.heads=3", "spec.model.scratch: width must be"),
        ("model.pretrained=x", "spec.model: Set exactly one"),
        ("model={pretrained: ./nowhere}", "spec.model.pretrained: "),
        ("distill=null", "spec.sft needs spec.distill"),
        ("sft=null", "spec.promote.baseline is sft"),
        ("evaluate.split=validation", "spec.evaluate.split: The gate would use the test tasks"),
        ("evaluate.checkpoints=[apo]", "spec.evaluate.checkpoints.0"),
        ("promote={}", "spec.promote: Set baseline or floor"),
        ("distill.teacher=nobody", "spec.distill.teacher: 'nobody' is not installed"),
        ("distill.options.speed=2", "spec.distill.options.speed: Unknown field"),
        ("tasks.options.testTasks=-1", "spec.tasks.options.testTasks"),
        ("tasks={file: nowhere.json}", "spec.tasks.file: "),
        ("metadata.name=../up", "metadata.name: Use lower-case letters"),
        ("seed.inner=1", "spec.seed has no fields"),
        ("rl.steps", "write it as --set"),
    ],
)
def test_a_wrong_recipe_is_refused_with_the_fields_path(override, message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        check_recipe(load_recipe(RECIPE, [override]).spec)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a recipe"),
        ("kind: a\nkind: b\n", "line 2: found duplicate key"),
        ("spec:\n\tseed: 1\n", "line 2"),
        ("kind: !!python/name:os.getcwd ''", "line 1"),
        ("kind: &self [*self]", "not valid YAML"),
        ("kind: " + "[" * 2000, "nested too deeply"),
        (BOMB, "aliases expand"),
        ("#" * 2_000_000, "too large"),
    ],
    ids=range(8),
)
def test_bad_yaml_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(InvalidInput, match=message):
        load_recipe(tmp_path / "r.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "r.yaml").write_text(RECIPE.read_text(), encoding=encoding, newline="\r\n")
    assert load_recipe(tmp_path / "r.yaml") == load_recipe(RECIPE)


def test_paths_are_relative_to_where_they_were_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = ROOT / "recipes/open-qa-cpu.yaml"
    assert load_recipe(recipe).spec.tasks.file == ROOT / "recipes/questions.json"
    assert load_recipe(recipe, ["spec.tasks.file=mine.json"]).spec.tasks.file == tmp_path / "mine.json"


def test_a_stored_recipe_reads_back():
    recipe = load_recipe(RECIPE)
    assert Recipe.model_validate_json(recipe.model_dump_json()).model_dump() == recipe.model_dump()


def test_the_command_refuses_before_any_work(tmp_path):
    assert "spec.rl.stepz" in afm(*QUICKSTART, "--set", "rl.stepz=3", home=tmp_path / "home", code=2).stderr
    assert "spec.tasks.file" in afm("run", ROOT / "recipes/open-qa-cpu.yaml", home=tmp_path / "home", code=2).stderr
    assert "No such file" in afm("run", tmp_path / "none.yaml", home=tmp_path / "home", code=2).stderr
    assert not (tmp_path / "home").exists()
