import json
import signal
import subprocess
import sys
from collections import Counter

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

from afm.runtime.settings import Settings
from afm_cli.host.platform import open_platform
from afm_trainers.pipeline import runner
from tests.support.command import AFM, ROOT, SMALL_RUN, TINY_RUN, afm, afm_json, report_of, stages_started
from tests.support.runs import run_on

STAGES = ["tasks", "distill", "base", "sft", "rl", "evaluate", "promote"]


def signalled_afm(*where):
    return [sys.executable, ROOT / "tests/support/signalled.py", *where]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    home = tmp_path_factory.mktemp("unbroken")
    afm(*TINY_RUN, home=home)
    return home


def test_a_run_killed_in_each_stage_resumes_and_ends_as_an_unbroken_one(tmp_path, unbroken):
    for stage in STAGES:
        for point in (
            ("during", "before-result") if stage in ("distill", "sft", "rl", "evaluate") else ("before-result",)
        ):
            killed = afm(
                *TINY_RUN, home=tmp_path, launcher=signalled_afm("SIGKILL", stage, point), code=-signal.SIGKILL
            )
            # A run that follows a kill in the stage before finishes that one first.
            follows_earlier_stage = stage != "tasks" and (point == "during" or stage in ("base", "promote"))
            assert stages_started(killed) == [STAGES[STAGES.index(stage) - 1]] * follows_earlier_stage + [stage]
            assert not (tmp_path / "runs/quickstart/report.json").exists()

    assert stages_started(afm(*TINY_RUN, home=tmp_path)) == ["promote"]
    assert stages_started(afm(*TINY_RUN, home=tmp_path)) == []
    for field in ("evaluations", "promotion"):
        assert report_of(tmp_path)[field] == report_of(unbroken)[field]
    assert len(afm_json("models", home=tmp_path)) == 2
    assert [move["kind"] for move in afm_json("models", "quickstart", home=tmp_path)["moves"]] == ["gate"]
    assert stored_by_stage(tmp_path) == stored_by_stage(unbroken)
    assert not list((tmp_path / "scratch").iterdir())


def stored_by_stage(home):
    lines = afm("trajectories", "--json", "--limit", 5000, home=home).stdout.splitlines()
    return Counter(json.loads(line)["stage"] for line in lines)


def test_ctrl_c_leaves_nothing_half_written(tmp_path):
    afm(*TINY_RUN, home=tmp_path, launcher=signalled_afm("SIGINT", "sft", "during"), code=130)
    assert not list((tmp_path / "scratch").iterdir())
    assert afm_json("models", home=tmp_path) == []
    assert stages_started(afm(*TINY_RUN, home=tmp_path)) == STAGES[3:]


def test_a_full_disk_is_named_and_leaves_only_whole_artifacts(tmp_path):
    """On a real, small file system, in a mount namespace of its own. It then grows, and the run goes on."""
    script = """
        mount -t tmpfs -o size=6m none "$0/disk" || exit
        "$@"; echo "first exit $?"
        cp -r "$0/disk" "$0/when-full"
        mount -o remount,size=500m "$0/disk" && "$@"; echo "second exit $?"
    """
    (tmp_path / "disk").mkdir()
    command = [*AFM, *TINY_RUN, "--set", "model.scratch={layers: 4, width: 256}", "--home", tmp_path / "disk"]
    result = subprocess.run(["unshare", "-Urm", "sh", "-c", script, tmp_path, *command], capture_output=True, text=True)

    assert "first exit 1" in result.stdout, result.stderr
    assert "disk is full" in result.stderr
    assert "Traceback" not in result.stderr
    assert "second exit 0" in result.stdout, result.stderr
    assert stages_started(result) == STAGES[:3] + STAGES[2:]
    assert not list((tmp_path / "when-full").rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("change", "first"),
    [
        ("seed=2", "tasks"),
        ("tasks.verifier=f1", "tasks"),
        ("agent.tools.offered=[web_search]", "tasks"),
        ("agent.instructions=Answer.", "distill"),
        ("distill.options.instantShare=0.5", "distill"),
        ("model.scratch.layers=2", "base"),
        ("sft.epochs=5", "sft"),
        ("sft=null", "rl"),
        ("rl.apo.easyFrom=0.9", "rl"),
        ("evaluate.maxTasks=15", "evaluate"),
        ("promote.margin=0.05", "promote"),
        ("sft.lora={}", "sft"),
        ("rl.concurrency=8", None),
        ("sft.microBatchTokens=100", None),
        ("rl.saveEvery=7", None),
        ("promote.margin=0.02", None),
    ],
)
async def test_a_changed_stage_runs_again_with_those_after_it(unbroken, change, first):

    async with open_platform(Settings(home=unbroken), "default") as platform:
        pending = await runner.plan(run_on(platform, change), brings_corpus=True)
    assert [stage.name for stage in pending] == (STAGES[STAGES.index(first) :] if first else [])


async def test_a_task_file_counts_by_its_contents(platform, tmp_path):
    async def pending_with(name, answer):
        (tmp_path / name).write_text("".join(f'{{"question": "{n}?", "answer": "{answer}"}}\n' for n in range(20)))
        only_tasks = [f"{stage}=null" for stage in ("distill", "model", "sft", "rl", "evaluate", "promote")]
        run = run_on(platform, f"tasks={{file: {tmp_path / name}}}", *only_tasks)
        pending = await runner.plan(run, brings_corpus=True)
        await runner.execute(run, pending)
        return len(pending)

    assert [await pending_with(*file) for file in (("a", "x"), ("a", "x"), ("moved", "x"), ("moved", "y"))] == [
        1,
        0,
        0,
        1,
    ]


def test_one_stage_at_a_time(tmp_path):
    recipe = TINY_RUN[1:]
    assert (
        "Would run: tasks, distill, base, sft, rl, evaluate, promote."
        in afm(*TINY_RUN, "--dry-run", home=tmp_path).stdout
    )
    assert "distill comes first" in afm("train", *recipe, home=tmp_path, code=2).stderr
    assert stages_started(afm("distill", *recipe, home=tmp_path)) == ["tasks", "distill"]
    assert stages_started(afm("train", *recipe, "--stage", "sft", home=tmp_path)) == ["base", "sft"]
    assert stages_started(afm("train", *recipe, home=tmp_path)) == ["rl"]
    assert stages_started(afm("eval", *recipe, home=tmp_path)) == ["evaluate"]
    assert report_of(tmp_path)["promotion"] is None


def test_a_run_cannot_be_started_twice(unbroken):
    with FileLock(unbroken / "runs/quickstart/run.lock"):
        assert "another process" in afm(*TINY_RUN, home=unbroken, code=1).stderr


def test_a_run_killed_while_rl_is_learning_ends_with_the_same_weights(finished_run, trained_home):
    """The tiny run's rewards are all 0, so only a model that has learned something can show this."""
    again = [*SMALL_RUN, "--set", "rl.weightDecay=1e-12"]
    afm(*again, home=trained_home, launcher=signalled_afm("SIGKILL", "rl", "during"), code=-signal.SIGKILL)
    assert stages_started(afm("train", *again[1:], home=trained_home)) == ["rl"]

    def weights(home, stage):
        checkpoint = report_of(home)["stages"][stage]["artifacts"]["checkpoint"]
        tensors = load_file(home / "artifacts/default" / checkpoint / "model.safetensors")
        return torch.cat([tensors[name].flatten() for name in sorted(tensors)])

    learned = torch.dist(weights(trained_home, "rl"), weights(trained_home, "sft"))
    # Which rollouts share a batch depends on when their tools answer, and that moves the last bits of a sum.
    assert torch.dist(weights(trained_home, "rl"), weights(finished_run[0], "rl")) < learned / 1000
