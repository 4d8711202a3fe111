"""Sampling a failing mode on a share of queries, against plain APO. Expectations are exact sums over all outcomes."""

import math
from collections import Counter
from itertools import product

import pytest

from afm.core.trajectory import Author, Mode, Segment, StopReason, Trajectory, Verdict
from afm.recipe.rl import ApoSpec, RewardSpec, RlSpec
from afm_trainers.rl.advantages import RolloutGroup
from afm_trainers.rl.failing_modes import group_with_failing_modes
from afm_trainers.rl.loss_rows import rows_of

INSTANT, REASONING, AGENTIC = Mode
SHARE = 0.25
SPEC = RlSpec(apo=ApoSpec(forced_rollouts=2, failing_mode_share=SHARE), reward=RewardSpec(format_weight=0.1))
MODES = [INSTANT, INSTANT, REASONING, REASONING, AGENTIC, AGENTIC]


def rollout(place, score, forced_mode, mode=None):
    """It has one token, which tells its row from the others'."""
    return Trajectory(
        forced_mode=forced_mode,
        mode=forced_mode or mode,
        verdict={None: Verdict.UNSCORED, 0: Verdict.WRONG, 1: Verdict.CORRECT}[score],
        score=score or 0,
        well_formed=True,
        stop_reason=StopReason.ANSWERED,
        segments=[
            Segment(author=Author.PROMPT, token_ids=[99]),
            Segment(author=Author.MODEL, token_ids=[place], logprobs=[-1]),
        ],
    )


def whole_group(forced_scores):
    forced = [rollout(place, score, MODES[place]) for place, score in enumerate(forced_scores)]
    return [*forced, rollout(6, 1, None, REASONING), rollout(7, 1, None, INSTANT), rollout(8, 0, None, AGENTIC)]


def loss_weights(group):
    rows = rows_of([group], SPEC.objective)
    return {row.example.token_ids[-1]: row.positive_weight + row.negative_weight for row in rows}


def sampled_or_not(rollouts, failing):
    others = [one for one in rollouts if one.forced_mode not in failing]
    return [
        (chance, group_with_failing_modes(given, failing, SPEC, 80))
        for chance, given in ((SHARE, rollouts), (1 - SHARE, others))
    ]


@pytest.mark.parametrize("failing", [[INSTANT], [REASONING], [INSTANT, AGENTIC]])
def test_the_other_rollouts_keep_their_reward_and_weight_in_the_loss_whatever_the_mode_would_have_done(failing):
    others = [place for place in range(9) if place >= 6 or MODES[place] not in failing]
    penalties = set()
    for scores in product((0, 1, None), (0, 1), (0, 1), (1,), (0, 1, None), (0, 1)):
        plain = RolloutGroup.of(rollouts := whole_group(scores), SPEC, 80)
        reward, weights = 0, Counter()
        for chance, group in sampled_or_not(rollouts, failing):
            reward += chance * group.rewards[-3]
            weights.update({place: chance * weight for place, weight in loss_weights(group).items()})
        expected = Counter(loss_weights(plain))
        assert reward == pytest.approx(plain.rewards[-3])
        assert [weights[place] for place in others] == pytest.approx([expected[place] for place in others])
        penalties.add(plain.rewards[-3])
    assert len(penalties) > 5


def test_the_failing_modes_own_gradient_and_the_mean_reward_are_kept_though_plain_failures_are_not_trained_on():
    """The policy is the logit of a right instant answer. So a log-prob's gradient is the score less its chance."""
    right = 0.2

    def gradient_and_reward(group, scores):
        weights = loss_weights(group)
        rewards = [*group.rewards, *group.unsampled_rewards]
        return sum(weights.get(place, 0) * (scores[place] - right) for place in (0, 1)), sum(rewards) / len(rewards)

    plain, sparing = Counter(), Counter()
    for scores in product((0, 1), repeat=2):
        likelihood = math.prod(right if score else 1 - right for score in scores)
        rollouts = whole_group([*scores, 1, 1, 1, 0])
        cases = [(plain, 1, RolloutGroup.of(rollouts, SPEC, 80))]
        cases += [(sparing, chance, group) for chance, group in sampled_or_not(rollouts, [INSTANT])]
        for sums, chance, group in cases:
            gradient, reward = gradient_and_reward(group, scores)
            sums.update(gradient=likelihood * chance * gradient, reward=likelihood * chance * reward)
    assert plain["gradient"] > 0.05
    assert sparing == pytest.approx(plain)

    failed = whole_group([0, 0, 1, 1, 1, 0])
    assert loss_weights(RolloutGroup.of(failed, SPEC, 80))[0] < 0
    assert set(loss_weights(group_with_failing_modes(failed, [INSTANT], SPEC, 80))) == set(range(2, 9))
