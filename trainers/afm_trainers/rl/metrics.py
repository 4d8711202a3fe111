"""The metrics of each RL step. One that has no value is left out."""

import time
from collections.abc import Iterable
from statistics import fmean

from afm.core.cost import Prices, usage_of
from afm.core.trajectory import Mode, StopReason, Verdict
from afm_trainers.rl.batches import RolloutBatch
from afm_trainers.rl.rewards import sampled_tokens
from afm_trainers.rl.teacher import log_ratios

MetricValues = dict[str, float]

MAX_PARTS_SHOWN = 128  # Each verifier of a run names its own parts, and a step holds at most 200 metrics.


class Stopwatch:
    def __init__(self) -> None:
        self._last = time.monotonic()

    def lap(self, name: str) -> MetricValues:
        started, self._last = self._last, time.monotonic()
        return {f"seconds/{name}": self._last - started}


def batch_metrics(batch: RolloutBatch) -> MetricValues:
    """Over every group that was drawn, trained on or not, so that dynamic sampling hides nothing."""
    groups, rollouts, scored = batch.drawn, batch.rollouts, batch.scored
    free = [rollout for rollout in scored if rollout.forced_mode is None]
    judged = [group for group in groups if any(one.verdict is not Verdict.UNSCORED for one in group.rollouts)]
    with_teacher = {id(group) for group in batch.kept if group.has_teacher}
    tokens = sum(map(sampled_tokens, rollouts))
    series: dict[str, Iterable[float]] = {
        "reward": (one for group in judged for one in (*group.rewards, *group.unsampled_rewards) if one is not None),
        "accuracy": (rollout.verdict is Verdict.CORRECT for rollout in free if rollout.verdict is not Verdict.UNSCORED),
        "teacher_kl": (ratio for rollout in scored for ratio in log_ratios(rollout)),
        "format_rate": (rollout.well_formed for rollout in free),
        # Nothing is cut from the distribution, so the mean surprise of what was drawn estimates its entropy.
        "entropy": (-logprob for rollout in scored for part in rollout.all_segments for logprob in part.logprobs),
        "output_tokens": map(sampled_tokens, scored),
        "episode_tokens": (sum(part.size for part in rollout.all_segments) for rollout in scored),
        "branches": (len(rollout.branches) for rollout in scored),
        "tool_calls": (len(rollout.tool_calls) for rollout in scored),
        "truncated_share": (rollout.stop_reason is StopReason.TOKEN_LIMIT for rollout in scored),
        "timed_out_share": (rollout.stop_reason is StopReason.TIME_LIMIT for rollout in scored),
        "unscored_share": [True] * (len(rollouts) - len(scored)) + [False] * len(scored),
        "skipped_group_share": (not (group.varies or id(group) in with_teacher) for group in groups),
        "teaching_group_share": (id(group) in with_teacher or bool(group.teaches) for group in groups),
    }
    for mode in Mode:
        series[f"mode_share/{mode}"] = [rollout.mode is mode for rollout in free]
        series[f"forced_format_rate/{mode}"] = [one.well_formed for one in scored if one.forced_mode is mode]
    for part in sorted({part for rollout in free for part in rollout.part_scores})[:MAX_PARTS_SHOWN]:
        series[f"score/{part}"] = [rollout.part_scores[part] for rollout in free if part in rollout.part_scores]
    return {
        **{name: fmean(listed) for name, values in series.items() if (listed := list(values))},
        "queries": len(groups),
        "rollouts": len(rollouts),
        "sampled_tokens": tokens,
        "seconds/sampling": batch.seconds,
        "tokens_per_second/sampling": tokens / batch.seconds,
    }


def cost_metrics(batch: RolloutBatch, prices: Prices) -> MetricValues:
    """Of the rollouts that chose their own mode, as a served model does."""
    free = [one for one in batch.rollouts if one.forced_mode is None and one.verdict is not Verdict.UNSCORED]
    passes = sum(rollout.verdict is Verdict.CORRECT for rollout in free)
    return {"cost_of_pass": sum(usage_of(rollout, prices).cost for rollout in free) / passes} if passes else {}
