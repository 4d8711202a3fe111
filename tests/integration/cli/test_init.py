"""`afm init` and its templates."""

import csv
import errno
import json
import re
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from setuptools import Distribution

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
        "support-agent",
    }
    assert afm_here("init", "--templates").splitlines()[::3] == list(TEMPLATES)
    with pytest.raises(InvalidInput, match=r"no recipe 'frist-model'; there are: .*first-model"):
        afm_here("init", "frist-model")
    assert files_here() == {}


def test_a_name_narrows_the_descriptions():
    template = TEMPLATES["environment"]
    assert afm_here("init", "--templates", "environment") == f"environment\n  {template.purpose}\n  {template.needs}\n"
    with pytest.raises(InvalidInput, match="no template 'a2fm'; there are: quickstart, first-model"):
        afm_here("init", "--templates", "a2fm")
    assert files_here() == {}


def test_nothing_given_is_silently_ignored(capsys):
    with pytest.raises(InvalidInput, match="--list or --templates, and not both"):
        afm_here("init", "--list", "--templates")
    assert afm_here("init", "--list", "quickstart") == afm_here("init", "--list")
    assert capsys.readouterr().err == "--list names every recipe, so 'quickstart' has no effect.\n"
    with pytest.raises(InvalidInput, match="no recipe ''"):
        afm_here("init", "")
    afm_here("init", "--home", "elsewhere")
    assert "To keep state in elsewhere, give --home to the next commands" in capsys.readouterr().err
    assert set(files_here()) == {"recipe.yaml", "recipe.schema.json"}


def test_the_manual_lists_every_template_and_the_readmes_recipes_are_among_them():
    table = (ROOT / "docs/start/getting-started.md").read_text().split("## Choose a template")[1].split("\n## ")[0]
    assert set(re.findall(r"^\| `(.+?)`", table, re.MULTILINE)) == set(TEMPLATES)
    assert set(re.findall(r"recipes/([\w-]+)\.yaml", (ROOT / "README.md").read_text())) <= set(TEMPLATES)


@pytest.mark.parametrize("name", sorted(set(TEMPLATES) - {"quickstart", "support-agent"}))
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


def test_every_file_in_the_way_is_named():
    for name in ("pyproject.toml", "thermostat.py"):
        Path(name).write_text("mine")
    with pytest.raises(InvalidInput, match=r"^pyproject\.toml and thermostat\.py are already here\. Move them"):
        afm_here("init", "environment")


@pytest.mark.parametrize("name", ["recipe.schema.json", "thermostat.py", "recipe.yaml"])
def test_it_can_be_repeated_after_a_write_fails(name):
    real_open = Path.open

    def open_on_a_full_disk(path, *arguments, **options):
        file = real_open(path, *arguments, **options)
        if path == Path(name):
            file.write = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
        return file

    with mock.patch.object(Path, "open", open_on_a_full_disk), pytest.raises(OSError, match="No space"):
        afm_here("init", "environment")
    assert name not in files_here()
    afm_here("init", "environment")
    assert files_here()["thermostat.py"] == (ROOT / "examples/environment/thermostat.py").read_text()
    assert files_here()["recipe.schema.json"] == afm_here("schema")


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


def test_the_support_agent_can_run_after_its_commands(monkeypatch):
    printed = afm_here("init", "support-agent")
    with socket.create_server(("127.0.0.1", 0)) as customer, installed(Path.cwd(), shop="shop:Shop"):
        printed = printed.replace("https://HOST", f"http://127.0.0.1:{customer.getsockname()[1]}")
        for name, value in re.findall(r"(AFM_\w+)=(\S+)", printed):
            monkeypatch.setenv(name, value)
        assert "Would run: tasks, distill, base, sft, rl, evaluate." in afm_here("run", "--dry-run")


@pytest.mark.parametrize(("name", "module"), [("environment", "thermostat"), ("support-agent", "shop")])
def test_pip_finds_a_templates_module_beside_other_files(name, module):
    afm_here("init", name)
    Path("data").mkdir()
    Path("client.py").touch()
    package = Distribution()
    package.parse_config_files()
    package.set_defaults()
    assert (package.py_modules, package.packages) == ([module], None)


def test_the_link_to_bfcls_data_fails_where_a_folder_has_its_name():
    (link,) = (line for line in afm_here("init", "tool-calls-cpu").splitlines() if line.startswith("  ln "))
    Path("data").mkdir()
    assert subprocess.run(link.split(), capture_output=True).returncode == 1
    Path("data").rmdir()
    subprocess.run(link.split(), check=True)
    assert Path("data").readlink() == Path("bfcl/bfcl_eval/data")


def test_the_own_agents_script_keeps_other_rows():
    afm_here("init", "own-agent-cpu")
    Path("with_openai_agents.py").write_text("class agent: tools = ()")  # The SDK takes seconds to import.
    Path("data").mkdir()
    (mine := Path("data/atlas-demonstrations.jsonl")).write_text("mine")
    refused = subprocess.run([sys.executable, "make_tasks.py", "data"], capture_output=True, text=True)
    assert refused.stderr.startswith(f"{mine} is already here")
    assert {path: path.read_text() for path in Path("data").iterdir()} == {mine: "mine"}
    mine.unlink()
    for _ in range(2):
        subprocess.run([sys.executable, "make_tasks.py", "data"], check=True)
    assert len(mine.read_text().splitlines()) == 72


def test_the_first_models_script_holds_out_its_test_days_and_overwrites_nothing():
    afm_here("init", "first-model")
    subprocess.run([sys.executable, "make_data.py"], check=True)
    made = files_here()
    taught = [json.loads(line)["messages"][1]["content"] for line in made["conversations.jsonl"].splitlines()]
    tested = [row["answer"] for row in csv.DictReader(made["questions.csv"].splitlines())]
    assert len({*taught, *tested}) == len(taught) + len(tested)
    assert "already here" in subprocess.run([sys.executable, "make_data.py"], capture_output=True, text=True).stderr
    assert files_here() == made
