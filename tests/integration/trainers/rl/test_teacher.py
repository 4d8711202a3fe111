"""On-policy distillation as a stage, on real services."""

import asyncio
import json
import shutil

import pytest
import torch

from afm.core.cost import Prices
from afm.core.errors import InvalidInput, MissingResource, Outage, Stopped
from afm.core.trajectory import Author, Sampling, StopReason, Verdict
from afm.core.upstream import Upstream
from afm.ports.store import Kind, RegisterVersionRequest
from afm.recipe.program import ProgramSpec
from afm.recipe.stages import ScratchSpec
from afm.runtime.settings import Settings
from afm_trainers.base_model.from_scratch import write_scratch_model
from afm_trainers.core import sigterm
from afm_trainers.core.programs.program import open_program
from afm_trainers.export.model_card import _origin
from afm_trainers.export.provenance import provenance_of
from afm_trainers.pipeline.dry_run import describe_run
from afm_trainers.rl.rollouts import RolloutRequest, RolloutRunner
from afm_trainers.training import feasibility
from tests.integration.trainers.rl.test_rl_loop import with_model
from tests.support.chat_models import ScriptedChatPolicy
from tests.support.command import afm_json
from tests.support.models import HABITS, plain_logprobs, plain_model, write_checkpoint
from tests.support.programs import COMMAND, task_to
from tests.support.rl import finish, rl_on, stored_rollouts


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another architecture. It prefers the same few tokens everywhere, which a student can learn in a few steps."""
    folder = write_checkpoint(tmp_path_factory.mktemp("models") / "teacher", "wide-llama", seed=1)
    model = plain_model(folder)
    torch.manual_seed(0)
    model.model.embed_tokens.weight.detach().add_(3 * torch.randn(128))
    model.save_pretrained(folder)
    return folder


def opd_on(platform, checkpoint, teacher, *settings):
    questions = platform.settings.home / "questions.json"
    questions.write_text(json.dumps([{"question": f"Fox {number}?"} for number in range(100)]))
    return rl_on(
        platform,
        checkpoint,
        f"tasks={{file: {questions}}}",
        "agent.limits.outputTokens=8",
        "rl={algorithm: opd, steps: 6, queriesPerStep: 8, learningRate: 3e-2, decayShare: 0, validateEvery: 3}",
        f"rl.teacher={{pretrained: {teacher}}}",
        *settings,
    )


async def register(platform, folder):
    checkpoint = await platform.artifacts.put(folder, Kind.CHECKPOINT)
    await platform.services.store.register_version(RegisterVersionRequest(model="large", checkpoint=checkpoint))
    return checkpoint


async def test_a_student_nears_its_teacher_on_questions_without_answers_and_resumes_alike(
    platform, checkpoint, teacher
):
    details = await finish(run := opd_on(platform, checkpoint, teacher, "metadata.name=unbroken"))
    before, after = details["teacher_kl_before"], details["teacher_kl_after"]
    assert after["interval"][1] < before["interval"][0]
    assert after["per_token"] == min(one["teacher_kl"]["per_token"] for one in details["validations"])
    assert details["steps"][-1]["validation/teacher_kl"] == details["validations"][-1]["teacher_kl"]["per_token"]
    assert all(step["unscored_share"] == 0 and "accuracy" not in step for step in details["steps"])
    assert run.results["rl"].finished
    assert "KL from the teacher" in run.results["rl"].headline
    assert not [message for message in run.progress.messages if "Warning" in message]

    plain = plain_model(teacher)
    rollouts = await stored_rollouts(run)
    assert len(rollouts) == 2 * 8 * 4
    for rollout in rollouts:
        prompt, turn = rollout.segments
        assert (turn.author, rollout.verdict, prompt.teacher_logprobs) == (Author.MODEL, Verdict.UNSCORED, ())
        expected = plain_logprobs(plain, prompt.token_ids + turn.token_ids)[len(prompt.token_ids) - 1 :]
        assert turn.teacher_logprobs == pytest.approx(expected.tolist(), abs=1e-3)

    provenance = await provenance_of(run.artifacts, await run.resolve(details["version"]))
    assert details["teacher"] in [one.id for one in provenance.lineage]
    assert _origin(provenance) == checkpoint.name

    run = opd_on(platform, checkpoint, teacher)
    run.progress.update = lambda done, *_: done == 2 and sigterm.asked.set()
    with pytest.raises(Stopped):
        await finish(run)
    await asyncio.to_thread(afm_json, "store", "prune", "--older-than", "0s", home=platform.settings.home)
    resumed = await finish(run := opd_on(platform, checkpoint, teacher))
    assert not [message for message in run.progress.messages if "teacher" in message]
    assert resumed["teacher_kl_before"]["per_token"] == pytest.approx(before["per_token"], rel=1e-4)
    assert resumed["teacher_kl_after"]["per_token"] == pytest.approx(after["per_token"], rel=1e-2)


async def test_a_registered_teacher_is_added_to_a_reward_with_lora_and_sampling_ahead(platform, checkpoint, teacher):
    registered = await register(platform, teacher)
    settings = ("algorithm=grpo", "teacher={registered: 'large:1'}", "temperature=1", "lora={rank: 8}", "steps=4")
    settings += ("maxStaleness=1", "miniBatches=2", "guards.maxSamplerGap=9", "learningRate=2e-2", "validationTasks=8")
    run = rl_on(platform, checkpoint, "agent.limits.outputTokens=8", *(f"rl.{setting}" for setting in settings))
    details = await finish(run)
    assert details["teacher_kl_before"]["tasks"] == details["teacher_kl_after"]["tasks"] == 8
    assert details["teacher"] == registered
    assert all(step["trained_rows"] > 8 and step["gradient_norm"] > 0 for step in details["steps"])
    assert {"reward", "teacher_kl", "validation/accuracy", "validation/teacher_kl"} <= details["steps"][-1].keys()
    assert max(step["staleness"] for step in details["steps"]) == 1


async def test_rollout_workers_have_their_episodes_judged_by_the_teacher(platform, checkpoint, teacher):
    settings = ("rl.steps=2", "rl.queriesPerStep=2", "rl.validationTasks=2", "rl.rolloutWorkers=1")
    details = await finish(run := opd_on(platform, checkpoint, teacher, *settings))
    assert all(step["unscored_share"] == 0 < step["gradient_norm"] for step in details["steps"])
    assert (details["teacher_kl_after"]["tasks"], details["teacher_kl_after"]["unscored"]) == (2, 0)
    plain, rollouts = plain_model(teacher), await stored_rollouts(run)
    assert len(rollouts) == 2 * 4
    for prompt, turn in (rollout.segments for rollout in rollouts):
        expected = plain_logprobs(plain, prompt.token_ids + turn.token_ids)[len(prompt.token_ids) - 1 :]
        assert turn.teacher_logprobs == pytest.approx(expected.tolist(), abs=1e-3)


async def test_a_programs_task_needs_no_answer(services):
    runner = RolloutRunner("default", "trial", "", "", None, "exact", Upstream(), Prices(), 1, (), 1, has_reward=False)
    request = RolloutRequest(task_to().model_copy(update={"answers": ()}), 1, sampling=Sampling())
    async with open_program(ProgramSpec(command=COMMAND), "default", services, Settings()) as program:
        rollout = await runner.rollout(services, ScriptedChatPolicy("Four.", template="qwen2_5"), request, program)
    assert (rollout.stop_reason, rollout.verdict, rollout.answer) == (StopReason.ANSWERED, Verdict.UNSCORED, "Four.")


async def test_the_first_pass_does_not_pay_the_teacher(platform, checkpoint, teacher):
    asked = []

    async def generate(request):
        asked.append(bool(request.scored_positions))
        return await platform.services.model.generate(request)

    settings = ("algorithm=grpo", f"teacher={{pretrained: {teacher}}}", "temperature=1", "steps=1", "queriesPerStep=1")
    settings += ("groups.size=2", "concurrency=2", "selection={tasks: 1, tries: 2, minPassRate: 0}")
    run = rl_on(platform, checkpoint, "agent.limits.outputTokens=4", *(f"rl.{setting}" for setting in settings))
    assert (await finish(with_model(run, generate=generate)))["selection"]["probed"] > 0
    assert sum(asked) == 3 * 2  # Two validations of two tasks, and one group.


@pytest.mark.parametrize(("calls", "message"), [(0, "before RL began"), (2, "guards.maxUnscoredShare")])
async def test_a_teachers_outage_stops_the_run_and_is_named(platform, checkpoint, teacher, calls, message):
    allowed = iter(range(calls))

    async def generate(request):
        if request.scored_positions and next(allowed, None) is None:
            raise Outage("It is down")
        return await platform.services.model.generate(request)

    settings = ("rl.validationTasks=2", "rl.queriesPerStep=1", "rl.groups.size=1", "rl.guards.consecutiveSteps=2")
    with pytest.raises(Outage, match=f"{message}.*The teacher gave no log-probs: It is down"):
        await finish(with_model(opd_on(platform, checkpoint, teacher, *settings), generate=generate))


async def test_a_teacher_that_cannot_work_is_refused_before_any_stage_and_by_a_dry_run(
    platform, checkpoint, teacher, tmp_path, monkeypatch
):
    other = tmp_path / "other"
    other.mkdir()
    write_scratch_model(other, ScratchSpec(layers=1, width=32), HABITS, ["Other words again."] * 9, torch.float32, 0)
    short = shutil.copytree(teacher, tmp_path / "short")
    HABITS.model_copy(update={"limits": HABITS.limits.model_copy(update={"context_length": 64})}).save(short)
    await register(platform, short)
    for setting, message in (
        (f"rl.teacher.pretrained={other}", r"teacher.pretrained: Its tokenizer is not the student's: the id \d+ is"),
        ("rl.teacher={registered: 'large:1'}", "Its context holds 64 tokens, and the student's 256"),
        ("model={scratch: {}}", "a tokenizer of its own"),
        ("evaluate={}", "answer"),
    ):
        for start in (finish, lambda run: describe_run(run, ())):
            with pytest.raises(InvalidInput, match=message):
                await start(run := opd_on(platform, checkpoint, teacher, setting))
            assert not run.results
    with pytest.raises(MissingResource, match=r"spec\.rl\.teacher\.registered"):
        await finish(opd_on(platform, checkpoint, teacher, "rl.teacher={registered: 'none:1'}"))

    lines = await describe_run(opd_on(platform, checkpoint, teacher), ())
    assert any(line.startswith("rl: the teacher would take about") for line in lines)
    monkeypatch.setattr(feasibility, "memory_of", lambda *_: 2**20)
    with pytest.raises(InvalidInput, match="GiB for the teacher's weights"):
        await finish(opd_on(platform, checkpoint, teacher))
