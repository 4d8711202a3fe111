"""The shipped recipes that this machine cannot run."""

import re

import pytest

from afm.core.errors import InvalidInput
from afm.recipe.loading import load_recipe
from afm_cli.host.recipes import show_dry_run
from tests.support.command import ROOT

PAPERS = ROOT / "recipes/papers"
NEEDS = {
    "a2fm": ("AFM_SERPER_KEYS", "spec.tasks.verifier", "reasoner"),
    "afm-code": (),
    "afm-mhqa": ("spec.tasks.corpus",),
    "afm-web": ("AFM_SERPER_KEYS", "spec.tasks.verifier", "selector"),
    "single-gpu": ("spec.tasks.corpus",),
}


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.mark.parametrize("recipe", sorted(PAPERS.iterdir()), ids=lambda path: path.stem)
async def test_a_dry_run_lists_all_that_is_missing_and_estimates_memory(settings, capsys, recipe):
    await show_dry_run(load_recipe(recipe), settings, ())
    shown = capsys.readouterr().out
    assert "valid, but it cannot run here yet" in shown
    for need in ("spec.tasks.file", "teacher", "cannot load Qwen/", *NEEDS[recipe.stem]):
        assert need in shown
    estimates = re.findall(r"^(sft|rl): .* or ([\d.]+) GiB with activation checkpointing", shown, re.MULTILINE)
    room = 48 if recipe.stem == "single-gpu" else 80 if recipe.stem == "afm-mhqa" else 130
    assert [(stage, float(gib) < room) for stage, gib in estimates] == [("sft", True), ("rl", True)]


async def test_what_is_missing_hides_no_fault_of_the_recipe(settings):
    with pytest.raises(InvalidInput, match="There is no verifier 'vibes'"):
        await show_dry_run(load_recipe(PAPERS / "afm-web.yaml", ["tasks.verifier=vibes"]), settings, ())
