"""Follows the guide to rollouts, with a tiny model."""

import asyncio
import os
import re
import shlex
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from afm import sdk
from afm_cli.host import serving
from tests.docs.test_manual import examples
from tests.docs.test_own_agent import agents_server, model_that_answers_4
from tests.support.command import ROOT, afm_here, overrides, report_of
from tests.support.team import write_lines

GUIDE = ROOT / "docs/guides/rollouts.md"
PRETRAINED = "ibm-granite/granite-4.0-350m"


@pytest.fixture
def blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    model = model_that_answers_4(tmp_path / "model")
    return [text.replace(PRETRAINED, str(model)) for _, text, _ in examples(pages=[GUIDE])]


def run_recipe(text, *changes):
    Path("recipe.yaml").write_text(text)
    afm_here("run", "recipe.yaml", *overrides("agent.limits.contextLength=2048", *changes))
    return report_of(Path(".afm"), "support")["stages"]


def test_a_harness_records_a_rollout_and_sft_trains_on_it(blocks):
    commands, harness, recipe, *_ = blocks
    register, up = (shlex.split(line)[1:] for line in commands.splitlines())
    printed = []

    async def run_the_harness(ready_line):
        address = re.search(r"(?<![/\d.])[\d.]+:\d+", ready_line)[0]
        with mock.patch.object(sdk, "Client", partial(sdk.Client, address)):
            await asyncio.to_thread(exec, harness, {"print": lambda *said: printed.extend(said)})

    afm_here(*register)
    with mock.patch.object(serving, "_until_stopped", run_the_harness):
        afm_here(*up, "--grpc-port", "0", "--http-port", "0")
    assert printed == ["correct", 1]
    stages = run_recipe(recipe)
    assert (stages["distill"]["funnel"]["rows"], "sft" in stages) == (1, True)


def test_rl_trains_with_the_reward_of_a_harness_behind_a_url(blocks):
    *_, harness, recipe = blocks
    Path("harness.py").write_text(harness)
    rows = [{"question": f"What is {number}+{4 - number}?", "metadata": {"sum": "4"}} for number in range(8)]
    write_lines(Path("tasks.jsonl"), rows)
    with agents_server("uvicorn harness:app --port 0") as port:
        tiny = (
            "rl.steps=1",
            "rl.queriesPerStep=2",
            "rl.groups.size=2",
            "tasks.testShare=0",
            "tasks.validationShare=0.25",
        )
        (step,) = run_recipe(recipe.replace(":8000", f":{port}"), *tiny)["rl"]["steps"]
    assert step["accuracy"] == 1
