"""The RL stage on real services: running ahead, resuming, guards and rollout workers."""

import asyncio
from dataclasses import replace
from statistics import fmean

import psutil
import pytest

from afm.core.errors import NotFound, Outage, Stopped
from afm.core.trajectory import Verdict
from afm.ports.metrics import ListMetricsRequest
from afm.ports.model import DescribeModelRequest, OpenPolicyRequest
from afm.ports.store import Kind, ListVersionsRequest
from afm_trainers.core import sigterm
from afm_trainers.rl import stage
from afm_trainers.rl.guards import GuardTripped
from afm_trainers.rl.rollouts import RolloutRunner
from afm_trainers.rl.validation import Validator
from tests.support.command import afm_json
from tests.support.rl import finish, rl_on, stored_rollouts


@pytest.fixture
def trained(monkeypatch):
    """The task of every group that has been given to the trainer, or dropped on the way to it, step by step."""
    steps, metrics_of = {}, stage.batch_metrics

    def note(batch):
        steps[batch.step] = [group.rollouts[0].task_id for group in batch.drawn]
        return metrics_of(batch)

    monkeypatch.setattr(stage, "batch_metrics", note)
    return steps


def with_model(run, **methods):
    run.services = replace(run.services, model=type(run.services.model)(**vars(run.services.model) | methods))
    return run


async def test_grpo_learns_with_mini_batches_and_kl_and_records_every_step(platform, checkpoint):
    settings = ("algorithm=grpo", "steps=12", "queriesPerStep=4", "miniBatches=2", "objective.klWeight=0.01")
    steps = (await finish(rl_on(platform, checkpoint, *(f"rl.{setting}" for setting in settings))))["steps"]
    assert fmean(step["reward"] for step in steps[-3:]) > fmean(step["reward"] for step in steps[:3]) + 0.2
    assert all(step["queries"] == 4 and step["staleness"] == 0 and step["sampler_gap"] < 1e-4 for step in steps)
    assert max(step["clipped_share"] for step in steps) > 0
    assert steps[-1]["kl"] > 10 * steps[0]["kl"]
    assert steps[0]["entropy"] > steps[-1]["entropy"] > 0
    assert "validation/accuracy" in steps[-1]
    stored = await platform.services.metrics.list_metrics(ListMetricsRequest(run="quickstart", stage="rl"))
    assert [(step.step, step.values) for step in stored.steps] == list(enumerate(steps, 1))


@pytest.mark.parametrize("staleness", [0, 2])
async def test_a_run_that_is_stopped_and_then_lost_skips_no_query_and_trains_none_twice(
    platform, checkpoint, trained, staleness
):
    settings = (f"rl.maxStaleness={staleness}", "rl.saveEvery=2", "rl.guards.maxSamplerGap=9")
    unbroken = await finish(rl_on(platform, checkpoint, *settings, "metadata.name=unbroken"))
    order = [task for tasks in trained.values() for task in tasks]
    assert len(set(order)) == len(order) > 6 * 2
    assert bool(staleness) == bool(max(step["staleness"] for step in unbroken["steps"]))

    def crash():
        raise MemoryError

    for at, mishap, error in ((1, sigterm.asked.set, Stopped), (5, crash, MemoryError)):
        run = rl_on(platform, checkpoint, *settings)
        run.progress.update = lambda done, *_, at=at, mishap=mishap: done == at and mishap()
        with pytest.raises(error):
            await finish(run)
    trained.pop(5)
    resumed = await finish(run := rl_on(platform, checkpoint, *settings))

    assert "rl: going on after step 4" in run.progress.messages
    again = [task for step in range(1, 7) for task in trained[step]]
    assert again[: len(order)] == order[: len(again)]
    assert [len(trained[step]) for step in range(1, 7)] == [step["queries"] for step in resumed["steps"]]
    assert resumed["steps"][4]["sampler_gap"] < 1e-4
    if not staleness:
        for name in ("reward", "gradient_norm"):
            expected = [step[name] for step in unbroken["steps"]]
            assert [step[name] for step in resumed["steps"]] == pytest.approx(expected, rel=1e-3)
    stored = await platform.services.metrics.list_metrics(ListMetricsRequest(run="quickstart"))
    assert [step.values for step in stored.steps] == resumed["steps"]


async def test_a_curriculum_resumes_from_what_was_trained_on_though_it_sampled_ahead(
    platform, checkpoint, trained, monkeypatch
):
    rollout = RolloutRunner.rollout

    async def with_verdict(self, services, policy, request, *rest):
        right = int(request.task.id) % 3 == 0 and request.seed % 2 == 0
        verdict = {"verdict": Verdict.CORRECT if right else Verdict.WRONG, "score": float(right)}
        return (await rollout(self, services, policy, request, *rest)).model_copy(update=verdict)

    monkeypatch.setattr(RolloutRunner, "rollout", with_verdict)
    settings = ("maxStaleness=2", "guards.maxSamplerGap=9", "reward.overlongShare=0", "groups.size=4")
    settings += ("curriculum={repeatShare: 0.9, probeRollouts: 3}",)
    settings = ("agent.limits.outputTokens=2", *(f"rl.{setting}" for setting in settings))
    await finish(rl_on(platform, checkpoint, *settings, "metadata.name=unbroken"))
    unbroken = dict(trained)
    trained.clear()

    run = rl_on(platform, checkpoint, *settings)
    run.progress.update = lambda done, *_: done == 3 and sigterm.asked.set()
    with pytest.raises(Stopped, match="after rl step 3"):
        await finish(run)
    steps = (await finish(rl_on(platform, checkpoint, *settings)))["steps"]

    assert trained == unbroken
    assert set(trained[4] + trained[5]) & set(trained[1] + trained[2] + trained[3])
    assert sum(step["rollouts"] for step in steps) < 4 * sum(step["queries"] for step in steps)
    assert steps[-1]["sampled_tokens/total"] == sum(step["sampled_tokens"] for step in steps) > 0


async def test_a_run_keeps_only_the_checkpoints_that_it_may_yet_choose(platform, checkpoint, monkeypatch):
    validate, scores = Validator.validate, [(0.5, 1), (0.505, 2), (0.4, 1), (0.512, 3)]
    stops = [4]

    async def scripted(validator, step):
        if step in stops:
            stops.clear()
            sigterm.asked.set()
            await asyncio.Event().wait()
        found, (accuracy, cost) = await validate(validator, step), scores[step - 1]
        metrics = found.metrics.model_copy(update={"accuracy": accuracy, "cost_of_pass": cost})
        return found.model_copy(update={"metrics": metrics})

    async def stored_steps():
        labels = [one.manifest.labels async for one in platform.artifacts.list(Kind.CHECKPOINT)]
        return [one["step"] for one in labels if "step" in one]

    monkeypatch.setattr(Validator, "validate", scripted)
    settings = ("rl.algorithm=grpo", "rl.steps=4", "rl.validateEvery=1")
    with pytest.raises(Stopped, match="saved after rl step 3"):
        await finish(rl_on(platform, checkpoint, *settings))
    assert await stored_steps() == ["1", "2"]
    await asyncio.to_thread(afm_json, "store", "prune", "--older-than", "0s", home=platform.settings.home)
    details = await finish(rl_on(platform, checkpoint, *settings))
    assert details["chosen_step"] == 2
    assert await stored_steps() == ["2"]
    assert [bool(entry["checkpoint"]) for entry in details["validations"]] == [False, True, False, False]


async def test_a_sampler_that_disagrees_stops_the_run_at_its_first_step(platform, checkpoint):
    async def too_cold(request):
        sampling = request.sampling.model_copy(update={"temperature": 0.4})
        return await platform.services.model.generate(request.model_copy(update={"sampling": sampling}))

    with pytest.raises(GuardTripped, match=r"step 1, by guards.maxSamplerGap.*The best checkpoint is quickstart:1"):
        await finish(run := with_model(rl_on(platform, checkpoint), generate=too_cold))
    (version,) = await platform.services.store.list_versions(ListVersionsRequest())
    assert version.checkpoint == run.artifact("base", "checkpoint")


async def test_a_model_service_on_another_home_is_sent_the_weights(platform, checkpoint, start, tmp_path):
    models = (await start(home=tmp_path / "elsewhere", addresses={"store": platform.address})).model
    run = with_model(rl_on(platform, checkpoint, "rl.steps=2"), **vars(models))
    run.settings = run.settings.model_copy(update={"weight_transfer": "file"})
    steps = (await finish(run))["steps"]
    assert all(step["trained_rows"] and step["sampler_gap"] < 1e-4 for step in steps)


async def test_a_trainer_that_comes_back_replaces_the_policy_that_it_left_open(platform, checkpoint):
    models, stored = platform.services.model, await platform.artifacts.put(checkpoint, Kind.CHECKPOINT)
    lost, *kept = [await models.open_policy(OpenPolicyRequest(checkpoint=stored, owner=owner)) for owner in "aba"]
    for policy in kept:
        await models.describe_model(DescribeModelRequest(model=policy))
    with pytest.raises(NotFound):
        await models.describe_model(DescribeModelRequest(model=lost))


async def test_weights_that_do_not_arrive_are_noticed(platform, checkpoint):
    async def lose(pieces):
        pass

    with pytest.raises(Outage, match="The weights of version 1 reached no sampler"):
        await finish(with_model(rl_on(platform, checkpoint), update_weights=lose))


async def test_rollout_workers_run_the_same_episodes_even_if_one_is_killed(platform, checkpoint):
    def workers():
        children = psutil.Process().children(recursive=True)
        return [child for child in children if child.name().startswith("ray::Rollout") and child.status() != "zombie"]

    def kill_one(done, *_):
        if done == 1:
            first, _ = workers()
            first.kill()

    settings = ("rl.steps=2", "rl.validateEvery=1")
    await finish(here := rl_on(platform, checkpoint, *settings, "metadata.name=here"))
    on_ray = rl_on(platform, checkpoint, *settings, "rl.rolloutWorkers=2")
    on_ray.progress.update = kill_one
    await finish(on_ray)
    played = [[(one.task_id, one.text) for one in await stored_rollouts(run)] for run in (here, on_ray)]
    assert played[0] == played[1]
    assert len(played[0]) >= 2 * 2 * 8
    assert not workers()
