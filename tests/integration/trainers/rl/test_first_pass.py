"""RL from a pretrained model alone: choosing tasks by a first pass, and saying when there was nothing to learn."""

import re
from collections import Counter

import pytest

from afm.core.errors import AfmError, Outage, Stopped
from afm.core.trajectory import Verdict
from afm.ports.store import Kind
from afm_trainers.core import sigterm
from afm_trainers.rl.rollouts import RolloutRunner
from tests.support.rl import finish, rl_on

GRPO = (
    "rl.algorithm=grpo",
    "rl.steps=2",
    "rl.groups.size=4",
    "rl.reward.overlongShare=0",
    "agent.limits.outputTokens=2",
)
SELECTION = "rl.selection={tasks: 4, tries: 4}"


def kind_of(task):
    return ("always", "never", "sometimes")[int(task.id) % 3]


@pytest.fixture
def sampled(monkeypatch):
    """Real rollouts, whose verdicts follow `kind_of`, since a random model solves nothing. Lists their requests."""
    requests, rollout = [], RolloutRunner.rollout

    async def with_verdict(self, services, policy, request, program):
        requests.append(request)
        nth = sum(earlier.task == request.task for earlier in requests)
        right = {"always": True, "never": False, "sometimes": nth % 2 == 0}[kind_of(request.task)]
        verdict = {"verdict": Verdict.CORRECT if right else Verdict.WRONG, "score": float(right)}
        return (await rollout(self, services, policy, request, program)).model_copy(update=verdict)

    monkeypatch.setattr(RolloutRunner, "rollout", with_verdict)
    return requests


def probes_in(requests, run):
    return [one for one in requests if one.seed in {run.seed_for("first pass", one.task.id, n) for n in range(4)}]


async def test_only_tasks_that_can_teach_are_trained_on_and_none_is_probed_twice(platform, checkpoint, sampled):
    settings = (*GRPO, SELECTION, "rl.concurrency=8")
    stopped = rl_on(platform, checkpoint, *settings)
    stopped.progress.update = lambda *_: sigterm.asked.set()
    with pytest.raises(Stopped, match="before rl step 1"):
        await finish(stopped)
    assert len(sampled) == 8

    details = await finish(run := rl_on(platform, checkpoint, *settings))
    again = await finish(rl_on(platform, checkpoint, *settings, "rl.learningRate=1e-4"))

    probes = probes_in(sampled, run)
    assert set(Counter(one.task.id for one in probes).values()) == {4}
    kinds = Counter(kind_of(task) for task in {one.task.id: one.task for one in probes}.values())
    expected = {"too_easy": kinds["always"], "too_hard": kinds["never"], "unanswered": 0, "selected": 4}
    assert details["selection"] == again["selection"] == {"probed": kinds.total(), **expected}
    assert kinds.total() < 30
    trained = [one.task for one in sampled if one.sampling and one not in probes]
    assert {kind_of(task) for task in trained} == {"sometimes"}
    assert [step["skipped_group_share"] for step in details["steps"]] == [0, 0]
    assert details["weights_changed"]
    for step in (details["steps"][0], again["steps"][0]):
        assert len(probes) < step["sampled_tokens/total"] - step["sampled_tokens"] <= 2 * len(probes)
    assert not any("Warning" in message for message in run.progress.messages)
    assert len([state async for state in platform.artifacts.list(Kind.TRAINING_STATE)]) == 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("seed=1", "none of 70 training tasks has a pass rate from 0.1 to 0.9: 0 are too easy, and 70 too hard"),
        ("agent={dialect: mhqa, limits: {contextLength: 16}, tools: {offered: []}}", "got no answer. The prompt takes"),
    ],
)
async def test_a_first_pass_that_finds_no_task_says_why(platform, checkpoint, setting, message):
    with pytest.raises(AfmError, match=f"spec.rl.selection: .*{message}"):
        await finish(rl_on(platform, checkpoint, *GRPO, "rl.selection={tries: 2}", setting))


async def test_an_outage_makes_no_task_look_hard(platform, checkpoint, monkeypatch):
    async def down(request):
        raise Outage("The sampler is down")

    run = rl_on(platform, checkpoint, *GRPO, SELECTION)
    monkeypatch.setattr(run.services.model, "generate", down)
    with pytest.raises(Outage, match=r"cannot be chosen.*The sampler is down"):
        await finish(run)


@pytest.mark.parametrize(("kl_weight", "effect"), [(0, "changed no weight"), (0.1, "learned nothing")])
async def test_rl_says_so_when_no_groups_rewards_varied(platform, checkpoint, kl_weight, effect):
    run = rl_on(platform, checkpoint, *GRPO, f"rl.objective.klWeight={kl_weight}", "rl.guards.consecutiveSteps=1")
    details = await finish(run)

    early, last = run.progress.messages
    assert re.match(r"Warning: RL has learned nothing so far\. In each of 2 groups", early)
    assert re.match(rf"Warning: RL {effect}\. In each of 4 groups.*Every rollout ran out of tokens", last)
    assert f"RL {effect}, because no group's rewards varied" in run.results["rl"].headline
    assert (details["steps_with_varied_rewards"], details["weights_changed"]) == (0, bool(kl_weight))
