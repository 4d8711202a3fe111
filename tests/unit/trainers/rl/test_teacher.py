"""On-policy distillation: its gradient, the teacher's log-probs, the estimate of KL, and its settings."""

import math
import random
from dataclasses import replace
from itertools import product

import pytest
import torch
import transformers

from afm.core.errors import InvalidInput, Outage
from afm.core.records import validated
from afm.core.trajectory import Author, Segment, StopReason, Verdict
from afm.evaluation.divergence import Divergence
from afm.ports.model import FinishReason, GenerateResponse
from afm.recipe.rl import RlSpec
from afm.recipe.training import OptimiserSpec
from afm_services.model.engine.engine import Engine, EngineOptions
from afm_trainers.rl.advantages import RolloutGroup
from afm_trainers.rl.batches import RolloutBatch
from afm_trainers.rl.checkpoint_selection import ValidatedCheckpoint, choose
from afm_trainers.rl.guards import steps_that_taught, why_nothing_varied
from afm_trainers.rl.loss_rows import rows_of
from afm_trainers.rl.metrics import batch_metrics
from afm_trainers.rl.objective import PolicyObjective
from afm_trainers.rl.teacher import Teacher, log_ratios
from afm_trainers.training.learner import Learner
from afm_trainers.training.logprobs import TokenLogProbs
from tests.support.models import gradient_of, plain_logprobs, plain_model, write_checkpoint
from tests.unit.trainers.rl.test_branches import episode, rollout_of

TEACHER = {"teacher": {"registered": "large:1"}}
OPD = RlSpec(algorithm="opd", **TEACHER)
OPTIONS = EngineOptions(context_length=256, device="cpu")
JUDGE = Teacher("default", "teacher", 256)
VOCABULARY, END, PROMPT, RESULT = 3, 0, [1, 2], [2, 1]


def with_three_tokens(folder, seed):
    write_checkpoint(folder, seed=seed)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=END, initializer_range=0.15
    )
    torch.manual_seed(seed)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def context_after(sampled):
    """A tool's result follows the first token."""
    return PROMPT + list(sampled[:1]) + RESULT * bool(sampled) + list(sampled[1:])


def next_logprobs(model, sampled):
    return model(torch.tensor([context_after(sampled)])).logits[0, -1].log_softmax(0)


def logprobs_of(model, sampled):
    return [next_logprobs(model, sampled[:place])[token].item() for place, token in enumerate(sampled)]


def chance_of(model, sampled):
    return torch.tensor(logprobs_of(model, sampled)).sum().exp().item()


@pytest.mark.parametrize("is_stale", [False, True])
async def test_the_expected_gradient_is_that_of_the_reverse_kl_at_each_sampled_token(tmp_path, is_stale):
    """Over every pair of episodes of up to three tokens. With stale weights, only the visited contexts are theirs."""
    folders = [with_three_tokens(tmp_path / str(seed), seed) for seed in range(3)]
    student, teacher, older = map(plain_model, folders)
    sampler, engine = older if is_stale else student, Engine(folders[1], OPTIONS)
    contexts = [one for length in range(3) for one in product(range(1, VOCABULARY), repeat=length)]
    every = [(*one, token) for one in contexts for token in range(VOCABULARY) if token == END or len(one) == 2]
    assert sum(chance_of(sampler, one) for one in every) == pytest.approx(1)

    def kl_after(sampled):
        own = next_logprobs(student, sampled)
        return (own.exp() * (own - next_logprobs(teacher, sampled).detach())).sum()

    (0.5 * sum(chance_of(sampler, one) * kl_after(one) for one in contexts)).backward()

    spec = RlSpec(algorithm="opd", objective={"max_importance_weight": 1e6}, **TEACHER)
    episodes = []
    for sampled in every:
        logprobs = logprobs_of(sampler, sampled)
        segments = [
            Segment(author=Author.PROMPT, token_ids=PROMPT),
            Segment(author=Author.MODEL, token_ids=sampled[:1], logprobs=logprobs[:1]),
            Segment(author=Author.TOOL, token_ids=RESULT),
            Segment(author=Author.MODEL, token_ids=sampled[1:], logprobs=logprobs[1:]),
        ]
        rollout = await JUDGE.judge(rollout_of([segments[: 4 if sampled[1:] else 3]]), engine.generate)
        episodes.append((rollout, chance_of(sampler, sampled), len(sampled)))
    rows = []
    for pair in product(episodes, repeat=2):
        rollouts, chances, lengths = zip(*pair, strict=True)
        for row in rows_of([RolloutGroup.of(rollouts, spec, 100)], spec.objective):
            row.share *= math.prod(chances) * sum(lengths) / 2  # Its part of an endless batch.
            rows.append(row)
    assert max(abs(row.teacher_baseline) for row in rows) > 0.1
    learner = Learner(folders[0], OptimiserSpec(max_gradient_norm=1e9), "cpu")
    learner.backward([row.example for row in rows], PolicyObjective(rows, spec.objective, teacher_weight=0.5))
    assert gradient_of(student).norm() > 0.5
    torch.testing.assert_close(gradient_of(learner.model), gradient_of(student), atol=1e-5, rtol=1e-4)


def test_the_baseline_takes_a_fifth_or_more_from_the_gradients_variance():
    """The student is a table of logits. It is sure of every other token, and about 0.7 nats from the teacher."""
    torch.manual_seed(0)
    logits = -torch.arange(1, 201).log() * torch.tensor([[1.2], [6.0]] * 10)
    teacher = (logits + 1.6 * torch.randn_like(logits)).log_softmax(1)
    own = logits.requires_grad_().log_softmax(1)
    assert (own.exp() * (own - teacher)).sum(1).mean().item() == pytest.approx(0.7, abs=0.15)

    def rollout(ids):
        own_logprobs, teachers = (table[range(20), ids].tolist() for table in (own, teacher))
        turn = Segment(author=Author.MODEL, token_ids=ids, logprobs=own_logprobs, teacher_logprobs=teachers)
        return rollout_of([[Segment(author=Author.PROMPT, token_ids=PROMPT), turn]])

    def gradient(rows):
        logprobs = torch.cat([own[range(20), list(row.example.token_ids[2:])] for row in rows])
        loss, _ = PolicyObjective(rows, OPD.objective, 1)(range(len(rows)), TokenLogProbs(logprobs, logprobs))
        return torch.autograd.grad(loss, logits, retain_graph=True)[0]

    groups = ([rollout(ids) for ids in own.exp().multinomial(8, replacement=True).T.tolist()] for _ in range(100))
    batches = [rows_of([RolloutGroup.of(group, OPD, 100)], OPD.objective) for group in groups]
    plain = [[replace(row, teacher_baseline=0) for row in rows] for rows in batches]
    variance, without = (torch.stack(list(map(gradient, one))).var(0).sum() for one in (batches, plain))
    assert variance < 0.8 * without


@pytest.fixture(scope="module")
def teacher_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("teacher"), "qwen2", seed=1)


async def test_with_a_reward_each_sampled_token_of_each_branch_has_both_advantages(checkpoint, teacher_folder):
    student, teacher, engine = plain_model(checkpoint), plain_model(teacher_folder), Engine(teacher_folder, OPTIONS)
    spec = RlSpec(algorithm="grpo", **TEACHER)
    episodes = [episode(student, 1, [False, True]), episode(student, 2, [True, True, False])]
    rollouts = [await JUDGE.judge(rollout, engine.generate) for rollout, _ in episodes]
    group = RolloutGroup.of([rollouts[0].model_copy(update={"score": 1.0}), rollouts[1]], spec, 100)

    def logprobs_in(model, turns):
        return torch.cat([plain_logprobs(model, context + ids)[-len(ids) :] for context, ids in turns])

    pairs = [(logprobs_in(student, turns), logprobs_in(teacher, turns)) for _, turns in episodes]
    for rollout, advantage, (own, teachers), other in zip(rollouts, (1, -1), pairs, pairs[::-1], strict=True):
        weights = (1 - other[0].exp()) ** 2
        baseline = (weights * (other[1] - other[0])).sum() / (1 + weights.sum())
        assert log_ratios(rollout) == pytest.approx((own - teachers).tolist(), abs=1e-4)
        (-((advantage + 0.3 * (teachers - own - baseline).detach()) * own).mean() / 2).backward()

    rows = rows_of([group], spec.objective)
    learner = Learner(checkpoint, OptimiserSpec(max_gradient_norm=1e9), "cpu")
    learner.backward([row.example for row in rows], PolicyObjective(rows, spec.objective, teacher_weight=0.3))
    torch.testing.assert_close(gradient_of(learner.model), gradient_of(student), atol=1e-5, rtol=1e-3)


async def test_a_token_that_fills_the_context_has_no_signal(checkpoint, teacher_folder):
    rollout, _ = episode(plain_model(checkpoint), 1, [])
    length = sum(segment.size for segment in rollout.segments)
    engine = Engine(teacher_folder, EngineOptions(context_length=length, device="cpu"))
    *others, last = log_ratios(await Teacher("default", "teacher", length).judge(rollout, engine.generate))
    assert all(others)
    assert last == 0


@pytest.mark.parametrize("algorithm", ["opd", "grpo"])
async def test_a_rollout_that_the_teacher_fails_on_is_unscored_and_not_trained_on(checkpoint, algorithm):
    async def down(request):
        raise Outage("It is down")

    async def without_the_field(request):
        return GenerateResponse(finish_reason=FinishReason.LENGTH)

    async def working(request):
        logprobs = [-1] * len(request.scored_positions)
        return GenerateResponse(finish_reason=FinishReason.LENGTH, prompt_logprobs=logprobs)

    spec, (rollout, _) = RlSpec(algorithm=algorithm, **TEACHER), episode(plain_model(checkpoint), 1, [])
    verdict = Verdict.CORRECT if spec.has_reward else Verdict.UNSCORED
    rollout = rollout.model_copy(update={"verdict": verdict})
    rollouts = [await JUDGE.judge(rollout, generate) for generate in (down, without_the_field, working, working)]
    assert [one.stop_reason is StopReason.OUTAGE for one in rollouts] == [True, True, False, False]
    assert rollouts[0].stop_detail == "The teacher gave no log-probs: It is down"

    group = RolloutGroup.of(rollouts, spec, 100)
    (row,) = rows_of([group], spec.objective)
    assert row.share * row.example.trained_tokens == pytest.approx(1)
    metrics = batch_metrics(RolloutBatch(1, [group], [group], seconds=1))
    assert (metrics["unscored_share"], metrics["skipped_group_share"]) == (0.5, 0)
    assert metrics["teacher_kl"] == pytest.approx(1 - metrics["entropy"])
    assert ("accuracy" in metrics, "reward" in metrics) == (spec.has_reward,) * 2


def test_a_group_that_dynamic_sampling_drops_has_not_learned_from_the_teacher():
    turn = Segment(author=Author.MODEL, token_ids=[1], logprobs=[-1], teacher_logprobs=[-2])
    group = RolloutGroup.of([rollout_of([[turn]])] * 2, RlSpec(algorithm="dapo", **TEACHER), 100)
    kept, dropped = (batch_metrics(RolloutBatch(1, [group], groups, seconds=1)) for groups in ([group], []))
    assert (steps_that_taught([kept]), kept["teaching_group_share"]) == (1, 1)
    assert (steps_that_taught([dropped]), dropped["teaching_group_share"]) == (0, 0)
    assert "Set rl.groups.maxResamples to 0" in why_nothing_varied([dropped])


def test_the_interval_of_kl_covers_the_truth_where_a_tasks_tokens_go_together():
    chance, covered = random.Random(0), 0
    for _ in range(100):
        tasks = [[chance.gauss(0.5, 0.3)] * chance.randrange(1, 30) for _ in range(30)]
        low, high = Divergence.of(list(map(str, range(30))), tasks).interval
        covered += low < 0.5 < high
        assert high - low < 0.5
    assert covered >= 88
    found = Divergence.of("abc", [[1, 1, 1], [5], None])
    assert (found.per_token, found.tokens, found.unscored, found.spoilt_by_outages) == (2, 4, 1, True)
    assert str(Divergence.of("a", [None])) == "unknown"


def test_with_no_reward_the_nearest_checkpoint_is_kept_unless_outages_spoilt_its_figure():
    found = [Divergence(tasks=10, unscored=lost, per_token=kl) for kl, lost in ((0.5, 0), (0.3, 0), (0.1, 5), (0.4, 0))]
    assert choose([ValidatedCheckpoint(step=step, teacher_kl=kl) for step, kl in enumerate(found)], 0.01).step == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher": None}, "so set teacher"),
        ({"teacher": {}}, "exactly one of"),
        ({"teacher": {"registered": "chat/large"}}, "A chat model"),
        ({"algorithm": "apo"}, "takes no teacher"),
        ({"temperature": 0.7}, "temperature must be 1"),
        ({"algorithm": "grpo", "curriculum": {}}, "every group teaches"),
        ({"algorithm": "grpo", "groups": {"size": 1}}, "at least two"),
        ({"reward": {"formatWeight": 0.1}}, "has no reward"),
        ({"selection": {}}, "has no reward"),
        ({"groups": {"maxResamples": 1}}, "has no reward"),
    ],
)
def test_settings_that_could_not_be_honoured_are_refused(settings, message):
    assert (OPD.groups.size, OPD.objective.mean) == (4, "token")
    with pytest.raises(InvalidInput, match=message):
        validated(RlSpec, {"algorithm": "opd", **TEACHER, **settings})
