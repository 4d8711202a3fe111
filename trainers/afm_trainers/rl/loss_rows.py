"""From groups to the rows that the trainer computes. Every mean is taken here, so the loss is a plain sum."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from afm.core.trajectory import Trajectory
from afm.recipe.rl import ObjectiveSpec
from afm_trainers.rl.advantages import RolloutGroup
from afm_trainers.rl.rewards import sampled_tokens
from afm_trainers.training.examples import Example, sampled_example


@dataclass
class LossRow:
    """Stands for all branches with the same tokens from the same weights: the loss is linear in its three weights."""

    example: Example
    sampler_logprobs: tuple[float, ...]
    share: float = 0.0
    """What each of its tokens counts for in the batch's mean."""
    positive_weight: float = 0.0
    """Share times advantage, where that is positive."""
    negative_weight: float = 0.0
    """The same, where it is negative. The two are clipped differently."""
    old_logprobs: tuple[float, ...] | None = None
    """Under the weights that the step began with. None while those are the present ones."""
    reference_logprobs: tuple[float, ...] | None = None
    teacher_logprobs: tuple[float, ...] = ()
    teacher_baseline: float = 0.0
    """What is subtracted from the teacher's advantage of each of its tokens."""


def rows_of(groups: Sequence[RolloutGroup], spec: ObjectiveSpec) -> list[LossRow]:
    """A row for each branch. Means are over a rollout's sampled tokens, however many branches they lie in.

    Without KL or a teacher, a rollout with no advantage adds no gradient. It gets no row, and stays in the
    denominators.
    """
    scored = [
        [(rollout, advantage) for rollout, advantage in pairs if advantage is not None]
        for pairs in (zip(group.rollouts, group.advantages, strict=True) for group in groups)
    ]
    scored_groups = sum(map(bool, scored))
    tokens = sum(sampled_tokens(rollout) for group in scored for rollout, _ in group)
    baselines = iter(teacher_baselines([rollout for group in scored for rollout, _ in group]))
    rows: dict[object, LossRow] = {}
    for group in scored:
        for rollout, advantage in group:
            examples, own_tokens, baseline = sampled_examples(rollout), sampled_tokens(rollout), next(baselines)
            has_teacher = any(segment.teacher_logprobs for segment in rollout.all_segments)
            if not (own_tokens and (advantage or spec.kl_weight or has_teacher)):
                continue
            share = 1 / (tokens if spec.mean == "token" else own_tokens * len(group) * scored_groups)
            for branch, example in zip(rollout.branches, examples, strict=True):
                if logprobs := tuple(logprob for segment in branch.segments for logprob in segment.logprobs):
                    versions = tuple(segment.weight_version for segment in branch.segments)
                    teachers = tuple(logprob for segment in branch.segments for logprob in segment.teacher_logprobs)
                    row = rows.setdefault((example, versions), LossRow(example, logprobs, teacher_logprobs=teachers))
                    row.share += share
                    row.positive_weight += share * max(advantage, 0)
                    row.negative_weight += share * min(advantage, 0)
                    row.teacher_baseline += (baseline - row.teacher_baseline) * share / row.share
    return list(rows.values())


def teacher_baselines(rollouts: Sequence[Trajectory]) -> list[float]:
    """For each rollout, the mean of the teacher's log-prob less the sampler's, over the other rollouts' tokens.

    Without it, the mean advantage is minus the KL, which pushes down whatever was sampled and only adds noise. A token
    counts by the square of its gradient's size, about (1 - p)², which makes the variance least. A rollout's own tokens
    would bias its gradient. One more token, of no advantage, keeps a mean of few near 0.
    """
    sums = []
    for rollout in rollouts:
        judged = [
            (math.expm1(own) ** 2, teachers - own)
            for segment in rollout.all_segments
            if segment.teacher_logprobs
            for own, teachers in zip(segment.logprobs, segment.teacher_logprobs, strict=True)
        ]
        sums.append((sum(weight * advantage for weight, advantage in judged), sum(weight for weight, _ in judged)))
    total, weights = sum(own for own, _ in sums), sum(weight for _, weight in sums)
    return [(total - own) / (1 + weights - weight) for own, weight in sums]


def mini_batches(groups: Sequence[RolloutGroup], count: int) -> list[Sequence[RolloutGroup]]:
    """Whole groups, dealt in turn."""
    return [groups[first::count] for first in range(min(count, len(groups)))]


def sampled_examples(rollout: Trajectory) -> list[Example]:
    alone = ({"segments": branch.segments, "earlier_branches": ()} for branch in rollout.branches)
    return [sampled_example(rollout.model_copy(update=branch)) for branch in alone]
