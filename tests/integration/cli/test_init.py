"""`afm init` and its templates."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

from afm.core.errors import InvalidInput
from afm.recipe.loading import load_recipe
from afm_cli.commands.templates import TEMPLATES, shipped_recipes
from tests.support.command import ROOT, afm_here
from tests.support.environments import installed


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


def files_here():
    return {path.name: path.read_text() for path in Path().iterdir()}


def test_without_a_name_it_writes_the_quickstart():
    assert afm_here("init") == (
        "Wrote recipe.yaml and recipe.schema.json. `afm run --dry-run` checks the recipe, and `afm run` runs it.\n"
    )
    assert load_recipe(Path("recipe.yaml")) == load_recipe(ROOT / "recipes/quickstart.yaml")
    assert files_here()["recipe.schema.json"] == afm_here("schema")


def test_the_lists_name_every_recipe_and_template_and_write_nothing():
    assert set(afm_here("init", "--list").split()) == {path.stem for path in ROOT.glob("recipes/**/*.yaml")} | {
        "first-model",
        "environment",
    }
    assert afm_here("init", "--templates").splitlines()[::3] == list(TEMPLATES)
    with pytest.raises(InvalidInput, match=r"no recipe 'frist-model'; there are: .*first-model"):
        afm_here("init", "frist-model")
    assert files_here() == {}


@pytest.mark.parametrize("name", sorted(set(TEMPLATES) - {"quickstart"}))
def test_a_template_says_what_comes_next_and_passes_a_dry_run(name):
    printed = afm_here("init", name)
    assert TEMPLATES[name].needs in printed
    assert printed.endswith("  afm run --dry-run\n  afm run\n")
    assert {word for word in printed.replace(",", " ").split() if word.endswith(".py")} <= set(files_here())
    assert "recipes/" not in files_here()["recipe.yaml"]
    assert load_recipe(Path("recipe.yaml")) == load_recipe(shipped_recipes()[name], folder=Path.cwd())
    assert "The recipe's settings are valid" in afm_here("run", "--dry-run")


@pytest.mark.parametrize("name", ["recipe.yaml", "thermostat.py", "pyproject.toml"])
def test_a_file_in_the_way_is_kept_and_nothing_is_written(name):
    Path(name).write_text("mine")
    with pytest.raises(InvalidInput, match=f"{name} is already here"):
        afm_here("init", "environment")
    assert files_here() == {name: "mine"}


def test_it_does_not_write_through_a_link():
    Path("make_data.py").symlink_to("elsewhere")
    with pytest.raises(InvalidInput, match=r"make_data\.py is already here"):
        afm_here("init", "first-model")
    assert not Path("elsewhere").exists()


def test_a_lost_recipe_can_be_written_again_beside_another_versions_schema(capsys):
    afm_here("init", "environment")
    Path("recipe.schema.json").write_text("{}")
    before = files_here()
    Path("recipe.yaml").unlink()
    assert afm_here("init", "environment").startswith("Wrote recipe.yaml.\n")
    assert files_here() == before
    assert "Kept the recipe.schema.json" in capsys.readouterr().err


def test_the_environment_can_run_once_it_is_installed():
    afm_here("init", "environment")
    with installed(Path.cwd(), thermostat="thermostat:Thermostat"):
        assert "Would run: tasks, distill, base, sft, rl" in afm_here("run", "--dry-run")


def test_the_first_models_script_holds_out_its_test_days_and_overwrites_nothing():
    afm_here("init", "first-model")
    subprocess.run([sys.executable, "make_data.py"], check=True)
    made = files_here()
    taught = [json.loads(line)["messages"][1]["content"] for line in made["conversations.jsonl"].splitlines()]
    tested = [row["answer"] for row in csv.DictReader(made["questions.csv"].splitlines())]
    assert len({*taught, *tested}) == len(taught) + len(tested)
    assert "already here" in subprocess.run([sys.executable, "make_data.py"], capture_output=True, text=True).stderr
    assert files_here() == made
