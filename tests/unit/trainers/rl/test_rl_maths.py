"""RL's pure parts: rewards, advantages, the objective, dynamic sampling, guards and selection."""

import random
from collections import Counter
from itertools import islice

import pytest
import torch

from afm.core.errors import InvalidInput, Outage
from afm.core.habits import Habits
from afm.core.tasks import Task
from afm.core.trajectory import Author, Mode, Segment, StopReason, ToolCall, Trajectory, Verdict
from afm.evaluation.metrics import Metrics
from afm.recipe.loading import validate_strictly
from afm.recipe.rl import GuardsSpec, ObjectiveSpec, RlSpec
from afm.recipe.training import OptimiserSpec
from afm_trainers.core.modes import modes_for
from afm_trainers.rl.advantages import RolloutGroup, advantages
from afm_trainers.rl.batches import queries_to_draw
from afm_trainers.rl.checkpoint_selection import ValidatedCheckpoint, choose
from afm_trainers.rl.guards import Guards, GuardTripped, why_nothing_varied
from afm_trainers.rl.loss_rows import rows_of
from afm_trainers.rl.objective import PolicyObjective
from afm_trainers.rl.rewards import group_modes
from afm_trainers.training.learner import Learner
from tests.support.models import gradient_of, plain_logprobs, plain_model
from tests.support.queries import draw_queries

INSTANT, REASONING, AGENTIC = Mode


def rollout(mode, score, forced=True, well_formed=True, segments=()):
    verdict = {None: Verdict.UNSCORED, 0: Verdict.WRONG, 1: Verdict.CORRECT}[score]
    return Trajectory(
        mode=mode,
        forced_mode=mode if forced else None,
        verdict=verdict,
        score=score or 0,
        well_formed=well_formed,
        stop_reason=StopReason.ANSWERED,
        segments=segments,
    )


def group(agentic, reasoning, instant):
    """The forced rollouts' scores, then one right adaptive rollout in each of these three modes."""
    scores = {AGENTIC: agentic, REASONING: reasoning, INSTANT: instant}
    forced = [rollout(mode, score) for mode in scores for score in scores[mode]]
    return forced + [rollout(mode, 1, forced=False) for mode in scores]


def rewards_of(rollouts, **settings):
    return RolloutGroup.of(rollouts, validate_strictly(RlSpec, settings), max_tokens=80).rewards


def test_the_papers_advantage_example():
    found = advantages([1, 0, 0, 0, 0, 1, 0.8, 0.8, 1])
    assert [round(value, 2) for value in found] == [1.06, -1.10, -1.10, -1.10, -1.10, 1.06, 0.62, 0.62, 1.06]


def test_a_group_has_three_rollouts_of_each_forced_mode_and_three_adaptive():
    assert Counter(group_modes(RlSpec(), list(Mode))) == {INSTANT: 3, REASONING: 3, AGENTIC: 3, None: 3}


@pytest.mark.parametrize(
    ("forced", "adaptive"),
    [
        (([1, 0], [0, 0], [0, 1]), [8 / 9, 8 / 9, 1]),
        (([1, 1], [1, 1], [1, 1]), [0, 0, 1]),
        (([1, 1], [1, 1], [0, 0, 1]), [1, 1, 1]),
        (([None, None], [0, 0], [1, None]), [8 / 9, 8 / 9, 1]),
        (([1, 1], [1, 1], [None, None]), [1, 1, 1]),
    ],
    ids=["the paper's figure", "always solved", "not easy", "unscored left out of p", "no scored instant"],
)
def test_only_adaptive_over_thinking_on_an_easy_query_is_charged(forced, adaptive):
    unchanged = [score for scores in forced for score in scores]
    assert rewards_of(group(*forced)) == pytest.approx(unchanged + adaptive)
    assert rewards_of(group(*forced), apo={"adaptiveReward": False}) == [*unchanged, 1, 1, 1]


@pytest.mark.parametrize(
    ("dialect", "modes", "offered", "tools", "expected"),
    [
        ("native", [AGENTIC, INSTANT], [], [{"name": "find"}], [INSTANT, AGENTIC]),
        ("native", list(Mode), ["web_search"], [], list(Mode)),
        ("native", list(Mode), [], [], [INSTANT, REASONING]),
        ("a2fm", list(Mode), [], [], list(Mode)),
    ],
)
def test_a_query_is_forced_only_into_the_modes_that_can_be_had(dialect, modes, offered, tools, expected):
    prefixes = dict.fromkeys(modes, "")
    habits = Habits(dialect=dialect, instructions="", forced_prefixes=prefixes, tools={"offered": offered})
    assert modes_for(Task(id="1", question="?", tools=tools), habits) == expected


@pytest.mark.parametrize(("dialect", "reward"), [("native", None), ("a2fm", 0)])
def test_a_call_in_a_forced_instant_rollout_is_penalised_only_if_the_model_was_told_its_mode(dialect, reward):
    """Either way the query is not easy, so the free rollout that rightly calls keeps its whole reward."""
    called = rollout(INSTANT, 0).model_copy(update={"dialect": dialect, "stop_reason": StopReason.BAD_FORMAT})
    rollouts = [called, called, rollout(INSTANT, 1), rollout(AGENTIC, 1, forced=False)]
    assert rewards_of(rollouts) == [reward, reward, 1, 1]


def test_a_right_answer_in_a_bad_format_earns_nothing():
    assert rewards_of([rollout(INSTANT, 1, well_formed=False)]) == [0]


def test_unscored_rollouts_and_groups_without_spread():
    assert advantages([1, None, 0]) == [1, None, -1]
    assert advantages([0.1, 0.1, 0.1]) == [0, 0, 0]
    assert advantages([None, None]) == [None, None]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"algorithm": "grpo"}, [1, 1, 1, 1, 0]),
        ({"algorithm": "dapo"}, [1, 1, 0.5, 1, -1]),
        ({"algorithm": "dapo", "reward": {"overlongShare": 0, "requireFormat": True}}, [1, 0, 1, 1, 0]),
        ({"algorithm": "grpo", "reward": {"repetitionPenalty": 0.5}}, [1, 1, 1, 0.5, 0]),
    ],
)
def test_rewards_are_shaped_by_format_sampled_length_and_repeated_calls(settings, expected):
    def written(tokens):
        return [Segment(author=Author.TOOL, token_ids=[1] * 99), Segment(author=Author.MODEL, token_ids=[1] * tokens)]

    rollouts = [
        rollout(AGENTIC, 1, segments=written(70)),
        rollout(AGENTIC, 1, well_formed=False),
        rollout(AGENTIC, 1, segments=written(75)),
        rollout(AGENTIC, 1).model_copy(update={"tool_calls": (ToolCall(name="web_search"),) * 2}),
        rollout(AGENTIC, 0, segments=written(80)),
    ]
    assert rewards_of(rollouts, **settings) == pytest.approx(expected)


def test_an_algorithm_is_a_set_of_defaults_that_survive_being_stored():
    spec = validate_strictly(RlSpec, {"algorithm": "dapo", "objective": {"dualClip": None, "klWeight": 0.1}})
    assert spec.objective == ObjectiveSpec(clip_high=0.28, mean="token", kl_weight=0.1)
    assert RlSpec.model_validate_json(spec.model_dump_json()) == spec


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"maxStaleness": 1}, "strictly on-policy"),
        ({"miniBatches": 2}, "strictly on-policy"),
        ({"groups": {"size": 4}}, "sized by apo"),
        ({"algorithm": "grpo", "apo": {"easyFrom": 1}}, "apo is set"),
        ({"algorithm": "grpo", "miniBatches": 17}, "over queriesPerStep"),
        ({"algorithm": "ppo"}, "algorithm: Input should be"),
    ],
)
def test_settings_that_do_not_fit_the_algorithm_are_refused(settings, message):
    with pytest.raises(InvalidInput, match=message):
        validate_strictly(RlSpec, settings)


def sampled(model, seed, sampler_error=0.0):
    chance, segments, ids = random.Random(seed), [], []
    for author in (Author.PROMPT, Author.FORCED, Author.MODEL, Author.TOOL, Author.MODEL):
        new = chance.choices(range(1, 250), k=chance.randrange(2, 7))
        ids += new
        logprobs = (
            plain_logprobs(model, ids, 0.7)[-len(new) :] + sampler_error if author is Author.MODEL else torch.ones(0)
        )
        segments.append(Segment(author=author, token_ids=new, logprobs=logprobs.tolist()))
    return rollout(AGENTIC, 1, segments=segments)


def moved(logprobs, token_ids, by):
    """Stands for other weights: it depends on the tokens alone, and is far enough off to reach every clip."""
    return torch.tensor(logprobs) + by * torch.tensor(token_ids, dtype=torch.float).sin()


@pytest.mark.parametrize(
    ("spec", "old_by", "row_count"),
    [
        (ObjectiveSpec(), 0, 5),
        (ObjectiveSpec(kl_weight=0.3), 1, 9),
        (ObjectiveSpec(clip_high=0.28, dual_clip=2, mean="token"), 1, 5),
    ],
    ids=["one update", "GRPO with KL", "DAPO"],
)
def test_the_gradient_equals_the_plain_clipped_objective(checkpoint, spec, old_by, row_count):
    """With repeats merged, flat groups skipped and rollouts packed; masks, denominators and the capped weight too."""
    plain = plain_model(checkpoint)
    seeds = [[1, 1, 2, 3], [4, 5, 6, 7], [8, 9, 9, 10], [11, 12, 13, 14]]
    rewards = [[1, 0, 0, 0.5], [1, 1, 1, 1], [0, 1, 1, None], [None] * 4]
    errors = {2: 0.3, 8: -2.0}
    groups = [
        RolloutGroup([sampled(plain, seed, errors.get(seed, 0)) for seed in members], found, advantages(found))
        for members, found in zip(seeds, rewards, strict=True)
    ]
    rows = rows_of(groups, spec)
    by_tokens = {row.example.token_ids: row for row in rows}

    def token_losses(member, advantage):
        ids = [token for part in member.segments for token in part.token_ids]
        own = torch.tensor([part.author is Author.MODEL for part in member.segments for _ in part.token_ids])
        new = plain_logprobs(plain, ids, 0.7)[own[1:]]
        old, reference = (moved(new.tolist(), torch.tensor(ids)[own].tolist(), by) for by in (old_by, -0.5))
        if row := by_tokens.get(tuple(ids)):
            row.old_logprobs, row.reference_logprobs = old.tolist() if old_by else None, reference.tolist()
        sampler = torch.tensor([logprob for part in member.segments for logprob in part.logprobs])
        ratio = (new - old).exp()
        gain = torch.min(ratio * advantage, ratio.clamp(1 - spec.clip_low, 1 + spec.clip_high) * advantage)
        if spec.dual_clip and advantage < 0:
            gain = gain.clamp(min=spec.dual_clip * advantage)
        kl = (reference - new).exp() - (reference - new) - 1
        return spec.kl_weight * kl - (old - sampler).exp().clamp(max=2) * gain

    losses = [
        [token_losses(*pair) for pair in zip(one.rollouts, one.advantages, strict=True) if pair[1] is not None]
        for one in groups[:3]
    ]
    if spec.mean == "token":
        expected = torch.cat([tokens for members in losses for tokens in members]).mean()
    else:
        expected = sum(sum(tokens.mean() for tokens in members) / len(members) for members in losses) / 3
    expected.backward()

    learner = Learner(checkpoint, OptimiserSpec(max_gradient_norm=1e9, micro_batch_tokens=50), "cpu")
    sums = learner.backward([row.example for row in rows], PolicyObjective(rows, spec), temperature=0.7)
    assert len(rows) == row_count
    assert sums["loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert bool(sums["clipped_share"]) == bool(old_by)
    assert gradient_of(plain).norm() > 0.1
    torch.testing.assert_close(gradient_of(learner.model), gradient_of(plain), atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize(
    ("drawn", "kept", "refills", "more"),
    [
        (0, 0, 0, 8),
        (8, 8, 3, 0),
        (8, 4, 3, 8),
        (8, 7, 3, 2),
        (16, 9, 3, 0),
        (8, 1, 3, 24),
        (16, 0, 3, 16),
        (32, 0, 3, 0),
    ],
)
def test_dynamic_sampling_draws_by_the_yield_so_far_and_is_bounded(drawn, kept, refills, more):
    assert queries_to_draw(8, drawn, kept, refills) == more


HEALTHY = {"reward": 0.6, "format_rate": 0.9, "entropy": 0.5, "unscored_share": 0, "sampler_gap": 0.01, "staleness": 1}


@pytest.mark.parametrize(
    ("problem", "error", "message"),
    [
        ({"reward": 0.1}, GuardTripped, "minRewardShare: reward has collapsed from 0.6 to 0.1"),
        ({"format_rate": 0.2, "reward": 0.1}, GuardTripped, "minFormatShare"),
        ({"entropy": 0.01}, GuardTripped, "minEntropyShare"),
        ({"sampler_gap": 0.2}, GuardTripped, "maxSamplerGap"),
        ({"unscored_share": 0.3}, Outage, "maxUnscoredShare.*the judge is down"),
    ],
)
def test_a_guard_trips_only_on_a_lasting_problem_and_says_which(problem, error, message):
    bad = HEALTHY | problem
    guards = Guards(GuardsSpec(patience=3), history=[HEALTHY] * 3)
    for step_metrics in (bad, bad, HEALTHY, bad, bad):
        guards.check(step_metrics)
    with pytest.raises(error, match=message):
        guards.check(bad, "the judge is down")


def test_fresh_samples_that_disagree_trip_at_once_and_a_reward_that_never_rose_cannot_collapse():
    guards = Guards(GuardsSpec(patience=2, min_entropy_share=0))
    for reward in (0.05, 0.1, 0, 0, -0.5, -0.5):
        guards.check(HEALTHY | {"reward": reward, "entropy": max(reward, 0)})
    with pytest.raises(GuardTripped, match="maxSamplerGap"):
        guards.check(HEALTHY | {"sampler_gap": 0.2, "staleness": 0})


def test_queries_follow_the_mix_and_none_is_skipped():
    tasks = [
        Task(id=f"{tag}{number}", question="?", answers=["!"], tags=[tag]) for tag in "abc" for number in range(50)
    ]
    drawn = list(islice(draw_queries(tasks, {"a": 3, "b": 1}), 2000))
    assert Counter(task.tags[0] for task in drawn) == pytest.approx({"a": 1500, "b": 500}, abs=60)
    assert len({task.id for task in [task for task in drawn if task.tags == ("b",)][:50]}) == 50


def test_a_task_of_weight_zero_is_never_drawn(caplog):
    tasks = [Task(id=tags, question="?", answers=["!"], tags=list(tags)) for tags in ("a", "ab", "b", "c")]
    drawn = islice(draw_queries(tasks, {"a": 1, "b": 0, "gone": 1}), 50)
    assert {task.id for task in drawn} == {"a"}
    assert "drawn for gone" in caplog.text
    with pytest.raises(InvalidInput, match="a tag among gone"):
        draw_queries(tasks, {"b": 0, "gone": 1})


def test_only_the_same_call_is_a_repeat():
    def reward(*calls):
        made = rollout(AGENTIC, 1).model_copy(update={"tool_calls": calls})
        return rewards_of([made], algorithm="grpo", reward={"repetitionPenalty": 0.5})[0]

    def call(arguments):
        return ToolCall(name="find", arguments_json=arguments)

    assert reward(*[ToolCall(error="Malformed.")] * 2, *[ToolCall(name="code", error="No fence.")] * 2) == 1
    assert reward(*[ToolCall(name="find", arguments_json='{"a": ', error="Malformed.")] * 2) == 0.5
    assert reward(call('{"a": 1, "b": 2}'), call('{"a": 2, "b": 1}')) == 1
    assert reward(call('{"a": 1, "b": 2}'), call('{"b": 2, "a": 1}')) == 0.5


def test_the_cheapest_accurate_checkpoint_is_chosen_and_not_the_latest():
    def validation(step, accuracy, cost, unscored=0):
        metrics = Metrics(
            tasks=100, unscored=unscored, stop_reasons={}, mode_share={}, accuracy=accuracy, cost_of_pass=cost
        )
        return ValidatedCheckpoint(step=step, checkpoint="", metrics=metrics)

    entries = [
        validation(1, 0.95, 3),
        validation(2, 0.94, 2),
        validation(3, 1.0, 1, unscored=40),
        validation(4, 0.8, 1),
    ]
    assert choose(entries, tolerance=0.01).step == 2


@pytest.mark.parametrize(("truncated", "advice"), [(1, "ran out of tokens: raise"), (0.5, "was wrong: check")])
def test_a_run_that_learns_nothing_is_told_if_every_rollout_was_cut_off(truncated, advice):
    steps = [{"queries": 2, "accuracy": 0, "truncated_share": share} for share in (1, truncated)]
    assert f"Every rollout {advice}" in why_nothing_varied([*steps, {"queries": 2}])
