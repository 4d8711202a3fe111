"""The wheel outside the checkout, and the recipes' schema."""

import json
import os
import subprocess
import sys
import zipfile

import jsonschema
from ruamel.yaml import YAML

from afm.recipe.loading import load_recipe
from afm_cli.commands.templates import TEMPLATES, shipped_recipes, template_files
from tests.support.command import ROOT, afm_here


def run(*command, cwd, code=0):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": ""})
    assert result.returncode == code, result.stdout + result.stderr
    return result


def test_the_wheel_has_every_file_and_its_base_install_starts_a_project(tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}", cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    tracked = run("git", "ls-files", "afm", "services", "trainers", "operators", "cli", cwd=ROOT).stdout.split()
    with zipfile.ZipFile(wheel) as archive:
        assert {name if name.startswith("afm/") else name.partition("/")[2] for name in tracked} <= set(
            archive.namelist()
        )
        assert not [name for name in archive.namelist() if "examples/workspace" in name]

    run(sys.executable, "-m", "venv", "--without-pip", "base", cwd=tmp_path)
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "base/bin/python", "install", "--no-compile"]
    run(*pip, "--constraint", ROOT / "constraints.txt", wheel, cwd=tmp_path)
    (folder := tmp_path / "project").mkdir()
    afm = tmp_path / "base/bin/afm"
    run(afm, "init", cwd=folder)
    assert load_recipe(folder / "recipe.yaml") == load_recipe(ROOT / "recipes/quickstart.yaml")
    assert run(afm, "init", "--list", cwd=folder).stdout.split() == list(shipped_recipes())
    for name in (name for name, template in TEMPLATES.items() if template.example):
        (other := tmp_path / name).mkdir()
        run(afm, "init", name, cwd=other)
        assert {path.name for path in other.iterdir()} == {"recipe.schema.json", *map(str, template_files(name))}
    assert "pip install 'afm-platform[services" in run(afm, "run", cwd=folder, code=1).stderr
    run(tmp_path / "base/bin/python", "-c", "from afm.sdk import Client", cwd=folder)


def test_the_schema_takes_every_shipped_recipe_and_finds_a_mistake():
    validator = jsonschema.Draft202012Validator(json.loads(afm_here("schema")))
    validator.check_schema(validator.schema)
    for path in shipped_recipes().values():
        validator.validate(YAML(typ="safe").load(path))
    recipe = YAML(typ="safe").load(ROOT / "recipes/quickstart.yaml")
    for mistake in ({"epoch": 1}, {"epochs": "many"}, {"learningRate": -1}):
        assert not validator.is_valid(recipe | {"spec": recipe["spec"] | {"sft": mistake}})
