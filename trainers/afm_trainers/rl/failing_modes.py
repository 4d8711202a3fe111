"""APO's group when the modes that are known to fail are sampled on only a share of queries.

`p^α`, the easy test and the deviation are not linear in the forced results, so weighting those results would bias
them. Instead the whole group is computed as if those modes had failed. Where they were sampled, the difference that
the truth makes is added, over the share. That keeps the expectation of any function of the group.
"""

from collections.abc import Collection, Sequence

from afm.core.trajectory import Mode, StopReason, Trajectory, Verdict
from afm.recipe.rl import RlSpec
from afm_trainers.rl.advantages import RolloutGroup


def group_with_failing_modes(
    rollouts: Sequence[Trajectory], failing: Collection[Mode], spec: RlSpec, max_tokens: int
) -> RolloutGroup:
    """`rollouts` has all the rollouts of the `failing` modes, or none of them."""
    if not failing:
        return RolloutGroup.of(rollouts, spec, max_tokens)
    count, share = len(rollouts), spec.apo.failing_mode_share
    is_failing = [rollout.forced_mode in failing for rollout in rollouts]
    if any(is_failing):
        failures = [_failure(one.forced_mode) if one.forced_mode in failing else one for one in rollouts]
        assumed, true = RolloutGroup.of(failures, spec, max_tokens), RolloutGroup.of(rollouts, spec, max_tokens)
    else:
        failures = [_failure(mode) for mode in failing for _ in range(spec.apo.forced_rollouts)]
        assumed = true = RolloutGroup.of([*rollouts, *failures], spec, max_tokens)

    # The loss divides by the scored rollouts that it is given, and must come to dividing by the whole group's.
    given = _scored(true.rewards[:count])
    rewards: list[float | None] = []
    advantages: list[float | None] = []
    for place in range(count):
        if (reward := true.rewards[place]) is None:
            rewards.append(None)
            advantages.append(None)
            continue
        assumed_reward, assumed_weight = assumed.rewards[place] or 0, _weight(assumed, place)
        rewards.append(assumed_reward + (reward - assumed_reward) / share)
        # A failing rollout's assumed weight does not depend on what it wrote. It is a baseline, and is left out.
        kept = 0 if is_failing[place] else assumed_weight
        advantages.append(given * (kept + (_weight(true, place) - assumed_weight) / share))
    return RolloutGroup(rollouts, rewards, advantages, unsampled_rewards=assumed.rewards[count:])


def _failure(mode: Mode | None) -> Trajectory:
    return Trajectory(
        forced_mode=mode, mode=mode, verdict=Verdict.WRONG, well_formed=True, stop_reason=StopReason.ANSWERED
    )


def _weight(group: RolloutGroup, place: int) -> float:
    return (group.advantages[place] or 0) / _scored(group.rewards)


def _scored(rewards: Sequence[float | None]) -> int:
    return sum(reward is not None for reward in rewards)
